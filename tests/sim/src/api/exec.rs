//! Executables: instantiation, launches and updates.

use std::{mem, ptr, sync::Arc};

use cuda_sys::{CUgraphExecUpdateResult as Update, *};

use super::{Out, record};
use crate::{
    call::Call,
    objects::{Exec, Failure, INVALID_VALUE, Id, Item, Node, Outcome},
    work::Work,
};

pub(crate) fn cuGraphInstantiateWithParams(
    call: &mut Call<'_>,
    out: Out<CUgraphExec>,
    graph: CUgraph,
    params: Option<&mut CUDA_GRAPH_INSTANTIATE_PARAMS>,
) -> Outcome {
    let params = params.filter(|params| params.flags == 0).ok_or(INVALID_VALUE)?;
    let (device, state) = (call.device, call.state());
    let graph = state.graphs.get(graph)?.clone();
    state.retain(&graph.user_objects)?;
    params.result_out = CUgraphInstantiateResult::CUDA_GRAPH_INSTANTIATE_SUCCESS;
    params.hErrNode_out = ptr::null_mut();
    out.set(state.execs.insert(device, Exec { graph, last_launch: None }).handle())
}

pub(crate) fn cuGraphExecDestroy(call: &mut Call<'_>, exec: CUgraphExec) -> Outcome {
    // The driver does not wait for every graph that is no chain, but which ones is not known.
    let nodes = &call.state().execs.get(exec)?.graph.nodes;
    if nodes.iter().enumerate().any(|(index, node)| node.after != index.checked_sub(1).as_slice()) {
        call.wait_for_device(false)?;
    }
    let exec = call.state().execs.remove(exec)?;
    call.release(&exec.graph.user_objects)
}

/// The nodes that nothing depends on.
fn sinks(nodes: &[Node]) -> Vec<usize> {
    let mut is_sink = vec![true; nodes.len()];
    nodes.iter().flat_map(|node| &node.after).for_each(|&position| is_sink[position] = false);
    (0..nodes.len()).filter(|&position| is_sink[position]).collect()
}

/// An order that the edges allow, with the later of two free nodes first, so that a missing edge
/// shows.
fn schedule(nodes: &[Node]) -> Vec<Arc<Work>> {
    let (mut order, mut is_done) = (Vec::new(), vec![false; nodes.len()]);
    let mut stack = sinks(nodes);
    while let Some(position) = stack.pop() {
        let mut unmet = nodes[position].after.iter().filter(|&&other| !is_done[other]).peekable();
        if unmet.peek().is_some() {
            stack.push(position);
            stack.extend(unmet);
        } else if !mem::replace(&mut is_done[position], true) {
            order.push(nodes[position].work.clone());
        }
    }
    order
}

/// With this many launches that hold user objects unfinished on a stream, the next one blocks.
const MAX_OWNING_LAUNCHES: usize = 28;

pub(crate) fn cuGraphLaunch(call: &mut Call<'_>, handle: CUgraphExec, stream: CUstream) -> Outcome {
    let is_owning = !call.state().execs.get(handle)?.graph.user_objects.is_empty();
    let launches = &mut call.state().streams.get(stream)?.owning_launches;
    if is_owning && launches.len() >= MAX_OWNING_LAUNCHES {
        let oldest = launches.pop_front();
        call.wait(oldest.as_slice())?;
    }

    let exec = call.state().execs.get(handle)?;
    let (work, user_objects) = (schedule(&exec.graph.nodes), exec.graph.user_objects.clone());
    let item = Item {
        after: exec.last_launch,
        work,
        user_objects: user_objects.clone(),
        ..Item::default()
    };
    // The item cannot start before this call lets go of the lock.
    let (mark, state) = (call.enqueue(stream, item)?, call.state());
    state.execs.get(handle)?.last_launch = Some(mark);
    state.streams.get(stream)?.owning_launches.extend(is_owning.then_some(mark));
    state.retain(&user_objects)
}

