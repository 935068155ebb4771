//! Reads the nodes of a recording, with all that is known of them.
#![allow(unsafe_code)]

use std::sync::Arc;

use cuda_handles::{Context, Function, Result};

use super::{
    NotImported,
    pointees::{Pointees, candidates, is_foreign},
    temporaries::Pointer,
};
use crate::{
    base::id::Slot,
    graph::{Catalogued, Definition, EdgeKind, Graph, Link, RareAttributes},
    op::{Action, KnownKernel, OperationData, Writes},
};

pub(super) struct Captured<'a> {
    /// Its place in the recording.
    pub(super) number: usize,
    /// `None` for the empty node that stands for a recording without any.
    pub(super) slot: Option<Slot>,
    pub(super) data: &'a OperationData,
    /// Each is from an earlier node, whose slot is its number.
    pub(super) after: &'a [Link],
    /// Of a kernel that a catalog knows, with the buffers that were declared for it.
    pub(super) known: Option<(Arc<KnownKernel>, &'a Catalogued)>,
    pub(super) attributes: RareAttributes,
    /// Those into temporaries, once they have been found.
    pub(super) pointers: Vec<Pointer>,
}

impl<'a> Captured<'a> {
    pub(super) fn of(data: &'a OperationData) -> Self {
        let (number, slot, after, known, attributes, pointers) = Default::default();
        Self { number, slot, data, after, known, attributes, pointers }
    }

    /// What it may write, if it is a kernel whose accesses were not declared one by one.
    pub(super) fn writes(&self) -> Option<&Writes> {
        let is_undeclared = self.data.action.as_kernel().is_some() && is_foreign(self.data);
        is_undeclared.then(|| self.known.as_ref().map_or(&Writes::Anything, |it| &it.0.writes))
    }

    pub(super) fn allocates_or_frees(&self) -> bool {
        matches!(self.data.action, Action::Allocation { .. } | Action::Free { .. })
    }

    pub(super) fn name(&self, context: &Context) -> String {
        name_node(context, self.number, self.data)
    }

    /// What runs in the place of its kernel.
    pub(super) fn copy(&self) -> Option<&Function> {
        self.known.as_ref()?.0.copy.as_ref()
    }

    /// Whether it may follow a pointer that no node shows.
    pub(super) fn is_unknown(&self) -> bool {
        matches!(self.writes(), Some(Writes::Anything))
            || matches!(self.data.action, Action::ForeignHost(_))
    }

    /// The node that the library has let it start beside, if there is one.
    pub(super) fn starts_beside(&self) -> Option<usize> {
        self.after.iter().find(|it| it.kind() == EdgeKind::Programmatic).map(|it| it.from.index())
    }
}

/// Such as ``node 3 (kernel `scale`)``. `data` is that of a node of a recording that still exists.
pub(crate) fn name_node(context: &Context, number: usize, data: &OperationData) -> String {
    let kernel = data.action.as_kernel().filter(|_| data.action.is_users_kernel());
    // SAFETY: the node holds its kernel, or its maker has vouched that the kernel outlives it.
    match kernel.and_then(|it| unsafe { it.function.name(context) }.ok()) {
        Some(name) => format!("node {number} (kernel `{}`)", cuda_handles::readable_name(&name)),
        None => format!("node {number} ({})", data.action),
    }
}

/// Whether each node follows just the one before it, as the work of one stream does.
pub(super) fn is_chain(nodes: &[Captured<'_>]) -> bool {
    let follows = |(number, node): (usize, &Captured<'_>)| {
        node.after.iter().map(|link| link.from.index()).eq(number.checked_sub(1))
    };
    nodes.iter().enumerate().all(follows)
}

/// The first node that a program cannot have as its own.
pub(super) fn find_unreadable(
    context: &Context,
    graph: &Definition,
    pointees: &Pointees,
) -> Option<NotImported> {
    let is_elsewhere = |address| {
        pointees
            .around(address)
            .and_then(|it| it.device)
            .is_some_and(|it| it as usize != context.ordinal())
    };
    graph.topology.iter().find_map(|(slot, entry)| {
        let data = graph.version(slot);
        let why = match data.action {
            _ if entry.after.iter().any(|link| link.from > slot) => "follows a later node",
            Action::Free { address } if !graph.allocations.contains(address) => {
                "frees what the block has not allocated"
            }
            Action::Allocation { .. } | Action::Free { .. } => return None,
            Action::Copy(_) | Action::Fill(_)
                if candidates(&data.action).into_iter().any(is_elsewhere) =>
            {
                "uses another device's memory"
            }
            _ if data.action.is_self_contained() => return None,
            _ => "cannot be read in full",
        };
        Some(NotImported::Unreadable(format!("{} {why}", name_node(context, slot.index(), data))))
    })
}

pub(super) fn read(graph: &Graph) -> Result<Vec<Captured<'_>>> {
    let (context, definition) = (graph.handle.context(), &graph.definition);
    let read = |slot: Slot| {
        let data = &**definition.version(slot);
        let mut node = Captured {
            number: slot.index(),
            slot: Some(slot),
            after: &definition.topology[slot].after,
            ..Captured::of(data)
        };
        if let Some(launch) = data.action.as_kernel().filter(|_| is_foreign(data)) {
            node.attributes = graph.rare_attributes(slot)?;
            if let Some(declared) = definition.catalogued.get(&slot) {
                // SAFETY: the node holds its kernel, or its maker has vouched that the kernel
                // outlives it. `context` is that of the capture which it was launched on.
                node.known = Some((unsafe { declared.catalog.find(context, launch) }?, declared));
            }
        }
        Ok(node)
    };
    definition.topology.iter().map(|(slot, _)| read(slot)).collect()
}
