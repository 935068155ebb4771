//! What a node does with the parameters' present values, and what it touches.

use std::{ops::Range, sync::Arc};

use cuda_handles::{AccessMode, DeviceMemory, Module, Result, Span};
use smallvec::SmallVec;

use super::block::{Block, Body, Imported};
use crate::{
    device::context::Context,
    graph::fits_in_body,
    op::{Action, Field, Hold, Operation, OperationData},
    program::{Access, Accesses, Helper, Resource},
};

/// The replay's own memory that a step has asked for, with its present addresses.
pub(crate) type Named = SmallVec<[(Resource, Range<u64>); 2]>;

#[derive(Clone, Default)]
pub(crate) enum Task {
    /// That of a node which only has bodies.
    #[default]
    None,
    Operation(Operation),
    Block(Arc<Block>),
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
        // An empty buffer counts as its first byte, so that it has the edges that it will need once
        // it grows.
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

/// Whether it is work of the library's on memory that could be a module's variable. Kernels do not
/// declare those.
#[inline]
pub(crate) fn may_use_variable(data: &OperationData) -> bool {
    !data.action.is_users_kernel() && data.uses.owners().any(DeviceMemory::may_be_variable)
}

/// By address alone.
pub(super) fn accesses_of(data: &OperationData) -> Accesses {
    let mut list = SmallVec::new();
    let is_complete = collect(data, &Named::new(), &mut list);
    Accesses::new(list, !is_complete || may_use_variable(data))
}

/// Adds an access by address, which can span several of the replay's own buffers. Those are sorted.
fn split(mut rest: Access, named: &Named, list: &mut SmallVec<[Access; 3]>) {
    let is_by_address = rest.resource == Resource::Memory;
    for (resource, own) in named.iter().filter(|_| is_by_address) {
        let (start, end) = (rest.start.max(own.start), rest.end.min(own.end.max(own.start + 1)));
        if start < end {
            list.extend((rest.start < start).then_some(Access { end: start, ..rest }));
            list.push(Access {
                resource: *resource,
                start: start - own.start,
                end: end - own.start,
                ..rest
            });
            rest.start = end;
        }
    }
    list.extend((rest.start < rest.end).then_some(rest));
}

/// As [`collect`], and also returns whether it is a barrier for another reason.
#[inline(never)]
fn collect_block(block: &Block, named: &Named, list: &mut SmallVec<[Access; 3]>) -> (bool, bool) {
    match &block.body {
        Body::Imported(Imported { import, .. }) => {
            let all = import.accesses();
            let mut named = named.clone();
            named.sort_unstable_by_key(|(_, own)| own.start);
            all.iter().for_each(|it| split(it, &named, list));
            (!all.is_barrier, false)
        }
        Body::Child(graph) => {
            let all = graph.definition.versions().flatten();
            let work = all.filter(|it| !matches!(it.action, Action::Child | Action::Empty));
            work.fold((true, false), |(is_complete, is_barrier), it| {
                (collect(it, named, list) && is_complete, is_barrier || may_use_variable(it))
            })
        }
        Body::Moved(..) | Body::Inserted(..) => (false, false),
    }
}

impl Work {
    #[inline]
    pub(crate) fn of_step(task: Task, named: &Named) -> Self {
        let mut list = SmallVec::new();
        let (is_complete, is_barrier) = match &task {
            Task::Operation(it) => (collect(&it.0, named, &mut list), may_use_variable(&it.0)),
            Task::Block(block) => collect_block(block, named, &mut list),
            Task::None => (false, false),
        };
        for &(resource, ref own) in named {
            // Unknown work may write all that it was shown. Other work counts as a user of each
            // scratch buffer that it has asked for, which so has a place of its own meanwhile.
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

    /// A conditional node is a barrier, because graphs in which other nodes could run beside one
    /// have hung on the device. That also orders it with the helpers that set its condition.
    pub(crate) fn of_conditional() -> Self {
        Self::of(Task::None, Accesses::new(SmallVec::new(), true))
    }

    #[inline]
    pub(super) fn of(task: Task, accesses: Accesses) -> Self {
        Self { task, accesses, is_skipped: false }
    }

    /// Only its accesses, for work that was described with drafts, which it then no longer holds. A
    /// block that has none but that of its temporaries keeps its recording.
    pub(crate) fn drafted(self) -> Self {
        let holds_no_draft = self.imported().is_some_and(|it| it.asked.is_some());
        if holds_no_draft { self } else { Self { task: Task::None, ..self } }
    }

    /// The same nodes, doing nothing.
    #[cold]
    pub(crate) fn skipped(self, context: &Context) -> Result<Self> {
        let task = match &self.task {
            Task::Operation(operation) => Task::Operation(operation.0.skipped(context)?),
            Task::Block(block) => Task::Block(Arc::new(block.skipped(context)?)),
            Task::None => Task::None,
        };
        Ok(Self { task, is_skipped: true, ..self })
    }

    pub(crate) fn operation(&self) -> Option<&OperationData> {
        if let Task::Operation(operation) = &self.task { Some(&operation.0) } else { None }
    }

    /// Its operation, or those of its block, as far as they are known.
    pub(crate) fn operations(&self) -> Vec<&OperationData> {
        self.block().and_then(|it| it.nodes()).unwrap_or_else(|| Vec::from_iter(self.operation()))
    }

    pub(crate) fn block(&self) -> Option<&Arc<Block>> {
        if let Task::Block(block) = &self.task { Some(block) } else { None }
    }

    pub(crate) fn imported(&self) -> Option<&Imported> {
        self.block()?.imported()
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
            Task::Block(block) => block.fits_in_body(),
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
    pub(crate) fn is_same(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Operation(old), Self::Operation(new)) => old.0.is_same(&new.0),
            (Self::Block(old), Self::Block(new)) => old.is_same(new),
            (Self::None, Self::None) => true,
            _ => false,
        }
    }
}
