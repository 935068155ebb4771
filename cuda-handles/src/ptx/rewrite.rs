//! Puts a wait at the start of each kernel.
//!
//! The wait does nothing, and takes no time, where no programmatic edge leads in. Every line stays
//! where it was, for the compiler's messages and for profilers.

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

pub(super) const WAIT: &str = "griddepcontrol.wait;";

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

    /// The text with the waits, or why it must stay as it is.
    pub(crate) fn with_waits(&self) -> Result<String, GridWait> {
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

        let (mut edits, opening) = (Vec::new(), format!("{{ {WAIT}"));
        if target < TARGET.0 {
            edits.push((word, TARGET.1));
            edits.extend(iter::zip(numbers, VERSION.1).filter(|_| version < VERSION.0));
        }
        edits.extend(self.functions.iter().flat_map(|(_, code)| coherent(code)));
        for entry in self.entries.iter().filter(|entry| entry.gets_wait()) {
            edits.push((entry.brace, &opening));
            edits.extend(entry.coherent());
        }
        Ok(edited(self.text, edits))
    }
}

impl<'a> Entry<'a> {
    pub(super) fn gets_wait(&self) -> bool {
        !self.code.traits.has(Trait::Cached)
    }

    /// What keeps its own loads behind its wait, if it gets one.
    pub(super) fn coherent(&self) -> impl Iterator<Item = Edit<'a>> {
        coherent(&self.code).filter(|_| self.gets_wait())
    }

    /// Of the kernel as it is loaded. `left_alone` says why that is not
    /// [with the waits](Outline::with_waits), if it is not.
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
