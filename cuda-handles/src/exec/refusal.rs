//! The driver's reasons for refusing to instantiate a graph, or to update from one.

use std::fmt;

use cuda_sys::{
    CUgraphExecUpdateResult as Update, CUgraphInstantiateResult as Instantiate, CUgraphNode,
};

use crate::base::error::Error;

/// Why the driver did not take a graph, and at which node.
#[derive(Debug)]
#[non_exhaustive]
pub struct Refusal {
    /// The cause.
    pub error: Error,
    /// A node of that graph, or null if the driver named none.
    pub node: CUgraphNode,
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error.fmt(f)
    }
}

impl std::error::Error for Refusal {}

impl From<Refusal> for Error {
    fn from(refusal: Refusal) -> Self {
        refusal.error
    }
}

pub(super) fn instantiation_cause(result: Instantiate) -> Option<&'static str> {
    Some(match result {
        Instantiate::CUDA_GRAPH_INSTANTIATE_INVALID_STRUCTURE => "the graph's structure is invalid",
        Instantiate::CUDA_GRAPH_INSTANTIATE_NODE_OPERATION_NOT_SUPPORTED => {
            "a node's operation is not supported there"
        }
        Instantiate::CUDA_GRAPH_INSTANTIATE_MULTIPLE_CTXS_NOT_SUPPORTED => {
            "the nodes belong to several contexts"
        }
        Instantiate::CUDA_GRAPH_INSTANTIATE_CONDITIONAL_HANDLE_UNUSED => {
            "a conditional handle has no node"
        }
        _ => return None,
    })
}

pub(super) fn update_cause(result: Update) -> Option<&'static str> {
    Some(match result {
        Update::CU_GRAPH_EXEC_UPDATE_ERROR_TOPOLOGY_CHANGED => "the nodes or their edges differ",
        Update::CU_GRAPH_EXEC_UPDATE_ERROR_NODE_TYPE_CHANGED => "a node is of another type",
        Update::CU_GRAPH_EXEC_UPDATE_ERROR_FUNCTION_CHANGED
        | Update::CU_GRAPH_EXEC_UPDATE_ERROR_UNSUPPORTED_FUNCTION_CHANGE => {
            "a node cannot change to that kernel"
        }
        Update::CU_GRAPH_EXEC_UPDATE_ERROR_PARAMETERS_CHANGED => {
            "a node cannot change to those parameters"
        }
        Update::CU_GRAPH_EXEC_UPDATE_ERROR_ATTRIBUTES_CHANGED => "a node's attributes differ",
        Update::CU_GRAPH_EXEC_UPDATE_ERROR_NOT_SUPPORTED => "a node cannot be updated at all",
        _ => return None,
    })
}

impl Refusal {
    pub(super) fn new(error: Error, cause: Option<&str>, node: CUgraphNode) -> Self {
        Self { error: cause.into_iter().fold(error, Error::explained), node }
    }
}
