//! Making conditions, and the conditional nodes that read them.
#![allow(unsafe_code)]

use std::{ptr, sync::Arc};

use cuda_handles::{Error, ErrorKind, GraphEditor, Result, sys::Version as DriverVersion};
use rustc_hash::FxHashSet;

use super::{
    Graph,
    calls::{self, Dependencies},
    child::{MAX_DEPTH, too_deep},
    conditions::Declared,
    definition::{Content, Definition, NodePosition},
    node::Node,
    topology::{RawNode, Topology},
};
use crate::{
    base::{
        error::invalid,
        id::{ConditionId, ConditionIndex, Slot},
    },
    op::{Action, Condition, ConditionalKind, OperationData, Ptr},
};

pub(crate) const MAX_CASES: usize = 4096;

/// Before this, there is no SWITCH, and an empty body is reported to hang.
pub(crate) const FIRST_WITH_SWITCH: DriverVersion = DriverVersion::new(12, 8);
/// 12.8 and 12.9 have a second body for IF, with reported faults.
const FIRST_WITH_ELSE: DriverVersion = DriverVersion::new(13, 0);

fn body_label(condition: &str, kind: ConditionalKind, index: usize) -> String {
    match (kind, index) {
        (ConditionalKind::While, _) => format!("{condition}/body"),
        (ConditionalKind::Switch(_), _) => format!("{condition}/case {index}"),
        (_, 0) => format!("{condition}/then"),
        _ => format!("{condition}/else"),
    }
}

fn check_kind(kind: ConditionalKind, driver: DriverVersion) -> Result<()> {
    let first = match kind {
        ConditionalKind::If | ConditionalKind::While => return Ok(()),
        ConditionalKind::IfElse => FIRST_WITH_ELSE,
        ConditionalKind::Switch(1..=MAX_CASES) => FIRST_WITH_SWITCH,
        ConditionalKind::Switch(cases) => {
            return Err(invalid(format!("a switch has 1 to {MAX_CASES} cases, not {cases}")));
        }
    };
    if driver >= first {
        return Ok(());
    }
    let cause = format!("it needs a driver for CUDA {first}, and this one is for {driver}");
    Err(Error::new(ErrorKind::Unsupported, cause)
        .advising("give each branch an `if` of its own, or write a program, which does that"))
}

impl Definition {
    fn is_taken(&self, index: ConditionIndex) -> bool {
        self.conditions.0[index.0].node.is_some_and(|(slot, serial)| self.has(slot, serial))
    }

    pub(super) fn is_in_child(&self, parent: Option<Slot>) -> bool {
        self.topology.ancestors(parent).any(|slot| self.version(slot).action == Action::Child)
    }

    /// Refuses a graph whose conditional nodes are not ready to run.
    pub(crate) fn expect_complete(&self) -> Result<()> {
        let mut indices = (0..self.conditions.len()).map(ConditionIndex);
        if let Some(unused) = indices.find(|&index| !self.is_taken(index)) {
            let label = &self.conditions.0[unused.0].label;
            let error = invalid(format!("condition `{label}` has no conditional node"));
            return Err(error.with_label(Some(label)).advising("add one, which can be empty"));
        }
        let mut bodies = self.topology.iter().filter(|(_, entry)| entry.is_body());
        match self.conditions.is_empty() {
            true => Ok(()),
            false => bodies.try_for_each(|(body, _)| self.expect_runnable(body)),
        }
    }

