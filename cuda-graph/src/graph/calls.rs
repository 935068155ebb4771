//! The driver's calls on the nodes of a locked graph.
//!
//! Each function is `unsafe` for one reason: the nodes that it is given must be of that graph. One
//! that takes an action also needs the action's owners to be alive, and attached to the graph
//! before it is launched.
#![allow(unsafe_code)]

use std::ptr;

use cuda_handles::{
    Error, GraphEditor, Result,
    sys::{
        CU_GRAPH_COND_ASSIGN_DEFAULT, CUgraph_st, CUgraphChildGraphNodeOwnership as Ownership,
        CUgraphConditionalHandle, CUgraphEdgeData, CUgraphNode, CUgraphNodeParams,
        CUlaunchAttribute,
    },
};
use smallvec::SmallVec;

use super::topology::{Link, RawNode, Topology, starts_early};
use crate::{
    base::grid::Dim3,
    op::{Action, Attributes, ConditionalKind, Ptr, attribute_values},
};

pub(crate) const COPIED: Ownership = Ownership::CU_GRAPH_CHILD_GRAPH_OWNERSHIP_CLONE;
pub(super) const MOVED: Ownership = Ownership::CU_GRAPH_CHILD_GRAPH_OWNERSHIP_MOVE;

/// A new node's dependencies, as the driver takes them.
#[derive(Default)]
pub(crate) struct Dependencies {
    nodes: SmallVec<[CUgraphNode; 2]>,
    /// Empty if every edge is an ordinary one.
    data: Vec<CUgraphEdgeData>,
}

impl Dependencies {
    #[inline(always)]
    pub(crate) fn of(topology: &Topology, links: &[Link]) -> Self {
        if let [link] = links
            && !starts_early(links)
        {
            let nodes = SmallVec::from_buf_and_len([topology[link.from].raw.0; 2], 1);
            return Self { nodes, data: Vec::new() };
        }
        Self::of_several(topology, links)
    }

    #[inline(never)]
    fn of_several(topology: &Topology, links: &[Link]) -> Self {
        let mut this = Self::default();
        links.iter().for_each(|link| this.nodes.push(topology[link.from].raw.0));
        if starts_early(links) {
            this.data.extend(links.iter().map(|link| link.data()));
        }
        this
    }

    pub(crate) fn on(nodes: impl IntoIterator<Item = RawNode>) -> Self {
        Self { nodes: nodes.into_iter().map(|raw| raw.0).collect(), data: Vec::new() }
    }
}

pub(super) unsafe fn add_params(
    graph: &GraphEditor<'_>,
    after: &Dependencies,
    params: &mut CUgraphNodeParams,
) -> Result<RawNode> {
    let (mut raw, nodes, count) = (ptr::null_mut(), after.nodes.as_ptr(), after.nodes.len());
    let data = if after.data.is_empty() { ptr::null() } else { after.data.as_ptr() };
    // SAFETY: the caller's promise, and both lists have `count` entries.
    unsafe { graph.driver().cuGraphAddNode(&mut raw, graph.as_raw(), nodes, data, count, params) }?;
    Ok(Ptr(raw))
}

/// The node has no attributes yet.
#[inline(always)]
pub(crate) unsafe fn add(
    graph: &GraphEditor<'_>,
    after: &Dependencies,
    action: &Action,
) -> Result<RawNode> {
    let (driver, context, mut raw) = (graph.driver(), graph.context(), ptr::null_mut());
    // SAFETY: the caller's promise, and the list has as many entries as it is said to.
    unsafe {
        match action.as_kernel().filter(|_| after.data.is_empty()) {
            Some(kernel) => kernel.with_kernel_params(context, |params| {
                let (nodes, count) = (after.nodes.as_ptr(), after.nodes.len());
                driver.cuGraphAddKernelNode(&mut raw, graph.as_raw(), nodes, count, params)?;
                Ok(Ptr(raw))
            }),
            None => action.with_node_params(context, |params| add_params(graph, after, params)),
        }
    }
}

