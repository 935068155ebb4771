//! Changes to executables.

use std::{collections::HashSet, ffi::c_uint, mem, ptr};

use cuda_sys::{CUgraphExecUpdateResult as Update, *};

use super::record;
use crate::{
    call::Call,
    graph::{Frozen, FrozenNode, Op},
    id::Id,
    memory::Place,
    objects::{Failure, INVALID_VALUE, Outcome},
    work::Work,
};

const UPDATE_FAILURE: Failure = Failure::Code(CUresult::CUDA_ERROR_GRAPH_EXEC_UPDATE_FAILURE);

/// Before this, `cuda.h` says that only a fill of one row can be changed.
const FIRST_TO_UPDATE_ROWS: Version = Version::new(12, 6);

enum Refusal {
    Reported(Update, Option<Id>),
    /// The driver takes it, and the next launch faults the device.
    Unnoticed,
}

const PARAMETERS: Refusal =
    Refusal::Reported(Update::CU_GRAPH_EXEC_UPDATE_ERROR_PARAMETERS_CHANGED, None);

impl Refusal {
    fn into_failure(self, reported: Failure) -> Failure {
        match self {
            Self::Reported(..) => reported,
            Self::Unnoticed => {
                Failure::Misuse("a unified operand moves to or from pageable memory".into())
            }
        }
    }
}

fn is_pitched(copy: &CUDA_MEMCPY3D) -> bool {
    (copy.Height, copy.Depth) != (1, 1)
}

fn geometry(c: &CUDA_MEMCPY3D) -> [[usize; 7]; 3] {
    [
        [
            c.srcHost.addr(),
            c.srcDevice as usize,
            c.srcXInBytes,
            c.srcY,
            c.srcZ,
            c.srcPitch,
            c.srcHeight,
        ],
        [
            c.dstHost.addr(),
            c.dstDevice as usize,
            c.dstXInBytes,
            c.dstY,
            c.dstZ,
            c.dstPitch,
            c.dstHeight,
        ],
        [c.WidthInBytes, c.Height, c.Depth, c.srcArray.addr(), c.dstArray.addr(), 0, 0],
    ]
}

fn check_operand(
    (kind, old): (CUmemorytype, Place),
    (new_kind, new): (CUmemorytype, Place),
) -> Result<(), Refusal> {
    let both_in = |places: &[Place]| places.contains(&old) && places.contains(&new);
    let is_unified = kind == CUmemorytype::CU_MEMORYTYPE_UNIFIED;
    if kind != new_kind {
        Err(PARAMETERS)
    } else if old == new
        || both_in(if is_unified {
            &[Place::Device, Place::Pinned]
        } else {
            &[Place::Pinned, Place::Pageable]
        })
    {
        Ok(())
    } else if is_unified && both_in(&[Place::Device, Place::Pinned, Place::Pageable]) {
        Err(Refusal::Unnoticed)
    } else {
        Err(PARAMETERS)
    }
}

fn check_change(old: &Op, new: &Op, version: Version) -> Result<(), Refusal> {
    match (old, new) {
        (
            Op::Copy(Work::Copy { spans: old_spans, .. }, old),
            Op::Copy(Work::Copy { spans, .. }, new),
        ) => {
            let (old, new) = (&old.0, &new.0);
            if (is_pitched(old) || is_pitched(new)) && geometry(old) != geometry(new) {
                return Err(PARAMETERS);
            }
            let [[a, b], [c, d]] =
                [old_spans, spans].map(|s| s.each_ref().map(|span| span.allocation.place));
            check_operand((old.srcMemoryType, a), (new.srcMemoryType, c))?;
            check_operand((old.dstMemoryType, b), (new.dstMemoryType, d))
        }
        (Op::Fill(_, old), Op::Fill(_, new)) if old.height.max(new.height) > 1 => {
            let shape = |p: &CUDA_MEMSET_NODE_PARAMS| (p.width, p.height, p.pitch, p.elementSize);
            let is_same = (old.dst, old.value) == (new.dst, new.value);
            if shape(old) == shape(new) && (is_same || version >= FIRST_TO_UPDATE_ROWS) {
                Ok(())
            } else {
                Err(PARAMETERS)
            }
        }
        (Op::Conditional(old, old_bodies), Op::Conditional(new, bodies)) => {
            if (old, old_bodies.len()) == (new, bodies.len()) { Ok(()) } else { Err(PARAMETERS) }
        }
        _ if old.node_type() == new.node_type() => Ok(()),
        _ => Err(Refusal::Reported(Update::CU_GRAPH_EXEC_UPDATE_ERROR_NODE_TYPE_CHANGED, None)),
    }
}