fn check_change(old: &Work, new: &Work) -> Result<(), Update> {
    match (old, new) {
        (Work::Copy { from: a, .. }, Work::Copy { from: b, .. })
        | (Work::Copy { to: a, .. }, Work::Copy { to: b, .. })
            if a.allocation.place != b.allocation.place =>
        {
            Err(Update::CU_GRAPH_EXEC_UPDATE_ERROR_PARAMETERS_CHANGED)
        }
        _ if mem::discriminant(old) == mem::discriminant(new) => Ok(()),
        _ => Err(Update::CU_GRAPH_EXEC_UPDATE_ERROR_NODE_TYPE_CHANGED),
    }
}

pub(crate) unsafe fn cuGraphExecNodeSetParams(
    call: &mut Call<'_>,
    exec: CUgraphExec,
    node: CUgraphNode,
    params: Option<&mut CUgraphNodeParams>,
) -> Outcome {
    // SAFETY: this is the argument of `cuGraphExecNodeSetParams`.
    let work = unsafe { record::node(call, params) }?;
    let state = call.state();
    let position = state.nodes.get(node)?.position;
    let ours = state.execs.get(exec)?.graph.nodes.get_mut(position);
    let ours = ours.filter(|ours| ours.id == Id::from(node)).ok_or(INVALID_VALUE)?;
    check_change(&ours.work, &work).map_err(|_| INVALID_VALUE)?;
    ours.work = Arc::new(work);
    Ok(())
}

/// For each of `ours`, the position of the node of `theirs` that replaces it: sinks are paired in
/// their order, and dependencies in that of their edges.
fn pair(ours: &[Node], theirs: &[Node]) -> Result<Vec<usize>, (Update, Option<Id>)> {
    let topology = |node| (Update::CU_GRAPH_EXEC_UPDATE_ERROR_TOPOLOGY_CHANGED, node);
    let (our_sinks, their_sinks) = (sinks(ours), sinks(theirs));
    if ours.len() != theirs.len() || our_sinks.len() != their_sinks.len() {
        return Err(topology(None));
    }
    let (mut partner, mut is_taken) = (vec![None; ours.len()], vec![false; ours.len()]);
    let mut pending: Vec<_> = our_sinks.into_iter().zip(their_sinks).collect();
    while let Some((our, their)) = pending.pop() {
        let (old, new) = (&ours[our], &theirs[their]);
        match partner[our].replace(their) {
            Some(earlier) if earlier == their => continue,
            None if !mem::replace(&mut is_taken[their], true)
                && old.after.len() == new.after.len() => {}
            _ => return Err(topology(Some(new.id))),
        }
        check_change(&old.work, &new.work).map_err(|result| (result, Some(new.id)))?;
        pending.extend(old.after.iter().copied().zip(new.after.iter().copied()));
    }
    Ok(partner.into_iter().flatten().collect())
}

pub(crate) fn cuGraphExecUpdate(
    call: &mut Call<'_>,
    exec: CUgraphExec,
    graph: CUgraph,
    info: Option<&mut CUgraphExecUpdateResultInfo>,
) -> Outcome {
    let (state, info) = (call.state(), info.ok_or(INVALID_VALUE)?);
    let (ours, theirs) = (&mut state.execs.get(exec)?.graph, state.graphs.get(graph)?);
    *info = CUgraphExecUpdateResultInfo::default();
    let partners = pair(&ours.nodes, &theirs.nodes).map_err(|(result, node)| {
        (info.result, info.errorNode) = (result, node.map_or(ptr::null_mut(), Id::handle));
        Failure::Code(CUresult::CUDA_ERROR_GRAPH_EXEC_UPDATE_FAILURE)
    })?;
    for (node, partner) in ours.nodes.iter_mut().zip(partners) {
        node.work = theirs.nodes[partner].work.clone();
    }
    let new = theirs.user_objects.clone();
    let old = mem::replace(&mut ours.user_objects, new.clone());
    state.retain(&new)?;
    call.release(&old)
}
