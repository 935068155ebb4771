//! Finds the pointers to what a block allocates, so that those allocations can be moved.
//!
//! Arguments have no types. So the block is recorded twice, which gives each allocation two
//! addresses, and a pointer is a word that has moved with its allocation.

use std::{collections::BTreeMap, iter};

use cuda_handles::{Context, sys::CUdeviceptr};

use super::{
    NotImported,
    nodes::Captured,
    pointees::{Pointees, candidates, words},
};
use crate::{
    graph::Definition,
    memory::buffer::MemoryKind,
    op::{Action, Field, KernelAction, Operand, Writes},
};

/// A temporary keeps its alignment up to this, since a library may have rounded a pointer into it.
pub(super) const ALIGNMENT: u64 = 1024;

/// What one node has allocated.
#[derive(Clone, Copy)]
pub(super) struct Temporary {
    pub(super) address: CUdeviceptr,
    pub(super) bytes: u64,
    /// In the other recording.
    other_address: CUdeviceptr,
    /// Whether any pointer into it is not to its start.
    has_inner_pointer: bool,
}

#[derive(Clone, Copy)]
pub(super) struct Pointer {
    /// An argument, the source or the destination.
    pub(super) field: Field,
    pub(super) temporary: usize,
    pub(super) offset: u64,
}

/// Where in an action a field has its address, with the kind of memory if it is an operand.
pub(super) fn operand(action: &mut Action, field: Field) -> Option<&mut Operand> {
    match (action, field) {
        (Action::Copy(copy), Field::Source) => Some(&mut copy.operands[0]),
        (Action::Copy(copy), Field::Destination) => Some(&mut copy.operands[1]),
        (Action::Fill(fill), Field::Destination) => Some(&mut fill.to),
        _ => None,
    }
}

/// How a node differs between the two recordings, other than by its pointers to temporaries.
enum Difference {
    Work,
    /// At this offset in its arguments.
    Argument(usize),
}

struct Walk<'a> {
    graph: &'a Definition,
    all: Vec<Temporary>,
    /// By address, the positions of those that have not been freed.
    live: BTreeMap<CUdeviceptr, usize>,
}

