//! Launches that start at a label.

use cuda_handles::{Completion, Error, Result, recoverably};

use super::{Replay, ring::Outputs, yields::Watch};
use crate::{
    flow::Start,
    op::Fill,
    program::{Label, Status},
    stream::Stream,
};

impl Replay {
    /// Launches the replay's [program](crate::flow), handles its yields, and waits for its end.
    ///
    /// At each yield it calls `on_yield` with the checkpoint's label and that launch's outputs. It
    /// then clears the checkpoint's flag, and [resumes](Self::resume) at the label.
    ///
    /// It returns the last launch's status and outputs. The status is [`Done`](Status::Done),
    /// unless a loop has reached its cap or the program was cancelled.
    ///
    /// ```
    /// # use cuda_graph::*;
    /// use cuda_graph::flow::{Label, Status};
    /// # let context = Context::with_driver(cuda_sim::Sim::new()?.driver(), 0)?;
    /// # let stream = Stream::new(&context)?;
    ///
    /// const ASSEMBLY: Label = Label(0);
    /// const OVERFLOW: Label = Label(1);
    /// let is_full = DeviceBuffer::<u32>::zeroed(&context, 1)?;
    /// let (mut plan, theirs) = (Replay::builder(&context), is_full.clone());
    /// let room = plan.parameter("room", 100u32);
    /// let mut replay = plan.program(|p| {
    ///     p.resume_point(ASSEMBLY)?;
    ///     p.add(move |v| Fill::new(&theirs, (*v.get(room)? < 300).into()))?;
    ///     p.checkpoint_resuming_at(OVERFLOW, ASSEMBLY, &is_full, |_| Ok(()))
    /// })?;
    ///
    /// let (status, _) = replay.run(&stream, |replay, _label, _outputs| {
    ///     let doubled = 2 * replay.get(room)?;
    ///     // SAFETY: no kernel depends on the room.
    ///     unsafe { replay.rebind().set(room, doubled) }.apply().map(drop)
    /// })?;
    /// assert_eq!((status, *replay.get(room)?), (Status::Done, 400));
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Errors
    /// An error from `on_yield` ends the run, and leaves the program as the yield left it, with its
    /// flag raised. [`run_from`](Self::run_from) goes on from there, while another `run` starts at
    /// the top.
    pub fn run(
        &mut self,
        stream: &Stream,
        on_yield: impl FnMut(&mut Self, Label, &Outputs) -> Result<()>,
    ) -> Result<(Status, Outputs)> {
        let launch = self.launch_with_outputs(stream)?;
        self.finish_run(launch, stream, on_yield)
    }

    /// As [`run`](Self::run), but starts at `label`. Use it to go on after a loop has reached its
    /// cap, or after `on_yield` has failed.
    ///
    /// If the label is a checkpoint's, this first clears that checkpoint's flag.
    pub fn run_from(
        &mut self,
        label: Label,
        stream: &Stream,
        on_yield: impl FnMut(&mut Self, Label, &Outputs) -> Result<()>,
    ) -> Result<(Status, Outputs)> {
        let launch = self.clear_and_resume(label, stream)?;
        self.finish_run(launch, stream, on_yield)
    }

    fn finish_run(
        &mut self,
        mut launch: Completion<Outputs>,
        stream: &Stream,
        mut on_yield: impl FnMut(&mut Self, Label, &Outputs) -> Result<()>,
    ) -> Result<(Status, Outputs)> {
        loop {
            let outputs = launch.wait()?;
            let label = match outputs.status()? {
                Status::Yielded(label) => label,
                status => return Ok((status, outputs)),
            };
            on_yield(self, label, &outputs)?;
            // The resume then need not copy them.
            drop(outputs);
            launch = self.clear_and_resume(label, stream)?;
        }
    }

    fn clear_and_resume(&mut self, label: Label, stream: &Stream) -> Result<Completion<Outputs>> {
        self.clear_flag(label, stream).map_err(|error| {
            error.reporting(format_args!("clear the flag of checkpoint {label}"))
        })?;
        self.resume(label, stream)
    }

