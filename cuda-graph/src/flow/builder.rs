//! Describing a replay.

use std::{fmt, sync::Arc};

use bytemuck::Pod;
use cuda_handles::{CallbackResult, DeviceMemory, Error, ErrorKind, Result};
use smallvec::SmallVec;

use super::{
    Bound, Description, Input, Output, Parameter, RingKind, Scratch, Sequence, Value, Values,
    description::{Recipe, Yielding},
    draft::Draft,
    scratch::Length,
};
use crate::{
    base::{budget::Budget, error::invalid, id::GraphId},
    compile::CANCEL,
    device::context::Context,
    exec::InstantiateOptions,
    graph::Graph,
    op::{Operation, Transfer},
    program::{AT_END, AT_START, Cause, Dependency, NodeId, Op, Region},
    stream::capture::{Capture, CaptureOptions},
};

/// Collects the parameters of a [`Replay`](crate::Replay), and its work. That is a [`program`](Self::program), whose
/// edges are inferred, or [steps](Self::add) with edges of your own, or those and then a program. Mistakes are reported
/// when it is built.
pub struct ReplayBuilder {
    draft: Draft,
    /// The scratch buffers' declarations and fills.
    start: Region,
    /// The steps with edges of their own.
    wired: Region,
    defect: Option<Error>,
}

/// A step of a [`ReplayBuilder`], for later ones to follow.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Step {
    replay: GraphId,
    number: usize,
    node: NodeId,
}

impl ReplayBuilder {
    pub(crate) fn new(context: &Context) -> Self {
        Self {
            draft: Draft::new(context),
            start: Region::new(),
            wired: Region::new(),
            defect: None,
        }
    }

    /// Declares a parameter, with its first value. Errors give its name, which need not be unique.
    pub fn parameter<V: Value>(&mut self, name: impl Into<Arc<str>>, value: V) -> Parameter<V> {
        self.draft.parameter(name.into(), Arc::new(value)).0
    }

    /// Declares `len` elements that the host [writes](crate::Replay::write) before a launch. A step
    /// [reads](Values::input) them from pinned memory. They are zero until the first write.
    pub fn input<T: Pod>(&mut self, name: impl Into<Arc<str>>, len: usize) -> Input<T> {
        Input(self.draft.ring(name.into(), len, RingKind::Input))
    }

    /// Declares `len` elements that a step [writes](Values::output) to pinned memory, and that come
    /// with the completion of each [`Replay::launch_with_outputs`](crate::Replay::launch_with_outputs).
    pub fn output<T: Pod>(&mut self, name: impl Into<Arc<str>>, len: usize) -> Output<T> {
        Output(self.draft.ring(name.into(), len, RingKind::Output))
    }

    /// As [`Sequence::scratch`], for all the replay's work.
    pub fn scratch<T: Pod>(
        &mut self,
        name: impl Into<Arc<str>>,
        len: impl Into<Length>,
    ) -> Scratch<T> {
        self.draft.scratch(&mut self.start, name.into(), len.into(), true)
    }

    /// As [`Sequence::scratch_uninit`], for all the replay's work.
    pub fn scratch_uninit<T: Pod>(
        &mut self,
        name: impl Into<Arc<str>>,
        len: impl Into<Length>,
    ) -> Scratch<T> {
        self.draft.scratch(&mut self.start, name.into(), len.into(), false)
    }

