//! Launches that start at a label.

use cuda_handles::{Completion, Error, Result, recoverably};

use super::{Replay, ring::Outputs, yields::Watch};
use crate::{flow::Start, program::Label, stream::Stream};

impl Replay {
    /// As [`launch_with_outputs`](Self::launch_with_outputs), for a launch that starts at a resume point of the replay's
    /// [program](crate::flow), or at a checkpoint's entry test. Any label can be resumed at any time.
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
        recoverably(|| self.launch_from(Start::At(label), stream, None).map_err(blame))?;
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
        self.select_variant(Start::At(label))
            .and_then(|()| self.bring_up_selected())
            .map_err(|error| error.reporting(format_args!("prepare a resume at label {label}")))
    }
}
