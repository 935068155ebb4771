//! Changes to one node of an executable.
#![allow(unsafe_code)]

use cuda_handles::{self as handles, Callback, Error, ExecutableEditor, Result, sys};

use super::{Executable, nodes::State, refusal, skeleton::Skeleton};
use crate::{
    base::error::invalid,
    graph::{Definition, Node, RawNode},
    op::{Action, Change, KernelAction, NodeType, Operation, OperationBox, OperationData},
};

/// The graph and the node by which the driver knows one of an executable's nodes.
#[inline(always)]
pub(super) fn source_of<'a>(
    skeleton: &'a Option<Skeleton>,
    node: &'a Node,
) -> (&'a handles::Graph, RawNode) {
    match skeleton {
        Some(skeleton) => (&skeleton.graph, skeleton.node(node.slot)),
        None => (&node.graph.handle, node.raw),
    }
}

/// # Safety
/// The node is a kernel of the executable and still in its graph, and the executable holds what the
/// launch uses.
#[inline(always)]
unsafe fn set_kernel(
    exec: &ExecutableEditor<'_>,
    node: RawNode,
    kernel: &KernelAction,
    explain: impl FnOnce(sys::Error) -> Error,
) -> Result<()> {
    let (driver, context) = (exec.graph().driver(), exec.graph().context());
    // SAFETY: the caller's promise, and both objects are locked.
    unsafe {
        kernel.with_kernel_params(context, |params| {
            driver.cuGraphExecKernelNodeSetParams(exec.as_raw(), node.0, params).map_err(explain)
        })
    }
}

/// `kernel` is what runs `new`, if that is a kernel.
///
/// # Safety
/// `node` is one of the executable's nodes. Before its next launch, the executable holds what `new`
/// uses, and has its effects.
#[inline(always)]
unsafe fn tell_driver(
    (handle, skeleton): (&mut handles::Executable, &Option<Skeleton>),
    node: &Node,
    old: &Action,
    (new, kernel): (&Action, Option<&KernelAction>),
) -> Result<()> {
    let (source, raw) = source_of(skeleton, node);
    handle.edit(source, |exec| {
        node.expect_present()?;
        let (driver, context) = (exec.graph().driver(), exec.graph().context());
        let explain = |error| refusal::of_patch(error, old, new);
        // SAFETY: the caller's promise. The node is one that was instantiated and is still there,
        // and both objects are locked.
        unsafe {
            match kernel {
                Some(kernel) => set_kernel(exec, raw, kernel, explain),
                None => new.with_node_params(context, |params| {
                    driver.cuGraphExecNodeSetParams(exec.as_raw(), raw.0, params).map_err(explain)
                }),
            }
        }
    })
}

impl Executable {
    /// Replaces the whole operation of `node` in later launches. Launches that are queued keep what
    /// they had, and the graph is not affected. What the old operation used can [stay for a
    /// while](Self#what-node-updates-hold).
    ///
    /// `node` is a node of the graph that was instantiated, also after an [`update`](Self::update)
    /// from another graph.
    ///
    /// # Errors
    /// [`UpdateRefused`](crate::ErrorKind::UpdateRefused) for a change that the driver cannot make
    /// in an executable, which then needs a new one. These must stay as they are:
    ///
    /// - The node's type. A fill of 8-byte elements has the type of a kernel, and so has a
    ///   [`Transfer`](crate::Transfer) that is strided, converts, or is between pinned buffers.
    /// - A kernel's size of cluster, and whether it is cooperative. Also its priority, unless the
    ///   executable [ignores priorities](crate::InstantiateOptions::ignore_priorities).
    /// - That a kernel behind a [programmatic edge](crate::EdgeKind) is known to wait.
    /// - The [kind of memory](crate::OperandKind#kinds-of-memory) of a copy's operands, and all of
    ///   a copy node that is pitched, has three dimensions or has an array.
    /// - The rows, the width and the pitch of a fill of several rows, unless that [runs as a
    ///   kernel](crate::Fill).
    #[inline]
    pub fn update_node(&mut self, node: &Node, operation: impl Into<Operation>) -> Result<()> {
        let updated = self.patch(node, operation.into().0);
        updated.map_err(|error| node.name.blame(error, "update", "an executable"))
    }

    /// As [`update_node`](Self::update_node), for the fields that `change` names. The others stay
    /// as this executable has them, whatever the graph says now.
    pub fn change_node(&mut self, node: &Node, change: Change) -> Result<()> {
        (self.nodes.state(node))
            .and_then(|state| change.applied_to(state.current(), self.handle.context()))
            .and_then(|operation| self.patch(node, operation))
            .map_err(|error| node.name.blame(error, "update", "an executable"))
    }

    fn patch(&mut self, node: &Node, mut new: OperationBox) -> Result<()> {
        if self.accumulator.is_due {
            self.accumulator.expect_room(self.handle.context())?;
        }
        if self.inherits_priorities || matches!(new.action, Action::Copy(_) | Action::Fill(_)) {
            new.action.succeed(&self.nodes.state(node)?.current().action, self.handle.context())?;
        }
        self.set_params(node, &new, None).map(|state| state.patch = Some(new))?;
        self.nodes.spans.touch(node.slot.index());
        if self.accumulator.is_due {
            let patches = self.nodes.table.states().filter_map(|(_, state)| state.patch.as_ref());
            self.accumulator
                .prune(self.handle.context(), patches.flat_map(|patch| patch.uses.owners()));
        }
        Ok(())
    }

