//! Executables.
#![allow(unsafe_code)]

mod applied;
mod callbacks;
mod effects;
mod holding;
mod instantiate;
mod node_update;
mod nodes;
mod options;
mod raw;
mod refusal;
mod skeleton;
mod spans;
mod teardown;
mod whole_update;

use std::{fmt, slice};

use cuda_handles::{
    self as handles, HostEffects, Launches, Reach, Remains, Result, Spans, recoverably,
};

pub(crate) use self::spans::{SpanCache, SpanVec};
pub use self::{
    applied::{Applied, Reason},
    options::InstantiateOptions,
};
use self::{holding::Holding, nodes::Nodes, skeleton::Skeleton, teardown::Fate};
use crate::{
    device::accumulator::Accumulator,
    graph::{Node, Turn},
    op::NodeParams,
    stream::Stream,
};

/// A graph that is ready to launch, from [`Graph::instantiate`](crate::Graph::instantiate).
///
/// It owns what its nodes use, and does not need its graph. Each launch holds all of that in turn,
/// so you can update or drop an executable while launches are in flight.
///
/// ```
/// # use cuda_graph::*;
/// # let context = Context::with_driver(cuda_sim::Sim::new()?.driver(), 0)?;
/// # let stream = Stream::new(&context)?;
/// let x = DeviceBuffer::<u32>::zeroed(&context, 2)?;
/// let mut graph = Graph::new(&context)?;
/// let fill = graph.add(Fill::new(&x, 1)?, &[])?;
///
/// let mut exec = graph.instantiate()?;
/// exec.launch(&stream)?;
/// exec.update_node(&fill, Fill::new(&x, 2)?)?; // the first launch still fills with 1
/// exec.launch(&stream)?;
/// assert_eq!(x.to_vec()?, [2, 2]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
///
/// # Changing it
/// There are three ways, listed from the cheapest. A [`Replay`](crate::Replay) takes the cheapest
/// that works by itself, and [`update_or_rebuild`](Self::update_or_rebuild) chooses between the
/// last two.
///
/// | Way | Calls | Cost | What the old work used |
/// |---|---|---|---|
/// | patch | [`update_node`](Self::update_node), [`change_node`](Self::change_node), [`update_child`](Self::update_child), [`set_enabled`](Self::set_enabled) | one driver call for each changed node | can stay for a while, as below |
/// | whole update | [`update`](Self::update) | in proportion to all nodes | is released |
/// | rebuild | [`Graph::instantiate`](crate::Graph::instantiate) | in proportion to all nodes, and much higher | goes with the old executable |
///
/// Every change is a transaction. If it fails, the old work still runs, and the error names the
/// node, the cause and the remedy. Launches that are queued always keep what they had.
///
/// # What node updates hold
/// The driver cannot attach an owner to an executable, and launches in flight may still use what a
/// node had before. So a node update appends its owners to a list, the *accumulator*, which every
/// launch holds. An owner that is there already is not added again, and an update that fails adds
/// nothing. [`accumulated_owners`](Self::accumulated_owners) and
/// [`accumulated_bytes`](Self::accumulated_bytes) give the size of the list.
///
/// An entry that no node uses any more can leave the list. The stream of the latest launch then
/// holds it until that launch has ended, and every patch stays in force.
///
/// | When | Which entries leave |
/// |---|---|
/// | The list has doubled and gained 1,024 entries more, or has grown by 256 MiB. | all that the nodes do not use now |
/// | The context's lists have grown by their share of the [budget](crate::Context::set_memory_budget), memory runs out, or [`trim`](crate::Context::trim) is called. | all that the program has dropped |
/// | A whole [`update`](Self::update) starts a new list. | all, after the last launch that had them |
///
/// Once the executable is lent with [`as_raw`](Self::as_raw), only a whole update releases entries.
pub struct Executable {
    /// Before the handle, so that the cleanup thread has the last reference to every owner.
    nodes: Nodes,
    accumulator: Accumulator,
    options: InstantiateOptions,
    fate: Fate,
    /// What it was instantiated from, unless that is the program's graph.
    skeleton: Option<Skeleton>,
    /// If it is to be emptied, the kernel that then takes the place of other libraries'.
    idle: Option<handles::Function>,
    /// Whether a kernel has the priority of the stream that captured it.
    inherits_priorities: bool,
    allocates: bool,
    /// If its graph is bare.
    holding: Option<Holding>,
    /// If its graph allows no other executable meanwhile.
    exclusive: Option<Turn>,
    handle: handles::Executable,
}

impl Executable {
    /// Queues a launch, and returns without waiting for it. Launches of one executable never
    /// overlap, even on different streams.
    ///
    /// If the stream has no [room](Stream::has_room), this first waits for earlier work to end.
    ///
    /// # Errors
    /// [`Guarded`](crate::ErrorKind::Guarded) if a guard conflicts with what a node does now, and
    /// [`Capturing`](crate::ErrorKind::Capturing) on a stream that is being captured. That capture
    /// goes on, so the caller can give it the work in another way.
    #[inline]
    pub fn launch(&self, stream: &Stream) -> Result<()> {
        match self.nodes.spans_if_plain() {
            Some(spans) if !self.allocates => self.launch_plain(stream, spans),
            _ => self.launch_waiting(stream, true).map(drop),
        }
    }

