//! The changes that an executable cannot take, and words for them.

use cuda_handles::{
    Error, ErrorKind, Refusal, Result,
    sys::{self, CUresult},
};

use super::{InstantiateOptions, nodes::State};
use crate::{
    base::{grid::Dim3, id::Slot},
    graph::Definition,
    memory::buffer::MemoryKind,
    op::{Action, CopyAction, Operand, OperandKind, OperationData},
};

const REMEDY: &str = "instantiate the graph again";
const PINNED: &str = "to the driver, a new `PinnedBuffer` is another kind of memory than one that was pinned in another way";
const ONE_ROW: &str = "an executable can change only a copy of one row";

#[cold]
pub(super) fn refuse(cause: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::UpdateRefused, cause.to_string()).advising(REMEDY)
}

/// Refuses the changes that the driver would report as made and not make, or make wrongly.
#[inline]
pub(super) fn check_change(old: &Action, new: &Action, options: &InstantiateOptions) -> Result<()> {
    match (old, new) {
        (Action::Copy(old), Action::Copy(new)) if old.kernel.or(new.kernel).is_none() => {
            check_operands(old, new)
        }
        (Action::Conditional(..), Action::Conditional(..)) if old != new => {
            Err(refuse("its kind, its number of bodies or the place of its condition differs"))
        }
        _ if old.attributes() == new.attributes() => Ok(()),
        _ => check_attributes(old, new, options),
    }
}

#[cold]
fn check_attributes(old: &Action, new: &Action, options: &InstantiateOptions) -> Result<()> {
    if old.node_type() != new.node_type() {
        return Ok(());
    }
    let ((old_cluster, old), (cluster, new)) = (old.attributes(), new.attributes());
    let clusters = |size| {
        if size == Dim3::NONE { "no clusters".into() } else { format!("clusters of {size}") }
    };
    Err(refuse(if old_cluster != cluster {
        format!("it had {} and now has {}", clusters(old_cluster), clusters(cluster))
    } else if old.is_cooperative != new.is_cooperative {
        format!("it {} cooperative", if old.is_cooperative { "is no longer" } else { "is now" })
    } else if !options.ignores_priorities {
        format!("its priority was {} and is now {}", old.priority.0, new.priority.0)
    } else {
        return Ok(());
    }))
}

fn operand_change(
    old: &CopyAction,
    new: &CopyAction,
    counts: impl Fn(&Operand, &Operand) -> bool,
) -> Option<String> {
    let mut sides = ["source", "destination"].into_iter().zip(old.operands).zip(new.operands);
    let ((side, old), new) = sides.find(|((_, old), new)| counts(old, new))?;
    let [old, new] = [old, new].map(|operand| format!("{} ({})", operand.memory, operand.kind));
    Some(format!("its {side} was {old} and is now {new}"))
}

/// The driver lets a unified operand move to or from pageable memory, and then has the device reach
/// for host memory that it cannot. Managed memory is treated alike, as nothing says that it
/// differs.
fn check_operands(old: &CopyAction, new: &CopyAction) -> Result<()> {
    let is_apart =
        |operand: &Operand| matches!(operand.memory, MemoryKind::Pageable | MemoryKind::Managed);
    let change = operand_change(old, new, |old, new| {
        // The driver refuses this one itself, but compute-sanitizer would report the call.
        let crosses_link = matches!(
            [old.memory, new.memory],
            [MemoryKind::Pool, MemoryKind::Pinned] | [MemoryKind::Pinned, MemoryKind::Pool]
        );
        crosses_link
            || old.kind == OperandKind::Unified
                && old.memory != new.memory
                && (is_apart(old) || is_apart(new))
    });
    change.map_or(Ok(()), |change| Err(refuse(change)))
}

/// As [`check_change`], for the update of one node.
#[inline(never)]
pub(super) fn check_node_change(
    state: &State,
    new: &OperationData,
    options: &InstantiateOptions,
) -> Result<()> {
    let old = &state.current().action;
    new.action.expect_type_of(old)?;
    if let Action::Copy(copy @ CopyAction { pitched: Some(_), .. }) = old {
        let refusal = refuse(format_args!("it is {copy}, and {ONE_ROW}"));
        return Err(refusal.advising("change the graph's node and instantiate the graph again"));
    }
    if new.uses.allocations().any(|id| state.base.uses.allocations().all(|had| had != id)) {
        return Err(refuse("it would use a graph allocation that it was not given in its graph"));
    }
    check_change(old, &new.action, options)
}

/// Names the node at which the driver stopped, and returns it too.
pub(super) fn at_node(refusal: Refusal, graph: &Definition) -> (Error, Option<Slot>) {
    let mut nodes = graph.topology.iter().filter(|(_, entry)| !entry.is_body());
    let Some((slot, _)) = nodes.find(|(_, entry)| entry.raw.0 == refusal.node) else {
        return (refusal.error, None);
    };
    let (name, action) = (graph.name(slot), &graph.version(slot).action);
    let error = refusal.error.explained(format_args!("the driver stopped at {name}, {action}"));
    (error.with_label(name.label.as_deref()), Some(slot))
}

/// What of a change the driver may have refused.
pub(super) fn difference(old: &Action, new: &Action) -> Option<String> {
    let (was, is) = (old.to_string(), new.to_string());
    match (old, new) {
        (Action::Copy(old), Action::Copy(new))
            if old.pitched.is_none() && new.pitched.is_none() && old.kernel == new.kernel =>
        {
            let is_pinned = |operand: &Operand| operand.memory == MemoryKind::Pinned;
            operand_change(old, new, |old, new| (old.kind, old.memory) != (new.kind, new.memory))
                .or_else(|| {
                    (old != new && new.operands.iter().any(is_pinned)).then(|| PINNED.into())
                })
        }
        _ if was != is => Some(format!("it was {was} and is now {is}")),
        (Action::Copy(old), Action::Copy(new)) if old != new => Some(ONE_ROW.into()),
        _ => None,
    }
}

/// Explains a failed update, given how the node was to change, if that is known.
pub(super) fn of_update(error: Error, difference: Option<String>) -> Error {
    if error.kind() != ErrorKind::UpdateRefused {
        return error;
    }
    difference.into_iter().fold(error, Error::explained).advising(REMEDY)
}

/// The operation was checked, so these codes mean that the executable cannot take it.
#[cold]
pub(super) fn of_node_update(mut error: Error, difference: Option<String>) -> Error {
    let codes =
        [CUresult::CUDA_ERROR_INVALID_VALUE, CUresult::CUDA_ERROR_GRAPH_EXEC_UPDATE_FAILURE];
    if error.code().is_some_and(|code| codes.contains(&code)) {
        error = error.classified(ErrorKind::UpdateRefused);
    }
    of_update(error, difference)
}

#[cold]
pub(super) fn of_patch(error: sys::Error, old: &Action, new: &Action) -> Error {
    of_node_update(error.into(), difference(old, new))
}
