//! Copies of an executable's nodes, in a graph that holds none of what they use.
//!
//! An executable that is slow to destroy is made from such a skeleton, and then updated from the
//! program's graph. Node updates name the skeleton's nodes, so the executable can go on to serve
//! any graph of its shape. When it is dropped, an update from another skeleton takes its owners
//! out. Updates never wait for the device.
#![allow(unsafe_code)]

use cuda_handles::{
    self as handles, Context, Function, GraphEditor, Owner, Result, sys::CUgraphConditionalHandle,
};
use rustc_hash::FxHashMap;

use super::nodes::Table;
use crate::{
    base::id::Slot,
    graph::{
        EdgeKind, Link, RawNode,
        calls::{self, Dependencies},
    },
    op::{Action, Field, OperationData},
};

type Added = FxHashMap<Slot, RawNode>;

pub(super) struct Skeleton {
    pub(super) graph: handles::Graph,
    /// By the slots of the table that it serves. Bodies have none.
    nodes: Added,
    /// The modules and events that its nodes name.
    _named: Vec<Owner>,
}

/// A skeleton between two tables of one shape. Its nodes are by their positions in the pairing
/// order.
pub(super) struct Unbound(Skeleton);

impl Skeleton {
    /// Whether a table with this node can have one.
    pub(super) fn can_copy(action: &Action) -> bool {
        action.is_self_contained()
            || matches!(action, Action::Child | Action::Conditional(..) | Action::Body)
    }

    /// Of what the nodes do now. `idle` stands in for the kernels of other libraries, whose modules
    /// need only outlive the launches.
    pub(super) fn of(context: &Context, table: &Table, idle: Option<&Function>) -> Result<Self> {
        let (graph, mut nodes) = (handles::Graph::new(context)?, Added::default());
        graph.set_node_count(table.topology.len());
        graph.edit(|root| {
            let conditions = (0..table.conditions.len()).map(|_| calls::create_condition(root, 0));
            add_members(
                root,
                (table, idle),
                None,
                &conditions.collect::<Result<Vec<_>>>()?,
                &mut nodes,
            )
        })?;
        Ok(Self { graph, nodes, _named: table.named() })
    }

    /// The slot is that of a node.
    pub(super) fn node(&self, slot: Slot) -> RawNode {
        self.nodes[&slot]
    }

    fn renumbered(self, numbers: impl Iterator<Item = (Slot, Slot)>) -> Self {
        let nodes = numbers.filter_map(|(old, new)| Some((new, *self.nodes.get(&old)?))).collect();
        Self { nodes, ..self }
    }

    pub(super) fn unbind(self, table: &Table) -> Unbound {
        let slots = table.topology.pairing_order().iter().copied();
        Unbound(self.renumbered(slots.zip((0..).map(Slot))))
    }
}

impl Unbound {
    pub(super) fn bind(self, table: &Table) -> Skeleton {
        let slots = table.topology.pairing_order().iter().copied();
        self.0.renumbered((0..).map(Slot).zip(slots))
    }
}

/// Its recursion is as deep as child nodes and bodies nest.
fn add_members(
    graph: &GraphEditor<'_>,
    (table, idle): (&Table, Option<&Function>),
    parent: Option<Slot>,
    conditions: &[CUgraphConditionalHandle],
    added: &mut Added,
) -> Result<()> {
    let members = table.topology.members(parent);
    let mut unlinked = Vec::new();
    for &slot in &members {
        // Edges that come one by one are each checked against those that the node has.
        let known = |link: &Link| {
            added.get(&link.from).filter(|_| link.kind() == EdgeKind::Completion).copied()
        };
        let known: Option<Vec<_>> = table.topology[slot].after.iter().map(known).collect();
        unlinked.extend(known.is_none().then_some(slot));
        let after = &Dependencies::on(known.unwrap_or_default());
        let OperationData { action, uses, .. } = table.at(slot).current();
        let is_foreign = uses.owners_for(Field::Foreign).next().is_some();
        let stand_in = action.as_kernel().zip(idle.filter(|_| is_foreign));
        let stand_in =
            stand_in.map(|(it, idle)| it.replaced_by(idle)).transpose()?.map(Action::Kernel);
        let action = stand_in.as_ref().unwrap_or(action);
        // SAFETY: the table holds what the action uses, and no launch runs the skeleton's nodes as
        // they are. The conditions are of its outermost graph, and the bodies belong to the new
        // node.
        let raw = unsafe {
            let raw = match *action {
                Action::Child => {
                    let raw = handles::Graph::new(graph.context())?
                        .edit(|empty| calls::add_child(graph, after, empty, calls::COPIED))?;
                    let inner = graph.nested(calls::child_graph(graph, raw)?.0);
                    add_members(&inner, (table, idle), Some(slot), conditions, added)?;
                    raw
                }
                Action::Conditional(kind, index) => {
                    let (raw, bodies) =
                        calls::add_conditional(graph, after, kind, conditions[index.0])?;
                    for (body, slot) in bodies.iter().zip(table.topology.members(Some(slot))) {
                        add_members(
                            &graph.nested(body.0),
                            (table, idle),
                            Some(slot),
                            conditions,
                            added,
                        )?;
                    }
                    raw
                }
                _ => calls::add(graph, after, action)?,
            };
            calls::set_attributes(graph, raw, Action::NO_ATTRIBUTES, action.attributes())?;
            raw
        };
        added.insert(slot, raw);
    }
    for slot in unlinked {
        for &link in &table.topology[slot].after {
            // SAFETY: both nodes were added above.
            unsafe { calls::add_edge(graph, [added[&link.from], added[&slot]], link) }?;
        }
    }
    Ok(())
}