    /// Adds a step that runs, after the steps in `after`, the operation that `describe` makes of the
    /// parameters' values. It may derive anything from them, such as a length, a slice or a grid, and
    /// fail with an error of [its own](Error::other).
    ///
    /// Whoever vouches for a kernel launch in `describe` vouches for it with the first values, and
    /// with any buffer of the same length in the place of another.
    pub fn add<O: Into<Operation>>(
        &mut self,
        describe: impl Fn(&Values<'_>) -> Result<O> + Send + Sync + 'static,
        after: &[Step],
    ) -> Step {
        self.push(Recipe::operation(describe), after)
    }

    /// Adds a step that runs what `record` gives its [`Capture`], such as
    /// [another library's calls](Capture::foreign). It is recorded again when a parameter that it has
    /// asked for changes.
    ///
    /// Its nodes are imported: they become the replay's own, and what it allocates on its stream becomes scratch
    /// memory. To find the pointers to that, a block that allocates is recorded at least twice for each change.
    /// [`Replay::blocks`](crate::Replay::blocks) says why one was not imported, and `docs/blocks.md` what that means.
    pub fn capture(
        &mut self,
        label: impl Into<Arc<str>>,
        record: impl Fn(&Capture, &Values<'_>) -> CallbackResult + Send + Sync + 'static,
        after: &[Step],
    ) -> Step {
        self.capture_with(label, CaptureOptions::new(), record, after)
    }

    /// As [`capture`](Self::capture), with options.
    pub fn capture_with(
        &mut self,
        label: impl Into<Arc<str>>,
        options: CaptureOptions,
        record: impl Fn(&Capture, &Values<'_>) -> CallbackResult + Send + Sync + 'static,
        after: &[Step],
    ) -> Step {
        self.push(Recipe::block(label.into(), options, record), after)
    }

    /// Adds a step that runs a copy of `graph` as it is now, which has no allocations or conditions.
    pub fn embed(&mut self, graph: &Graph, after: &[Step]) -> Step {
        let recipe = Recipe::graph(graph).unwrap_or_else(|error| {
            self.defect.get_or_insert(error);
            Recipe::operation(|_| Ok(Operation::empty()))
        });
        self.push(recipe, after)
    }

    fn push(&mut self, recipe: Recipe, after: &[Step]) -> Step {
        let (replay, number) =
            (self.draft.description.parameters.id, self.draft.description.step_count());
        if let Some(other) = after.iter().find(|step| step.replay != replay) {
            let cause = format!("step {number} follows step {} of another replay", other.number);
            self.defect.get_or_insert(Error::new(ErrorKind::WrongGraph, cause));
        }
        let mut after = SmallVec::<[_; 1]>::from_iter(
            after.iter().map(|step| Dependency { from: step.node, cause: Cause::Given }),
        );
        after.sort_unstable_by_key(|dependency| dependency.from);
        after.dedup();
        let node = self.draft.step(recipe);
        self.draft.description.program[node].after = after;
        self.wired.push(node);
        Step { replay, number, node }
    }

    /// Turns every optimization on, as it is by default, or off. Without them each statement of a program waits for
    /// the whole of the one before it, no kernel starts early, and no two scratch buffers have the same memory. If that
    /// changes a result, a kernel touches memory that it has not declared.
    #[must_use]
    pub fn optimize(mut self, optimizes: bool) -> Self {
        self.draft.description.optimizes = optimizes;
        self
    }

    /// Gives the replay a [`Monitor`](super::Monitor), with which the host watches its loops and cancels its launches. Each
    /// pass then reads and writes the host's memory. What follows a loop can be skipped, so the rules for what follows a checkpoint hold there.
    #[must_use]
    pub fn monitored(mut self) -> Self {
        self.draft.has_monitor = true;
        self
    }

    /// Sets how much the replay holds of what it is no longer bound to.
    #[must_use]
    pub fn budget(mut self, budget: Budget) -> Self {
        self.draft.description.budget = budget;
        self
    }

    /// Sets how many pinned slots each input has, which is how many launches the host can write
    /// ahead: 16 by default, and from 1 to 1,024. An output has a slot for each result that is held,
    /// and keeps up to this many.
    #[must_use]
    pub fn slots(mut self, slots: usize) -> Self {
        self.draft.description.slots = slots;
        self
    }

    /// Sets how the replay's graphs are instantiated. Only each one's first executable is
    /// [uploaded](InstantiateOptions::upload), and not those of rebuilds.
    #[must_use]
    pub fn options(mut self, options: InstantiateOptions) -> Self {
        self.draft.description.options = options;
        self
    }

    /// Ends the description with the statements of `write`, and gives it with the parameters' first values.
    pub(crate) fn finish(
        self,
        write: impl FnOnce(&mut Sequence<'_>) -> Result<()>,
    ) -> Result<(Description, Vec<Bound>)> {
        let Self { mut draft, start: mut root, wired, defect } = self;
        let slots = draft.description.slots;
        if !(1..=1024).contains(&slots) {
            return Err(defect.unwrap_or_else(|| {
                invalid(format!("inputs must have 1 to 1024 slots, not {slots}"))
            }));
        }
        defect.map_or(Ok(()), Err)?;
        root.extend((!wired.is_empty()).then(|| draft.node(Op::Wired, vec![wired])));
        root.extend(draft.body(write)?);
        draft.description.program.root = root;
        draft.description.given_parameters = draft.values.len();
        draft.add_temporaries();
        draft.list_checkpoints()?;
        if draft.has_monitor {
            let words = CANCEL + 1 + draft.loop_count;
            draft.description.monitor =
                Some(draft.ring("monitor".into(), words, RingKind::Private));
        }
        if draft.can_stop() {
            let stop = draft.ring::<u64, DeviceMemory>("stop".into(), 1, RingKind::Private);
            let status = Output(draft.ring::<u64, _>("status".into(), 2, RingKind::Output));
            let word = move |v: &Values<'_>, at| v.output(status)?.slice(at..=at);
            let keep =
                Recipe::operation(move |v| Transfer::new(&word(v, AT_END)?, &word(v, AT_START)?));
            let load = Recipe::operation(move |v| Transfer::new(&word(v, AT_END)?, v.get(stop)?));
            let prelude = [keep, load].map(|recipe| draft.recipe(recipe));
            draft.description.yielding = Some(Yielding { stop, status, prelude });
        }
        Ok((draft.description, draft.values))
    }
}

impl fmt::Debug for ReplayBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "ReplayBuilder({} parameters, {} steps)",
            self.draft.values.len(),
            self.wired.len()
        )
    }
}
