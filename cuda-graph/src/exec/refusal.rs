//! Words for the changes that the driver refuses.

use cuda_handles::{Error, ErrorKind, Refusal, sys::CUresult};

use crate::{graph::Record, op::Shape};

const REMEDY: &str = "instantiate the graph again";

/// Names the node at which the driver stopped, and returns its record too.
pub(super) fn at_node(refusal: Refusal, records: &[Record]) -> (Error, Option<&Record>) {
    let Some(record) = records.iter().find(|record| record.raw.0 == refusal.node) else {
        return (refusal.error, None);
    };
    let error = refusal.error.explained(format_args!("the driver stopped at {}", record.name));
    (error.with_label(record.name.label.as_deref()), Some(record))
}

/// Explains a failed update, given what the node is and was to become, if that is known.
pub(super) fn of_update(error: Error, change: Option<(Shape, Shape)>) -> Error {
    match change {
        _ if error.kind() != ErrorKind::UpdateRefused => error,
        Some((old, new)) if old != new => {
            error.explained(format_args!("it was {old} and is now {new}; {REMEDY}"))
        }
        _ => error.explained(REMEDY),
    }
}

/// The operation was checked, so an "invalid value" means that the executable cannot take it.
#[cold]
pub(super) fn of_node_update(mut error: Error, old: Shape, new: Shape) -> Error {
    if error.code() == Some(CUresult::CUDA_ERROR_INVALID_VALUE) {
        error = error.classified(ErrorKind::UpdateRefused);
    }
    of_update(error, Some((old, new)))
}
