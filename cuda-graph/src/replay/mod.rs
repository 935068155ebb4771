//! Replays: executables that follow their parameters.

mod arena;
mod assembly;
mod blocks;
mod cache;
mod checking;
mod comparison;
mod explain;
mod kept;
mod nesting;
mod outputs;
mod placing;
mod print;
mod profile;
mod rebind;
mod resume;
mod ring;
mod running;
mod superseded;
mod users;
mod variants;
mod yields;

use std::{fmt, iter, sync::Arc};

use bytemuck::Pod;
use cuda_handles::{Completion, Error, Result, recoverably};

use self::{
    arena::ScratchMemory,
    kept::KeptScratch,
    placing::Prepared,
    ring::Ring,
    running::{Changes, Due, Running},
    users::Users,
    variants::Variants,
    yields::Watch,
};
pub use self::{
    blocks::BlockReport,
    cache::{CacheBudget, CacheStats, ReplayCache},
    checking::Checking,
    comparison::Difference,
    profile::{Profile, StepTime},
    rebind::Rebind,
    ring::Outputs,
};
use crate::{
    base::{budget::Budget, error::invalid},
    device::context::Context,
    flow::{
        Bound, Description, Input, Monitor, Output, Parameter, ReplayBuilder, RingKind, Sequence,
        Start, Value,
    },
    memory::buffer::{PinnedBuffer, check_lengths},
    probe::Probes,
    stream::Stream,
};

/// Work that is launched again and again, with parameters that change in between.
///
/// A replay keeps a description of each step beside its executable, so any parameter can be set to
/// any value. A [rebind](Self::rebind) patches just the nodes that use the parameter. Where the
/// driver refuses that, the replay updates the whole graph or builds a new one. Start with
/// [`Replay::builder`], and see [`flow`](crate::flow) for writing the work as a program.
///
/// ```
/// # use cuda_graph::*;
/// # let context = Context::with_driver(cuda_sim::Sim::new()?.driver(), 0)?;
/// # let stream = Stream::new(&context)?;
/// let [first, second] = [(); 2].map(|()| DeviceBuffer::<u32>::zeroed(&context, 2));
/// let (first, second) = (first?, second?);
///
/// let mut plan = Replay::builder(&context);
/// let x = plan.parameter("x", first.clone());
/// let (input, output) = (plan.input::<u32>("input", 2), plan.output::<u32>("output", 1));
/// let upload = plan.add(move |v| Transfer::new(v.input(input)?, v.get(x)?), &[]);
/// plan.add(move |v| Transfer::new(&v.get(x)?.slice(1..)?, v.output(output)?), &[upload]);
/// let mut replay = plan.build()?;
///
/// replay.write(input, &[1, 2])?;
/// let earlier = replay.launch_with_outputs(&stream)?;
/// assert!(matches!(replay.rebind().swap(x, &second).apply()?, Applied::Patched(2)));
/// replay.write(input, &[3, 4])?; // does not wait for the launch before
/// let later = replay.launch_with_outputs(&stream)?;
///
/// assert_eq!(*later.wait()?.read(output)?, [4]);
/// assert_eq!(*earlier.wait()?.read(output)?, [2]);
/// assert_eq!((first.to_vec()?, second.to_vec()?), (vec![1, 2], vec![3, 4]));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
///
/// # Combining
///
/// | To | Use |
/// |---|---|
/// | make a [`Graph`](crate::Graph) a step | [`Sequence::embed`] or [`ReplayBuilder::embed`] |
/// | make another library's calls a step | a [block](crate::blocks) |
/// | make a replay part of another's program | [`Sequence::include`] |
/// | add a replay's work to a capture | [`capture_into`](Self::capture_into) |
/// | run the same work on several streams at once | [`instance`](Self::instance) |
/// | keep a replay for each shape of a batch | [`ReplayCache`] |
///
/// # Memory
///
/// Each launch has its stream hold all that it uses, so a replay and its buffers can be dropped at
/// any time. The graph itself has no CUDA user objects, which keeps the launch call quick and gives
/// a stream [room](Stream::has_room) for hundreds of launches. Only another library's work that is
/// [not imported](crate::blocks#blocks-that-are-not-imported) brings user objects back.
///
/// A patched executable also holds what it was bound to before, up to a [`Budget`].
pub struct Replay {
    /// By parameter.
    values: Vec<Bound>,
    /// Empty between calls, and kept for its room.
    changes: Changes,
    users: Users,
    /// Parallel to the description's.
    rings: Vec<Ring>,
    scratch: ScratchMemory,
    /// By parameter, whether the length of a scratch buffer has ever asked for it.
    sizes_follow: Vec<bool>,
    kept: KeptScratch,
    description: Arc<Description>,
    running: Running,
    variants: Variants,
    /// Of a program that can stop, once it has been launched.
    watch: Option<Watch>,
    /// While it is profiled, checked or compared.
    probes: Option<Arc<Probes>>,
}

