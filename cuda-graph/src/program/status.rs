//! Where a launch can yield or resume, and how it ended.

use std::fmt;

/// The word of a program's status output that says how a launch ended. The helpers write it.
pub(crate) const AT_END: usize = 0;
/// The word that says how the launch before ended, in a launch that runs nothing after a yield.
pub(crate) const AT_START: usize = 1;

/// Names a checkpoint, a resume point or a loop with a cap, in a [program](crate::flow).
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Label(pub u32);

impl fmt::Display for Label {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// How a launch ended, from [`Outputs::status`](crate::Outputs::status). With any status but
/// `Done`, the rest of the program has not run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use = "a program that has stopped has not finished"]
#[non_exhaustive]
pub enum Status {
    /// It ran to its end.
    Done,
    /// It stopped because the flag of this checkpoint was raised.
    Yielded(Label),
    /// It stopped because the loop with this label had made [all the passes that it
    /// may](crate::flow::Predicate::at_most), and its condition still held. A resume at the label
    /// goes on behind the loop.
    Capped(Label),
    /// It stopped because the host had [cancelled](crate::flow::Monitor::cancel) it.
    Cancelled,
}

/// Where a checkpoint found its flag raised, from
/// [`Outputs::yielded_at`](crate::Outputs::yielded_at).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum TestPoint {
    /// At its entry, so none of its body has run.
    Entry,
    /// At a loop or another checkpoint within its body, which has run up to there.
    Within,
    /// At its end, so all of its body has run.
    End,
}

/// In the helpers' word, the label comes first, then a byte for the kind of status, and then the
/// test point.
const KIND: u32 = u32::BITS;
const TEST_POINT: u32 = KIND + u8::BITS;

impl Status {
    /// As the helper kernels pass it on.
    pub(crate) fn encode(self, at: TestPoint) -> u64 {
        let (kind, Label(number)) = match self {
            Self::Done => return 0,
            Self::Yielded(label) => (1, label),
            Self::Capped(label) => (2, label),
            Self::Cancelled => (3, Label(0)),
        };
        (at as u64) << TEST_POINT | kind << KIND | u64::from(number)
    }

    pub(crate) fn decode(word: u64) -> Self {
        match (word >> KIND) as u8 {
            0 => Self::Done,
            1 => Self::Yielded(Label(word as u32)),
            2 => Self::Capped(Label(word as u32)),
            _ => Self::Cancelled,
        }
    }
}

impl TestPoint {
    pub(crate) fn decode(word: u64) -> Self {
        [Self::Entry, Self::Within, Self::End][(word >> TEST_POINT).min(2) as usize]
    }
}

/// Such as `yielded at label 1`.
impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Done => f.write_str("ran to its end"),
            Self::Yielded(label) => write!(f, "yielded at label {label}"),
            Self::Capped(label) => write!(f, "reached the cap of the loop with label {label}"),
            Self::Cancelled => f.write_str("stopped on being cancelled"),
        }
    }
}
