//! The nodes that allocate and free memory in each launch of a graph.
//!
//! Once an allocation has a free node, the driver takes no further copy or fill of it. So the frees
//! that the program does not ask for are added as late as can be: at instantiation, behind all
//! other nodes. Only the driver's graph has those. They cannot upset the pairing of a whole update,
//! because the driver takes none from another graph that uses allocations.
#![allow(unsafe_code)]

use std::sync::atomic::Ordering::Relaxed;

use bytemuck::Pod;
use cuda_handles::{Error, ErrorKind, GraphEditor, Result, sys::CUdeviceptr};
use rustc_hash::FxHashSet;

use super::{
    Graph,
    allocations::Allocation,
    calls::{self, Dependencies},
    definition::{Content, Definition, NodePosition},
    node::Node,
    slot_set::SlotSet,
    topology::{EdgeKind, Link, Links, RawNode},
};
use crate::{
    base::{
        error::invalid,
        id::{AllocationId, Slot},
        sync::lock,
    },
    device::context::Context,
    memory::buffer::{GraphBuffer, GraphMemory},
    op::{Action, Fill, Operation, OperationData, Uses},
};

fn freed() -> Error {
    let cause =
        "it uses an allocation that has been freed, by `free` or by instantiating the graph";
    Error::new(ErrorKind::Removed, cause)
}

impl Definition {
    fn allocation(&self, id: AllocationId) -> Result<&Allocation> {
        let ours = self.allocations.all.get(id.index).filter(|_| id.graph == self.shared.id);
        ours.ok_or_else(|| {
            Error::new(ErrorKind::WrongGraph, "it uses an allocation of another graph")
        })
    }

    /// The `len` bytes at `address`, which another library's node has allocated.
    pub(crate) fn allocated(
        &self,
        context: &Context,
        address: CUdeviceptr,
        len: usize,
    ) -> Result<GraphBuffer<u8>> {
        let index = (self.allocations.position_of(address))
            .ok_or_else(|| invalid("the capture has allocated nothing there"))?;
        let allocation = &self.allocations.all[index];
        let offset = (address - allocation.address) as usize;
        if allocation.is_freed.load(Relaxed) {
            return Err(Error::new(ErrorKind::Removed, "the work has freed it")
                .advising("have the library forget it, and the graph frees it"));
        }
        if len > allocation.bytes - offset {
            let room = allocation.bytes - offset;
            return Err(invalid(format!("it has {room} bytes and the buffer {len}")));
        }
        let id = AllocationId { graph: self.shared.id, index };
        let memory = GraphMemory::new(context.handle(), id, allocation.address);
        Ok(GraphBuffer::of(memory, offset..offset + len, context))
    }

    /// Refuses another library's graph that leaves an allocation behind. That library would go on
    /// using the memory, which each launch frees.
    pub(crate) fn expect_no_escape(&self, remedy: &'static str) -> Result<()> {
        let mut escaped =
            self.allocations.all.iter().filter(|a| !a.is_freed.load(Relaxed) && !a.is_returned);
        let Some(&Allocation { address, bytes, ready, .. }) = escaped.next() else { return Ok(()) };
        let (name, others) = (self.name(ready), escaped.count());
        let others = if others == 0 { String::new() } else { format!(", nor {others} more") };
        let cause = format!(
            "{name} allocates {bytes} bytes at {address:#x}, which exist only during a launch, and the \
             work does not free them{others}"
        );
        Err(Error::new(ErrorKind::Unowned, cause)
            .with_label(name.label.as_deref())
            .advising(remedy))
    }

    fn finished_before(&self, after: &[Link]) -> SlotSet {
        lock(&self.allocations.ancestry).finished(&self.topology, after)
    }

    /// `uses` have been checked. A conditional node counts as the user of all that its bodies use.
    pub(super) fn note_user(&mut self, slot: Slot, uses: &Uses) {
        for id in uses.allocations() {
            self.allocations.all[id.index].users.extend(self.topology.ancestors(Some(slot)).last());
        }
    }

