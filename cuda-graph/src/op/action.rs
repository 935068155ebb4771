//! The driver parameters that every operation lowers to. Streams, graphs and executables see only
//! these, so each operation and each target is written once.
#![allow(unsafe_code)]

use std::{ffi::c_void, fmt};

use cuda_handles::{
    Callback, Context, Error, ErrorKind, GridWait, Result,
    sys::{CUdeviceptr, CUevent_st, CUgraphNodeType},
};

use super::{
    condition::ConditionalKind,
    copy::CopyAction,
    kernel_action::{Attributes, KernelAction, Priority},
    pattern::FillAction,
};
use crate::base::{error::invalid, grid::Dim3, id::ConditionIndex};

pub(crate) type NodeType = CUgraphNodeType;

/// A pointer that only the driver follows, on whichever thread.
pub(crate) struct Ptr<T>(pub(crate) *mut T);

// SAFETY: it is never followed here.
unsafe impl<T> Send for Ptr<T> {}
// SAFETY: as for `Send`.
unsafe impl<T> Sync for Ptr<T> {}

impl<T> Clone for Ptr<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Ptr<T> {}

impl<T> PartialEq for Ptr<T> {
    fn eq(&self, other: &Self) -> bool {
        self.0 == other.0
    }
}

impl<T> fmt::Debug for Ptr<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// A host function of another library, and its argument.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ForeignHost(
    pub(crate) Option<unsafe extern "C" fn(*mut c_void)>,
    pub(crate) Ptr<c_void>,
);

impl PartialEq for ForeignHost {
    fn eq(&self, other: &Self) -> bool {
        (self.0.map(|f| f as usize), self.1) == (other.0.map(|f| f as usize), other.1)
    }
}

/// Addresses in here are kept valid by the owners of the operation that holds it.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Action {
    Kernel(KernelAction),
    Copy(CopyAction),
    Fill(FillAction),
    Host(Callback),
    Record(Ptr<CUevent_st>),
    Wait(Ptr<CUevent_st>),
    Empty,
    // The rest are only ever nodes.
    Child,
    Conditional(ConditionalKind, ConditionIndex),
    /// Of a conditional node. The driver has a graph for it, and no node.
    Body,
    Allocation {
        address: CUdeviceptr,
        bytes: usize,
    },
    Free {
        address: CUdeviceptr,
    },
    ForeignHost(ForeignHost),
    /// Another library's node of a type that this one does not read.
    Other(NodeType),
}

impl Action {
    #[inline]
    pub(crate) fn node_type(&self) -> NodeType {
        match self {
            Self::Kernel(_)
            | Self::Copy(CopyAction { kernel: Some(_), .. })
            | Self::Fill(FillAction { kernel: Some(_), .. }) => NodeType::CU_GRAPH_NODE_TYPE_KERNEL,
            Self::Copy(_) => NodeType::CU_GRAPH_NODE_TYPE_MEMCPY,
            Self::Fill(_) => NodeType::CU_GRAPH_NODE_TYPE_MEMSET,
            Self::Host(_) | Self::ForeignHost(_) => NodeType::CU_GRAPH_NODE_TYPE_HOST,
            Self::Record(_) => NodeType::CU_GRAPH_NODE_TYPE_EVENT_RECORD,
            Self::Wait(_) => NodeType::CU_GRAPH_NODE_TYPE_WAIT_EVENT,
            Self::Empty => NodeType::CU_GRAPH_NODE_TYPE_EMPTY,
            Self::Child => NodeType::CU_GRAPH_NODE_TYPE_GRAPH,
            Self::Conditional(..) | Self::Body => NodeType::CU_GRAPH_NODE_TYPE_CONDITIONAL,
            Self::Allocation { .. } => NodeType::CU_GRAPH_NODE_TYPE_MEM_ALLOC,
            Self::Free { .. } => NodeType::CU_GRAPH_NODE_TYPE_MEM_FREE,
            Self::Other(node_type) => *node_type,
        }
    }

    /// Unless it stands in for one of the driver's copies or fills.
    #[inline]
    pub(crate) fn as_kernel(&self) -> Option<&KernelAction> {
        if let Self::Kernel(kernel) = self { Some(kernel) } else { None }
    }

    /// A kernel of the program's or of another library's, for which someone has vouched.
    #[inline]
    pub(crate) fn is_users_kernel(&self) -> bool {
        self.as_kernel().is_some_and(|kernel| !kernel.is_builtin)
    }

