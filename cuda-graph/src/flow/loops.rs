//! Writing loops, and the counts of their passes.

use cuda_handles::Result;

use super::{Number, Predicate, Scratch, Sequence, draft::Construct};
use crate::{
    base::error::invalid,
    compile::CANCEL,
    program::{Loop, Op, Region},
};

/// A loop whose body is being written.
#[derive(Default)]
pub(super) struct OpenLoop {
    /// The count of its passes, once anything needs that.
    count: Option<Scratch<u32>>,
    /// What declares and zeroes the count, before the loop.
    before: Region,
}

impl OpenLoop {
    pub(super) fn lacks_count(&self) -> bool {
        self.count.is_none()
    }
}

impl Sequence<'_> {
    /// Runs `body` for as long as `condition` holds, which is read before each pass.
    ///
    /// If the condition always holds, only a [cap](Predicate::at_most), a yield or a
    /// [`Monitor`](super::Monitor) ends the loop.
    pub fn while_loop(
        &mut self,
        condition: impl Into<Predicate>,
        body: impl FnOnce(&mut Sequence<'_>) -> Result<()>,
    ) -> Result<()> {
        self.labelled_loop(("while_loop", Op::While), condition.into(), body)
    }

    /// Runs `body` once, and again for as long as `condition` holds at its end.
    pub fn do_while(
        &mut self,
        condition: impl Into<Predicate>,
        body: impl FnOnce(&mut Sequence<'_>) -> Result<()>,
    ) -> Result<()> {
        self.labelled_loop(("do_while", Op::DoWhile), condition.into(), body)
    }

    /// Runs `body` this many times.
    ///
    /// `passes` is a constant, a parameter, or an element on the device: see [`Number`]. A change
    /// of such a parameter is a [patch](crate::Applied::Patched).
    ///
    /// ```
    /// # use cuda_graph::*;
    /// # let context = Context::with_driver(cuda_sim::Sim::new()?.driver(), 0)?;
    /// # let stream = Stream::new(&context)?;
    /// let last = DeviceBuffer::<u32>::zeroed(&context, 1)?;
    /// let (mut plan, theirs) = (Replay::builder(&context), last.clone());
    /// let steps = plan.parameter("steps", 10u32);
    /// let mut replay = plan.program(|p| {
    ///     p.repeat(steps, |p| {
    ///         let pass = p.pass()?;
    ///         p.add(move |v| Transfer::new(&v.scratch(pass)?, &theirs))
    ///     })
    /// })?;
    /// replay.launch(&stream)?;
    /// assert_eq!(last.to_vec()?, [9]);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn repeat(
        &mut self,
        passes: impl Into<Number<u32>>,
        body: impl FnOnce(&mut Sequence<'_>) -> Result<()>,
    ) -> Result<()> {
        self.any_loop(("repeat", Op::While), Predicate::times(passes.into()), body)
    }

    /// The number of the innermost loop's current pass, counted from 0, as a buffer of one element.
    /// Give a kernel `v.scratch(pass)?` as a `ConstPtr<u32>`.
    ///
    /// After the loop it holds the number of passes that were made. A resume within the loop goes
    /// on with the number of the pass that yielded. A loop that counts has a step before it that
    /// zeroes the count, and no further kernel in its passes.
    ///
    /// # Errors
    /// [`InvalidArgument`](crate::ErrorKind::InvalidArgument) if no loop is around this place.
    pub fn pass(&mut self) -> Result<Scratch<u32>> {
        let Some(OpenLoop { count, mut before }) = self.draft.loops.pop() else {
            return Err(invalid("no loop is around this place")
                .advising("ask for it in the body of a loop")
                .reporting("give the number of a pass"));
        };
        let count = count
            .unwrap_or_else(|| self.draft.scratch(&mut before, "pass".into(), 1usize.into(), true));
        self.draft.loops.push(OpenLoop { count: Some(count), before });
        Ok(count)
    }

    /// The label of its cap, if it has one, marks the place behind it.
    fn labelled_loop(
        &mut self,
        kind: (&'static str, fn(Loop) -> Op),
        condition: Predicate,
        body: impl FnOnce(&mut Sequence<'_>) -> Result<()>,
    ) -> Result<()> {
        let label = condition.0.cap_label;
        self.all_or_none(|p| {
            p.any_loop(kind, condition, body)?;
            label.map_or(Ok(()), |label| p.resume_point(label))
        })
    }

    /// A `condition` that has a count already is that of an included replay, which declares it.
    pub(super) fn any_loop(
        &mut self,
        (name, op): (&'static str, fn(Loop) -> Op),
        mut condition: Predicate,
        body: impl FnOnce(&mut Sequence<'_>) -> Result<()>,
    ) -> Result<()> {
        let (mut before, depth) = (Region::new(), self.draft.loops.len());
        self.draft.loops.push(OpenLoop::default());
        let written = self.draft.within(Construct::Conditional(name), |draft| {
            draft.loop_count += 1;
            condition.0.watched_at = draft.has_monitor.then_some(CANCEL + draft.loop_count);
            let needs_count =
                condition.0.passes.is_none() && (draft.has_monitor || condition.0.cap.is_some());
            let word = draft.word(condition)?;
            let body = draft.body(|p| {
                needs_count.then(|| p.pass()).transpose()?;
                body(p)
            })?;
            let open = std::mem::take(&mut draft.loops[depth]);
            let Predicate(decision) = &mut draft.description.words[word.0];
            decision.passes = decision.passes.take().or(open.count.map(|it| Number::from(it).0));
            let (is_counted, can_stop) = (decision.passes.is_some(), decision.cap_label.is_some());
            before = open.before;
            Ok(draft.node(op(Loop { word, is_counted, can_stop }), vec![body]))
        });
        self.draft.loops.truncate(depth);
        self.region.extend(before.into_iter().chain([written?]));
        Ok(())
    }
}