fn child_params(child: &GraphEditor<'_>) -> CUgraphNodeParams {
    let mut params = CUgraphNodeParams { type_: Action::Child.node_type(), ..Default::default() };
    params.__bindgen_anon_1.graph.graph = child.as_raw();
    params
}

/// The node gets a copy of `child`, with all that is attached to it. Or it gets `child` itself,
/// which then has no executable, and which the caller disowns.
pub(crate) unsafe fn add_child(
    graph: &GraphEditor<'_>,
    after: &Dependencies,
    child: &GraphEditor<'_>,
    ownership: Ownership,
) -> Result<RawNode> {
    let mut params = child_params(child);
    params.__bindgen_anon_1.graph.ownership = ownership;
    // SAFETY: the caller's promise, and the child is locked.
    graph.context().changing_lineage(|| unsafe { add_params(graph, after, &mut params) })
}

/// `root` is an outermost graph. The handle serves one node, at any depth, and lasts as long.
pub(crate) fn create_condition(
    root: &GraphEditor<'_>,
    initial: u32,
) -> Result<CUgraphConditionalHandle> {
    let (mut raw, context, flags) = (0, root.context().as_raw(), CU_GRAPH_COND_ASSIGN_DEFAULT);
    // SAFETY: the graph is locked, and `raw` is a valid place.
    unsafe {
        root.driver().cuGraphConditionalHandleCreate(
            &mut raw,
            root.as_raw(),
            context,
            initial,
            flags,
        )
    }?;
    Ok(raw)
}

/// Also returns the graphs of the node's bodies. `condition` is of the outermost graph.
pub(crate) unsafe fn add_conditional(
    graph: &GraphEditor<'_>,
    after: &Dependencies,
    kind: ConditionalKind,
    condition: CUgraphConditionalHandle,
) -> Result<(RawNode, Vec<Ptr<CUgraph_st>>)> {
    let mut params = CUgraphNodeParams { type_: Action::Body.node_type(), ..Default::default() };
    // SAFETY: the caller's promise, and the member is all zeros. The driver leaves in it the
    // address of a list with a graph for each body, which lasts as long as the node.
    unsafe {
        let node = &mut params.__bindgen_anon_1.conditional;
        (node.handle, node.ctx) = (condition, graph.context().as_raw());
        (node.type_, node.size) = (kind.as_raw(), kind.bodies() as u32);
        let raw = add_params(graph, after, &mut params)?;
        let bodies = params.__bindgen_anon_1.conditional.phGraph_out;
        Ok((raw, (0..kind.bodies()).map(|index| Ptr(bodies.add(index).read())).collect()))
    }
}

/// This destroys the graph that the node had.
pub(super) unsafe fn set_child(child: &GraphEditor<'_>, node: RawNode) -> Result<()> {
    // SAFETY: the caller's promise, and the child is locked.
    let set = || unsafe { child.driver().cuGraphNodeSetParams(node.0, &mut child_params(child)) };
    Ok(child.context().changing_lineage(set)?)
}

pub(crate) unsafe fn set_params(
    graph: &GraphEditor<'_>,
    node: RawNode,
    action: &Action,
) -> Result<()> {
    // SAFETY: the caller's promise.
    unsafe {
        action.with_node_params(graph.context(), |params| {
            Ok(graph.driver().cuGraphNodeSetParams(node.0, params)?)
        })
    }
}

/// Sets the attributes in which `new` differs from `old`.
#[inline]
pub(crate) unsafe fn set_attributes(
    graph: &GraphEditor<'_>,
    node: RawNode,
    old: (Dim3, Attributes),
    new: (Dim3, Attributes),
) -> Result<()> {
    // SAFETY: the caller's promise.
    if old == new { Ok(()) } else { unsafe { set_each(graph, node, &attribute_values(old, new)) } }
}

#[cold]
unsafe fn set_each(
    graph: &GraphEditor<'_>,
    node: RawNode,
    attributes: &[CUlaunchAttribute],
) -> Result<()> {
    attributes.iter().try_for_each(|attribute| {
        // SAFETY: the caller's promise, and the value is of that attribute.
        unsafe {
            graph.driver().cuGraphKernelNodeSetAttribute(node.0, attribute.id, &attribute.value)
        }
        .map_err(Error::from)
    })
}