impl ReplayBuilder {
    /// Describes every step with the parameters' first values, and instantiates the graph.
    pub fn build(self) -> Result<Replay> {
        self.program(|_| Ok(()))
    }

    /// Builds the replay from a [program](crate::flow), whose statements `write` adds to the
    /// sequence.
    ///
    /// If the builder has [steps of its own](Self::add), they together count as the program's first
    /// statement.
    ///
    /// # Errors
    /// Those of `write` and of the steps' closures, and any for the [limits](crate::flow#limits) of
    /// a program.
    pub fn program(self, write: impl FnOnce(&mut Sequence<'_>) -> Result<()>) -> Result<Replay> {
        (self.finish(write).and_then(|(description, values)| {
            Replay::of(Arc::new(description), values, Checking::from_environment()?)
        }))
        .map_err(|error| error.reporting("build a replay"))
    }
}

impl Replay {
    /// Starts to describe a replay: see [`ReplayBuilder`].
    pub fn builder(context: &Context) -> ReplayBuilder {
        ReplayBuilder::new(context)
    }

    fn of(
        description: Arc<Description>,
        mut values: Vec<Bound>,
        checking: Checking,
    ) -> Result<Self> {
        let mut rings = Vec::new();
        for plan in &description.rings {
            let name = description.parameters.name(plan.parameter);
            let ring = Ring::new(plan, &description.context, description.slots)
                .map_err(|e| e.reporting(format_args!("make the slots of `{name}`")))?;
            values[plan.parameter.0] = ring.bound().buffer.clone();
            rings.push(ring);
        }
        let Prepared { work, ordered, users, scratch, sizes_follow } =
            Prepared::new(&description, &values, &[])?;
        let running = Running::new(&description, ordered, work, &rings, None)?;
        let probes = checking.probes(&description)?;
        let (changes, kept, variants, watch) = Default::default();
        Ok(Self {
            values,
            changes,
            users,
            rings,
            scratch,
            sizes_follow,
            kept,
            description,
            running,
            variants,
            watch,
            probes,
        })
    }

    /// Makes another replay from the same description. Launches of one replay never overlap, but
    /// those of two instances can.
    ///
    /// The instance starts with the values that this replay has now, so the two share buffers until
    /// one is given its own. It has its own executable, inputs, outputs and scratch buffers.
    pub fn instance(&self) -> Result<Self> {
        let mut instance = Self::of(self.description.clone(), self.values.clone(), self.checking())
            .map_err(|error| error.reporting("make an instance of a replay"))?;
        instance.allow_rebuilds(self.running.may_rebuild);
        Ok(instance)
    }

    /// The value that `parameter` has now.
    #[inline]
    pub fn get<V: Value>(&self, parameter: Parameter<V>) -> Result<&V> {
        self.description.parameters.value_in(&self.values, parameter).map(|(_, value)| value)
    }

    /// Starts to set parameters: `replay.rebind().swap(x, &other).apply()`.
    pub fn rebind(&mut self) -> Rebind<'_> {
        Rebind::new(self)
    }

    /// Allows or forbids new instantiations, which take about 3 µs for each node. They are allowed
    /// by default.
    ///
    /// While they are forbidden, a change that needs one fails with
    /// [`UpdateRefused`](crate::ErrorKind::UpdateRefused). That does not hold for the graphs of
    /// resumes, which [`prepare_resume`](Self::prepare_resume) instantiates ahead of time.
    pub fn allow_rebuilds(&mut self, is_allowed: bool) {
        self.running.may_rebuild = is_allowed;
    }

