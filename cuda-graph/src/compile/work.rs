//! What a node does with the parameters' present values, and what it touches.

use std::{
    ops::Range,
    sync::{Arc, Mutex},
};

use cuda_handles::{AccessMode, DeviceMemory, Error, ErrorKind, Module, Result, Span};
use smallvec::SmallVec;

use crate::{
    base::sync::lock,
    device::context::Context,
    graph::{Graph, fits_in_body},
    op::{Action, Field, Hold, Operation, OperationData},
    program::{Access, Accesses, Helper, Resource},
};

/// The replay's own memory that a step has asked for, with its present addresses.
pub(crate) type Named = SmallVec<[(Resource, Range<u64>); 2]>;

/// A block whose recording has allocations. It is moved into a child node, so each graph needs one of its own.
pub(crate) struct Allocating {
    /// Until a graph takes it.
    pub(crate) first: Mutex<Option<Graph>>,
    pub(crate) record: Box<dyn Fn() -> Result<Graph> + Send + Sync>,
}

impl Allocating {
    pub(super) fn recording(&self) -> Result<Graph> {
        let first = lock(&self.first).take();
        first.map_or_else(&self.record, Ok)
    }
}

#[derive(Clone, Default)]
pub(crate) enum Task {
    /// That of a node which only has bodies.
    #[default]
    None,
    Operation(Operation),
    /// It is embedded as a child node, and may be [bare](Graph::bare).
    Block(Arc<Graph>),
    Allocating(Arc<Allocating>),
}

#[derive(Clone, Default)]
pub(crate) struct Work {
    pub(crate) task: Task,
    /// A step that is skipped has those that it would have, so that skipping changes no edge.
    pub(crate) accesses: Accesses,
    pub(crate) is_skipped: bool,
}

/// Adds the accesses of `data`, and returns whether those are all.
#[inline]
fn collect(data: &OperationData, named: &Named, list: &mut SmallVec<[Access; 3]>) -> bool {
    // An empty copy or fill also holds memory on which it does nothing that matters.
    let is_empty = match &data.action {
        Action::Copy(copy) => copy.bytes == 0,
        Action::Fill(fill) => fill.bytes == 0,
        Action::Kernel(kernel) => {
            let modules = data.uses.owners_for(Field::Function).filter(|_| !kernel.is_builtin);
            let globals = modules.filter_map(Module::globals_of).map(Resource::Globals);
            globals.for_each(|it| list.push(Access::whole(it, AccessMode::Write)));
            false
        }
        _ => return false,
    };
    let places = data.uses.holds.iter().filter_map(Hold::place);
    let mut is_complete = true;
    for span @ Span { start, end, mode } in places.filter(|it| !is_empty || it.start == it.end) {
        if span == Span::UNKNOWN {
            is_complete = false;
            continue;
        }
        let own =
            named.iter().find(|(_, own)| (own.start..own.end.max(own.start + 1)).contains(&start));
        let (resource, base) = own.map_or((Resource::Memory, 0), |(it, own)| (*it, own.start));
        // An empty buffer counts as its first byte, so that it has the edges that it will need once it grows.
        list.push(Access {
            resource,
            start: start - base,
            end: end.max(start + 1) - base,
            mode,
            is_nominal: start == end || mode == AccessMode::Write && data.action.leaves_gaps(),
        });
    }
    // A kernel that declares no write has some effect that it does not declare.
    is_complete && data.uses.has_write()
}

/// Whether it is work of the library's on memory that could be a module's variable. Kernels do not declare those.
#[inline]
pub(crate) fn may_use_variable(data: &OperationData) -> bool {
    !data.action.is_users_kernel() && data.uses.owners().any(DeviceMemory::may_be_variable)
}

impl Work {
    #[inline]
    pub(crate) fn of_step(task: Task, named: &Named) -> Self {
        let (mut list, mut is_barrier) = (SmallVec::new(), false);
        let mut add = |data: &OperationData| {
            is_barrier |= may_use_variable(data);
            collect(data, named, &mut list)
        };
        let is_complete = match &task {
            Task::Operation(operation) => add(&operation.0),
            Task::Block(block) => {
                let all = block.definition.versions().flatten();
                let work = all.filter(|it| !matches!(it.action, Action::Child | Action::Empty));
                work.filter(|it| !add(it)).count() == 0
            }
            Task::None | Task::Allocating(_) => false,
        };
        for &(resource, ref own) in named {
            // Unknown work may write all that it was shown. Other work counts as a user of each scratch buffer that
            // it has asked for, which so has a place of its own meanwhile.
            let is_unused = || {
                matches!(resource, Resource::Scratch(_))
                    && list.iter().all(|it| it.resource != resource)
            };
            if !is_complete {
                list.retain(|it| it.resource != resource);
                list.push(Access {
                    end: (own.end - own.start).max(1),
                    ..Access::whole(resource, AccessMode::Write)
                });
            } else if is_unused() {
                list.push(Access {
                    is_nominal: true,
                    ..Access::whole(resource, AccessMode::Write)
                });
            }
        }
        Self::of(task, Accesses::new(list, is_barrier || !is_complete))
    }

