//! Conditional nodes by raw calls, for the tests of the driver and the benchmarks' baselines.

use std::ptr;

use cuda_graph::{Result, handles::GraphEditor, sys::*};

/// A handle of `root`, which has the value `initial` at the start of each launch.
pub fn raw_handle(root: &GraphEditor<'_>, initial: u32) -> Result<CUgraphConditionalHandle> {
    let (mut handle, context, flags) = (0, root.context().as_raw(), CU_GRAPH_COND_ASSIGN_DEFAULT);
    // SAFETY: the graph is locked, and the place is valid.
    unsafe {
        root.driver().cuGraphConditionalHandleCreate(
            &mut handle,
            root.as_raw(),
            context,
            initial,
            flags,
        )
    }?;
    Ok(handle)
}

/// Adds a node with one body to `graph`, and returns both.
///
/// # Safety
/// `graph` is `root` or a body within it, and has the nodes in `after`.
pub unsafe fn raw_conditional(
    root: &GraphEditor<'_>,
    (graph, after): (CUgraph, &[CUgraphNode]),
    kind: CUgraphConditionalNodeType,
    handle: CUgraphConditionalHandle,
) -> Result<(CUgraphNode, CUgraph)> {
    let (mut node, type_) = (ptr::null_mut(), CUgraphNodeType::CU_GRAPH_NODE_TYPE_CONDITIONAL);
    let mut params = CUgraphNodeParams { type_, ..Default::default() };
    // SAFETY: the caller's promise. Zeros are a valid value of this member, and the driver puts a list
    // of one body in it.
    unsafe {
        let fields = &mut params.__bindgen_anon_1.conditional;
        (fields.handle, fields.type_, fields.size, fields.ctx) =
            (handle, kind, 1, root.context().as_raw());
        root.driver().cuGraphAddNode(
            &mut node,
            graph,
            after.as_ptr(),
            ptr::null(),
            after.len(),
            &mut params,
        )?;
        Ok((node, *params.__bindgen_anon_1.conditional.phGraph_out))
    }
}