    fn expect_runnable(&self, body: Slot) -> Result<()> {
        let (members, node) = (self.topology.members(Some(body)), self.topology[body].parent);
        let is_loop = |node| {
            matches!(self.version(node).action, Action::Conditional(ConditionalKind::While, _))
        };
        let refuse = |fault: String, remedy| {
            let name = self.name(body);
            let error = Error::new(ErrorKind::Unsupported, format!("{name} {fault}"));
            Err(error.with_label(name.label.as_deref()).advising(remedy))
        };
        if members.is_empty() && self.shared.handle.context().driver().version() < FIRST_WITH_SWITCH
        {
            let fault = format!("is an empty body, which needs CUDA {FIRST_WITH_SWITCH}");
            return refuse(fault, "add `Operation::empty()` to it");
        }
        let parts = node.filter(|&node| is_loop(node)).and_then(|_| self.unconnected(&members));
        let Some([first, other]) = parts.map(|slots| slots.map(|slot| self.name(slot))) else {
            return Ok(());
        };
        refuse(
            format!(
                "is a loop's body in which no edges connect {first} and {other}, which can fault the device"
            ),
            "let one kernel, such as the one that sets the condition, follow all the other nodes",
        )
    }

    /// Two of `members` that lie in separate parts, once each empty node has given way to edges
    /// from all before it to all after it.
    fn unconnected(&self, members: &[Slot]) -> Option<[Slot; 2]> {
        let does_work = |slot: &Slot| !matches!(self.version(*slot).action, Action::Empty);
        let mut workers = members.iter().copied().filter(does_work);
        let first = workers.next()?;
        // Each with whether the way goes on along its edges or against them.
        let (mut pending, mut reached) = (vec![(first, true)], FxHashSet::default());
        while let Some((slot, forwards)) = pending.pop() {
            if !reached.insert((slot, forwards)) {
                continue;
            }
            pending.extend(does_work(&slot).then_some((slot, !forwards)));
            match forwards {
                true => pending.extend(self.topology[slot].before.iter().map(|it| (it.to, true))),
                false => {
                    pending.extend(self.topology[slot].after.iter().map(|it| (it.from, false)))
                }
            }
        }
        workers.find(|&slot| !reached.contains(&(slot, true))).map(|other| [first, other])
    }

    pub(crate) fn add_condition(
        &mut self,
        root: &GraphEditor<'_>,
        label: Arc<str>,
        initial: u32,
    ) -> Result<Condition> {
        let (raw, index) =
            (calls::create_condition(root, initial)?, ConditionIndex(self.conditions.len()));
        self.conditions.0.push(Declared { label: label.clone(), node: None });
        Ok(Condition { id: ConditionId { graph: self.shared.id, index, label }, raw })
    }

    pub(crate) fn add_conditional(
        &mut self,
        root: &GraphEditor<'_>,
        place: NodePosition,
        kind: ConditionalKind,
        Condition { id, raw }: &Condition,
    ) -> Result<Slot> {
        check_kind(kind, root.driver().version())?;
        self.conditions.expect(self.shared.id, id)?;
        if self.is_taken(id.index) {
            return Err(invalid("the condition has a node already").advising("make one for each"));
        }
        if self.is_in_child(place.parent) {
            let cause = "a child graph cannot have conditional nodes";
            return Err(Error::new(ErrorKind::Unsupported, cause));
        }
        if self.topology.depth_of(place.parent) >= MAX_DEPTH {
            return Err(too_deep());
        }
        let (graph, after) =
            (&self.editor(root, place.parent), &Dependencies::of(&self.topology, &place.after));
        // SAFETY: the dependencies are of that graph, and the condition of the outermost.
        let (node, bodies) = unsafe { calls::add_conditional(graph, after, kind, *raw) }?;

        let mut commit = |raw: RawNode, place, action, label: Arc<str>, inner| {
            let version =
                OperationData { label: Some(label), ..OperationData::of(action) }.into_version();
            let slot = self.commit(raw, place, Content { version, attachment: None });
            Topology::edit(&mut self.topology).set_interior(slot, inner);
            slot
        };
        let action = Action::Conditional(kind, id.index);
        let slot = commit(node, place, action, id.label.clone(), Ptr(ptr::null_mut()));
        for (index, body) in bodies.into_iter().enumerate() {
            let (place, label) = (
                NodePosition { parent: Some(slot), ..NodePosition::default() },
                body_label(&id.label, kind, index),
            );
            commit(Ptr(ptr::null_mut()), place, Action::Body, label.into(), body);
        }
        self.conditions.0[id.index.0].node = Some((slot, self.topology[slot].serial));
        Ok(slot)
    }
}

