//! Making an executable.
#![allow(unsafe_code)]

use std::time::Instant;

use cuda_handles::{
    self as handles, Error, ErrorKind, Launches, Result, recoverably,
    sys::{CUgraphInstantiate_flags as Flags, CUresult},
};

use super::{
    Executable, InstantiateOptions,
    callbacks::OwnCallbacks,
    holding::Holding,
    nodes::Nodes,
    refusal,
    skeleton::Skeleton,
    teardown::{self, Fate},
};
use crate::{
    base::trace,
    device::accumulator::Accumulator,
    graph::{Graph, Turn},
    op::{Action, Priority},
};

/// The driver's executable, with the launches that it must follow.
struct Instance {
    handle: handles::Executable,
    accumulator: Accumulator,
    skeleton: Option<Skeleton>,
    exclusive: Option<Turn>,
    earlier: Launches,
}

impl Graph {
    /// Makes an executable of the graph as it is now. Later changes to the graph do not affect it,
    /// and neither do changes to another executable of the graph.
    ///
    /// A graph with [conditions](Self::condition) or [allocations](Self::allocate) has one
    /// executable at a time. If the one before has just been dropped, this call can wait up to 10 s
    /// for it to be destroyed. It then waits for a cleanup thread that is behind. If the driver is
    /// slow to [destroy](Executable::close) that executable and it cannot be reused, the call also
    /// waits for the work in flight.
    ///
    /// # Errors
    /// If the driver names a node that it cannot take, the error has that node's label and the
    /// reason. [`Unsupported`](ErrorKind::Unsupported) if the graph can have only one executable
    /// and has one.
    pub fn instantiate(&self) -> Result<Executable> {
        self.instantiate_with(InstantiateOptions::new())
    }

    /// As [`instantiate`](Self::instantiate), with options.
    pub fn instantiate_with(&self, options: InstantiateOptions) -> Result<Executable> {
        let start = Instant::now();
        let exec = self.new_executable(&options).map_err(|e| e.reporting("instantiate a graph"))?;
        trace::instantiated(self.label.as_deref(), self.definition.topology.len(), start);
        options.upload.as_ref().map_or(Ok(()), |stream| exec.upload(stream)).map(|()| exec)
    }

    fn new_executable(&self, options: &InstantiateOptions) -> Result<Executable> {
        let (context, graph) = (self.handle.context(), &self.definition);
        // A forked child must not touch the locks.
        context.enter(|_| graph.expect_sound().and_then(|()| graph.expect_complete()))?;
        let (mut nodes, fate) = (Nodes::of(graph), Fate::of(graph, options));
        let callbacks = OwnCallbacks::of(graph);
        let (mut has_priorities, mut inherits_priorities) = (false, false);
        for kernel in graph.actions().filter_map(Action::as_kernel) {
            has_priorities |= kernel.attributes.priority > Priority(0);
            inherits_priorities |= kernel.inherited > Priority(0);
        }
        let flags = options.flags(has_priorities);

        let idle = matches!(fate, Fate::Emptied)
            .then(|| self.context().kernels())
            .transpose()?
            .map(|it| it.fill.clone());
        // Whatever goes wrong with a skeleton, the graph itself works or gives the better error.
        let is_recyclable =
            matches!(fate, Fate::Emptied) && teardown::can_be_recycled(&nodes.table, options);
        let recycled = is_recyclable
            .then(|| recoverably(|| self.by_skeleton(&nodes, &callbacks, options, flags)));
        let Instance { handle, accumulator, skeleton, exclusive, earlier } = recycled
            .and_then(Result::ok)
            .map_or_else(|| self.directly(&callbacks, flags, fate), Ok)?;
        callbacks.commit(&mut nodes, graph.topology.iter().map(|(slot, _)| (slot, slot)));
        let exec = Executable {
            nodes,
            accumulator,
            options: InstantiateOptions { upload: None, ..options.clone() },
            fate,
            skeleton,
            idle,
            inherits_priorities,
            allocates: !graph.allocations.is_empty(),
            holding: graph.is_bare.then(|| Holding::new(graph)),
            exclusive,
            handle,
        };
        let followed = exec.handle.follow(&earlier);
        if let Some(turn) = exec.exclusive.as_ref().filter(|_| followed.is_err()) {
            turn.get_or_init(|| earlier);
        }
        followed.map(|()| exec)
    }

    fn by_skeleton(
        &self,
        nodes: &Nodes,
        callbacks: &OwnCallbacks<'_>,
        options: &InstantiateOptions,
        flags: Flags,
    ) -> Result<Instance> {
        let (context, graph) = (self.handle.context(), &self.definition);
        self.handle.edit(|root| graph.prepare_instance(root))?;
        // SAFETY: this function updates the executable as a whole before it returns it, and drops
        // it unlaunched if that fails.
        let (mut handle, skeleton, _named) =
            match unsafe { teardown::recycle(context, &nodes.table, options) } {
                Some(recycled) => recycled,
                None => {
                    context.keep_pace_with_leftovers()?;
                    let skeleton = Skeleton::of(context, &nodes.table, None)?;
                    let teardown = Fate::Emptied.teardown();
                    let handle = skeleton.graph.edit(|root| {
                        Ok(handles::Executable::instantiate(root, flags, teardown)?)
                    })?;
                    (handle, skeleton, Vec::new())
                }
            };
        let (accumulator, exclusive, earlier) = handle.edit(&self.handle, |exec| {
            let earlier = graph.prepare_instance(exec.graph())?;
            callbacks.offer(exec.graph())?;
            let (updated, accumulator) =
                Accumulator::lend(self.context(), exec.graph(), graph.is_bare, || exec.update())?;
            Ok(updated.map(|()| (accumulator, graph.begin_turn(), earlier))?)
        })?;
        Ok(Instance { handle, accumulator, skeleton: Some(skeleton), exclusive, earlier })
    }

    fn directly(&self, callbacks: &OwnCallbacks<'_>, flags: Flags, fate: Fate) -> Result<Instance> {
        let (context, graph) = (self.handle.context(), &self.definition);
        context.keep_pace_with_executables();
        if !matches!(fate, Fate::Destroyed) {
            context.keep_pace_with_leftovers()?;
        }
        let instantiate = || {
            self.handle.edit(|root| {
                let earlier = graph.prepare_instance(root)?;
                callbacks.offer(root)?;
                let (handle, accumulator) =
                    Accumulator::lend(self.context(), root, graph.is_bare, || {
                        handles::Executable::instantiate(root, flags, fate.teardown())
                    })?;
                let handle = handle.map_err(|refusal| refusal::at_node(refusal, graph).0)?;
                Ok(Instance {
                    handle,
                    accumulator,
                    skeleton: None,
                    exclusive: graph.begin_turn(),
                    earlier,
                })
            })
        };
        // The executable before may have been dropped and not yet destroyed. Another library's
        // nodes of an unknown type can be conditional.
        let is_taken = |error: &Error| {
            error.code() == Some(CUresult::CUDA_ERROR_NOT_SUPPORTED)
                && (graph.is_exclusive() || graph.has_unknown_node())
        };
        let outcome = context.after_releases(is_taken, || context.reclaiming(instantiate));
        outcome.map_err(|error| match is_taken(&error) {
            true => (error.classified(ErrorKind::Unsupported))
                .explained("a graph with allocations or conditions has one executable at a time")
                .advising("drop those that it has, also from before it had either, and let the work in flight end"),
            false => error,
        })
    }
}