/// The executable's node, if `node` is still there and was instantiated.
fn find<'a>(
    call: &'a mut Call<'_>,
    exec: CUgraphExec,
    node: CUgraphNode,
) -> Outcome<&'a mut FrozenNode> {
    let state = call.state();
    state.nodes.get(node)?;
    state.execs.get(exec)?.graph.find(node.into()).ok_or(INVALID_VALUE)
}

pub(crate) unsafe fn cuGraphExecNodeSetParams(
    call: &mut Call<'_>,
    exec: CUgraphExec,
    node: CUgraphNode,
    params: Option<&mut CUgraphNodeParams>,
) -> Outcome {
    // SAFETY: this is the argument of `cuGraphExecNodeSetParams`.
    let op = unsafe { record::node(call, params.ok_or(INVALID_VALUE)?) }?;
    if let Op::Child(child) = op {
        return cuGraphExecChildGraphNodeSetParams(call, exec, node, child.handle());
    }
    let version = call.shared.options.version;
    let ours = find(call, exec, node)?;
    if matches!(&ours.op, Op::Copy(_, copy) if is_pitched(&copy.0))
        || matches!(&ours.op, Op::Fill(_, fill) if fill.height > 1 && version < FIRST_TO_UPDATE_ROWS)
    {
        return Err(INVALID_VALUE);
    }
    check_change(&ours.op, &op, version).map_err(|refusal| refusal.into_failure(INVALID_VALUE))?;
    record::check_node_attributes(&op, ours.attributes).map(|()| ours.op = op)
}

pub(crate) unsafe fn cuGraphExecKernelNodeSetParams(
    call: &mut Call<'_>,
    exec: CUgraphExec,
    node: CUgraphNode,
    params: Option<&CUDA_KERNEL_NODE_PARAMS>,
) -> Outcome {
    // SAFETY: these are the same arguments.
    unsafe { cuGraphExecNodeSetParams(call, exec, node, Some(&mut record::any_node(params)?)) }
}

pub(crate) fn cuGraphNodeSetEnabled(
    call: &mut Call<'_>,
    exec: CUgraphExec,
    node: CUgraphNode,
    is_enabled: c_uint,
) -> Outcome {
    let ours = find(call, exec, node)?;
    let can_be_disabled = matches!(ours.op, Op::Kernel(_) | Op::Copy(..) | Op::Fill(..));
    can_be_disabled.then(|| ours.is_enabled = is_enabled != 0).ok_or(INVALID_VALUE)
}

fn topology(node: Option<Id>) -> Refusal {
    Refusal::Reported(Update::CU_GRAPH_EXEC_UPDATE_ERROR_TOPOLOGY_CHANGED, node)
}

/// For each of our nodes, the position of the one of theirs that replaces it.
type Pairing = fn(&Frozen, &Frozen) -> Result<Vec<usize>, Refusal>;

/// Sinks are paired in their order, and dependencies in that of their edges.
fn pair_by_edges(ours: &Frozen, theirs: &Frozen) -> Result<Vec<usize>, Refusal> {
    let (our_sinks, their_sinks, count) = (ours.sinks(), theirs.sinks(), ours.nodes.len());
    if our_sinks.len() != their_sinks.len() {
        return Err(topology(None));
    }
    let (mut partner, mut is_taken) = (vec![None; count], vec![false; count]);
    let mut pending: Vec<_> = our_sinks.into_iter().zip(their_sinks).collect();
    while let Some((our, their)) = pending.pop() {
        let (old, new) = (&ours.nodes[our].after, &theirs.nodes[their].after);
        let has_same_edges = old.iter().map(|edge| edge.1).eq(new.iter().map(|edge| edge.1));
        match partner[our].replace(their) {
            Some(earlier) if earlier == their => continue,
            None if !mem::replace(&mut is_taken[their], true) && has_same_edges => {}
            _ => return Err(topology(Some(theirs.nodes[their].id))),
        }
        pending.extend(old.iter().zip(new).map(|(old, new)| (old.0, new.0)));
    }
    Ok(partner.into_iter().flatten().collect())
}

