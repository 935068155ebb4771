//! Writing a program.

use std::{fmt, sync::Arc};

use bytemuck::Pod;
use cuda_handles::{CallbackResult, Result};

use super::{
    Predicate, Scratch, Values, Word,
    description::Recipe,
    draft::{Construct, Draft},
    scratch::Length,
};
use crate::{
    base::error::invalid,
    graph::{Graph, MAX_CASES},
    op::Operation,
    program::{Checkpoint, Label, Op, Region},
    stream::capture::{Capture, CaptureOptions},
};

/// Statements with the result of running one after another: a whole [program](crate::flow), or a body within one.
///
/// A statement waits only for those that write what it uses, or use what it writes. A kernel's accesses are
/// the buffers that it is given or declares. Work whose accesses are unknown waits for all before it, and all after it
/// waits for that: events, host callbacks, another library's kernels, and a launch that
/// [keeps](Operation::keep) anything or declares no write. So do loops, branches and checkpoints, each as a whole.
///
/// Each closure that writes a body is called once, at once. A statement that fails is not added. Loops,
/// branches, checkpoints and parallel parts nest up to 64 deep.
pub struct Sequence<'a> {
    pub(super) draft: &'a mut Draft,
    pub(super) region: Region,
}

/// The branches of a [`parallel`](Sequence::parallel) or the cases of a [`switch`](Sequence::switch).
pub struct Branches<'a> {
    draft: &'a mut Draft,
    /// How many there can be.
    room: usize,
    regions: Vec<Region>,
}

