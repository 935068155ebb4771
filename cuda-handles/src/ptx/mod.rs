//! Reads PTX, and gives its kernels the wait that lets them start early, and twins. Nothing here
//! calls the driver.
//!
//! The reader knows every directive, but only those instructions that matter to it, so a later PTX
//! version reads too. It takes time in proportion to the text, and does not recurse. Whatever it
//! cannot read in full is loaded as it is, and then nothing is known of it.

mod calls;
mod code;
mod globals;
mod isolate;
mod kind;
mod outline;
mod rewrite;
mod statement;
mod stores;
#[cfg(test)]
mod tests;
mod tokens;
mod twin;
mod wait;
mod warm;
mod writes;

pub use self::{
    isolate::{Isolated, isolate},
    kind::ParamKind,
    wait::GridWait,
    warm::{WARMED_BYTES, WARMED_INPUTS},
};
pub(crate) use self::{
    outline::Outline,
    stores::{Word, written_pointers},
    twin::TWIN,
    writes::unwritten_params,
};

/// Without a byte-order mark and terminators.
pub(crate) fn trimmed(ptx: &str) -> &str {
    ptx.trim_start_matches('\u{feff}').trim_end_matches('\0')
}

/// What a module of this text is loaded from on a GPU that can overlap kernels, or why that is the
/// text itself.
#[doc(hidden)]
pub fn with_waits(ptx: &str) -> Result<String, GridWait> {
    let outline = Outline::of(ptx).ok_or(GridWait::Unreadable)?;
    Ok(outline.with_waits()? + &outline.twins().unwrap_or_default())
}