    /// Gives `input` these elements for later launches, followed by zeros if they are fewer than
    /// its length.
    ///
    /// This fills the input's next slot. It waits only if the host is as many writes ahead of the
    /// device as the input has [slots](ReplayBuilder::slots).
    pub fn write<T: Pod>(&mut self, input: Input<T>, elements: &[T]) -> Result<()> {
        let index = self.description.parameters.index_of(input.0)?;
        let mut write = || {
            let ring = self.description.rings.partition_point(|ring| ring.parameter < index);
            let Ring { slots, current, .. } = &self.rings[ring];
            let next = (current + 1) % slots.len();
            let slot: &PinnedBuffer<T> =
                slots[next].buffer.downcast_ref().expect("the key has its ring's type");
            check_lengths(elements.len().max(slot.len()), slot.len())?;
            let mut slot = slot.write()?;
            slot[..elements.len()].copy_from_slice(elements);
            slot[elements.len()..].fill(T::zeroed());
            drop(slot);
            self.turn_to(ring, next, Due::Now)
        };
        let written = write();
        written.map_err(|error| {
            error.reporting(format_args!(
                "write input `{}`",
                self.description.parameters.name(index)
            ))
        })
    }

    fn turn_to(&mut self, ring: usize, slot: usize, due: Due) -> Result<()> {
        let binding =
            (self.description.rings[ring].parameter, self.rings[ring].slots[slot].buffer.clone());
        self.bind(&mut [binding], due)?;
        self.rings[ring].current = slot;
        Ok(())
    }

    /// Queues a launch, and returns without waiting for it to run.
    ///
    /// It waits only if the stream is [full](Stream::has_room), where
    /// [`try_launch`](Self::try_launch) returns instead. Launches of one replay never overlap, even
    /// across a rebuild or a [resume](Self::resume).
    ///
    /// # Launching behind a yield
    ///
    /// A launch from the top would overwrite the state that a
    /// [yield](crate::flow#yielding-and-resuming) has left for its resume. So a program starts over
    /// only when you have seen the yield, or call [`restart`](Self::restart). Launches can still be
    /// queued ahead of the device. A launch that has reached a cap or was cancelled counts as a
    /// yield here.
    ///
    /// | The launch before | What this and [`launch_with_outputs`](Self::launch_with_outputs) do |
    /// |---|---|
    /// | is done | They start at the top. |
    /// | is still under way | They return at once. If it yields, the new launch runs nothing, and its status and outputs give the error `Yielded`. |
    /// | has yielded, or has run nothing | They give the error `Yielded`, until you resume or restart. |
    /// | has yielded, and [`Outputs::status`] has told you so | They start at the top. |
    ///
    /// A launch that ran nothing is not made up for later. A resume uses the parameters and inputs
    /// that were set last.
    ///
    /// A launch behind one that is under way uses a second graph, in which every step can be
    /// skipped. The first such launch instantiates that graph, and each copies the outputs if those
    /// of the launch before are still held. No graph can skip a host callback, an event, a copy
    /// with pageable, managed or array memory, or a block that is [recorded for each
    /// graph](crate::blocks#blocks-that-are-recorded-for-each-graph). So a program with both a
    /// checkpoint and such a step waits here for the launch before.
    ///
    /// # Errors
    /// [`Yielded`](crate::ErrorKind::Yielded), as in the table.
    ///
    /// This launch has no status to tell whether it yields or runs nothing. If it does, the first
    /// wait that covers it, or the first read of what it writes, gives that error instead. They do
    /// not if a later call on the replay has taken over the telling: a launch that was refused or
    /// that has outputs, a resume, or a restart.
    pub fn launch(&mut self, stream: &Stream) -> Result<()> {
        match self.status_output() {
            None => self.launch_from_top(stream, None),
            Some(status) => recoverably(|| self.launch_watched(status, stream, true)).map(drop),
        }?;
        self.check_launch(stream)
    }

    /// As [`launch`](Self::launch), but gives `false` and queues nothing where that would wait for
    /// [room](Stream::has_room) or for the launch before. No other thread may be filling the
    /// stream.
    pub fn try_launch(&mut self, stream: &Stream) -> Result<bool> {
        let outputs = self.description.rings.iter().filter(|ring| ring.kind == RingKind::Output);
        let copies = outputs.count() + self.kept.due();
        let is_ready = || Ok(stream.handle().has_room_after(copies)? && !self.must_await_status()?);
        match is_ready().map_err(|error: Error| error.reporting("launch a replay"))? {
            true => self.launch(stream).map(|()| true),
            false => Ok(false),
        }
    }

