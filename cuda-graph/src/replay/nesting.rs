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
    /// Adds all the work of `replay` as if it were written here, labels included. The two replays are independent
    /// afterwards.
    ///
    /// Its parameters, inputs and outputs become those of the new replay too, under the same keys, and start with the
    /// values that it has now. If it is included several times, all those share them, so it must not be rebound
    /// in between. If it is not [optimized](crate::ReplayBuilder::optimize), neither is the new one.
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
    /// Adds what a launch would do now, loops and branches included, to the capture that `stream` is part of. That
    /// can be another library's. The captured graph holds all that the work uses, has scratch buffers of its own, and
    /// does not follow later rebinds. A program with loops or branches gets no inferred overlap there, and is
    /// best not given work beside it.
    ///
    /// # Errors
    /// [`InvalidArgument`](ErrorKind::InvalidArgument) if the stream is not being captured.
    /// [`Unsupported`](ErrorKind::Unsupported) if the replay has inputs, outputs, checkpoints, caps, a monitor or a block that
    /// is recorded for each graph, or if it uses pinned memory or a host callback and the capture is another library's. Such a capture
    /// goes on as it was.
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
        // The capture may have branches of its own, and inferred ones beside a conditional node have hung.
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
        // A capture can take no node back, so whatever can be refused is refused in a graph of ours first.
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