    /// Refuses a node, new or in `slot`, that could run while an allocation that it uses is not
    /// there.
    pub(super) fn check_allocations(
        &self,
        uses: &Uses,
        parent: Option<Slot>,
        after: &[Link],
        slot: Option<Slot>,
    ) -> Result<()> {
        for id in uses.allocations() {
            let Allocation { ready, users, is_freed, .. } = self.allocation(id)?;
            if self.is_in_child(parent) {
                let cause =
                    "it is within a child node, and uses an allocation of the graph around that";
                return Err(Error::new(ErrorKind::WrongGraph, cause));
            }
            let conditional = self.topology.ancestors(parent).last();
            if slot.is_some_and(|slot| users.contains(&conditional.unwrap_or(slot))) {
                continue;
            }
            if is_freed.load(Relaxed) {
                return Err(freed());
            }
            let after = conditional.map_or(after, |slot| &self.topology[slot].after);
            if !self.finished_before(after).contains(*ready) {
                let cause =
                    format!("it uses an allocation and does not follow {}", self.name(*ready));
                return Err(invalid(cause));
            }
        }
        Ok(())
    }

    /// Adds an allocation or a free.
    fn add_memory_node(
        &mut self,
        root: &GraphEditor<'_>,
        place: NodePosition,
        mut action: Action,
    ) -> Result<Slot> {
        self.check_in_body(place.parent, &action)?;
        if place.parent.is_some() {
            let cause = "a child graph can have neither allocations nor frees";
            return Err(Error::new(ErrorKind::Unsupported, cause));
        }
        let after = Dependencies::of(&self.topology, &place.after);
        let (raw, given) = root.context().enter_relaxed(|_| {
            // SAFETY: the dependencies are of this graph, and every member of the union is
            // readable.
            unsafe {
                action.with_node_params(root.context(), |params| {
                    Ok((
                        calls::add_params(root, &after, params)?,
                        params.__bindgen_anon_1.alloc.dptr,
                    ))
                })
            }
        })?;
        if let Action::Allocation { address, .. } = &mut action {
            *address = given;
        }
        let version = OperationData::of(action).into_version();
        let slot = self.commit(raw, place, Content { version: version.clone(), attachment: None });
        self.allocations.note(slot, &version.action);
        Ok(slot)
    }

    fn free(
        &mut self,
        root: &GraphEditor<'_>,
        id: AllocationId,
        mut place: NodePosition,
    ) -> Result<Slot> {
        let Allocation { address, users, is_freed, .. } = self.allocation(id)?;
        if is_freed.load(Relaxed) {
            return Err(freed());
        }
        // It needs an edge from each user that no other of its dependencies waits for in full.
        let (mut finished, mut ends) = (self.finished_before(&place.after), Links::new());
        for user in self.topology.in_order(users.iter().copied()).into_iter().rev() {
            if !finished.contains(user) {
                let link = Link::new(user, EdgeKind::Completion);
                finished = finished.union(&self.finished_before(&[link]));
                ends.push(link);
            }
        }
        place.after.extend(ends.into_iter().rev());
        self.add_memory_node(root, place, Action::Free { address: *address })
    }

    /// Frees what is still allocated.
    pub(super) fn seal(&self, root: &GraphEditor<'_>) -> Result<Option<RawNode>> {
        let mut last = None;
        for allocation in self.allocations.all.iter().filter(|a| !a.is_freed.load(Relaxed)) {
            let free = Action::Free { address: allocation.address };
            let dependencies =
                last.map_or_else(|| self.ends_of_all_work(), |it| Dependencies::on([it]));
            // SAFETY: the dependencies are of this graph.
            let raw = root
                .context()
                .enter_relaxed(|_| unsafe { calls::add(root, &dependencies, &free) })?;
            allocation.is_freed.store(true, Relaxed);
            self.allocations.sealed_at.get_or_init(|| self.topology.next_serial());
            last = Some(raw);
        }
        Ok(last)
    }

    /// The outermost nodes that no other waits for in full.
    fn ends_of_all_work(&self) -> Dependencies {
        let (topology, mut ends) = (&self.topology, self.topology.members(None));
        let links = ends.iter().flat_map(|&slot| &topology[slot].after);
        let full = links.filter(|link| link.kind() == EdgeKind::Completion);
        let awaited: FxHashSet<_> = full.map(|link| link.from).collect();
        ends.retain(|slot| !awaited.contains(slot));
        Dependencies::on(ends.into_iter().map(|slot| topology[slot].raw))
    }

    /// The [branches](super::Topology::branches) of the driver's graph, whose frees run beside
    /// later nodes.
    pub(crate) fn branches(&self) -> usize {
        let sealed_at = self.allocations.sealed_at.get();
        let has_grown = sealed_at.is_some_and(|&at| at != self.topology.next_serial());
        self.topology.branches() + usize::from(has_grown)
    }
}

