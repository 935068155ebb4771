//! Conditions, as a kernel takes them and a conditional node reads them.

use std::fmt;

use cuda_handles::sys::{CUgraphConditionalHandle, CUgraphConditionalNodeType as RawKind};

use crate::base::id::{ConditionId, ConditionIndex, GraphId};

/// A number that your kernels set, and by which one conditional node decides. It comes from
/// [`Graph::condition`](crate::Graph::condition), and keeps nothing alive.
///
/// In a kernel's signature, this type stands for a `cudaGraphConditionalHandle`, and its argument
/// is a reference to a condition. One thread of the kernel calls
/// `cudaGraphSetConditional(handle, value)`, which needs no device runtime. A launch that takes a
/// condition can only be a node of that condition's graph, at any depth.
/// [`Graph::add_while`](crate::Graph::add_while) has an example.
#[derive(Clone, PartialEq, Eq)]
pub struct Condition {
    pub(crate) id: ConditionId,
    pub(crate) raw: CUgraphConditionalHandle,
}

impl Condition {
    /// Stands for a condition of whichever graph is built from `description`.
    pub(crate) fn placeholder(description: GraphId, index: ConditionIndex) -> Self {
        Self { id: ConditionId { graph: description, index, label: "".into() }, raw: 0 }
    }
}

impl fmt::Debug for Condition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "condition `{}`", self.id.label)
    }
}

/// How a conditional node chooses among its bodies. It prints as `if`, `if/else`, `while` or
/// `switch`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ConditionalKind {
    /// Runs its body if the condition is not zero.
    If,
    /// Runs its first body if the condition is not zero, and else its second.
    IfElse,
    /// Runs its body for as long as the condition is not zero.
    While,
    /// Runs the body with the condition's number, if that is below this count of bodies.
    Switch(usize),
}

impl ConditionalKind {
    pub(crate) fn bodies(self) -> usize {
        match self {
            Self::If | Self::While => 1,
            Self::IfElse => 2,
            Self::Switch(cases) => cases,
        }
    }

    pub(crate) fn as_raw(self) -> RawKind {
        match self {
            Self::If | Self::IfElse => RawKind::CU_GRAPH_COND_TYPE_IF,
            Self::While => RawKind::CU_GRAPH_COND_TYPE_WHILE,
            Self::Switch(_) => RawKind::CU_GRAPH_COND_TYPE_SWITCH,
        }
    }
}

impl fmt::Display for ConditionalKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::If => "if",
            Self::IfElse => "if/else",
            Self::While => "while",
            Self::Switch(_) => "switch",
        })
    }
}