impl Draft {
    pub(super) fn body(
        &mut self,
        write: impl FnOnce(&mut Sequence<'_>) -> Result<()>,
    ) -> Result<Region> {
        let mut sequence = Sequence { draft: self, region: Vec::new() };
        write(&mut sequence).map(|()| sequence.region)
    }

    fn branches(
        &mut self,
        room: usize,
        write: impl FnOnce(&mut Branches<'_>) -> Result<()>,
    ) -> Result<Vec<Region>> {
        let mut branches = Branches { draft: self, room, regions: Vec::new() };
        write(&mut branches).map(|()| branches.regions)
    }
}

impl Sequence<'_> {
    pub(super) fn step(&mut self, recipe: Recipe) -> Result<()> {
        self.region.push(self.draft.step(recipe));
        Ok(())
    }

    /// Adds the statements of `write`, unless it fails.
    pub(super) fn all_or_none(
        &mut self,
        write: impl FnOnce(&mut Sequence<'_>) -> Result<()>,
    ) -> Result<()> {
        self.region.extend(self.draft.attempt(|draft| draft.body(write))?);
        Ok(())
    }

    pub(super) fn nest(
        &mut self,
        construct: Construct,
        write: impl FnOnce(&mut Draft) -> Result<(Op, Vec<Region>)>,
    ) -> Result<()> {
        let (op, bodies) = self.draft.within(construct, write)?;
        self.region.push(self.draft.node(op, bodies));
        Ok(())
    }

    /// Adds a step that runs `operation`, whatever the parameters are.
    ///
    /// Host callbacks, events and copies with other than device or pinned memory cannot be in a loop, in a
    /// branch of an `if` or a `switch`, or in or after a checkpoint. They are refused here, and in the other
    /// kinds of step when the program is built.
    ///
    /// Whoever vouches for a kernel in a program also vouches for the labels at which it is
    /// [resumed](crate::Replay::resume), and for what is rebound before that.
    pub fn run(&mut self, operation: impl Into<Operation>) -> Result<()> {
        let operation = operation.into();
        self.draft.check(&operation)?;
        self.add(move |_| Ok(operation.clone()))
    }

    /// As [`run`](Self::run), for an operation that is made from the parameters' values: see
    /// [`ReplayBuilder::add`](crate::ReplayBuilder::add).
    pub fn add<O: Into<Operation>>(
        &mut self,
        describe: impl Fn(&Values<'_>) -> Result<O> + Send + Sync + 'static,
    ) -> Result<()> {
        self.step(Recipe::operation(describe))
    }

    /// As [`run`](Self::run), for a captured block, such as another library's calls: see
    /// [`ReplayBuilder::capture`](crate::ReplayBuilder::capture).
    pub fn capture(
        &mut self,
        label: impl Into<Arc<str>>,
        record: impl Fn(&Capture, &Values<'_>) -> CallbackResult + Send + Sync + 'static,
    ) -> Result<()> {
        self.capture_with(label, CaptureOptions::new(), record)
    }

    /// As [`capture`](Self::capture), with options.
    pub fn capture_with(
        &mut self,
        label: impl Into<Arc<str>>,
        options: CaptureOptions,
        record: impl Fn(&Capture, &Values<'_>) -> CallbackResult + Send + Sync + 'static,
    ) -> Result<()> {
        self.step(Recipe::block(label.into(), options, record))
    }

    /// As [`run`](Self::run), for a copy of `graph` as it is now. Its accesses are those of its nodes.
    ///
    /// # Errors
    /// [`Unsupported`](crate::ErrorKind::Unsupported) if it has allocations or conditions.
    pub fn embed(&mut self, graph: &Graph) -> Result<()> {
        self.step(Recipe::graph(graph)?)
    }

    /// Declares `len` elements of device memory for the statements from here to the end of this body, as `let`
    /// would. They are zero each time that this place is reached, which takes a step that fills them. They keep
    /// what is written to them through inner loops, and across yields and resumes. Those that a longer length adds
    /// before a resume are zero.
    ///
    /// Scratch buffers that are never in use together have the same memory, once all have more than 1 MiB. A step that asks for one is
    /// described again whenever they are placed: when the replay is built, and when a length has outgrown its room.
    ///
    /// ```
    /// # use cuda_graph::*;
    /// # let context = Context::with_driver(cuda_sim::Sim::new()?.driver(), 0)?;
    /// # let stream = Stream::new(&context)?;
    /// let x = DeviceBuffer::from_slice(&context, &[1u32, 2, 3])?;
    /// let (from, to) = (x.slice(..2)?, x.clone());
    /// let mut shift = Replay::builder(&context).program(|p| {
    ///     let shifted = p.scratch::<u32>("shifted", 3);
    ///     p.add(move |v| Transfer::new(&from, &v.scratch(shifted)?.slice(1..)?))?;
    ///     p.add(move |v| Transfer::new(&v.scratch(shifted)?, &to))
    /// })?;
    /// shift.launch(&stream)?;
    /// assert_eq!(x.to_vec()?, [0, 1, 2]);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn scratch<T: Pod>(
        &mut self,
        name: impl Into<Arc<str>>,
        len: impl Into<Length>,
    ) -> Scratch<T> {
        self.draft.scratch(&mut self.region, name.into(), len.into(), true)
    }

    /// As [`scratch`](Self::scratch) without the fill, for a buffer that a step overwrites.
    ///
    /// A step that reads bytes before any that may write them is refused. So is one whose writer is [skipped](Values::skip_if), is in a
    /// branch or a loop that may not run, or is a copy or a fill with gaps. Bytes that a kernel with a
    /// [`DevicePtr`](crate::DevicePtr) does not reach hold any values.
    pub fn scratch_uninit<T: Pod>(
        &mut self,
        name: impl Into<Arc<str>>,
        len: impl Into<Length>,
    ) -> Scratch<T> {
        self.draft.scratch(&mut self.region, name.into(), len.into(), false)
    }

    /// Runs branches with no edges between them, even where they use the same memory, as kernels with atomics or
    /// with parts of one buffer may. Branches that use different memory overlap without this. They can hold no label,
    /// and their loops test no flag.
    ///
    /// If there is a loop, an `if` or a `switch` anywhere within, the branches run as if they were written one after
    /// another, because NVIDIA's driver 580 can hang where work runs beside a conditional node. So no branch may wait
    /// for another.
    pub fn parallel(
        &mut self,
        branches: impl FnOnce(&mut Branches<'_>) -> Result<()>,
    ) -> Result<()> {
        self.nest(Construct::Parallel, |draft| {
            Ok((Op::Parallel, draft.branches(usize::MAX, branches)?))
        })
    }

    /// Runs `body` if `condition` holds.
    pub fn if_then(
        &mut self,
        condition: impl Into<Predicate>,
        body: impl FnOnce(&mut Sequence<'_>) -> Result<()>,
    ) -> Result<()> {
        self.if_else(condition, body, |_| Ok(()))
    }

    /// Runs `then` if `condition` holds, and else `otherwise`. A change that `then` makes to the
    /// condition does not run `otherwise`.
    pub fn if_else(
        &mut self,
        condition: impl Into<Predicate>,
        then: impl FnOnce(&mut Sequence<'_>) -> Result<()>,
        otherwise: impl FnOnce(&mut Sequence<'_>) -> Result<()>,
    ) -> Result<()> {
        let condition = condition.into();
        if condition.0.cap.is_some() {
            let refusal = invalid("its condition has a cap, which only a loop can have");
            return Err(refusal.advising("leave out `at_most`").reporting("add `if`"));
        }
        self.nest(Construct::Conditional("if"), |draft| {
            let word = draft.word(condition)?;
            Ok((Op::IfElse(word), vec![draft.body(then)?, draft.body(otherwise)?]))
        })
    }

    /// Runs the case with the number in `index`, counted from 0, or none if there is no such case. There
    /// can be up to 4,096.
    pub fn switch(
        &mut self,
        index: impl Into<Word>,
        cases: impl FnOnce(&mut Branches<'_>) -> Result<()>,
    ) -> Result<()> {
        self.switch_on(index.into().into(), cases)
    }

    /// `index` is made of a word.
    pub(super) fn switch_on(
        &mut self,
        index: Predicate,
        cases: impl FnOnce(&mut Branches<'_>) -> Result<()>,
    ) -> Result<()> {
        self.nest(Construct::Conditional("switch"), |draft| {
            Ok((Op::Switch(draft.word(index)?), draft.branches(MAX_CASES, cases)?))
        })
    }

    /// Runs `body`, and yields with `label` if `flag` is not zero at a test point: nothing else then runs
    /// in that launch, nor in the [launches](crate::Replay::launch) that are queued behind it. [`Replay::resume`](crate::Replay::resume) with this label starts at the entry test.
    ///
    /// The test points are the checkpoint's entry and end, those of the checkpoints within it, and, outside
    /// parallel branches, the entry of each loop within it and the end of each pass. If several flags are
    /// raised, the outermost checkpoint yields. [`Replay::run`](crate::Replay::run) clears the flag, and otherwise that is the
    /// caller's part.
    ///
    /// If a step before the checkpoint raises the flag, and must run again, use
    /// [`checkpoint_resuming_at`](Self::checkpoint_resuming_at).
    pub fn checkpoint(
        &mut self,
        label: Label,
        flag: impl Into<Word>,
        body: impl FnOnce(&mut Sequence<'_>) -> Result<()>,
    ) -> Result<()> {
        self.any_checkpoint((label, None), flag.into().into(), body)
    }

    /// As [`checkpoint`](Self::checkpoint), but a resume at `label` starts at `resume_point`, which the program has anywhere. Put that
    /// before the step that raises the flag, and no resume can skip the step.
    pub fn checkpoint_resuming_at(
        &mut self,
        label: Label,
        resume_point: Label,
        flag: impl Into<Word>,
        body: impl FnOnce(&mut Sequence<'_>) -> Result<()>,
    ) -> Result<()> {
        self.any_checkpoint((label, Some(resume_point)), flag.into().into(), body)
    }

    /// `flag` is made of a word.
    pub(super) fn any_checkpoint(
        &mut self,
        (label, resume_point): (Label, Option<Label>),
        flag: Predicate,
        body: impl FnOnce(&mut Sequence<'_>) -> Result<()>,
    ) -> Result<()> {
        self.nest(Construct::Checkpoint(label), |draft| {
            let checkpoint = Checkpoint { label, flag: draft.word(flag)?, resume_point };
            Ok((Op::Checkpoint(checkpoint), vec![draft.body(body)?]))
        })
    }

    /// Marks a place for [`Replay::resume`](crate::Replay::resume) to start at. It tests nothing, and costs nothing.
    pub fn resume_point(&mut self, label: Label) -> Result<()> {
        self.draft.claim(label)?;
        self.region.push(self.draft.node(Op::ResumePoint(label), Vec::new()));
        Ok(())
    }
}

impl Branches<'_> {
    /// Adds the next branch or case.
    pub fn branch(&mut self, body: impl FnOnce(&mut Sequence<'_>) -> Result<()>) -> Result<()> {
        if self.regions.len() == self.room {
            return Err(invalid(format!("a switch has up to {} cases", self.room)));
        }
        self.regions.push(self.draft.attempt(|draft| draft.body(body))?);
        Ok(())
    }
}

impl fmt::Debug for Sequence<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Sequence({} statements)", self.region.len())
    }
}

impl fmt::Debug for Branches<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Branches({})", self.regions.len())
    }
}
