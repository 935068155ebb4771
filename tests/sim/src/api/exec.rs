//! Executables: instantiation, launches and destruction.

use std::{mem, ptr, sync::Arc};

use cuda_sys::{CUgraphInstantiate_flags as Flags, *};

use super::{Out, conditional, graph::NOT_SUPPORTED, stream};
use crate::{
    call::Call,
    graph::{Exec, Frozen, Op},
    objects::{Failure, INVALID_VALUE, Item, Outcome},
    schedule::{self, Entry},
    work::Work,
};

pub(crate) fn cuGraphInstantiateWithParams(
    call: &mut Call<'_>,
    out: Out<CUgraphExec>,
    graph: CUgraph,
    params: Option<&mut CUDA_GRAPH_INSTANTIATE_PARAMS>,
) -> Outcome {
    call.change_lineage(graph.into())?;
    let (version, seed) = (call.shared.options.version, call.shared.options.seed);
    let (device, state, params) = (call.device, call.state(), params.ok_or(INVALID_VALUE)?);
    let known = Flags::CUDA_GRAPH_INSTANTIATE_FLAG_USE_NODE_PRIORITY.0
        | Flags::CUDA_GRAPH_INSTANTIATE_FLAG_DEVICE_LAUNCH.0;
    if params.flags & !u64::from(known) != 0 {
        return Err(Failure::Misuse("that flag is not simulated".into()));
    }
    params.result_out = CUgraphInstantiateResult::CUDA_GRAPH_INSTANTIATE_ERROR;
    params.hErrNode_out = ptr::null_mut();
    let source = state.graphs.get(graph)?;
    if source.is_exclusive() && source.exec.is_some_and(|exec| state.execs.get(exec).is_ok()) {
        return Err(NOT_SUPPORTED);
    }
    let exec = Exec {
        graph: state.freeze(graph.into())?,
        source: graph.into(),
        flags: params.flags,
        last_launch: None,
        rng: fastrand::Rng::with_seed(seed),
    };
    conditional::check(&exec.graph, version, params)?;
    if exec.has(Flags::CUDA_GRAPH_INSTANTIATE_FLAG_DEVICE_LAUNCH) {
        let is_allowed =
            |op: &Op| matches!(op, Op::Kernel(_) | Op::Copy(..) | Op::Fill(..) | Op::Child(_));
        if let Some(node) = exec.graph.all_nodes().find(|node| !is_allowed(&node.op)) {
            params.result_out =
                CUgraphInstantiateResult::CUDA_GRAPH_INSTANTIATE_NODE_OPERATION_NOT_SUPPORTED;
            params.hErrNode_out = node.id.handle();
        }
        if exec.graph.nodes.is_empty() || !params.hErrNode_out.is_null() {
            return Err(INVALID_VALUE);
        }
    }
    state.retain(&exec.graph.all_user_objects())?;
    params.result_out = CUgraphInstantiateResult::CUDA_GRAPH_INSTANTIATE_SUCCESS;
    let exec = state.execs.insert(device, exec);
    state.graphs.get(graph)?.exec = Some(exec);
    out.set(exec.handle())
}

/// The driver can wait for the device to destroy an executable with more branches than this.
const MAX_QUICK_WIDTH: usize = 6;

/// The most nodes that lie equally deep in `graph`.
fn width(graph: &Frozen) -> usize {
    let (mut left, mut width) = (vec![0; graph.nodes.len()], 0);
    graph.nodes.iter().flat_map(|node| &node.after).for_each(|&(from, _)| left[from] += 1);
    let mut level = graph.sinks();
    while !level.is_empty() {
        width = level.len().max(width);
        let before = level.iter().flat_map(|&node| &graph.nodes[node].after).map(|edge| edge.0);
        level = Vec::from_iter(before.filter(|&from| {
            left[from] -= 1;
            left[from] == 0
        }));
    }
    width
}

/// Whether branches meet again in a graph that has more than kernels, or more than one start. The driver waits
/// to destroy only some of those, by a rule that is not known.
fn has_mixed_join(graph: &Frozen) -> bool {
    let graphs = graph.graphs();
    let joins = graphs.iter().flat_map(|graph| &graph.nodes).any(|node| node.after.len() > 1)
        || graphs[1..].iter().any(|inner| inner.sinks().len() > 1);
    let starts = graph.nodes.iter().filter(|node| node.after.is_empty()).count();
    joins && (starts > 1 || graph.nodes.iter().any(|node| !matches!(node.op, Op::Kernel(_))))
}

