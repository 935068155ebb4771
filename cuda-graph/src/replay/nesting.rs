//! A replay's work as part of other work.

use cuda_handles::{Error, ErrorKind, Result};

use super::{
    Replay,
    assembly::{Assembly, Purpose},
    placing::Prepared,
};
use crate::{
    compile::{Body, Expanded, Work, arrange},
    flow::{Sequence, Start},
    op::{Action, OperationData},
    stream::{Stream, splice},
};

impl Sequence<'_> {
    /// Adds all the work of `replay` as if it were written here, labels included. The two replays
    /// are independent afterwards.
    ///
    /// Its parameters, inputs and outputs become those of the new replay too, under the same keys.
    /// The parameters start with the values that they have now. If it is not
    /// [optimized](crate::ReplayBuilder::optimize), neither is the new replay.
    ///
    /// ```
    /// # use cuda_graph::*;
    /// # let context = Context::with_driver(cuda_sim::Sim::new()?.driver(), 0)?;
    /// # let stream = Stream::new(&context)?;
    /// let [a, b] = [(); 2].map(|()| DeviceBuffer::<u32>::zeroed(&context, 1));
    /// let (a, b, mut plan) = (a?, b?, Replay::builder(&context));
    /// let x = plan.parameter("x", a.clone());
    /// let inner = plan.program(|p| p.add(move |v| Fill::new(v.get(x)?, 7)))?;
    ///
    /// let mut outer = Replay::builder(&context).program(|p| p.include(&inner))?;
    /// outer.rebind().swap(x, &b).apply()?;
    /// outer.launch(&stream)?;
    /// assert_eq!((a.to_vec()?, b.to_vec()?), (vec![0], vec![7]));
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Errors
    /// A replay can be included several times, and all those share its parameters and scratch
    /// buffers. So a further inclusion is refused if the replay has been rebound in between, and
    /// within a [`parallel`](Self::parallel) if it has scratch buffers.
    pub fn include(&mut self, replay: &Replay) -> Result<()> {
        self.include_description(&replay.description, &replay.values)
            .map_err(|error| error.reporting("include a replay"))
    }
}

fn unsupported(cause: &str, remedy: &'static str) -> Error {
    Error::new(ErrorKind::Unsupported, cause).advising(remedy)
}

/// Whether only a launch of this library can keep the host in step with it.
fn needs_guard(work: &Work) -> bool {
    let of = |data: &OperationData| {
        matches!(data.action, Action::Host(_)) || !data.uses.accesses().is_empty()
    };
    work.operations().into_iter().any(of)
}

impl Replay {
    /// Adds what a launch would do now, loops and branches included, to the capture that `stream`
    /// is part of. That capture can be this library's or another's.
    ///
    /// The captured graph holds all that the work uses, has scratch buffers of its own, and does
    /// not follow later rebinds.
    ///
    /// ```
    /// # use cuda_graph::*;
    /// # let context = Context::with_driver(cuda_sim::Sim::new()?.driver(), 0)?;
    /// # let stream = Stream::new(&context)?;
    /// let x = DeviceBuffer::<u32>::zeroed(&context, 2)?;
    /// let replay = Replay::builder(&context).program(|p| p.run(Fill::new(&x, 7)?))?;
    /// let (graph, ()) = Graph::capture(&context, |capture| Ok(replay.capture_into(capture.stream())?))?;
    /// graph.instantiate()?.launch(&stream)?;
    /// assert_eq!(x.to_vec()?, [7, 7]);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// The capture gets the replay's [programmatic edges](crate::ReplayBuilder::optimize), but no
    /// twins and no gates, and the driver does its copies and fills. The device can hang if work
    /// runs beside a conditional node. So in a capture, a program with loops or branches overlaps
    /// only where it has [edges of your own](crate::flow#edges-of-your-own), and you should put no
    /// other work beside it.
    ///
    /// # Errors
    /// The capture goes on as it was after each of these:
    ///
    /// - [`InvalidArgument`](ErrorKind::InvalidArgument) if the stream is not being captured.
    /// - [`Unsupported`](ErrorKind::Unsupported) if the replay has inputs, outputs, checkpoints,
    ///   caps, a monitor, or a block that is [recorded for each
    ///   graph](crate::blocks#blocks-that-are-recorded-for-each-graph).
    /// - `Unsupported` if the capture is another library's and the replay uses pinned memory or a
    ///   host callback, since that library's launches would not guard them.
    pub fn capture_into(&self, stream: &Stream) -> Result<()> {
        self.try_capture_into(stream).map_err(|error| error.reporting("add a replay to a capture"))
    }

    fn try_capture_into(&self, stream: &Stream) -> Result<()> {
        let description = &*self.description;
        description.context.handle().expect_same(stream.handle().context().id(), "the stream")?;
        if !self.rings.is_empty() {
            let cause = "it has inputs, outputs, checkpoints, caps or a monitor, which need a launch of its own";
            return Err(unsupported(cause, "use device buffers, and a loop or a branch"));
        }
        let own = (!description.declared_scratch().is_empty() || self.scratch.placement.bytes > 0)
            .then(|| Prepared::new(description, &self.values, &self.running.work))
            .transpose()?;
        let (program, work) = match &own {
            Some(own) => (&own.ordered.program, &own.work),
            None => (&self.running.ordered.program, &self.running.work),
        };
        // The capture may have branches of its own, and inferred ones beside a conditional node
        // have hung.
        let in_order =
            (!program.conditions.is_empty()).then(|| description.lower(Start::Top)).transpose()?;
        let in_order =
            in_order.map(|it| arrange(it, |node| &work[node.0].accesses, &[], false).0.program);
        let program = in_order.as_ref().unwrap_or(program);
        let blocks = work.iter().filter_map(Work::block);
        if let Some(block) = blocks.clone().find(|it| it.nodes().is_none()) {
            return Err(block
                .refuse(ErrorKind::Unsupported, "allocates or has conditional nodes")
                .advising("record it into that capture itself"));
        }
        // A capture can take no node back, so whatever can be refused is refused in a graph of ours
        // first.
        Assembly::new(description, program, work, Purpose::First(None))?;
        let children = blocks.filter(|it| matches!(it.body, Body::Child(_))).cloned();
        let (blocks, expanded) = (Vec::from_iter(children), Expanded::of(program, work));
        let mut emitter = description.emitter(&expanded, true)?;
        splice(stream.handle(), work.iter().any(needs_guard), |graph, root, after| {
            if !blocks.is_empty() {
                // They have no user objects of their own.
                graph.has_foreign_objects = true;
                root.attach(blocks)?;
            }
            emitter.emit(graph, root, after).map(|()| emitter.emitted.ends)
        })
    }
}
