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

/// Collects the parameters and the work of a [`Replay`](crate::Replay).
/// [`Replay::builder`](crate::Replay::builder) makes one.
///
/// Declare the [parameters](Self::parameter), [inputs](Self::input) and [outputs](Self::output)
/// first. Then give the work in one of two ways:
///
/// - As a [`program`](Self::program), whose edges are inferred, and which can have loops, branches
///   and checkpoints. Most code wants this.
/// - As [steps](Self::add) with edges that you list, followed by [`build`](Self::build).
///
/// A builder that has steps can still end with a program, which then follows them. Mistakes are
/// reported when the replay is built.
///
/// ```
/// # use cuda_graph::*;
/// # let context = Context::with_driver(cuda_sim::Sim::new()?.driver(), 0)?;
/// # let stream = Stream::new(&context)?;
/// let x = DeviceBuffer::<f32>::zeroed(&context, 2)?;
/// let mut plan = Replay::builder(&context);
/// let (input, output) = (plan.input::<f32>("input", 2), plan.output::<f32>("output", 2));
/// let x = plan.parameter("x", x);
/// let mut replay = plan.program(|p| {
///     p.add(move |v| Transfer::new(v.input(input)?, v.get(x)?))?;
///     p.add(move |v| Transfer::new(v.get(x)?, v.output(output)?))
/// })?;
///
/// replay.write(input, &[1.0, 2.0])?;
/// let outputs = replay.launch_with_outputs(&stream)?.wait()?;
/// assert_eq!(*outputs.read(output)?, [1.0, 2.0]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct ReplayBuilder {
    draft: Draft,
    /// The scratch buffers' declarations and fills.
    start: Region,
    /// The steps with edges of their own.
    wired: Region,
    defect: Option<Error>,
}

