//! What the body of a conditional node cannot hold. The driver takes all of it, and then fails at
//! instantiation with no reason given.

use cuda_handles::{Error, ErrorKind, Result};

use super::{definition::Definition, node::NodeName, topology::Topology};
use crate::{base::id::Slot, memory::buffer::MemoryKind, op::Action};

/// If no body can hold `action`: what it is, and what to do.
fn forbidden_in_body(action: &Action) -> Option<(String, &'static str)> {
    let remedy = match action {
        Action::Kernel(_) | Action::Fill(_) | Action::Empty | Action::Child => return None,
        Action::Conditional(..) | Action::Body => return None,
        Action::Copy(copy) => {
            let mut kinds = copy.operands.iter().map(|operand| operand.memory);
            let kind = kinds.find(|kind| {
                matches!(kind, MemoryKind::Pageable | MemoryKind::Managed | MemoryKind::Array)
            })?;
            return Some((format!("a copy with {kind}"), "use device or pinned memory"));
        }
        Action::Allocation { .. } | Action::Free { .. } => {
            "allocate before the loop or branch, and free after it"
        }
        _ => "put it where it runs exactly once in each launch",
    };
    Some((action.to_string(), remedy))
}

pub(crate) fn fits_in_body(action: &Action) -> bool {
    forbidden_in_body(action).is_none()
}

/// Refuses `action` within the bodies that `path` names, outermost first, if there are any.
pub(crate) fn check_within(action: &Action, path: impl FnOnce() -> Vec<String>) -> Result<()> {
    let Some((what, remedy)) = forbidden_in_body(action) else { return Ok(()) };
    let path = path();
    if path.is_empty() {
        return Ok(());
    }
    let cause = format!("it is within `{}`, and a body cannot hold {what}", path.join("` > `"));
    Err(Error::new(ErrorKind::Unsupported, cause).advising(remedy))
}

/// Refuses `action` within `parent`, if that is or lies within a body.
pub(crate) fn check_in_body(
    topology: &Topology,
    parent: Option<Slot>,
    action: &Action,
    name: impl Fn(Slot) -> NodeName,
) -> Result<()> {
    if parent.is_none() {
        return Ok(());
    }
    check_within(action, || {
        let bodies = topology.ancestors(parent).filter(|&slot| topology[slot].is_body());
        let mut path =
            Vec::from_iter(bodies.filter_map(|slot| Some(name(slot).label?.to_string())));
        path.reverse();
        path
    })
}

/// The same, for each node of a graph that is to be embedded.
pub(crate) fn check_all_in_body(
    topology: &Topology,
    parent: Option<Slot>,
    child: &Definition,
    name: impl Fn(Slot) -> NodeName,
) -> Result<()> {
    child.topology.iter().try_for_each(|(slot, _)| {
        check_in_body(topology, parent, &child.version(slot).action, &name).map_err(|error| {
            let name = child.name(slot);
            error.reporting(format_args!("take its {name}")).with_label(name.label.as_deref())
        })
    })
}

impl Definition {
    #[inline(never)]
    pub(super) fn check_in_body(&self, parent: Option<Slot>, action: &Action) -> Result<()> {
        check_in_body(&self.topology, parent, action, |slot| self.name(slot))
    }
}
