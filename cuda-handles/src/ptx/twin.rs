//! Gives each kernel a gated twin: a copy with one more parameter, which points to a word. Behind its wait, the twin
//! returns at once if that word is zero.
//!
//! The twins stand at the end of their module, so they share its variables and move none of its lines. A second
//! module could not be loaded when a twin is first needed, because loading waits for the device's running work.

use super::{
    outline::{Entry, Outline},
    rewrite::edited,
};

/// It follows the name of a twin's kernel, and is the name of its last parameter.
pub(crate) const GATED: &str = "$gated";

/// All threads read the same word, which nothing writes while they run.
const TEST: &str = "{ .reg .b64 gate; .reg .b32 word; .reg .pred is_closed; ld.param.u64 gate, [$gated]; \
    ld.global.u32 word, [gate]; setp.eq.u32 is_closed, word, 0; @is_closed ret.uni; }";

impl Outline<'_> {
    /// What follows the text [with the waits](Self::with_waits), if any kernel can have a twin. A debugger's tables
    /// name the labels of each kernel, so a module that has those gets none.
    pub(crate) fn twins(&self, small_grid: u32) -> Option<String> {
        if self.is_for_debugger || self.text.contains(GATED) {
            return None;
        }
        let twins = self.entries.iter().filter(|entry| entry.can_have_twin());
        let text = String::from_iter(twins.map(|entry| entry.twin(small_grid)));
        (!text.is_empty()).then_some(text)
    }
}

impl Entry<'_> {
    /// A twin would have a copy of its own of each variable that is declared in the body.
    pub(crate) fn can_have_twin(&self) -> bool {
        !self.code.has_variables
    }

    fn twin(&self, small_grid: u32) -> String {
        let comma = if self.params.is_empty() { "" } else { ", " };
        let list_end = format!("{comma}.param .u64 {GATED})");
        let mut name = format!("{}{GATED}", self.name);
        if self.list_end.is_none() {
            name.extend(["(", &list_end]);
        }
        let opening = format!("{{{} {TEST}", self.prologue(small_grid));
        let mut edits = vec![(self.name, &*name), (self.brace, &*opening)];
        edits.extend(self.list_end.map(|token| (token, &*list_end)));
        self.coherent().for_each(|edit| edits.push(edit));
        format!("\n.visible {}\n", edited(self.text, edits))
    }
}
