//! Graph definitions and user objects.

use std::{
    ffi::{c_uint, c_void},
    mem::discriminant,
    sync::Arc,
};

use cuda_sys::*;

use super::{Out, record};
use crate::{
    call::Call,
    objects::{Graph, INVALID_VALUE, Id, Node, NodePlace, Outcome, UserObject},
};

pub(crate) fn cuGraphCreate(call: &mut Call<'_>, out: Out<CUgraph>, _flags: c_uint) -> Outcome {
    let device = call.device;
    out.set(call.state().graphs.insert(device, Graph::default()).handle())
}

pub(crate) fn cuGraphDestroy(call: &mut Call<'_>, graph: CUgraph) -> Outcome {
    let graph = call.state().graphs.remove(graph)?;
    graph.nodes.iter().try_for_each(|node| call.state().nodes.remove(node.id).map(drop))?;
    call.release(&graph.user_objects)
}

pub(crate) unsafe fn cuGraphAddNode(
    call: &mut Call<'_>,
    out: Out<CUgraphNode>,
    graph: CUgraph,
    dependencies: *const CUgraphNode,
    edge_data: *const CUgraphEdgeData,
    count: usize,
    params: Option<&mut CUgraphNodeParams>,
) -> Outcome {
    // SAFETY: these are the arguments of `cuGraphAddNode`.
    let work = Arc::new(unsafe { record::node(call, params) }?);
    let (device, state, graph) = (call.device, call.state(), Id::from(graph));
    let mut after = Vec::new();
    for index in 0..count {
        // SAFETY: the list has `count` entries.
        let place = *state.nodes.get(unsafe { dependencies.add(index).read() })?;
        if place.graph != graph || after.contains(&place.position) || !edge_data.is_null() {
            return Err(INVALID_VALUE);
        }
        after.push(place.position);
    }
    let nodes = &mut state.graphs.get(graph)?.nodes;
    let id = state.nodes.insert(device, NodePlace { graph, position: nodes.len() });
    nodes.push(Node { id, work, after });
    out.set(id.handle())
}

pub(crate) unsafe fn cuGraphNodeSetParams(
    call: &mut Call<'_>,
    node: CUgraphNode,
    params: Option<&mut CUgraphNodeParams>,
) -> Outcome {
    // SAFETY: this is the argument of `cuGraphNodeSetParams`.
    let work = unsafe { record::node(call, params) }?;
    let state = call.state();
    let place = *state.nodes.get(node)?;
    let node = &mut state.graphs.get(place.graph)?.nodes[place.position];
    if discriminant(&*node.work) != discriminant(&work) {
        return Err(INVALID_VALUE);
    }
    node.work = Arc::new(work);
    Ok(())
}

/// The references that `count` stands for.
fn references(object: CUuserObject, count: c_uint) -> Outcome<Vec<Id>> {
    if count == 0 { Err(INVALID_VALUE) } else { Ok(vec![object.into(); count as usize]) }
}

pub(crate) fn cuUserObjectCreate(
    call: &mut Call<'_>,
    out: Out<CUuserObject>,
    data: *mut c_void,
    destructor: CUhostFn,
    count: c_uint,
    flags: c_uint,
) -> Outcome {
    if count == 0 || flags != CUuserObject_flags::CU_USER_OBJECT_NO_DESTRUCTOR_SYNC.0 {
        return Err(INVALID_VALUE);
    }
    let object =
        UserObject { references: count as usize, destructor: record::host(destructor, data)? };
    let device = call.device;
    out.set(call.state().user_objects.insert(device, object).handle())
}

pub(crate) fn cuUserObjectRelease(
    call: &mut Call<'_>,
    object: CUuserObject,
    count: c_uint,
) -> Outcome {
    call.release(&references(object, count)?)
}

pub(crate) fn cuGraphRetainUserObject(
    call: &mut Call<'_>,
    graph: CUgraph,
    object: CUuserObject,
    count: c_uint,
    flags: c_uint,
) -> Outcome {
    let (state, references) = (call.state(), references(object, count)?);
    state.user_objects.get(object)?;
    state.graphs.get(graph)?.user_objects.extend(&references);
    let is_moved = flags & CUuserObjectRetain_flags::CU_GRAPH_USER_OBJECT_MOVE.0 != 0;
    if is_moved { Ok(()) } else { state.retain(&references) }
}

pub(crate) fn cuGraphReleaseUserObject(
    call: &mut Call<'_>,
    graph: CUgraph,
    object: CUuserObject,
    count: c_uint,
) -> Outcome {
    for id in references(object, count)? {
        let held = &mut call.state().graphs.get(graph)?.user_objects;
        held.swap_remove(held.iter().rposition(|&held| held == id).ok_or(INVALID_VALUE)?);
        call.release(&[id])?;
    }
    Ok(())
}