    /// As [`update_node`](Self::update_node), for a caller that keeps the operation itself, and so
    /// never reads or partly changes the node, and gives each launch its spans. That is not a copy
    /// with a unified operand. `twin` is what [`OperationData::as_twin`] has given for its kernel.
    pub(crate) fn update_node_from(
        &mut self,
        node: &Node,
        new: &Operation,
        twin: Option<&KernelAction>,
    ) -> Result<()> {
        self.set_params(node, &new.0, twin)
            .map(drop)
            .map_err(|error| node.name.blame(error, "update", "an executable"))
    }

    /// For the executable of a bare graph. Gives `node` the version that it has in that graph now,
    /// and lets go of what it has used, as a whole update would.
    pub(crate) fn update_from_graph(&mut self, node: &Node, graph: &Definition) -> Result<()> {
        let new = graph.version(node.slot);
        let mut update = || {
            let state = self.nodes.state(node)?;
            if let Action::Host(_) = new.action {
                return Err(refusal::refuse("it is a host callback of a block"));
            }
            if new.action == state.current().action {
                return Ok(());
            }
            refusal::check_node_change(state, new, &self.options)?;
            // SAFETY: the node takes the version below, and each launch holds those of all nodes.
            unsafe {
                tell_driver(
                    (&mut self.handle, &self.skeleton),
                    node,
                    &state.current().action,
                    (&new.action, new.action.as_kernel()),
                )
            }
        };
        update().map_err(|error| node.name.blame(error, "update", "an executable"))?;
        let context = self.handle.context();
        self.nodes.rebase(context, [(node.slot, new)].into_iter());
        self.holding.as_mut().expect("its graph is bare").gather_anew(context);
        Ok(())
    }

    #[inline(always)]
    fn set_params(
        &mut self,
        node: &Node,
        new: &OperationData,
        twin: Option<&KernelAction>,
    ) -> Result<&mut State> {
        match &new.action {
            Action::Host(callback) => self.set_callback(node, new, callback),
            _ => self.set_params_as_given(node, new, twin),
        }
    }

    /// Gives it a count of its own. The owner of `callback` covers that too.
    #[cold]
    fn set_callback(
        &mut self,
        node: &Node,
        new: &OperationData,
        callback: &Callback,
    ) -> Result<&mut State> {
        let own = OperationData { action: Action::Host(callback.separate()), ..new.clone() };
        self.set_params_as_given(node, &own, None)
    }

    fn set_params_as_given(
        &mut self,
        node: &Node,
        new: &OperationData,
        twin: Option<&KernelAction>,
    ) -> Result<&mut State> {
        let (state, context) = (self.nodes.state(node)?, self.handle.context());
        let old = &state.current().action;
        new.check(context)?;
        let kernel = twin.or(new.action.as_kernel());
        let is_routine = new.can_simply_follow(state.current());
        if !is_routine {
            refusal::check_node_change(state, new, &self.options)?;
            self.nodes.check_place(node.slot, new)?;
        }

        let added = self.accumulator.hold(&self.handle, new.uses.owners());
        // SAFETY: the accumulator holds the owners, and the effects are stored below.
        let updated = unsafe {
            tell_driver((&mut self.handle, &self.skeleton), node, old, (&new.action, kernel))
        };
        updated.inspect_err(|_| self.accumulator.undo(&added))?;
        if is_routine && state.effects.is_none() {
            return Ok(self.nodes.table.at_mut(node.slot));
        }
        Ok(self.nodes.change(node.slot, |state| state.effects = new.effects(&state.base.label)))
    }

    /// Makes later launches skip a kernel, a copy or a fill, or run it again. It keeps its place in
    /// the order, and what it uses. A disabled node stays so through every update.
    pub fn set_enabled(&mut self, node: &Node, is_enabled: bool) -> Result<()> {
        let mut set = || {
            let action = &self.nodes.state(node)?.current().action;
            action.expect_changeable()?;
            let types = [
                NodeType::CU_GRAPH_NODE_TYPE_KERNEL,
                NodeType::CU_GRAPH_NODE_TYPE_MEMCPY,
                NodeType::CU_GRAPH_NODE_TYPE_MEMSET,
            ];
            if !types.contains(&action.node_type()) {
                let cause =
                    format!("it is {action}, and only kernels, copies and fills can be disabled");
                return Err(invalid(cause));
            }
            let (source, raw) = source_of(&self.skeleton, node);
            self.handle.edit(source, |exec| {
                node.expect_present()?;
                let driver = exec.graph().driver();
                // SAFETY: `state` has found the node in this executable, it is still in its graph,
                // and both objects are locked. The executable goes on holding what a disabled node
                // uses.
                Ok(unsafe {
                    driver.cuGraphNodeSetEnabled(exec.as_raw(), raw.0, is_enabled.into())
                }?)
            })?;
            self.nodes.change(node.slot, |state| state.is_enabled = is_enabled);
            Ok(())
        };
        let verb = if is_enabled { "enable" } else { "disable" };
        set().map_err(|error| node.name.blame(error, verb, "an executable"))
    }
}
