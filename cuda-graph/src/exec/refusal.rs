//! Words for the changes that the driver refuses.

use cuda_handles::{Error, ErrorKind, Refusal};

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
pub(super) fn of_update(mut error: Error, change: Option<(Shape, Shape)>) -> Error {
    if let Some((old, new)) = change.filter(|(old, new)| old != new) {
        error = error.classified(ErrorKind::UpdateRefused);
        if error.kind() == ErrorKind::UpdateRefused {
            error = error.explained(format_args!("it was {old} and is now {new}"));
        }
    }
    if error.kind() == ErrorKind::UpdateRefused { error.explained(REMEDY) } else { error }
}