    pub(crate) fn of_helper(helper: &Helper, launch: Operation, named: &Named) -> Self {
        let mut list = SmallVec::new();
        collect(&launch.0, named, &mut list);
        let is_barrier =
            helper.is_barrier || launch.0.uses.owners().any(DeviceMemory::may_be_variable);
        Self::of(Task::Operation(launch), Accesses::new(list, is_barrier))
    }

    /// A conditional node is a barrier, because graphs in which other nodes could run beside one have hung on the
    /// device. That also orders it with the helpers that set its condition.
    pub(crate) fn of_conditional() -> Self {
        Self::of(Task::None, Accesses::new(SmallVec::new(), true))
    }

    #[inline]
    fn of(task: Task, accesses: Accesses) -> Self {
        Self { task, accesses, is_skipped: false }
    }

    /// Only its accesses, for work that was described with drafts, which it then no longer holds.
    pub(crate) fn drafted(self) -> Self {
        Self { task: Task::None, ..self }
    }

    /// The same nodes, doing nothing.
    #[cold]
    pub(crate) fn skipped(self, context: &Context) -> Result<Self> {
        let task = match &self.task {
            Task::Operation(operation) => Task::Operation(operation.0.skipped(context)?),
            Task::Block(block) => {
                let mut idle = block.try_clone()?;
                // A clone has the user objects of its original, and so none if that has none.
                idle.definition.is_bare = block.definition.is_bare;
                for slot in idle.definition.topology.descendants(None) {
                    let (node, version) =
                        (idle.definition.node(slot), idle.definition.version(slot).clone());
                    if version.action != Action::Child {
                        idle.update_node(&node, version.skipped(context)?)?;
                    }
                }
                Task::Block(Arc::new(idle))
            }
            Task::None | Task::Allocating(_) => {
                let error =
                    Error::new(ErrorKind::Unsupported, "a block that allocates cannot be skipped");
                return Err(error.advising("give the library memory that lasts"));
            }
        };
        Ok(Self { task, is_skipped: true, ..self })
    }

    /// A block's owners are left out, since recording it again releases them.
    #[inline]
    pub(crate) fn holds(&self) -> &[Hold] {
        if let Task::Operation(operation) = &self.task { &operation.0.uses.holds } else { &[] }
    }

    /// Whether it is skipped, or is a launch of no blocks.
    pub(crate) fn is_idle(&self) -> bool {
        let Task::Operation(operation) = &self.task else { return self.is_skipped };
        self.is_skipped
            || operation.0.action.as_kernel().is_some_and(|kernel| kernel.idle.is_some())
    }

    /// Whether a conditional node can skip it.
    pub(crate) fn fits_in_body(&self) -> bool {
        match &self.task {
            Task::None => true,
            Task::Operation(operation) => fits_in_body(&operation.0.action),
            Task::Block(block) => block.definition.actions().all(fits_in_body),
            Task::Allocating(_) => false,
        }
    }

    #[inline]
    pub(crate) fn is_same(&self, other: &Self) -> bool {
        self.accesses == other.accesses
            && self.is_skipped == other.is_skipped
            && self.task.is_same(&other.task)
    }
}

impl Task {
    pub(crate) fn as_block(&self) -> Option<&Arc<Graph>> {
        if let Self::Block(block) = self { Some(block) } else { None }
    }

    /// A block does the same only if it is the very same recording.
    pub(crate) fn is_same(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Operation(old), Self::Operation(new)) => old.0.is_same(&new.0),
            (Self::Block(old), Self::Block(new)) => Arc::ptr_eq(old, new),
            (Self::Allocating(old), Self::Allocating(new)) => Arc::ptr_eq(old, new),
            (Self::None, Self::None) => true,
            _ => false,
        }
    }
}
