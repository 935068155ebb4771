//! Reports of how a change reached an executable.

use std::fmt;

use cuda_handles::{Error, ErrorKind, Result};

use crate::base::trace;

/// Which way a change took. They are listed from the cheapest to the dearest.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Applied {
    /// The work is the same as before, so the driver was not called.
    Unchanged,
    /// This many nodes were updated, one by one.
    Patched(usize),
    /// The executable was updated as a whole.
    Updated(Reason),
    /// A new executable took its place.
    Rebuilt(Reason),
}

/// Why no cheaper way was taken.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Reason {
    /// The change was a whole graph.
    NewGraph,
    /// The superseded owners passed their [`Budget`](crate::Budget).
    OverBudget,
    /// Nodes were disabled, which an update would not undo.
    DisabledNodes,
    /// Steps of a [program](crate::flow) that could run together now use the same memory, and need
    /// an edge.
    NewEdges,
    /// The next cheaper way was refused.
    Refused(Error),
}

impl Applied {
    /// Patches are too frequent and too cheap to be events.
    pub(crate) fn trace(&self) {
        match self {
            Self::Updated(reason) => trace::updated(reason),
            Self::Rebuilt(reason) => trace::rebuilt(reason),
            Self::Unchanged | Self::Patched(_) => {}
        }
    }
}

impl Reason {
    /// Passes on any error but a refusal, which is the reason to take the next way.
    pub(crate) fn of(error: Error) -> Result<Self> {
        match error.kind() {
            ErrorKind::UpdateRefused => Ok(Self::Refused(error.advising(None))),
            _ => Err(error),
        }
    }
}

impl fmt::Display for Applied {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Unchanged => f.write_str("unchanged"),
            Self::Patched(1) => f.write_str("patched 1 node"),
            Self::Patched(nodes) => write!(f, "patched {nodes} nodes"),
            Self::Updated(reason) => write!(f, "updated as a whole: {reason}"),
            Self::Rebuilt(reason) => write!(f, "rebuilt: {reason}"),
        }
    }
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NewGraph => f.write_str("the graph is new"),
            Self::OverBudget => f.write_str("the superseded owners passed their budget"),
            Self::DisabledNodes => f.write_str("nodes were disabled"),
            Self::NewEdges => f.write_str("steps that could run together now use the same memory"),
            Self::Refused(error) => write!(f, "the cheaper way was refused ({error})"),
        }
    }
}
