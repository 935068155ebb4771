//! Puts a wait at the start of each kernel, and a release behind that.
//!
//! - The wait comes first, so a kernel that has released has seen all before it end. It does nothing where no
//!   programmatic edge leads in.
//! - Only a small grid releases early. The blocks of the next kernel would take the places of a large one's.
//! - A kernel that may poll never releases early. The next one could fill the device while it waits, and so keep out
//!   the kernel that this one is polling for.
//! - A kernel loads its first and its last parameter before the wait, so that the cache has them afterwards.
//! - Every line stays where it was, for the compiler's messages and for profilers.

use std::iter;

use super::{
    GridWait,
    code::{Code, Trait},
    outline::{Entry, Outline},
    tokens::offset,
};

/// The first target and version that have `griddepcontrol`.
const TARGET: (u32, &str) = (90, "sm_90");
const VERSION: ([u32; 2], [&str; 2]) = ([7, 8], ["7", "8"]);

/// For an older target, the compiler keeps the threads of a warp together on every GPU.
const FIRST_WITHOUT_LOCKSTEP: u32 = 70;
/// An older one also has other rules for floats.
const OLDEST: u32 = 20;

const WAIT: &str = "griddepcontrol.wait;";

/// The compiler keeps a load before the wait only if an instruction there needs it. This one never runs, since a grid is
/// not empty. The registers have names that hide no parameter.
fn preload(first: &str, last: &str) -> String {
    format!(
        "{{ .reg .b32 $a_, $b_; .reg .pred $never_; ld.param.u8 $a_, [{first}]; ld.param.u8 $b_, [{last}]; \
        and.b32 $a_, $a_, $b_; mov.u32 $b_, %nctaid.x; add.u32 $a_, $a_, $b_; \
        setp.eq.u32 $never_, $a_, 0; @$never_ pmevent 0; }}"
    )
}

/// Each block pays for these instructions. So the count wraps at 2³² blocks, where an early release does no harm.
fn wait_and_release(small_grid: u32) -> String {
    format!(
        "{{ .reg .b32 x, y, z; .reg .pred is_small; \
        mov.u32 x, %nctaid.x; mov.u32 y, %nctaid.y; mov.u32 z, %nctaid.z; \
        mul.lo.u32 y, y, z; mul.lo.u32 x, x, y; setp.le.u32 is_small, x, {small_grid}; \
        {WAIT} @is_small griddepcontrol.launch_dependents; }}"
    )
}

/// A token, with what replaces it.
pub(super) type Edit<'a> = (&'a str, &'a str);

fn coherent<'a>(code: &Code<'a>) -> impl Iterator<Item = Edit<'a>> {
    code.noncoherent.iter().map(|&token| (token, if token == "ldu" { "ld" } else { "" }))
}

/// The tokens of `edits` are slices of `text`.
pub(super) fn edited(text: &str, mut edits: Vec<Edit<'_>>) -> String {
    edits.sort_by_key(|(token, _)| token.as_ptr());
    let (mut new, mut end) = (String::with_capacity(text.len()), 0);
    for (token, replacement) in edits {
        let start = offset(text, token);
        new.extend([&text[end..start], replacement]);
        end = start + token.len();
    }
    new + &text[end..]
}

impl Outline<'_> {
    /// Whether any function has it, even one that no kernel of the module can reach.
    fn has(&self, it: Trait) -> bool {
        let functions = self.functions.iter().map(|(_, code)| code);
        functions
            .chain(self.entries.iter().map(|entry| &entry.code))
            .any(|code| code.traits.has(it))
    }

    /// The text with the waits, or why it must stay as it is. A grid of up to `small_grid` blocks releases early.
    pub(crate) fn with_waits(&self, small_grid: u32) -> Result<String, GridWait> {
        let (Some((version, numbers)), Some((target @ OLDEST.., word))) =
            (self.version, self.target)
        else {
            return Err(GridWait::Unreadable);
        };
        if self.has(Trait::Control) {
            return Err(GridWait::OthersControl);
        }
        if target < FIRST_WITHOUT_LOCKSTEP && self.has(Trait::Lockstep) {
            return Err(GridWait::Lockstep);
        }

        let openings =
            Vec::from_iter(self.entries.iter().map(|it| ["{", &it.prologue(small_grid)].concat()));
        let mut edits = Vec::new();
        if target < TARGET.0 {
            edits.push((word, TARGET.1));
            edits.extend(iter::zip(numbers, VERSION.1).filter(|_| version < VERSION.0));
        }
        edits.extend(self.functions.iter().flat_map(|(_, code)| coherent(code)));
        for (entry, opening) in iter::zip(&self.entries, &openings) {
            edits.push((entry.brace, opening));
            edits.extend(entry.coherent());
        }
        Ok(edited(self.text, edits))
    }
}

impl<'a> Entry<'a> {
    /// What follows its opening brace.
    pub(super) fn prologue(&self, small_grid: u32) -> String {
        let wait = match self.code.traits {
            traits if traits.has(Trait::Cached) => return String::new(),
            traits if traits.has(Trait::Poll) => WAIT.into(),
            _ => wait_and_release(small_grid),
        };
        match self.params[..] {
            [] => format!(" {wait}"),
            [first @ last] | [first, .., last] => format!(" {} {wait}", preload(first, last)),
        }
    }

    /// What keeps its own loads behind its wait, if it gets one.
    pub(super) fn coherent(&self) -> impl Iterator<Item = Edit<'a>> {
        coherent(&self.code).filter(|_| !self.code.traits.has(Trait::Cached))
    }

    /// Of the kernel as it is loaded. `left_alone` says why that is not [with the waits](Outline::with_waits), if it is not.
    pub(crate) fn wait(&self, left_alone: Option<GridWait>) -> GridWait {
        let traits = self.code.traits;
        let can_read_early = traits.has(Trait::Cached) || traits.has(Trait::Noncoherent);
        match left_alone {
            None if traits.has(Trait::Cached) => GridWait::Cached,
            None => GridWait::First,
            Some(_) if self.code.waits_first == Some(true) && !can_read_early => GridWait::First,
            Some(_) if traits.has(Trait::Wait) => GridWait::Own,
            Some(reason) => reason,
        }
    }
}
