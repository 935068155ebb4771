//! What becomes of a dropped executable.
//!
//! To destroy some with branches, and any with conditional nodes, the driver waits for all running
//! work and stops every thread's launches meanwhile. So such an executable gives up its owners, and
//! waits to be recycled for a graph of its shape. Those that nobody wants are destroyed together,
//! when that costs the least.
#![allow(unsafe_code)]

use std::mem;

use cuda_handles::{
    self as handles, Context, Owner, Remains, Shape, Spare, Teardown, sys::CUgraphNodeType,
};
use rustc_hash::{FxHashMap, FxHashSet};

use super::{
    Executable, InstantiateOptions,
    nodes::Table,
    skeleton::{Skeleton, Unbound},
};
use crate::{
    base::id::Slot,
    graph::{Definition, EdgeKind},
    op::{Action, Field, Pitched},
};

/// With more branches than this, the driver can wait to destroy an executable of any kind.
const MAX_QUICK_BRANCHES: usize = 6;

/// Whether branches can meet again, as they also do at the end of a child graph and at the free of
/// an allocation.
fn can_join(graph: &Definition) -> bool {
    let mut ended = FxHashSet::default();
    !graph.allocations.is_empty()
        || graph.topology.iter().any(|(_, entry)| {
            entry.after.len() > 1
                || entry.before.is_empty() && entry.parent.is_some_and(|child| !ended.insert(child))
        })
}

/// Whether it has one start, and only kernels with no attributes that wait for each other in full.
fn is_plain(graph: &Definition) -> bool {
    let after = || graph.topology.iter().map(|(_, entry)| &entry.after);
    after().filter(|links| links.is_empty()).count() == 1
        && after().flatten().all(|link| link.kind() == EdgeKind::Completion)
        && graph.actions().all(|action| {
            action.node_type() == CUgraphNodeType::CU_GRAPH_NODE_TYPE_KERNEL
                && action.attributes() == Action::NO_ATTRIBUTES
        })
}

/// The driver's rule is not known. These are the shapes for which it has never been seen to wait.
fn has_quick_shape(graph: &Definition) -> bool {
    match graph.branches() {
        1 => true,
        ..=MAX_QUICK_BRANCHES => !can_join(graph) || is_plain(graph),
        _ => false,
    }
}

#[derive(Clone, Copy)]
pub(super) enum Fate {
    Destroyed,
    /// It gives up its owners, and is recycled if it has a skeleton.
    Emptied,
    /// It keeps the owners of its graph, which have this many bytes.
    Kept(usize),
}

impl Fate {
    pub(super) fn of(graph: &Definition, options: &InstantiateOptions) -> Self {
        let is_quick = graph.conditions.is_empty()
            && !options.is_for_device
            && !graph.has_unknown_node()
            && has_quick_shape(graph);
        if is_quick {
            Self::Destroyed
        } else if graph.actions().all(Skeleton::can_copy) {
            Self::Emptied
        } else {
            Self::keeping(graph)
        }
    }

    pub(super) fn keeping(graph: &Definition) -> Self {
        Self::Kept(FxHashMap::from_iter(graph.sizes()).into_values().fold(0, usize::saturating_add))
    }

    pub(super) fn teardown(self) -> Teardown {
        if matches!(self, Self::Destroyed) { Teardown::AtOnce } else { Teardown::WhenIdle }
    }
}

/// Another library's nodes can have attributes that a skeleton lacks, and an update does not bring
/// them. The update of a child node needs the same gaps in both graphs, and a skeleton has none.
pub(super) fn can_be_recycled(table: &Table, options: &InstantiateOptions) -> bool {
    !options.is_for_device
        && table.states().all(|(_, state)| {
            state.is_enabled
                && state.current().uses.owners_for(Field::Foreign).next().is_none()
                && !(table.topology.has_gaps && matches!(state.current().action, Action::Child))
        })
}

