//! Gives each kernel a twin for replays to run: a copy with two more parameters, which does more
//! around its wait. That would slow the kernel itself by 70 ns wherever no programmatic edge makes
//! up for it.
//!
//! - Before the wait it loads its first and its last parameter, so that the cache has them
//!   afterwards.
//! - Behind the wait it lets the next kernel start, if `$releases` is 1. So a kernel that has
//!   released has seen all before it end. One that may poll never does: the next could fill the
//!   device, and keep out the one that it polls for.
//! - Then it returns if `$gate` points to a word that is zero. All threads read the same word,
//!   which nothing writes meanwhile.
//!
//! The twins stand at the end of their module, so they share its variables and move none of its
//! lines. A second module could not be loaded when a twin is first needed, because loading waits
//! for the device's running work.

use super::{
    code::Trait,
    outline::{Entry, Outline},
    rewrite::{WAIT, edited},
};

/// It follows the name of a twin's kernel.
pub(crate) const TWIN: &str = "$twin";

const PARAMS: &str = ".param .u64 $gate, .param .u32 $releases)";
/// The registers' names hide no parameter.
const START: &str = ".reg .b64 $gate_; .reg .b32 $releases_, $word_; .reg .pred $if_, $gated_; \
    ld.param.u64 $gate_, [$gate]; ld.param.u32 $releases_, [$releases]; setp.ne.u64 $gated_, $gate_, 0;";
const NAMES: [&str; 5] = [TWIN, "$gate", "$releases", "$word_", "$if_"];

/// The compiler keeps a load before the wait only if an instruction there needs it. This `pmevent`
/// never runs.
fn preload(first: &str) -> String {
    format!(
        "ld.param.u8 $word_, [{first}]; and.b32 $word_, $word_, $releases_; \
        setp.gt.and.u32 $if_, $word_, 1, $gated_; @$if_ pmevent 0;"
    )
}

const RELEASE: &str = "setp.ne.u32 $if_, $releases_, 0; @$if_ griddepcontrol.launch_dependents;";
const GATE: &str = "mov.u32 $word_, 1; @$gated_ ld.global.u32 $word_, [$gate_]; \
    setp.eq.u32 $if_, $word_, 0; @$if_ ret.uni;";

impl Outline<'_> {
    /// What follows the text [with the waits](Self::with_waits), if any kernel can have a twin. A
    /// debugger's tables name the labels of each kernel, so a module that has those gets none.
    pub(crate) fn twins(&self) -> Option<String> {
        if self.is_for_debugger || NAMES.iter().any(|name| self.text.contains(name)) {
            return None;
        }
        let twins = self.entries.iter().filter(|entry| entry.can_have_twin());
        Some(String::from_iter(twins.map(Entry::twin))).filter(|text| !text.is_empty())
    }
}

impl Entry<'_> {
    /// A twin would have a copy of its own of each variable that is declared in the body.
    pub(crate) fn can_have_twin(&self) -> bool {
        !self.code.has_variables
    }

    fn twin(&self) -> String {
        let list_end = format!("{}{PARAMS}", if self.params.is_empty() { "" } else { ", " });
        let mut name = format!("{}{TWIN}", self.name);
        if self.list_end.is_none() {
            name.extend(["(", &list_end]);
        }
        let mut opening = format!("{{ {{ {START}");
        if self.gets_wait() {
            opening += &preload(self.params.first().unwrap_or(&"$gate"));
            opening += WAIT;
            opening += if self.code.traits.has(Trait::Poll) { "" } else { RELEASE };
        }
        opening.extend([GATE, " }"]);
        let mut edits = vec![(self.name, &*name), (self.brace, &*opening)];
        edits.extend(self.list_end.map(|token| (token, &*list_end)));
        self.coherent().for_each(|edit| edits.push(edit));
        format!("\n.visible {}\n", edited(self.text, edits))
    }
}
