//! The errors that several checks give.

use std::fmt::Display;

use cuda_handles::{Error, ErrorKind};

pub(crate) fn invalid(cause: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidArgument, cause)
}

pub(crate) fn overlapping() -> Error {
    invalid("the source and the destination overlap; copy through a third buffer")
}

/// For an operation that a stream was given.
pub(crate) fn outside_its_graph(operand: impl Display) -> Error {
    Error::new(
        ErrorKind::WrongGraph,
        format!("it uses {operand}, which only its graph's nodes can"),
    )
}
