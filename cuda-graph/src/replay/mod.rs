//! Replays: executables that follow their parameters.

mod assembly;
mod budget;
mod builder;
mod cache;
mod follower;
mod outputs;
mod parameter;
mod plan;
mod rebind;
mod resume;
mod ring;
mod status;
mod strategy;
mod users;
mod yields;

use std::{fmt, sync::Arc};

use bytemuck::Pod;
use cuda_handles::{Completion, Error, Result, recoverably};

pub use self::{
    builder::{ReplayBuilder, Step},
    cache::{CacheBudget, CacheStats, ReplayCache},
    parameter::{Parameter, Swappable, Value, Values},
    rebind::Rebind,
    ring::{Input, Output, Outputs},
    status::{Label, Status},
};
use self::{
    follower::Followers,
    parameter::Bound,
    plan::Plan,
    ring::{Ring, Role},
    strategy::{Changes, Running},
    users::Users,
    yields::Watch,
};
pub(crate) use self::{
    plan::{Program, Source, Start, StepIndex, StepPlan, Wiring, Within},
    status::{AT_END, AT_START},
};
use crate::{
    base::budget::Budget, device::context::Context, memory::buffer::check_lengths, stream::Stream,
};

/// Work that is launched again and again, with parameters that change in between.
///
/// It keeps a description of each step beside its executable. Setting parameters patches just the
/// nodes that use them, and where the driver refuses that, updates the whole graph or builds a new
/// one. So every change works, and what is no longer bound stays within a [`Budget`].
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
pub struct Replay {
    /// By parameter.
    values: Vec<Bound>,
    /// Empty between calls, and kept for its room.
    changes: Changes,
    users: Users,
    /// Parallel to the plan's.
    rings: Vec<Ring>,
    plan: Arc<Plan>,
    running: Running,
    followers: Followers,
    /// Of a program with checkpoints, once it has been launched.
    watch: Option<Watch>,
}

impl Replay {
    /// Starts a description.
    pub fn builder(context: &Context) -> ReplayBuilder {
        ReplayBuilder::new(context)
    }

    fn of(plan: Arc<Plan>, mut values: Vec<Bound>) -> Result<Self> {
        let mut rings = Vec::new();
        for ring_plan in &plan.rings {
            let name = plan.names[ring_plan.parameter.0];
            let ring = ring_plan
                .first_slots(&plan.context, plan.slots)
                .map_err(|e| e.reporting(format_args!("make the slots of `{name}`")))?;
            values[ring_plan.parameter.0] = ring.bound().buffer.clone();
            rings.push(ring);
        }
        let (mut users, mut uses, mut all_work) =
            (Users::new(values.len()), Vec::new(), Vec::new());
        for (step, StepPlan { source, .. }) in (0..).map(StepIndex).zip(&plan.wiring.steps) {
            let values = plan.values(&values);
            all_work.push(plan.describe(step, source, &values)?);
            users.sift(step, &values.reads.into_inner(), &mut uses);
        }
        users.note(uses);
        let running = Running::new(&plan, all_work, &rings)?;
        let (changes, followers) = Default::default();
        Ok(Self { values, changes, users, rings, plan, running, followers, watch: None })
    }

    /// Another replay of the same description, whose launches can overlap with this one's. It starts
    /// with the values that this has now, so the two share buffers until one is given its own. Its
    /// inputs and outputs are its own.
    pub fn instance(&self) -> Result<Self> {
        let mut instance = Self::of(self.plan.clone(), self.values.clone())
            .map_err(|error| error.reporting("make an instance of a replay"))?;
        instance.allow_rebuilds(self.running.may_rebuild);
        Ok(instance)
    }

    /// The value that `parameter` has now.
    #[inline]
    pub fn get<V: Value>(&self, parameter: Parameter<V>) -> Result<&V> {
        parameter.value_in(self.plan.id, |index| self.values.get(index.0))
    }

