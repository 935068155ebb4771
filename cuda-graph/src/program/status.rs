//! Where a launch can yield or resume, and how it ended.

use std::fmt;

/// The word of a program's status output that says how a launch ended. The helpers write it.
pub(crate) const AT_END: usize = 0;
/// The word that says how the launch before ended, in a launch that runs nothing after a yield.
pub(crate) const AT_START: usize = 1;

/// Names a checkpoint or a resume point of a [program](crate::flow).
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Label(pub u32);

impl fmt::Display for Label {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// How a launch ended, from [`Outputs::status`](crate::Outputs::status).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use = "a program that has yielded has not finished"]
pub enum Status {
    /// It ran to its end.
    Done,
    /// It stopped because the flag of this checkpoint was raised.
    Yielded(Label),
}

impl Status {
    /// As the helper kernels pass it on.
    pub(crate) fn encode(self) -> u64 {
        match self {
            Self::Done => 0,
            Self::Yielded(Label(number)) => 1 << u32::BITS | u64::from(number),
        }
    }

    pub(crate) fn decode(word: u64) -> Self {
        if word == 0 { Self::Done } else { Self::Yielded(Label(word as u32)) }
    }
}