/// A step that a [`ReplayBuilder`] has been given. List it in the `after` of later steps that must
/// follow it.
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

    /// Declares a parameter with its first value, which [`Replay::rebind`](crate::Replay::rebind)
    /// can change later. [`Value`] lists the types that it can have.
    ///
    /// Errors give the parameter's name, which need not be unique.
    pub fn parameter<V: Value>(&mut self, name: impl Into<Arc<str>>, value: V) -> Parameter<V> {
        self.draft.parameter(name.into(), Arc::new(value)).0
    }

    /// Declares `len` elements that the host [writes](crate::Replay::write) before a launch, and
    /// that a step [reads](Values::input) from pinned memory. They are zero until the first write.
    ///
    /// An input is a ring of pinned [slots](Self::slots), so the host can write it while earlier
    /// launches still read their own. A step that uses it is described again at each write.
    pub fn input<T: Pod>(&mut self, name: impl Into<Arc<str>>, len: usize) -> Input<T> {
        Input(self.draft.ring(name.into(), len, RingKind::Input))
    }

    /// Declares `len` elements that a step [writes](Values::output) to pinned memory, and that come
    /// with the completion of each
    /// [`Replay::launch_with_outputs`](crate::Replay::launch_with_outputs).
    ///
    /// An output is a ring of pinned slots, so later launches leave an earlier one's
    /// [`Outputs`](crate::Outputs) alone. A step that uses it is described again whenever a launch
    /// takes another slot.
    pub fn output<T: Pod>(&mut self, name: impl Into<Arc<str>>, len: usize) -> Output<T> {
        Output(self.draft.ring(name.into(), len, RingKind::Output))
    }

    /// As [`Sequence::scratch`], for a buffer that all the replay's steps can use.
    pub fn scratch<T: Pod>(
        &mut self,
        name: impl Into<Arc<str>>,
        len: impl Into<Length>,
    ) -> Scratch<T> {
        self.draft.scratch(&mut self.start, name.into(), len.into(), true)
    }

    /// As [`Sequence::scratch_uninit`], for a buffer that all the replay's steps can use.
    pub fn scratch_uninit<T: Pod>(
        &mut self,
        name: impl Into<Arc<str>>,
        len: impl Into<Length>,
    ) -> Scratch<T> {
        self.draft.scratch(&mut self.start, name.into(), len.into(), false)
    }

    /// Adds a step that runs the operation which `describe` makes of the parameters' values. It
    /// follows the steps in `after`, and no others: the edges are yours to get right.
    ///
    /// `describe` runs when the replay is built, and again whenever a parameter that it has asked
    /// for changes. So it can derive anything from them, such as a length, a slice, a grid or a
    /// field of a struct. It can also fail with an error of [its own](Error::other).
    ///
    /// Whoever vouches for a kernel launch in `describe` vouches for it with the first values, and
    /// with any buffer of the same length in the place of another.
    ///
    /// # Limits
    /// The edges that you list have no [kind](crate::EdgeKind): the [optimizer](Self::optimize)
    /// chooses which are programmatic. A step cannot use a [`GraphBuffer`](crate::GraphBuffer), so
    /// give it a [scratch buffer](Self::scratch) instead.
    pub fn add<O: Into<Operation>>(
        &mut self,
        describe: impl Fn(&Values<'_>) -> Result<O> + Send + Sync + 'static,
        after: &[Step],
    ) -> Step {
        self.push(Recipe::operation(describe), after)
    }

    /// Adds a *block*: a step that runs the work which `record` puts on its [`Capture`], such as
    /// [another library's calls](Capture::foreign). It follows the steps in `after`.
    ///
    /// The block is recorded again whenever a parameter that it has asked for changes, and `record`
    /// can run more than once for one change. The block's nodes become the replay's own, and what
    /// it allocates on its stream becomes scratch memory. The [`blocks`](crate::blocks) module has
    /// the rules and an example.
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

    /// Adds a step that runs a copy of `graph` as it is now, after the steps in `after`.
    ///
    /// A graph that has allocations or conditions is refused when the replay is built.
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

    /// Turns every optimization on, as it is by default, or off.
    ///
    /// | With them | Without them |
    /// |---|---|
    /// | Statements have only the [edges](crate::flow#edges) that their accesses need. | Each waits for the whole of the one before it. |
    /// | [Scratch buffers](Scratch#placement) that are never in use together share memory. | Each has memory of its own. |
    /// | A kernel can start early, and short copies and fills run as kernels. | All edges are ordinary, and the driver does the copies and fills. |
    /// | Short branches and loops use gates. | Each has a conditional node. |
    ///
    /// If turning them off changes a result, a kernel touches memory that it has not declared, and
    /// [`Replay::compare_with_plain`](crate::Replay::compare_with_plain) names the step.
    /// [`Replay::explain`](crate::Replay::explain) says what the optimizer has done to a replay,
    /// and why it has left a step alone.
    ///
    /// # Kernels that start early
    ///
    /// Between two dependent kernels the GPU is idle while it starts the second. From compute
    /// capability 9.0 on, a *programmatic* edge lets the second start beside the first, and wait on
    /// the device until that has ended. [`Module::from_ptx`](crate::Module::from_ptx) gives your
    /// kernels that wait, so each still sees all that the kernels before it wrote.
    ///
    /// An edge is programmatic if both of its ends run as kernels, and the later one waits before
    /// it touches memory. That holds for inferred edges and for those that you list. These edges
    /// stay ordinary:
    ///
    /// - One to or from a cooperative kernel, a block that is not imported, an embedded graph or a
    ///   conditional node.
    /// - One from a small grid, of up to two blocks for each multiprocessor, to a larger one. The
    ///   waiting blocks would hold the whole GPU for as long as the small grid runs. The grids
    ///   count as they are when the replay's graph is built.
    /// - One within a loop or a branch, with a driver before CUDA 13.0.
    ///
    /// Some kernels need not wait for the one before to let them start, and begin as soon as that
    /// has. These are a [helper](crate::flow#the-graph) that follows just one kernel, and a small
    /// kernel behind one of an imported block that is known as
    /// [`Results`](crate::blocks::KernelKind::Results).
    ///
    /// A copy or a fill would break a chain of such edges. So in a replay that has a kernel which
    /// waits, a fill or a contiguous copy of up to 64 KiB within device memory runs as one of the
    /// library's kernels. It stays a kernel if a rebind makes it longer.
    ///
    /// A rebind is a rebuild if it gives a step behind a programmatic edge a kernel that does not
    /// wait first.
    ///
    /// # Gates
    ///
    /// A conditional node costs several microseconds each time that it is reached, which is more
    /// than many kernels take. With compute capability 9.0 and CUDA 13.0, a short body gets a
    /// *gate* instead, which is a word that a helper sets. The steps behind it run as their
    /// kernels' [twins](crate::Module::from_ptx), which always start, and return at once if the
    /// word is zero. The results, the yields and the resumes stay exactly the same.
    ///
    /// A step behind a closed gate still takes about 0.6 µs, so only short bodies get gates. A
    /// body's *size* counts 1 for each helper, 7 for each conditional node that it keeps, and 1 for
    /// each step. A step with a larger grid counts 1 for each two blocks per multiprocessor.
    ///
    /// | What | Becomes |
    /// |---|---|
    /// | a branch of an `if`, up to a size of 8 | its steps, behind a gate |
    /// | steps that a yield could skip, up to a size of 32 | the same |
    /// | a loop up to a size of 8 that keeps no conditional node within it | one pass, and then a WHILE node with 2 to 4 passes in its body, each behind the loop's gate |
    ///
    /// So a loop of one pass never enters its node, and a long one pays for the node once in
    /// several passes. The sizes count as they are when the replay's graph is built. A rebind that
    /// takes a single step past 32 is a rebuild if [rebuilds are
    /// allowed](crate::Replay::allow_rebuilds), and otherwise a patch.
    ///
    /// A `switch` keeps its node, and so does a body that has any of these:
    ///
    /// - A launch that cannot run as a twin.
    /// - A block that is not imported, an embedded graph, or a copy or a fill that does not run as
    ///   a kernel.
    /// - A `do_while` that is not unrolled and that no helper starts.
    ///
    /// A rebind that gives such work to a step behind a gate is a rebuild, and that body keeps its
    /// node from then on.
    ///
    /// Nsight also shows the passes and branches that did nothing behind a gate.
    /// [`Replay::profile`](crate::Replay::profile) does not count them.
    #[must_use]
    pub fn optimize(mut self, optimizes: bool) -> Self {
        self.draft.description.optimizes = optimizes;
        self
    }

    /// Gives the replay a [`Monitor`](super::Monitor), with which the host watches its loops and
    /// cancels its launches.
    ///
    /// Each pass of a loop then reads and writes the host's memory, which makes it slower. A
    /// cancellation skips all that follows a loop, so that work has the same
    /// [limits](crate::flow#limits) as the work after a checkpoint.
    #[must_use]
    pub fn monitored(mut self) -> Self {
        self.draft.has_monitor = true;
        self
    }

    /// Sets how much the replay may hold of the buffers and other values that it is no longer bound
    /// to.
    ///
    /// A patched executable keeps what it was bound to before. Once that passes the budget, the
    /// replay makes a whole update, which releases it after the launches in flight. Buffers that
    /// take turns need a budget that fits them all.
    #[must_use]
    pub fn budget(mut self, budget: Budget) -> Self {
        self.draft.description.budget = budget;
        self
    }

    /// Sets how many pinned slots each input has, which is how many launches the host can write
    /// ahead: 16 by default, and from 1 to 1,024. An output has a slot for each result that is
    /// held, and keeps up to this many.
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

    /// Ends the description with the statements of `write`, and gives it with the parameters' first
    /// values.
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
