//! What a helper kernel does: it tests flags, and steers conditional nodes.

use super::{Checkpoint, TestPoint, WordId};
use crate::base::id::ConditionIndex;

/// What the larger helper kernel has room for.
pub(crate) const MAX_TESTS: usize = 8;
pub(crate) const MAX_SETTERS: usize = 4;

/// When a conditional node runs a body. Once the launch has stopped, none does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Rule {
    Always,
    NonZero(WordId),
    Equal(WordId, u32),
    /// The word is the number of the body.
    Select(WordId),
    /// At the entry of a do-while that counts its passes: always, if its cap allows one.
    Enter(WordId),
    /// As `NonZero`, at the end of a pass, which it counts.
    Again(WordId),
}

impl Rule {
    pub(crate) fn word(self) -> Option<WordId> {
        use Rule::*;
        match self {
            Always => None,
            NonZero(word) | Equal(word, _) | Select(word) | Enter(word) | Again(word) => Some(word),
        }
    }
}

/// What stops a launch if it is raised.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Flag {
    Of(Checkpoint),
    /// The host's, in a program that has a monitor.
    Cancel,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Test(pub(crate) Flag, pub(crate) TestPoint);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Setter(pub(crate) ConditionIndex, pub(crate) Rule);

/// One kernel: it tests the flags in order, and then sets the conditions.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Helper {
    /// Whether an earlier one can have stopped the launch.
    pub(crate) may_be_stopped: bool,
    pub(crate) tests: Vec<Test>,
    /// Those that have a word have the same one.
    pub(crate) setters: Vec<Setter>,
    /// Whether it gives the host the status, as the last node of the launch.
    pub(crate) reports: bool,
    /// Whether it waits for all before it, because the host can raise a flag at any time. Otherwise
    /// all the tests of a launch could run at its start. One that ends a pass also joins the body,
    /// which can fault the device if it has parts.
    pub(crate) is_barrier: bool,
}