impl Walk<'_> {
    /// One just past an allocation's end counts too, unless the next has moved with it.
    fn pointer(&self, field: Field, [ours, theirs]: [u64; 2]) -> Option<Pointer> {
        self.live.range(..=ours).rev().take(2).find_map(|(&start, &temporary)| {
            let (Temporary { bytes, other_address, .. }, offset) =
                (self.all[temporary], ours - start);
            let has_moved = offset <= bytes && theirs == other_address + offset;
            has_moved.then_some(Pointer { field, temporary, offset })
        })
    }

    fn in_arguments(
        &self,
        node: &Captured<'_>,
        [ours, theirs]: [&KernelAction; 2],
    ) -> Result<Vec<Pointer>, Difference> {
        if ours.args.len() != theirs.args.len()
            || *ours != (KernelAction { args: ours.args.clone(), ..*theirs })
        {
            return Err(Difference::Work);
        }
        // Structs have padding, and cuBLAS leaves pointers of earlier calls in its own.
        let must_agree = |at: usize| match node.writes() {
            Some(Writes::Arguments | Writes::Results) => false,
            Some(Writes::Parameters(all)) => {
                all.iter().any(|(place, _)| place.len() <= 8 && place.contains(&at))
            }
            Some(Writes::Anything) | None => true,
        };
        let (mut pointers, mut rest) = (Vec::new(), theirs.args.clone());
        for ((at, word), (_, other)) in iter::zip(words(&ours.args), words(&theirs.args)) {
            let pointer = self.pointer(Field::arg(at), [word, other]).filter(|_| word != other);
            // What points to a temporary that was freed before cannot be in use.
            let is_stale = self.graph.allocations.contains(word) && !self.is_live(word);
            if pointer.is_some() || is_stale {
                rest[at..][..8].copy_from_slice(&word.to_ne_bytes());
            }
            if word == other && self.is_live(word) && must_agree(at) {
                return Err(Difference::Argument(at));
            }
            pointers.extend(pointer);
        }
        match (0..rest.len()).find(|&at| rest[at] != ours.args[at] && must_agree(at)) {
            Some(at) => Err(Difference::Argument(at)),
            None => Ok(pointers),
        }
    }

    fn is_live(&self, address: CUdeviceptr) -> bool {
        let before = self.live.range(..=address).next_back();
        before.is_some_and(|(start, &it)| address - start < self.all[it].bytes)
    }

    fn visit(&mut self, node: &Captured<'_>, other: &Action) -> Result<Vec<Pointer>, Difference> {
        let mut pointers = Vec::new();
        match (&node.data.action, other) {
            (
                &Action::Allocation { address, bytes },
                &Action::Allocation { address: other_address, bytes: other_bytes },
            ) if bytes == other_bytes && address != other_address => {
                self.live.insert(address, self.all.len());
                self.all.push(Temporary {
                    address,
                    bytes: bytes as u64,
                    other_address,
                    has_inner_pointer: false,
                });
            }
            (Action::Free { address }, Action::Free { .. }) => _ = self.live.remove(address),
            (Action::Kernel(ours), Action::Kernel(theirs)) => {
                return self.in_arguments(node, [ours, theirs]);
            }
            (ours @ (Action::Copy(_) | Action::Fill(_)), theirs) => {
                let [mut ours, mut theirs] = [ours.clone(), theirs.clone()];
                for field in [Field::Source, Field::Destination] {
                    if let Some((a, b)) = operand(&mut ours, field).zip(operand(&mut theirs, field))
                        && let Some(pointer) = self.pointer(field, [a.address, b.address])
                    {
                        b.address = a.address;
                        pointers.push(pointer);
                    }
                }
                if ours != theirs {
                    return Err(Difference::Work);
                }
            }
            // Callbacks and events can be made anew for each recording.
            (ours, theirs)
                if ours.is_self_contained() && ours.node_type() == theirs.node_type() => {}
            _ => return Err(Difference::Work),
        }
        Ok(pointers)
    }
}