    /// Starts to set parameters: `replay.rebind().swap(x, &other).apply()`.
    pub fn rebind(&mut self) -> Rebind<'_> {
        Rebind::new(self)
    }

    /// Allows or forbids new instantiations, which take about 3 µs for each node. If they are
    /// forbidden, a change that needs one fails with
    /// [`UpdateRefused`](crate::ErrorKind::UpdateRefused). A resume is never refused: see
    /// [`prepare_resume`](Self::prepare_resume).
    pub fn allow_rebuilds(&mut self, is_allowed: bool) {
        self.running.may_rebuild = is_allowed;
    }

    /// Gives `input` these elements for later launches, and zeros after them. It waits only if
    /// the host is as many writes ahead of the device as the input has
    /// [slots](ReplayBuilder::slots).
    pub fn write<T: Pod>(&mut self, input: Input<T>, elements: &[T]) -> Result<()> {
        let mut write = || {
            let len = self.get(input.0)?.len();
            check_lengths(elements.len().max(len), len)?;
            let ring = self.plan.rings.partition_point(|ring| ring.parameter.0 < input.0.index.0);
            let Ring { slots, current, .. } = &self.rings[ring];
            let next = (current + 1) % slots.len();
            let mut slot =
                input.0.value_in(self.plan.id, |_| Some(&slots[next].buffer))?.write()?;
            slot[..elements.len()].copy_from_slice(elements);
            slot[elements.len()..].fill(T::zeroed());
            drop(slot);
            self.turn_to(ring, next)
        };
        write().map_err(|error: Error| error.reporting(format_args!("write {input:?}")))
    }

    fn turn_to(&mut self, ring: usize, slot: usize) -> Result<()> {
        let binding =
            (self.plan.rings[ring].parameter, self.rings[ring].slots[slot].buffer.clone());
        self.bind(&mut [binding])?;
        self.rings[ring].current = slot;
        Ok(())
    }

    /// Queues a launch, and returns without waiting for it, as [`Executable::launch`] does. Launches
    /// of one replay never overlap, even across a rebuild or a [resume](Self::resume).
    ///
    /// A [program](crate::flow) with checkpoints never starts over behind a yield that the host has not seen.
    /// Launches that are queued behind one that yields run nothing. Only a program with a step that no branch
    /// can hold, such as a host callback, cannot be skipped like that, and here waits for the launch before.
    ///
    /// # Errors
    /// [`Yielded`](crate::ErrorKind::Yielded) once such a yield is known, until [`Outputs::status`] has given
    /// it or the program is [resumed](Self::resume) or [restarted](Self::restart). If this launch yields or is
    /// skipped, and no call on the replay has told so, the first wait that covers it, or read of what it
    /// writes, gives that error too.
    ///
    /// [`Executable::launch`]: crate::Executable::launch
    pub fn launch(&mut self, stream: &Stream) -> Result<()> {
        match self.status_output() {
            None => self.launch_from_top(stream, None),
            Some(status) => recoverably(|| self.launch_watched(status, stream, true)).map(drop),
        }
    }

    /// As [`launch`](Self::launch), but gives `false` and queues nothing where that would wait for
    /// [room](Stream::has_room) or for the launch before. No other thread may be filling the stream.
    pub fn try_launch(&mut self, stream: &Stream) -> Result<bool> {
        let is_ready = || Ok(stream.has_room()? && !self.must_await_status()?);
        match is_ready().map_err(|error: Error| error.reporting("launch a replay"))? {
            true => self.launch(stream).map(|()| true),
            false => Ok(false),
        }
    }

    #[inline]
    fn status_output(&self) -> Option<Output<u64>> {
        self.plan.program.as_ref()?.status
    }

    fn launch_from_top(&mut self, stream: &Stream, watch: Option<&Watch>) -> Result<()> {
        let mut prepare = || {
            self.free_outputs(stream, false)?;
            if self.running.is_due(&self.plan) {
                recoverably(|| self.running.catch_up(&self.plan))?;
            }
            self.let_go();
            if let Some(resumed) = &self.followers.latest {
                self.running.exec.follow(resumed)?;
                self.followers.latest = None;
            }
            self.check_for(watch)
        };
        let check = prepare().map_err(|error: Error| error.reporting("launch a replay"))?;
        self.running.launch(stream, check)
    }

    /// As [`launch`](Self::launch), and returns the completion of that launch, with its outputs and
    /// its [status](Outputs::status). That takes about 2 µs more. An error in marking the completion
    /// leaves the launch queued. A yield is no error of a wait here, since the status tells of it.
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
        let rings = self.plan.rings.iter().zip(&self.rings);
        let outputs = rings.filter(|(plan, _)| plan.role == Role::Output);
        let slots = outputs.map(|(plan, ring)| (plan.parameter, ring.bound().clone())).collect();
        let report = self.report(may_be_skipped);
        Ok(stream.completion()?.giving(Outputs { replay: self.plan.id, slots, report }))
    }

    /// How much the replay holds of what it is no longer bound to. Values that were refused count
    /// too, until the next whole update. Each [resumed](Self::resume) label's graph counts, and has a
    /// budget, by itself.
    pub fn superseded(&self) -> Budget {
        self.followers.superseded().fold(self.running.ledger.superseded(), |sum, more| Budget {
            owners: sum.owners + more.owners,
            bytes: sum.bytes.saturating_add(more.bytes),
        })
    }

    /// The context that the replay belongs to.
    pub fn context(&self) -> &Context {
        &self.plan.context
    }

    /// What the next launch does, as [`Graph::to_dot`](crate::Graph::to_dot) prints it.
    pub fn to_dot(&self) -> Result<String> {
        self.running.to_dot(&self.plan)
    }
}

impl fmt::Debug for Replay {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "Replay({} parameters, {} steps)",
            self.values.len(),
            self.plan.wiring.steps.len()
        )
    }
}
