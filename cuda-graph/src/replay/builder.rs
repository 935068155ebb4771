//! Describing a replay.

use std::{fmt, sync::Arc};

use bytemuck::Pod;
use cuda_handles::{CallbackResult, DeviceMemory, Error, ErrorKind, PinnedMemory, Result};

use super::{
    Replay,
    parameter::{Bound, Parameter, ParameterIndex, Value, Values},
    plan::{Plan, Program, Source, StepIndex, StepPlan, Wiring},
    ring::{Input, Output, RingPlan, Role},
};
use crate::{
    base::{budget::Budget, error::invalid, id::GraphId},
    device::context::Context,
    exec::InstantiateOptions,
    memory::buffer::DeviceBuffer,
    op::Operation,
    stream::capture::{Capture, CaptureOptions},
};

/// How many launches ahead of the device the host can write an input by default.
const SLOTS: usize = 16;

/// Collects the parameters and the steps of a [`Replay`]. Mistakes are reported by
/// [`build`](Self::build). In the place of steps it can take a [`program`](Self::program).
pub struct ReplayBuilder {
    plan: Plan,
    /// Those of rings are placeholders.
    values: Vec<Bound>,
    defect: Option<Error>,
}

/// A step of a [`ReplayBuilder`], for later ones to follow.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Step {
    replay: GraphId,
    index: StepIndex,
}

impl ReplayBuilder {
    pub(super) fn new(context: &Context) -> Self {
        let (wiring, program, names, rings, budget, options) = Default::default();
        let plan = Plan {
            id: GraphId::new(),
            context: context.clone(),
            wiring,
            program,
            names,
            rings,
            slots: SLOTS,
            budget,
            options,
        };
        Self { plan, values: Vec::new(), defect: None }
    }

    /// Declares a parameter, with its first value. Errors give its name, which need not be unique.
    pub fn parameter<V: Value>(&mut self, name: &'static str, value: V) -> Parameter<V> {
        self.declare(name, Arc::new(value))
    }

    fn declare<V: Value>(&mut self, name: &'static str, value: Bound) -> Parameter<V> {
        self.values.push(value);
        self.plan.names.push(name);
        Parameter::new(self.plan.id, ParameterIndex(self.values.len() - 1), name)
    }

    /// Declares `len` elements that the host [writes](Replay::write) before a launch. A step
    /// [reads](Values::input) them from pinned memory. They are zero until the first write.
    pub fn input<T: Pod>(&mut self, name: &'static str, len: usize) -> Input<T> {
        let parameter = self.declare(name, Arc::new(()));
        self.plan.rings.push(RingPlan::new::<T, PinnedMemory>(parameter.index, len, Role::Input));
        Input(parameter)
    }

    /// Declares `len` elements that a step [writes](Values::output) to pinned memory, and that come
    /// with the completion of each [`Replay::launch_with_outputs`].
    pub fn output<T: Pod>(&mut self, name: &'static str, len: usize) -> Output<T> {
        let parameter = self.declare(name, Arc::new(()));
        self.plan.rings.push(RingPlan::new::<T, PinnedMemory>(parameter.index, len, Role::Output));
        Output(parameter)
    }

    /// Declares a zeroed word of device memory that each instance has for itself.
    pub(crate) fn scratch(&mut self, name: &'static str) -> Parameter<DeviceBuffer<u64>> {
        let parameter = self.declare(name, Arc::new(()));
        self.plan.rings.push(RingPlan::new::<u64, DeviceMemory>(parameter.index, 1, Role::Scratch));
        parameter
    }

    pub(crate) fn context(&self) -> &Context {
        &self.plan.context
    }

    pub(crate) fn id(&self) -> GraphId {
        self.plan.id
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
        self.push(Source::operation(describe), after)
    }

    /// Adds a step that runs what `record` gives its [`Capture`], such as
    /// [another library's calls](Capture::foreign). It is recorded again when a parameter that it has
    /// asked for changes.
    ///
    /// A block that allocates on its stream needs CUDA 12.9. With one, a change to any block is a rebuild,
    /// and it is recorded again for each rebuild, resumed label and [`to_dot`](Replay::to_dot).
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
        self.push(Source::block(label.into(), options, record), after)
    }

    fn push(&mut self, source: Source, after: &[Step]) -> Step {
        let index = StepIndex(self.plan.wiring.steps.len());
        if let Some(other) = after.iter().find(|step| step.replay != self.plan.id) {
            let cause =
                format!("step {} follows step {} of another replay", index.0, other.index.0);
            self.defect.get_or_insert(Error::new(ErrorKind::WrongGraph, cause));
        }
        let after = after.iter().map(|step| step.index).collect();
        self.plan.wiring.steps.push(StepPlan {
            source,
            after,
            within: None,
            number: index.0,
            is_given: true,
            can_overlap: false,
        });
        Step { replay: self.plan.id, index }
    }

    /// Sets how much the replay holds of what it is no longer bound to.
    #[must_use]
    pub fn budget(mut self, budget: Budget) -> Self {
        self.plan.budget = budget;
        self
    }

    /// Sets how many pinned slots each input has, which is how many launches the host can write
    /// ahead: 16 by default, and from 1 to 1,024. An output has a slot for each result that is held,
    /// and keeps up to this many.
    #[must_use]
    pub fn slots(mut self, slots: usize) -> Self {
        self.plan.slots = slots;
        self
    }

    /// Sets how the replay's graphs are instantiated. Only each one's first executable is
    /// [uploaded](InstantiateOptions::upload), and not those of rebuilds.
    #[must_use]
    pub fn options(mut self, options: InstantiateOptions) -> Self {
        self.plan.options = options;
        self
    }

    /// Describes every step with the parameters' first values, and instantiates the graph.
    pub fn build(mut self) -> Result<Replay> {
        if !(1..=1024).contains(&self.plan.slots) {
            let cause = format!("inputs must have 1 to 1024 slots, not {}", self.plan.slots);
            self.defect.get_or_insert(invalid(cause));
        }
        let built = self.defect.map_or_else(|| Replay::of(Arc::new(self.plan), self.values), Err);
        built.map_err(|error| error.reporting("build a replay"))
    }

    /// As [`build`](Self::build), with the steps of a program.
    pub(crate) fn build_wired(mut self, wiring: Wiring, program: Program) -> Result<Replay> {
        if !self.plan.wiring.steps.is_empty() {
            let error = invalid("it has steps beside its program").advising("move them into that");
            self.defect.get_or_insert(error);
        }
        (self.plan.wiring, self.plan.program) = (wiring, Some(program));
        self.build()
    }
}

impl fmt::Debug for ReplayBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "ReplayBuilder({} parameters, {} steps)",
            self.values.len(),
            self.plan.wiring.steps.len()
        )
    }
}