    fn clear_flag(&mut self, label: Label, stream: &Stream) -> Result<()> {
        // A flag in a scratch buffer that has moved would be copied over the cleared one.
        self.carry_scratch(stream)?;
        let Some(flag) = self.description.flag(label, &self.current_values())? else {
            return Ok(());
        };
        self.follow_launches(stream)?;
        self.submit_before_launch(Fill::new(&flag, 0)?.into(), stream)
    }

    /// As [`launch_with_outputs`](Self::launch_with_outputs), for a launch that starts at a label
    /// of the replay's [program](crate::flow). Any label can be resumed at any time, and parameters
    /// can be rebound before.
    ///
    /// | The label of | The launch starts |
    /// |---|---|
    /// | a resume point | there |
    /// | a checkpoint | at its entry test, or at [the resume point that it names](crate::flow::Sequence::checkpoint_resuming_at) |
    /// | a loop's cap | after the loop |
    ///
    /// Nothing before that place runs, and no condition is read on the way in. A loop around it is
    /// in mid-pass, with the number of the pass that yielded, and a branch around it is taken.
    /// Later passes run whole. The outputs start as the launch before left them, which takes a copy
    /// if that launch's outputs are still held.
    ///
    /// This does not clear the checkpoint's flag, so clear it first or the launch yields again. The
    /// host cannot reach a flag in a scratch buffer: only [`run`](Self::run),
    /// [`run_from`](Self::run_from) or a step after a resume point can clear that.
    ///
    /// A label's first resume also does what [`prepare_resume`](Self::prepare_resume) does.
    ///
    /// # Errors
    /// - [`NotFound`](crate::ErrorKind::NotFound) if the program has no such label.
    /// - [`InvalidArgument`](crate::ErrorKind::InvalidArgument) if a rebind has made the program
    ///   need a scratch buffer whose [contents were not kept](crate::flow::Scratch#contents).
    pub fn resume(&mut self, label: Label, stream: &Stream) -> Result<Completion<Outputs>> {
        let blame =
            |error: Error| error.reporting(format_args!("resume a replay at label {label}"));
        self.expect_nothing_lost().map_err(blame)?;
        recoverably(|| {
            self.launch_from(self.description.start_at(label), stream, None).map_err(blame)
        })?;
        self.watch_anew();
        self.completion(stream, false)
    }

    pub(super) fn launch_from(
        &mut self,
        start: Start,
        stream: &Stream,
        watch: Option<&Watch>,
    ) -> Result<()> {
        // An unknown label fails before anything is queued.
        self.select_variant(start)?;
        self.follow_launches(stream)?;
        let carried = self.carry_scratch(stream).and_then(|()| self.free_outputs(stream, true));
        let check = carried.and_then(|()| self.check_for(watch));
        let launched = check.and_then(|check| {
            self.bring_up_selected()?;
            self.scratch.in_turn(stream, || self.selected().launch(stream, check))
        });
        // Even a failure can leave work queued, which the next launch must follow.
        self.variants.latest = Some(stream.handle().launches());
        self.let_go();
        launched
    }

    /// Instantiates the graph that a [resume](Self::resume) at `label` launches, or brings it up to
    /// date, so that the resume itself is quick.
    ///
    /// What is left of the program from a label on is a graph of its own, so labels cost other
    /// launches nothing. That graph has the same work, with each step once more for each loop that
    /// holds both the step and the label. No step's closure runs for it, except that of a block
    /// which is [recorded for each graph](crate::blocks#blocks-that-are-recorded-for-each-graph).
    ///
    /// The replay keeps these graphs for the 128 labels that were used last, and for more as long
    /// as they have under 65,536 nodes in all. The driver holds about 8 KiB for each node of each.
    /// A graph that is kept is instantiated again only after a change that needs a rebuild.
    pub fn prepare_resume(&mut self, label: Label) -> Result<()> {
        self.select_variant(self.description.start_at(label))
            .and_then(|()| self.bring_up_selected())
            .map_err(|error| error.reporting(format_args!("prepare a resume at label {label}")))
    }
}