/// The first unknown node that could find the address of a temporary in memory, where nothing would
/// move it.
pub(super) fn find_hidden(
    context: &Context,
    nodes: &[Captured<'_>],
    pointees: &Pointees,
) -> Option<NotImported> {
    let (mut live, mut has_uploaded) = (BTreeMap::new(), false);
    nodes.iter().find_map(|node| {
        match node.data.action {
            Action::Allocation { address, bytes } => _ = live.insert(address, bytes as u64),
            Action::Free { address } => _ = live.remove(&address),
            Action::Copy(ref copy) => {
                has_uploaded |= matches!(
                    copy.operands[0].memory,
                    MemoryKind::Pinned | MemoryKind::Managed | MemoryKind::Pageable
                );
            }
            _ => {}
        }
        if live.is_empty() || !node.is_unknown() {
            return None;
        }
        let given = candidates(&node.data.action);
        let is_given = |&(&start, &bytes): &(&u64, &u64)| {
            given.iter().any(|it| (start..start + bytes).contains(it))
        };
        let why = if let Some((_, bytes)) = live.iter().find(|it| !is_given(it)) {
            format!(
                "runs while one of {bytes} bytes exists, and has no argument that points into it"
            )
        } else if has_uploaded {
            "follows an upload, which could be a table of pointers".into()
        } else if given.iter().filter_map(|&it| pointees.around(it)).any(|it| it.device.is_none()) {
            "is given memory of the host, which could be a table of pointers".into()
        } else {
            return None;
        };
        Some(NotImported::HiddenPointers(format!("{} {why}", node.name(context))))
    })
}

/// Gives the nodes of `graph` their pointers. `other` is a recording of the same block with the
/// same values.
pub(super) fn find(
    context: &Context,
    [graph, other]: [&Definition; 2],
    nodes: &mut [Captured<'_>],
) -> Result<Vec<Temporary>, NotImported> {
    let (count, other_count) = (nodes.len(), other.topology.len());
    if count != other_count {
        return Err(NotImported::Unsteady(format!(
            "one has {count} nodes and the next {other_count}"
        )));
    }
    let mut walk = Walk { graph, all: Vec::new(), live: BTreeMap::new() };
    for (node, other) in iter::zip(nodes, other.actions()) {
        let name = || node.name(context);
        let pointers = walk.visit(node, other).map_err(|difference| match difference {
            Difference::Work => NotImported::Unsteady(format!("{} does other work", name())),
            Difference::Argument(at) if node.is_unknown() => NotImported::HiddenPointers(format!(
                "byte {at} of the arguments of {} differs between two recordings, and is no plain pointer to one",
                name()
            )),
            Difference::Argument(at) => {
                NotImported::Unsteady(format!("byte {at} of the arguments of {} differs", name()))
            }
        })?;
        pointers.iter().for_each(|it| walk.all[it.temporary].has_inner_pointer |= it.offset > 0);
        node.pointers = pointers;
    }
    Ok(walk.all)
}

/// Temporaries that move as one.
pub(super) struct Groups {
    /// By group. Each is a multiple of the [alignment](ALIGNMENT), and so each place is too.
    pub(super) bytes: Vec<u64>,
    /// By temporary, its group and its offset in that.
    pub(super) members: Vec<(usize, u64)>,
}

impl Groups {
    /// Each by itself, so that no reuse of an address adds an edge.
    pub(super) fn apart(all: &[Temporary]) -> Self {
        let offset = |it: &Temporary| if it.has_inner_pointer { it.address % ALIGNMENT } else { 0 };
        let bytes = all.iter().map(|it| (offset(it) + it.bytes).next_multiple_of(ALIGNMENT));
        Self { bytes: bytes.collect(), members: all.iter().map(offset).enumerate().collect() }
    }

    /// Those that overlap or touch keep their distances. That takes no more memory than the
    /// recording would, and a pointer to the end of one and the start of the next stays both.
    pub(super) fn as_recorded(all: &[Temporary]) -> Self {
        let mut order = Vec::from_iter(0..all.len());
        order.sort_unstable_by_key(|&it| all[it].address);
        let (mut this, mut group) =
            (Self { bytes: Vec::new(), members: vec![(0, 0); all.len()] }, 0..0);
        for index in order {
            let Temporary { address, bytes, .. } = all[index];
            if address > group.end {
                group.start = address - address % ALIGNMENT;
                this.bytes.push(0);
            }
            let last = this.bytes.len() - 1;
            group.end = group.end.max(address + bytes);
            (this.bytes[last], this.members[index]) = (
                (group.end - group.start).next_multiple_of(ALIGNMENT),
                (last, address - group.start),
            );
        }
        this
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn temporary((address, bytes): (u64, u64)) -> Temporary {
        Temporary { address, bytes, other_address: 0, has_inner_pointer: false }
    }

    #[test]
    fn temporaries_that_overlap_or_touch_keep_their_distances() {
        let all = [(4096, 512), (1024, 1024), (1024, 8), (1536, 100), (2048, 8), (2560, 8)];
        let groups = Groups::as_recorded(&all.map(temporary));
        assert_eq!(groups.bytes, [2048, 1024, 1024]);
        assert_eq!(groups.members, [(2, 0), (0, 0), (0, 0), (0, 512), (0, 1024), (1, 512)]);
    }

    #[test]
    fn a_pointer_into_a_temporary_that_moves_by_itself_keeps_its_alignment() {
        let inner = Temporary { has_inner_pointer: true, ..temporary((1536, 1000)) };
        let groups = Groups::apart(&[temporary((1536, 1000)), inner]);
        assert_eq!((groups.bytes, groups.members), (vec![1024, 2048], vec![(0, 0), (1, 512)]));
    }
}