impl Graph {
    /// Adds the allocation of `len` zeroed elements after the nodes in `after`. Returns the buffer,
    /// and the node that all its users must follow. That node cannot be changed or disabled.
    ///
    /// The memory exists only while the graph runs. Each launch allocates it and frees it again, so
    /// nothing stays in it from one launch to the next, and no launch leaves memory behind. The
    /// free follows every node that uses the buffer: at [`free`](Self::free), or else at the end of
    /// the graph. [`Context::trim`] returns the memory that the driver caches for such allocations.
    ///
    /// ```
    /// # use cuda_graph::*;
    /// # let context = Context::with_driver(cuda_sim::Sim::new()?.driver(), 0)?;
    /// # let stream = Stream::new(&context)?;
    /// let out = DeviceBuffer::from_slice(&context, &[9u32; 2])?;
    /// let mut graph = Graph::new(&context)?;
    /// let (scratch, ready) = graph.allocate::<u32>(2, &[])?;
    /// let fill = graph.add(Fill::new(&scratch.slice(1..)?, 5)?, &[&ready])?;
    /// graph.add(Transfer::new(&scratch, &out)?, &[&fill])?;
    /// graph.instantiate()?.launch(&stream)?;
    /// assert_eq!(out.to_vec()?, [0, 5]);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Limits
    /// - A node can use the buffer only if it follows the returned node, and is not within a child
    ///   node. No node can begin to use it once the graph has been instantiated.
    /// - The driver gives a graph with allocations one executable at a time, whose launches follow
    ///   those of the one before. It takes whole updates from that graph only.
    /// - Such a graph cannot be cloned or embedded. Nothing can be removed from it, and none of its
    ///   child nodes can be given another graph.
    ///
    /// # Errors
    /// [`Unsupported`](ErrorKind::Unsupported) within a child node or a body, and on a device
    /// without memory pools.
    pub fn allocate<T: Pod>(
        &mut self,
        len: usize,
        after: &[&Node],
    ) -> Result<(GraphBuffer<T>, Node)> {
        // SAFETY: every user follows the fill.
        let (buffer, allocation) = unsafe { self.allocate_uninit::<T>(len, after) }?;
        let mut zeroing = Operation::from(Fill::new(&buffer.as_bytes(), 0)?);
        if let Action::Fill(fill) = &mut zeroing.0.action {
            fill.zeroes_allocation = true;
        }
        let zeroed = self.add(zeroing, &[&allocation])?;
        let allocation = &mut self.definition.allocations.all[buffer.memory().id.index];
        (allocation.ready, allocation.users) = (zeroed.slot, FxHashSet::from_iter([zeroed.slot]));
        Ok((buffer, zeroed))
    }

    /// As [`allocate`](Self::allocate), without the fill.
    ///
    /// # Safety
    /// At each launch, each element is written before anything reads it.
    pub unsafe fn allocate_uninit<T: Pod>(
        &mut self,
        len: usize,
        after: &[&Node],
    ) -> Result<(GraphBuffer<T>, Node)> {
        let (context, mut slot) = (self.context().clone(), Slot(0));
        let buffer = GraphBuffer::allocate(&context, len, |bytes| {
            let allocate = |graph: &mut Definition, root: &GraphEditor<'_>| {
                let total = root.context().total_memory();
                if !root.context().has_pools() {
                    let cause = "the device has no memory pools; use a `DeviceBuffer`";
                    return Err(Error::new(ErrorKind::Unsupported, cause));
                }
                if bytes > total {
                    return Err(Error::new(
                        ErrorKind::OutOfMemory,
                        format!("the device has {total} in all"),
                    ));
                }
                let id =
                    AllocationId { graph: graph.shared.id, index: graph.allocations.all.len() };
                let action = Action::Allocation { address: 0, bytes };
                slot = graph.add_memory_node(root, graph.place_after(after)?, action)?;
                Ok(GraphMemory::new(root.context(), id, graph.allocation(id)?.address))
            };
            self.edit(allocate)
                .map_err(|e| e.reporting(format_args!("add an allocation of {bytes} bytes")))
        })?;
        Ok((buffer, self.definition.node(slot)))
    }

    /// Adds the free of the whole allocation that `buffer` is in, after all nodes that use it and
    /// those in `after`. Allocations that follow the returned node can take its memory.
    pub fn free<T: Pod>(&mut self, buffer: &GraphBuffer<T>, after: &[&Node]) -> Result<Node> {
        let freed = self
            .edit(|graph, root| graph.free(root, buffer.memory().id, graph.place_after(after)?));
        freed.map(|slot| self.definition.node(slot)).map_err(|error| error.reporting("add a free"))
    }
}
