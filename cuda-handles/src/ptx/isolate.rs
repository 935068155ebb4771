//! Takes one kernel out of a module's text, so that a copy of it loads quickly.

use super::{
    outline::Outline,
    tokens::{Tokens, offset},
    warm::with_warming,
    writes::unwritten_params,
};

/// What the text of another library's module tells of one of its kernels.
#[doc(hidden)]
#[derive(Debug)]
pub struct Isolated {
    /// A module of just that kernel, which [warms](super::WARMED_INPUTS) the cache. There is none
    /// if the kernel may use variables of its module: a copy would have others, which lack what the
    /// host has written.
    pub copy: Option<String>,
    /// The positions of the parameters that it never writes through.
    pub unwritten: Vec<usize>,
    /// Whether it may write variables of its module.
    pub writes_variables: bool,
}

/// Gives `None` if the text cannot be read in full, or has no such kernel.
#[doc(hidden)]
pub fn isolate(ptx: &str, kernel: &str) -> Option<Isolated> {
    let ptx = super::trimmed(ptx);
    let (entries, mut text, mut from) = (Outline::of(ptx)?.entries, String::new(), 0);
    for other in entries.iter().filter(|entry| entry.name != kernel) {
        let before = ptx[from..offset(ptx, other.text)].trim_end();
        let linkage = [".visible", ".weak"].iter().find_map(|it| before.strip_suffix(it));
        text.extend([linkage.unwrap_or(before), "\n"]);
        from = offset(ptx, other.text) + other.text.len();
    }
    text += &ptx[from..];
    let unwritten = unwritten_params(entries.iter().find(|entry| entry.name == kernel)?.text)?;
    let outline = Outline::of(&text)?;
    let names = &outline.globals.names;
    // Each is named once by its declaration.
    let mentions = Tokens { rest: &text }.filter(|token| names.contains(token)).count();
    let copy =
        (mentions == names.len()).then(|| with_warming(&text, outline.entries.first()?)).flatten();
    Some(Isolated { copy, unwritten, writes_variables: outline.has_writable_globals() })
}
