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

/// A list of statements that is being written: a whole [program](crate::flow), or a body within
/// one.
///
/// The statements give the result of running one after another, but each waits only for those that
/// its [accesses](crate::flow#edges) conflict with.
///
/// A closure that writes a body is called once, before its statement returns. A closure that
/// describes a step is kept, and is called whenever its parameters change. A statement that fails
/// is not added. The module's page lists what is [refused](crate::flow#limits).
pub struct Sequence<'a> {
    pub(super) draft: &'a mut Draft,
    pub(super) region: Region,
}

/// The branches of a [`parallel`](Sequence::parallel) or the cases of a
/// [`switch`](Sequence::switch).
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
    /// Whoever vouches for a kernel in a program also vouches for the labels at which the program
    /// is [resumed](crate::Replay::resume), and for what is rebound before that.
    ///
    /// # Errors
    /// [`Unsupported`](crate::ErrorKind::Unsupported) for a host callback, an event, or a copy with
    /// other than device or pinned memory, in a place where it [may be skipped or
    /// repeated](crate::flow#limits). The other kinds of step give that error when the program is
    /// built.
    pub fn run(&mut self, operation: impl Into<Operation>) -> Result<()> {
        let operation = operation.into();
        self.draft.check(&operation)?;
        self.add(move |_| Ok(operation.clone()))
    }

    /// As [`run`](Self::run), for an operation that `describe` makes from the parameters' values.
    /// [`ReplayBuilder::add`](crate::ReplayBuilder::add) says when the closure runs, and what it
    /// vouches for.
    pub fn add<O: Into<Operation>>(
        &mut self,
        describe: impl Fn(&Values<'_>) -> Result<O> + Send + Sync + 'static,
    ) -> Result<()> {
        self.step(Recipe::operation(describe))
    }

    /// As [`run`](Self::run), for a [block](crate::blocks): the work that `record` puts on its
    /// capture, such as another library's calls. It is recorded again whenever a parameter that it
    /// has asked for changes.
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

    /// As [`run`](Self::run), for a copy of `graph` as it is now. Its accesses are those of its
    /// nodes.
    ///
    /// # Errors
    /// [`Unsupported`](crate::ErrorKind::Unsupported) if it has allocations or conditions.
    pub fn embed(&mut self, graph: &Graph) -> Result<()> {
        self.step(Recipe::graph(graph)?)
    }

    /// Declares a temporary buffer of `len` elements for the rest of this body, as `let` would.
    /// [`Values::scratch`] gives a step its memory, and [`Scratch`] says how long the contents
    /// last.
    ///
    /// The elements are zero each time that this place is reached, which costs a step that fills
    /// them.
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

    /// As [`scratch`](Self::scratch) without the fill, for a buffer that a step overwrites. It
    /// holds any values at first.
    ///
    /// Building or rebinding the replay fails if a step reads bytes of it before any step has
    /// surely written them. For that check:
    ///
    /// - A write does not count if its step is [skipped](Values::skip_if), is in a branch or a loop
    ///   that may not run, or is a copy or a fill with gaps.
    /// - A kernel's [`DevicePtr`](crate::DevicePtr) counts as a write of all that it is given, even
    ///   if the kernel reads it or leaves some of it alone. So a kernel that adds to a buffer needs
    ///   [`scratch`](Self::scratch).
    /// - A [barrier](crate::flow#barriers) counts as writing each buffer that it asks for.
    /// - Steps with [edges of your own](crate::ReplayBuilder::add) are checked in the order in
    ///   which you add them, whatever their edges are.
    pub fn scratch_uninit<T: Pod>(
        &mut self,
        name: impl Into<Arc<str>>,
        len: impl Into<Length>,
    ) -> Scratch<T> {
        self.draft.scratch(&mut self.region, name.into(), len.into(), false)
    }

    /// Runs branches with no edges between them, even where they use the same memory.
    ///
    /// This is for kernels that can share a buffer, such as those that use atomics or separate
    /// parts of it. Steps that use different memory overlap without it.
    ///
    /// # Limits
    /// The branches can hold no [`Label`], and their loops test no checkpoint's flag.
    ///
    /// If there is a loop, an `if` or a `switch` anywhere within, the branches run as if they were
    /// written one after another, because NVIDIA's driver 580 can hang where work runs beside a
    /// conditional node. So no branch may wait for another. To run several loops at once, give each
    /// a replay and a stream of its own.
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

    /// Runs the case with the number in `index`, counted from 0, or none if there is no such case.
    /// There can be up to 4,096.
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

    /// Runs `body`, and yields to the host with `label` if `flag` is not zero at a [test
    /// point](crate::flow#yielding-and-resuming).
    ///
    /// The test points are the checkpoint's entry and end, those of the checkpoints within it, and,
    /// outside parallel branches, the entry of each loop within it and the end of each pass. If
    /// several flags are raised, the outermost checkpoint yields. Nothing else runs in that launch,
    /// nor in the [launches](crate::Replay::launch) that are queued behind it.
    ///
    /// A resume at `label` starts at the entry test, so the flag must be cleared first.
    /// [`Replay::run`](crate::Replay::run) does that for you, and
    /// [`Replay::resume`](crate::Replay::resume) does not. If a step before the checkpoint raises
    /// the flag and must run again, use [`checkpoint_resuming_at`](Self::checkpoint_resuming_at).
    pub fn checkpoint(
        &mut self,
        label: Label,
        flag: impl Into<Word>,
        body: impl FnOnce(&mut Sequence<'_>) -> Result<()>,
    ) -> Result<()> {
        self.any_checkpoint((label, None), flag.into().into(), body)
    }

    /// As [`checkpoint`](Self::checkpoint), but a resume at `label` starts at `resume_point`.
    ///
    /// If a step before the checkpoint raises the flag, a resume at the checkpoint's entry would
    /// skip that step. So put a [`resume_point`](Self::resume_point) before the step, and name it
    /// here. It can be anywhere in the program. [`Replay::run`](crate::Replay::run) has an example.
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

    /// Marks a place for [`Replay::resume`](crate::Replay::resume) to start at. It tests nothing,
    /// and costs nothing.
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