pub(super) unsafe fn destroy(graph: &GraphEditor<'_>, node: RawNode) -> Result<()> {
    // SAFETY: the caller's promise.
    Ok(graph.context().changing_lineage(|| unsafe { graph.driver().cuGraphDestroyNode(node.0) })?)
}

pub(crate) unsafe fn add_edge(
    graph: &GraphEditor<'_>,
    [from, to]: [RawNode; 2],
    link: Link,
) -> Result<()> {
    let (driver, data) = (graph.driver(), &link.data());
    // SAFETY: the caller's promise, and each list has one entry.
    Ok(unsafe { driver.cuGraphAddDependencies(graph.as_raw(), &from.0, &to.0, data, 1) }?)
}

pub(super) unsafe fn remove_edge(
    graph: &GraphEditor<'_>,
    [from, to]: [RawNode; 2],
    link: Link,
) -> Result<()> {
    let (driver, data) = (graph.driver(), &link.data());
    // SAFETY: the caller's promise, and each list has one entry.
    Ok(unsafe { driver.cuGraphRemoveDependencies(graph.as_raw(), &from.0, &to.0, data, 1) }?)
}

pub(super) fn node_count(graph: &GraphEditor<'_>) -> Result<usize> {
    let mut count = 0;
    // SAFETY: the graph is locked, and without a list this only counts.
    unsafe { graph.driver().cuGraphGetNodes(graph.as_raw(), ptr::null_mut(), &mut count) }?;
    Ok(count)
}

/// In the order of their adding.
pub(super) fn nodes(graph: &GraphEditor<'_>) -> Result<Vec<RawNode>> {
    let (driver, mut count) = (graph.driver(), node_count(graph)?);
    let mut nodes = vec![ptr::null_mut(); count];
    if count > 0 {
        // SAFETY: the list has `count` places.
        unsafe { driver.cuGraphGetNodes(graph.as_raw(), nodes.as_mut_ptr(), &mut count) }?;
    }
    Ok(nodes.into_iter().take(count).map(Ptr).collect())
}

pub(super) unsafe fn dependencies(
    graph: &GraphEditor<'_>,
    node: RawNode,
) -> Result<Vec<(RawNode, CUgraphEdgeData)>> {
    let (driver, mut count) = (graph.driver(), 0);
    // SAFETY: the caller's promise, and without lists this only counts.
    unsafe {
        driver.cuGraphNodeGetDependencies(node.0, ptr::null_mut(), ptr::null_mut(), &mut count)
    }?;
    let (mut nodes, mut data) = (vec![ptr::null_mut(); count], vec![Default::default(); count]);
    if count > 0 {
        let lists = (nodes.as_mut_ptr(), data.as_mut_ptr());
        // SAFETY: both lists have `count` places.
        unsafe { driver.cuGraphNodeGetDependencies(node.0, lists.0, lists.1, &mut count) }?;
    }
    Ok(nodes.into_iter().map(Ptr).zip(data).take(count).collect())
}

/// `original` is of the graph that `copy` was made from, which is locked too.
pub(super) unsafe fn find_in_copy(copy: &GraphEditor<'_>, original: RawNode) -> Result<RawNode> {
    let mut raw = ptr::null_mut();
    // SAFETY: the caller's promise, and `raw` is a valid place.
    unsafe { copy.driver().cuGraphNodeFindInClone(&mut raw, original.0, copy.as_raw()) }?;
    Ok(Ptr(raw))
}

pub(crate) unsafe fn child_graph(
    graph: &GraphEditor<'_>,
    child: RawNode,
) -> Result<Ptr<CUgraph_st>> {
    let mut raw = ptr::null_mut();
    // SAFETY: the caller's promise, and `raw` is a valid place.
    unsafe { graph.driver().cuGraphChildGraphNodeGetGraph(child.0, &mut raw) }?;
    Ok(Ptr(raw))
}