/// Nodes that have been removed count too.
fn pair_by_position(ours: &Frozen, theirs: &Frozen) -> Result<Vec<usize>, Refusal> {
    if ours.added != theirs.added {
        return Err(topology(None));
    }
    for (old, new) in ours.nodes.iter().zip(&theirs.nodes) {
        if old.number != new.number
            || HashSet::<&_>::from_iter(&old.after) != HashSet::from_iter(&new.after)
        {
            return Err(topology(Some(new.id)));
        }
    }
    Ok((0..ours.nodes.len()).collect())
}

/// As in the driver, a kernel keeps the size of its clusters.
fn update(
    ours: &mut Frozen,
    theirs: &Frozen,
    pair: Pairing,
    has_priorities: bool,
    version: Version,
) -> Result<(), Refusal> {
    if ours.nodes.len() != theirs.nodes.len() {
        return Err(topology(None));
    }
    let partners = pair(ours, theirs)?;
    for (old, new) in
        ours.nodes.iter_mut().zip(partners.into_iter().map(|position| &theirs.nodes[position]))
    {
        check_change(&old.op, &new.op, version).map_err(|refusal| match refusal {
            Refusal::Reported(result, _) => Refusal::Reported(result, Some(new.id)),
            unnoticed => unnoticed,
        })?;
        let (was, is) = (old.attributes, new.attributes);
        if was.is_cooperative != is.is_cooperative || has_priorities && was.priority != is.priority
        {
            return Err(Refusal::Reported(
                Update::CU_GRAPH_EXEC_UPDATE_ERROR_ATTRIBUTES_CHANGED,
                Some(new.id),
            ));
        }
        if let (Op::Kernel(kernel), [0, 0, 0]) = (&old.op, was.cluster) {
            old.attributes.cluster = kernel.required_cluster;
        }
        old.op = new.op.clone();
        for (old, new) in old.bodies.iter_mut().zip(&new.bodies) {
            update(old, new, pair, has_priorities, version)?;
        }
    }
    ours.conditions.clone_from(&theirs.conditions);
    ours.user_objects.clone_from(&theirs.user_objects);
    Ok(())
}

/// Updates the graph that `select` picks in the executable, wholly or not at all.
fn transact(
    call: &mut Call<'_>,
    exec: CUgraphExec,
    (graph, pair): (CUgraph, Pairing),
    select: impl Fn(&mut Frozen) -> Option<&mut Frozen>,
) -> Outcome<Result<(), Refusal>> {
    let version = call.shared.options.version;
    let state = call.state();
    let (theirs, exec) = (state.freeze(graph.into())?, state.execs.get(exec)?);
    let has_priorities =
        exec.has(CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_USE_NODE_PRIORITY);
    let ours = select(&mut exec.graph).ok_or(INVALID_VALUE)?;
    let mut updated = ours.clone();
    if let Err(refusal) = update(&mut updated, &theirs, pair, has_priorities, version) {
        return Ok(Err(refusal));
    }
    let old = mem::replace(ours, updated).all_user_objects();
    state.retain(&theirs.all_user_objects())?;
    call.release(&old).map(Ok)
}

pub(crate) fn cuGraphExecUpdate(
    call: &mut Call<'_>,
    exec: CUgraphExec,
    graph: CUgraph,
    info: Option<&mut CUgraphExecUpdateResultInfo>,
) -> Outcome {
    let (state, info) = (call.state(), info.ok_or(INVALID_VALUE)?);
    *info = CUgraphExecUpdateResultInfo::default();
    if state.graphs.get(graph)?.has_allocations && state.execs.get(exec)?.source != graph.into() {
        info.result = Update::CU_GRAPH_EXEC_UPDATE_ERROR;
        return Err(UPDATE_FAILURE);
    }
    transact(call, exec, (graph, pair_by_edges), |ours| Some(ours))?.map_err(|refusal| {
        if let Refusal::Reported(result, node) = refusal {
            (info.result, info.errorNode) = (result, node.map_or(ptr::null_mut(), Id::handle));
        }
        refusal.into_failure(UPDATE_FAILURE)
    })
}

pub(crate) fn cuGraphExecChildGraphNodeSetParams(
    call: &mut Call<'_>,
    exec: CUgraphExec,
    node: CUgraphNode,
    child: CUgraph,
) -> Outcome {
    find(call, exec, node)?;
    transact(call, exec, (child, pair_by_position), |ours| {
        ours.find(node.into())?.bodies.first_mut()
    })?
    .map_err(|refusal| refusal.into_failure(UPDATE_FAILURE))
}