    /// Whether it is a copy or a fill that passes over bytes of its destination.
    #[inline]
    pub(crate) fn leaves_gaps(&self) -> bool {
        match self {
            Self::Kernel(kernel) => kernel.leaves_gaps,
            Self::Copy(copy) => (copy.pitched.as_ref())
                .is_some_and(|it| it.layers > 1 || it.steps[1].pitch > copy.bytes),
            Self::Fill(fill) => fill.rows > 1 && fill.pitch > fill.bytes,
            _ => false,
        }
    }

    /// Refuses what would start too early behind a new programmatic edge.
    pub(crate) fn expect_able_to_wait(&self) -> Result<()> {
        self.expect_wait(ErrorKind::InvalidArgument)
    }

    /// As that, for the update of a node that has such an edge.
    pub(crate) fn expect_still_able_to_wait(&self) -> Result<()> {
        let is_unchanged = self.as_kernel().is_some_and(|it| it.wait() == GridWait::Inherited);
        if is_unchanged { Ok(()) } else { self.expect_wait(ErrorKind::UpdateRefused) }
    }

    fn expect_wait(&self, kind: ErrorKind) -> Result<()> {
        let error = match self.launch().map(|launch| launch.wait()) {
            Some(GridWait::First | GridWait::Own) => return Ok(()),
            Some(wait) => {
                let cause = format!(
                    "a kernel behind a programmatic edge must be known to wait, and this one {wait}"
                );
                Error::new(kind, cause).advising(
                    "use `EdgeKind::Completion`, or `Kernel::assume_waits` if it does wait",
                )
            }
            None => Error::new(
                kind,
                format!("only a kernel can wait on a programmatic edge, and this is {self}"),
            ),
        };
        Err(error)
    }

    /// The size of its clusters and its other attributes. Only a user's kernel has any.
    #[inline]
    pub(crate) fn attributes(&self) -> (Dim3, Attributes) {
        self.as_kernel()
            .map_or(Self::NO_ATTRIBUTES, |kernel| (kernel.grid.cluster, kernel.attributes))
    }

    pub(crate) const NO_ATTRIBUTES: (Dim3, Attributes) =
        (Dim3::NONE, Attributes { is_cooperative: false, priority: Priority(0) });

    /// For a node that is to be changed or disabled.
    pub(crate) fn expect_changeable(&self) -> Result<()> {
        if matches!(self, Self::Fill(fill) if fill.zeroes_allocation) {
            return Err(invalid("it zeroes an allocation").advising("add a fill behind it"));
        }
        Ok(())
    }

    /// Refuses a change of a node's type, which the driver cannot make anywhere.
    pub(crate) fn expect_type_of(&self, old: &Self) -> Result<()> {
        old.expect_changeable()?;
        if old.node_type() != self.node_type() {
            let cause = format!("it is {old} and cannot become {self}");
            return Err(Error::new(ErrorKind::UpdateRefused, cause).advising("build a new graph"));
        }
        Ok(())
    }

    /// Prepares this to replace `old` in a node.
    pub(crate) fn succeed(&mut self, old: &Self, context: &Context) -> Result<()> {
        match (self, old) {
            (Self::Copy(new), Self::Copy(old)) => new.succeed(old, context),
            // One that has inherited already is a changed copy of the old one.
            (Self::Kernel(new), Self::Kernel(old)) if new.inherited != old.inherited => {
                new.inherit(old.inherited);
                Ok(())
            }
            (Self::Fill(new), Self::Fill(old)) => {
                new.succeed(old);
                Ok(())
            }
            _ => Ok(()),
        }
    }
}

impl fmt::Display for Action {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Kernel(kernel) if kernel.is_builtin => "a copy, run as a kernel",
            Self::Kernel(kernel) if kernel.idle.is_some() => "a launch of no blocks",
            Self::Kernel(_) => "a kernel",
            Self::Copy(copy) => return copy.fmt(f),
            Self::Fill(fill) => return fill.fmt(f),
            Self::Host(_) | Self::ForeignHost(_) => "a host callback",
            Self::Record(_) => "an event record",
            Self::Wait(_) => "an event wait",
            Self::Empty => "an empty node",
            Self::Child => "a child graph",
            Self::Conditional(kind, _) => return write!(f, "a conditional node ({kind})"),
            Self::Body => "a body",
            Self::Allocation { .. } => "an allocation",
            Self::Free { .. } => "a free",
            Self::Other(node_type) => {
                return write!(f, "a node of the driver's type {}", node_type.0);
            }
        })
    }
}
