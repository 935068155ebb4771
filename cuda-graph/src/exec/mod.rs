//! Executables.

mod accumulator;
mod effects;
mod refusal;
mod teardown;
mod update;

use std::fmt;

use cuda_handles::{Exec, GraphEditor, Result};

use self::{accumulator::Accumulator, effects::NodeEffects};
use crate::{
    graph::{Graph, GraphId, NodeIndex, pairing_order},
    op::Shape,
    stream::Stream,
};

/// A graph that is ready to launch, from [`Graph::instantiate`].
///
/// It owns what its nodes use, and does not need its graph. Each launch holds all of that in turn,
/// so it can be updated or dropped while launches are in flight. See the
/// [crate's front page](crate) for an example.
pub struct Executable {
    /// Of the nodes as they are now. Before the handle, so that the cleanup thread has the last
    /// reference to any callback.
    effects: NodeEffects,
    accumulator: Accumulator,
    /// The graph that was instantiated, whose nodes index everything here.
    source: GraphId,
    shapes: Vec<Shape>,
    pairing_order: Vec<NodeIndex>,
    handle: Exec,
}

impl Graph {
    /// Makes an executable of the graph as it is now. Executables of one graph share nothing that
    /// can change.
    pub fn instantiate(&self) -> Result<Executable> {
        let records = &self.records;
        let instantiate = |graph: &GraphEditor<'_>| {
            Accumulator::lend(graph, || {
                Exec::instantiate(graph, teardown::plan(self.context(), records))
                    .map_err(|refusal| refusal::at_node(refusal, records).0)
            })
        };
        let (handle, accumulator) = (self.handle.context())
            .reclaiming(|| self.handle.edit(instantiate))
            .map_err(|error| error.attempting("instantiate a graph"))?;
        let effects = records.iter().filter_map(|r| Some((r.name.index, r.effects.clone()?)));
        Ok(Executable {
            effects: NodeEffects::new(effects.collect()),
            accumulator,
            source: self.id,
            shapes: records.iter().map(|record| record.shape).collect(),
            pairing_order: pairing_order(records),
            handle,
        })
    }
}

impl Executable {
    /// Queues a launch, and returns without waiting for it. Launches of one executable never
    /// overlap, even on different streams.
    ///
    /// The driver itself blocks the caller while the stream has too many unfinished launches: 28
    /// with driver 580.
    ///
    /// # Errors
    /// [`Guarded`](crate::ErrorKind::Guarded) if a guard conflicts with what a node does now.
    pub fn launch(&self, stream: &Stream) -> Result<()> {
        let launched = self.handle.launch(stream.handle(), self.effects.all());
        launched.map_err(|error| error.attempting("launch an executable"))
    }

    /// How many buffers, modules, callbacks and other owners node updates have added since the
    /// instantiation or the last [`update`](Self::update).
    pub fn accumulated_owners(&self) -> usize {
        self.accumulator.len()
    }

    /// The memory that those owners keep alive, in bytes. A program that binds ever new buffers
    /// watches this. To let go of the old ones it gives the graph's nodes their current operations
    /// and calls [`update`](Self::update), which overrides every node update.
    pub fn accumulated_bytes(&self) -> usize {
        self.accumulator.bytes()
    }
}

impl fmt::Debug for Executable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Executable({} nodes)", self.shapes.len())
    }
}