fn describe(action: &Action, shape: &mut Vec<u64>) {
    let (cluster, attributes) = action.attributes();
    shape.extend([action.node_type().0, cluster.x, cluster.y, cluster.z].map(u64::from));
    shape.extend([attributes.is_cooperative.into(), attributes.priority.0].map(u64::from));
    let mut push = |words: &[usize]| shape.extend(words.iter().map(|&word| word as u64));
    match action {
        Action::Copy(copy) if copy.kernel.is_none() => {
            copy.operands.iter().for_each(|side| push(&[side.kind as usize, side.memory as usize]));
            let Pitched { rows, layers, .. } = copy.layout();
            push(&[rows, layers]);
        }
        Action::Fill(fill) if fill.kernel.is_none() && fill.rows > 1 => {
            push(&[fill.rows, fill.bytes, fill.pitch]);
        }
        Action::Conditional(kind, index) => {
            push(&[kind.as_raw().0 as usize, kind.bodies(), index.0])
        }
        _ => {}
    }
}

fn shape(table: &Table, options: &InstantiateOptions) -> Shape {
    let order = table.topology.pairing_order();
    let positions = FxHashMap::<Slot, u64>::from_iter(order.iter().copied().zip(0..));
    let mut shape = vec![options.ignores_priorities.into(), table.conditions.len() as u64];
    for &slot in order {
        let entry = &table.topology[slot];
        shape.push(entry.parent.map_or(u64::MAX, |parent| positions[&parent]));
        shape.push(entry.after.len() as u64);
        shape.extend(
            entry.after.iter().flat_map(|link| [positions[&link.from], link.kind() as u64]),
        );
        let (start, action) = (shape.len(), &table.at(slot).current().action);
        shape.push(0);
        describe(action, &mut shape);
        shape[start] = (shape.len() - start) as u64;
    }
    // The update of a child node pairs its nodes in the order of their adding.
    let mut inner = table.topology.descendants(None);
    inner.retain(|&slot| table.topology[slot].parent.is_some());
    shape.extend(inner.iter().map(|slot| positions[slot]));
    shape.into()
}

/// A spare's skeleton, and the modules and events that its nodes name until its next update.
type Luggage = (Unbound, Vec<Owner>);

/// A dropped executable of the table's shape, with its skeleton and what must be held until it is
/// updated.
///
/// # Safety
/// It is updated as a whole before it is launched.
pub(super) unsafe fn recycle(
    context: &Context,
    table: &Table,
    options: &InstantiateOptions,
) -> Option<(handles::Executable, Skeleton, Vec<Owner>)> {
    // SAFETY: the caller's promise.
    let (handle, spare) = unsafe { handles::Executable::recycle(context, &shape(table, options)) }?;
    let (skeleton, named) = *spare.luggage.downcast::<Luggage>().ok()?;
    Some((handle, skeleton.bind(table), named))
}

impl Executable {
    /// Takes the table and the skeleton.
    pub(super) fn remains(&mut self) -> Remains {
        let (nodes, accumulated) = (self.nodes.table.topology.len(), self.accumulator.bytes());
        match self.fate {
            Fate::Destroyed => Remains { nodes, ..Remains::default() },
            Fate::Kept(bytes) => Remains {
                nodes,
                held_bytes: bytes.saturating_add(accumulated),
                ..Remains::default()
            },
            Fate::Emptied => {
                let (context, table) =
                    (self.handle.context().clone(), mem::take(&mut self.nodes.table));
                let skeleton =
                    self.skeleton.take().filter(|_| can_be_recycled(&table, &self.options));
                let spare = skeleton.map(|skeleton| {
                    let luggage: Luggage = (skeleton.unbind(&table), table.named());
                    Spare { shape: shape(&table, &self.options), luggage: Box::new(luggage) }
                });
                let idle = self.idle.take();
                let blank = move || Ok(Skeleton::of(&context, &table, idle.as_ref())?.graph);
                Remains {
                    nodes,
                    held_bytes: accumulated,
                    blank: Some(Box::new(blank)),
                    spare,
                    named: None,
                }
            }
        }
    }
}