impl Graph {
    /// Makes a [`Condition`]: a number that your kernels set, and that one conditional node reads.
    /// That node takes the condition's label. For loops and branches that you need not wire
    /// yourself, write a [program](crate::flow) instead.
    ///
    /// The condition has the value `initial` at the start of each launch. It is not reset when its
    /// node is reached again, so a kernel must start an inner loop anew.
    ///
    /// # Limits
    /// - A condition cannot be taken back, and each needs its node before the graph is
    ///   instantiated. Before CUDA 12.8, each body needs a node too.
    /// - Let no other node run beside a conditional one, or the driver can hang.
    /// - A graph with conditions has one executable at a time. It cannot be cloned or embedded, and
    ///   cannot be launched from the device. A child graph has no conditional nodes.
    /// - Another graph that [updates](crate::Executable::update) the executable must make its
    ///   conditions in the same order.
    ///
    /// Such an executable can be dropped in flight like any other.
    pub fn condition(&mut self, label: impl Into<Arc<str>>, initial: u32) -> Result<Condition> {
        let label = label.into();
        self.edit(|graph, root| graph.add_condition(root, label.clone(), initial))
            .map_err(|error| error.reporting(format_args!("make condition `{label}`")))
    }

    /// Returns the node and its bodies.
    fn add_conditional(
        &mut self,
        kind: ConditionalKind,
        condition: &Condition,
        after: &[&Node],
    ) -> Result<(Node, Vec<Node>)> {
        let added = self.edit(|graph, root| {
            graph.add_conditional(root, graph.place_after(after)?, kind, condition)
        });
        let slot = added.map_err(|error| {
            let label = &*condition.id.label;
            error.reporting(format_args!("add {kind} `{label}`")).with_label(Some(label))
        })?;
        Ok((self.definition.node(slot), self.handles(self.definition.topology.members(Some(slot)))))
    }

    /// Adds a node that runs a body if `condition` is not zero, after the nodes in `after`. Returns
    /// that node, for later work to follow, and its body. See [`condition`](Self::condition) for
    /// the limits of all conditional nodes.
    ///
    /// The body is a [`Node`] that stands for its own start. Whatever you [add](Self::add) after
    /// it, or after a node within it, is within the body. Those nodes own what they use, and are
    /// read, updated, disabled and removed like any others. They can use an
    /// [allocation](Self::allocate) that the conditional node follows.
    ///
    /// ```
    /// # use cuda_graph::*;
    /// # let context = Context::with_driver(cuda_sim::Sim::new()?.driver(), 0)?;
    /// # let stream = Stream::new(&context)?;
    /// let x = DeviceBuffer::<u32>::zeroed(&context, 2)?;
    /// let mut graph = Graph::new(&context)?;
    /// let is_due = graph.condition("is due", 0)?; // for a kernel to set
    /// let (branch, body) = graph.add_if(&is_due, &[])?;
    /// graph.add(Fill::new(&x, 1)?, &[&body])?;
    /// graph.add(Fill::new(&x.slice(1..)?, 2)?, &[&branch])?;
    /// graph.instantiate()?.launch(&stream)?;
    /// assert_eq!(x.to_vec()?, [0, 2]);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # What a body can hold
    /// A body can hold kernels, fills, copies of device and pinned memory, empty nodes, child
    /// graphs of those, and conditional nodes. Anything else gives
    /// [`Unsupported`](ErrorKind::Unsupported) when it is added, embedded or brought by an update:
    ///
    /// ```text
    /// cannot add `log` (a host callback): it is within `newton/body` > `full/then`, and a body
    /// cannot hold a host callback; put it where it runs exactly once in each launch
    /// ```
    pub fn add_if(&mut self, condition: &Condition, after: &[&Node]) -> Result<(Node, Node)> {
        let (node, bodies) = self.add_conditional(ConditionalKind::If, condition, after)?;
        Ok((node, bodies[0].clone()))
    }