pub(crate) fn cuGraphExecDestroy(call: &mut Call<'_>, exec: CUgraphExec) -> Outcome {
    let doomed = call.state().execs.get(exec)?;
    if doomed.has(Flags::CUDA_GRAPH_INSTANTIATE_FLAG_DEVICE_LAUNCH)
        || !doomed.graph.conditions.is_empty()
        || doomed.graph.graphs().into_iter().any(|graph| width(graph) > MAX_QUICK_WIDTH)
        || has_mixed_join(&doomed.graph)
    {
        call.wait_for_device()?;
    }
    let source = call.state().execs.get(exec)?.source;
    call.change_lineage(source)?;
    let exec = call.state().execs.remove(exec)?;
    call.release(&exec.graph.all_user_objects())
}

/// With this many launches that hold user objects unfinished on a stream, the next one blocks.
const MAX_OWNING_LAUNCHES: usize = 28;

pub(crate) fn cuGraphLaunch(call: &mut Call<'_>, handle: CUgraphExec, stream: CUstream) -> Outcome {
    call.state().expect_not_capturing(stream)?;
    let is_owning = !call.state().execs.get(handle)?.graph.all_user_objects().is_empty();
    let launches = &mut call.state().streams.get(stream)?.owning_launches;
    if is_owning && launches.len() >= MAX_OWNING_LAUNCHES {
        let oldest = launches.pop_front();
        call.stall(oldest.as_slice())?;
    }

    let exec = call.state().execs.get(handle)?;
    if conditional::misplaced(&exec.graph).is_some() {
        return Err(Failure::Misuse("an update has given a body what it cannot run".into()));
    }
    if let Some(name) = exec.graph.starting_too_early() {
        let what = format!("a programmatic edge leads to kernel `{name}`, which does not wait");
        return Err(Failure::Misuse(what));
    }
    let (mut entries, dependencies) = schedule::draw(&exec.graph, &mut exec.rng);
    if !exec.graph.conditions.is_empty() {
        entries.insert(0, Entry::Run(Work::Assign(exec.graph.conditions.clone()).into()));
        entries.push(Entry::Run(Work::Assign(Vec::new()).into()));
    }
    let dependencies = Arc::new(dependencies);
    let new_item = || Item { dependencies: Some(dependencies.clone()), ..Item::default() };
    let user_objects = exec.graph.all_user_objects();
    let mut item = Item { after: Vec::from_iter(exec.last_launch.clone()), ..new_item() };
    let blocks =
        entries.iter().any(|it| matches!(it, Entry::Run(step) if step.work.blocks_its_caller()));
    // No item can start before this call lets go of the lock.
    for entry in entries {
        match entry {
            Entry::Run(step) => item.steps.push(step),
            Entry::Record(event) => {
                call.enqueue(stream, mem::replace(&mut item, new_item()))?;
                stream::queue_record(call, event.handle(), stream)?;
            }
            Entry::Wait(event) => {
                call.enqueue(stream, mem::replace(&mut item, new_item()))?;
                stream::queue_wait(call, event.handle(), stream)?;
            }
        }
    }
    let (mark, state) =
        (call.enqueue(stream, Item { user_objects: user_objects.clone(), ..item })?, call.state());
    state.execs.get(handle)?.last_launch = Some(mark.clone());
    state.streams.get(stream)?.owning_launches.extend(is_owning.then(|| mark.clone()));
    state.retain(&user_objects)?;
    // The driver does so about once in 20,000 such launches.
    if is_owning && state.streams.get(stream)?.waiters > 0 {
        return Err(Failure::Code(CUresult::CUDA_ERROR_UNKNOWN));
    }
    if blocks { call.wait(&[mark]) } else { Ok(()) }
}

pub(crate) fn cuGraphUpload(call: &mut Call<'_>, exec: CUgraphExec, stream: CUstream) -> Outcome {
    call.state().expect_not_capturing(stream)?;
    let after = Vec::from_iter(call.state().execs.get(exec)?.last_launch.clone());
    call.enqueue(stream, Item { after, ..Item::default() }).map(drop)
}