    #[inline]
    fn status_output(&self) -> Option<Output<u64>> {
        self.description.yielding.as_ref().map(|yielding| yielding.status)
    }

    fn launch_from_top(&mut self, stream: &Stream, watch: Option<&Watch>) -> Result<()> {
        if self.probes.is_some() {
            return self.launch_probed(stream, watch);
        }
        let mut prepare = || {
            self.carry_scratch(stream)?;
            self.free_outputs(stream, false)?;
            if self.running.is_due(&self.description) {
                recoverably(|| self.running.catch_up(&self.description))?;
            }
            self.let_go();
            if let Some(resumed) = &self.variants.latest {
                self.running.exec.follow(resumed)?;
                self.variants.latest = None;
            }
            self.check_for(watch)
        };
        let check = prepare().map_err(|error: Error| error.reporting("launch a replay"))?;
        self.scratch
            .in_turn(stream, || self.running.launch(stream, check))
            .map(|()| self.kept.lost = None)
    }

    #[cold]
    fn launch_probed(&mut self, stream: &Stream, watch: Option<&Watch>) -> Result<()> {
        recoverably(|| self.launch_from(Start::Top, stream, watch))
            .map(|()| self.kept.lost = None)
            .map_err(|error| error.reporting("launch a replay"))
    }

    /// As [`launch`](Self::launch), and returns a completion that gives that launch's [`Outputs`]
    /// and its [status](Outputs::status). The completion makes the call a little slower.
    ///
    /// A yield is no error of a wait for this launch, since its status tells of it.
    ///
    /// # Errors
    /// As for `launch`. If only the completion cannot be made, the launch stays queued.
    pub fn launch_with_outputs(&mut self, stream: &Stream) -> Result<Completion<Outputs>> {
        let may_be_skipped = match self.status_output() {
            None => self.launch_from_top(stream, None).map(|()| false),
            Some(status) => recoverably(|| self.launch_watched(status, stream, false)),
        };
        self.completion(stream, may_be_skipped?)
    }

    /// Of the launch that has just been queued.
    #[inline]
    fn completion(&self, stream: &Stream, may_be_skipped: bool) -> Result<Completion<Outputs>> {
        self.check_launch(stream)?;
        let rings = self.description.rings.iter().zip(&self.rings);
        let outputs = rings.filter(|(plan, _)| plan.kind == RingKind::Output);
        let slots = outputs.map(|(plan, ring)| (plan.parameter, ring.bound().clone())).collect();
        let report = self.report(may_be_skipped);
        Ok(stream.completion()?.giving(Outputs {
            parameters: self.description.parameters.clone(),
            slots,
            report,
        }))
    }

    /// How much the replay holds of the values that it is no longer bound to: see
    /// [`ReplayBuilder::budget`].
    ///
    /// Values that were refused count too, until the next whole update. The graph of each
    /// [resumed](Self::resume) label has a budget of its own, and this is the sum over all graphs.
    pub fn superseded(&self) -> Budget {
        let all = self.all_running().map(|running| running.superseded.amount());
        all.fold(Budget { owners: 0, bytes: 0 }, |sum, more| Budget {
            owners: sum.owners + more.owners,
            bytes: sum.bytes.saturating_add(more.bytes),
        })
    }

    /// Its own graph, and those of its variants.
    fn all_running(&self) -> impl Iterator<Item = &Running> {
        iter::once(&self.running).chain(self.variants.running())
    }

    /// The [`Monitor`] that watches this replay's loops and cancels its launches. Each
    /// [instance](Self::instance) has its own.
    ///
    /// # Errors
    /// [`InvalidArgument`](crate::ErrorKind::InvalidArgument) if the replay was not built to be
    /// [`monitored`](ReplayBuilder::monitored).
    pub fn monitor(&self) -> Result<Monitor> {
        self.description.monitor(&self.current_values())?.ok_or_else(|| {
            invalid("it was built without one")
                .advising("call `monitored` on its builder")
                .reporting("give a replay's monitor")
        })
    }

    /// The context that the replay belongs to.
    pub fn context(&self) -> &Context {
        &self.description.context
    }
}

impl fmt::Debug for Replay {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "Replay({} parameters, {} steps)",
            self.values.len(),
            self.description.step_count()
        )
    }
}
