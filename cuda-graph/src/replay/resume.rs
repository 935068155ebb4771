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
    /// Runs the replay's [program](crate::flow) to its end, and waits for that. At each yield it calls `on_yield` with the checkpoint's label
    /// and that launch's outputs, clears the checkpoint's flag, and [resumes](Self::resume) at the label.
    ///
    /// It returns the last launch's status and outputs. The status is [`Done`](Status::Done), unless a loop has reached its cap or
    /// the program was cancelled.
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
    /// One from `on_yield` ends the run, and leaves the program as the yield left it, with its flag raised. Another `run` then
    /// starts at the top, and [`run_from`](Self::run_from) goes on.
    pub fn run(
        &mut self,
        stream: &Stream,
        on_yield: impl FnMut(&mut Self, Label, &Outputs) -> Result<()>,
    ) -> Result<(Status, Outputs)> {
        let launch = self.launch_with_outputs(stream)?;
        self.finish_run(launch, stream, on_yield)
    }

    /// As [`run`](Self::run), for a program that goes on at `label`, as after a cap or an error of the handler. If the label is a
    /// checkpoint's, it first clears that flag.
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

    /// As [`launch_with_outputs`](Self::launch_with_outputs), for a launch that starts at a resume point of the replay's
    /// [program](crate::flow), at a checkpoint's entry test or [own resume point](crate::flow::Sequence::checkpoint_resuming_at), or
    /// behind a loop with a cap. Any label can be resumed at any time.
    ///
    /// Nothing before the label runs, and no condition is read on the way in: a loop around it is in
    /// mid-pass, and a branch around it is taken. Later passes run whole. The outputs start as the launch
    /// before left them, which takes a copy if that launch's are still held.
    ///
    /// A label's first resume also does what [`prepare_resume`](Self::prepare_resume) does.
    ///
    /// # Errors
    /// [`NotFound`](crate::ErrorKind::NotFound) if the program has no such label.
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

    /// Instantiates the graph of what is left of the program from `label` on, or brings it up to date, so
    /// that a [resume](Self::resume) need not. No step's closure runs for that, unless its block allocates.
    ///
    /// The replay keeps these graphs for the 128 labels that were used last, and for more as long as they
    /// have under 65,536 nodes in all. One is instantiated again only after a change that needs a rebuild.
    pub fn prepare_resume(&mut self, label: Label) -> Result<()> {
        self.select_variant(self.description.start_at(label))
            .and_then(|()| self.bring_up_selected())
            .map_err(|error| error.reporting(format_args!("prepare a resume at label {label}")))
    }
}