    /// As [`launch`](Self::launch), but gives `false` and queues nothing where that would wait for
    /// room.
    pub fn try_launch(&self, stream: &Stream) -> Result<bool> {
        self.launch_waiting(stream, false)
    }

    /// The usual launch. Its terms are constants here, so the compiler leaves out all that they
    /// rule out.
    #[inline(never)]
    fn launch_plain(&self, stream: &Stream, spans: &Spans) -> Result<()> {
        let reach = Reach { lists: slice::from_ref(spans), loose: &[] };
        recoverably(move || {
            // SAFETY: the nodes have no effects. They are of a graph of ours, whose user objects
            // hold what they use, since no executable of a bare graph leaves the crate.
            unsafe { self.handle.launch_holding(stream.handle(), (&[], reach), (None, true), true) }
                .map(drop)
                .map_err(|error| error.reporting("launch an executable"))
        })
    }

    #[inline(never)]
    fn launch_waiting(&self, stream: &Stream, waits: bool) -> Result<bool> {
        let loose = &mut SpanVec::new();
        let (reach, effects) =
            (Reach { lists: self.nodes.spans(loose), loose }, self.nodes.effects.all());
        recoverably(move || {
            let launched = match self.allocates {
                false => self.launch_with(stream, effects, reach, waits),
                true => self.allocating(&|| self.launch_with(stream, effects, reach, waits)),
            };
            launched.map_err(|error| error.reporting("launch an executable"))
        })
    }

    #[inline(always)]
    fn launch_with(
        &self,
        stream: &Stream,
        effects: &[HostEffects],
        reach: Reach<'_>,
        waits: bool,
    ) -> Result<bool> {
        // SAFETY: these are the nodes' effects, which each change of a node keeps in step. No
        // executable of a bare graph leaves the crate.
        unsafe { self.handle.launch_declared(stream.handle(), effects, reach, waits) }
    }

    /// Makes a launch that allocates.
    #[cold]
    fn allocating(&self, launch: &dyn Fn() -> Result<bool>) -> Result<bool> {
        let context = self.handle.context();
        context.reclaiming(|| context.enter_relaxed(|_| launch()))
    }

    /// Adds the spans of the nodes within a child node.
    pub(crate) fn append_spans_within(&self, child: &Node, spans: &mut SpanVec) {
        let table = &self.nodes.table;
        for slot in table.topology.descendants(Some(child.slot)) {
            table.append_spans(slot.index(), spans);
        }
    }

    pub(crate) fn launches(&self) -> Launches {
        self.handle.launches()
    }

    /// Makes the next launch follow another executable's, on whichever stream.
    pub(crate) fn follow(&self, earlier: &Launches) -> Result<()> {
        self.handle.follow(earlier)
    }

    /// Queues the transfer of the executable to the device, which its first launch would otherwise
    /// have to make.
    pub fn upload(&self, stream: &Stream) -> Result<()> {
        self.handle.upload(stream.handle()).map_err(|error| error.reporting("upload an executable"))
    }

    /// What `node` does in the next launch, whatever its graph says now.
    pub fn params(&self, node: &Node) -> Result<NodeParams> {
        (self.nodes.state(node).and_then(|state| state.current().describe(self.handle.context())))
            .map_err(|error| node.name.blame(error, "read", "an executable"))
    }

    /// Whether `node` runs in the next launch: see [`set_enabled`](Self::set_enabled).
    pub fn is_enabled(&self, node: &Node) -> Result<bool> {
        (self.nodes.state(node).map(|state| state.is_enabled))
            .map_err(|error| node.name.blame(error, "read", "an executable"))
    }

    /// How many buffers, modules, callbacks and other owners it holds for its [node
    /// updates](Self#what-node-updates-hold).
    pub fn accumulated_owners(&self) -> usize {
        self.accumulator.len()
    }

    /// The memory that those owners keep alive, in bytes.
    pub fn accumulated_bytes(&self) -> usize {
        self.accumulator.bytes()
    }

    /// Destroys the executable now, and reports the driver's error. Launches in flight go on, and
    /// what they use is released after them.
    ///
    /// If it has conditional nodes or branches that meet again, or is for device launch, the driver
    /// can wait for all running work and stop other threads' launches meanwhile. A drop never does.
    pub fn close(mut self) -> Result<()> {
        // Its graph goes after it, as in a drop.
        let (handle, _skeleton) = (self.handle.clone(), self.skeleton.take());
        drop(self);
        handle.set_remains(Remains::default());
        handle.close().map(drop).map_err(|error| error.reporting("close an executable"))
    }
}

impl Drop for Executable {
    fn drop(&mut self) {
        if let Some(turn) = &self.exclusive {
            turn.get_or_init(|| self.handle.launches());
        }
        let remains = match self.holding.take() {
            Some(holding) => self.remains_of_bare(holding),
            None => self.remains(),
        };
        self.handle.set_remains(remains);
    }
}

impl fmt::Debug for Executable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Executable({} nodes)", self.nodes.table.topology.len())
    }
}