    /// As [`add_if`](Self::add_if), with a second body that runs if `condition` is zero.
    ///
    /// # Errors
    /// [`Unsupported`](ErrorKind::Unsupported) before CUDA 13.0. The drivers of 12.8 and 12.9 have
    /// this node, but are reported to have faults in it. A [program](crate::flow) has `if_else` on
    /// every driver.
    pub fn add_if_else(
        &mut self,
        condition: &Condition,
        after: &[&Node],
    ) -> Result<(Node, [Node; 2])> {
        let (node, bodies) = self.add_conditional(ConditionalKind::IfElse, condition, after)?;
        Ok((node, [bodies[0].clone(), bodies[1].clone()]))
    }

    /// As [`add_if`](Self::add_if), for a body that runs again and again until `condition` is zero.
    /// Nothing but one of the body's kernels can end the loop.
    ///
    /// A body that consists of separate parts can fault the device, so it is refused when the graph
    /// is instantiated. Its nodes must be connected by edges, and not only through an empty node at
    /// its start or its end. The simplest way is to let the kernel that sets the condition follow
    /// all the others.
    ///
    /// ```
    /// # use cuda_graph::*;
    /// # let sim = cuda_sim::Sim::new()?;
    /// # let ptx = ".version 8.4 .entry count_down(.param .u64 again, .param .u64 count) {}";
    /// # sim.define_kernel("count_down", |call| {
    /// #     let count = call.read::<u32>(call.arg(1), 1)[0] - 1;
    /// #     call.write(call.arg(1), &[count]);
    /// #     call.set_conditional(call.arg(0), count);
    /// # });
    /// # let context = Context::with_driver(sim.driver(), 0)?;
    /// # let stream = Stream::new(&context)?;
    /// # let module = Module::from_ptx(&context, ptx)?;
    /// // __global__ void count_down(cudaGraphConditionalHandle again, unsigned *count) {
    /// //     cudaGraphSetConditional(again, --*count);
    /// // }
    /// let count_down = module.kernel::<(Condition, DevicePtr<u32>)>("count_down")?;
    /// let count = DeviceBuffer::from_slice(&context, &[3u32])?;
    /// let result = PinnedBuffer::from_slice(&context, &[9u32])?;
    ///
    /// let mut graph = Graph::new(&context)?;
    /// let again = graph.condition("again", 1)?;
    /// let (looped, body) = graph.add_while(&again, &[])?;
    /// // SAFETY: one thread touches the one element of `count`.
    /// graph.add(unsafe { count_down.launch(Grid::new(1, 1), (&again, &count)) }, &[&body])?;
    /// graph.add(Transfer::new(&count, &result)?, &[&looped])?; // after the loop
    /// graph.instantiate()?.launch(&stream)?;
    /// assert_eq!(*result.read()?, [0]);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn add_while(&mut self, condition: &Condition, after: &[&Node]) -> Result<(Node, Node)> {
        let (node, bodies) = self.add_conditional(ConditionalKind::While, condition, after)?;
        Ok((node, bodies[0].clone()))
    }

    /// As [`add_if`](Self::add_if), with 1 to 4,096 bodies. The one with the number in `condition`
    /// runs, if there is one.
    ///
    /// # Errors
    /// [`Unsupported`](ErrorKind::Unsupported) before CUDA 12.8. A [program](crate::flow) has
    /// `switch` on every driver.
    pub fn add_switch(
        &mut self,
        condition: &Condition,
        cases: usize,
        after: &[&Node],
    ) -> Result<(Node, Vec<Node>)> {
        self.add_conditional(ConditionalKind::Switch(cases), condition, after)
    }
}
