//! Writing a program.

use std::{fmt, sync::Arc};

use cuda_handles::{CallbackResult, Error, ErrorKind, Result};

use super::{
    draft::{Construct, Draft},
    emit::Emitter,
    helper::{Operands, Yielding},
    tree::{self, Checkpoint, Statement, Tree},
    word::Word,
};
use crate::{
    base::error::invalid,
    graph::MAX_CASES,
    op::Operation,
    replay::{Label, Program, Replay, ReplayBuilder, Source, Start, Values},
    stream::capture::{Capture, CaptureOptions},
};

/// Statements that run one after another: a whole [program](crate::flow), or a body within one.
///
/// Each closure that writes a body is called once, at once. A statement that fails is not added. Loops,
/// branches, checkpoints and parallel parts nest up to 64 deep.
pub struct Sequence<'a> {
    draft: &'a mut Draft,
    tree: Tree,
}

/// The branches of a [`parallel`](Sequence::parallel) or the cases of a [`switch`](Sequence::switch).
pub struct Branches<'a> {
    draft: &'a mut Draft,
    /// How many there can be.
    room: usize,
    trees: Vec<Tree>,
}

impl Draft {
    fn body(&mut self, write: impl FnOnce(&mut Sequence<'_>) -> Result<()>) -> Result<Tree> {
        let mut sequence = Sequence { draft: self, tree: Vec::new() };
        write(&mut sequence).map(|()| sequence.tree)
    }

    fn branches(
        &mut self,
        room: usize,
        write: impl FnOnce(&mut Branches<'_>) -> Result<()>,
    ) -> Result<Vec<Tree>> {
        let mut branches = Branches { draft: self, room, trees: Vec::new() };
        write(&mut branches).map(|()| branches.trees)
    }
}

impl Sequence<'_> {
    fn step(&mut self, source: Source) -> Result<()> {
        self.tree.push(Statement::Step(self.draft.step(source)));
        Ok(())
    }

    fn nest(
        &mut self,
        construct: Construct,
        write: impl FnOnce(&mut Draft) -> Result<Statement>,
    ) -> Result<()> {
        self.tree.push(self.draft.within(construct, write)?);
        Ok(())
    }

    /// Adds a step that runs `operation`, whatever the parameters are.
    ///
    /// Host callbacks, events and copies with other than device or pinned memory cannot be in a loop, in a
    /// branch of an `if` or a `switch`, or in or after a checkpoint. They are refused here, and in the other
    /// kinds of step when the program is built.
    ///
    /// Whoever vouches for a kernel in a program also vouches for the labels at which it is
    /// [resumed](Replay::resume), and for what is rebound before that.
    pub fn run(&mut self, operation: impl Into<Operation>) -> Result<()> {
        let operation = operation.into();
        self.draft.check(&operation)?;
        self.add(move |_| Ok(operation.clone()))
    }

    /// As [`run`](Self::run), for an operation that is made from the parameters' values: see
    /// [`ReplayBuilder::add`].
    pub fn add<O: Into<Operation>>(
        &mut self,
        describe: impl Fn(&Values<'_>) -> Result<O> + Send + Sync + 'static,
    ) -> Result<()> {
        self.step(Source::operation(describe))
    }

    /// As [`run`](Self::run), for a captured block, such as another library's calls: see
    /// [`ReplayBuilder::capture`].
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
        self.step(Source::block(label.into(), options, record))
    }

    /// Runs branches that can overlap, and goes on when all have ended. They can hold no label, and their
    /// loops test no flag.
    pub fn parallel(
        &mut self,
        branches: impl FnOnce(&mut Branches<'_>) -> Result<()>,
    ) -> Result<()> {
        self.nest(Construct::Parallel, |draft| {
            draft.branches(usize::MAX, branches).map(Statement::Parallel)
        })
    }

    /// Runs `body` if `condition` is not zero.
    pub fn if_then(
        &mut self,
        condition: impl Into<Word>,
        body: impl FnOnce(&mut Sequence<'_>) -> Result<()>,
    ) -> Result<()> {
        self.if_else(condition, body, |_| Ok(()))
    }

    /// Runs `then` if `condition` is not zero, and else `otherwise`. A change that `then` makes to the
    /// condition does not run `otherwise`.
    pub fn if_else(
        &mut self,
        condition: impl Into<Word>,
        then: impl FnOnce(&mut Sequence<'_>) -> Result<()>,
        otherwise: impl FnOnce(&mut Sequence<'_>) -> Result<()>,
    ) -> Result<()> {
        self.nest(Construct::Conditional("if"), |draft| {
            let word = draft.word(condition.into())?;
            Ok(Statement::IfElse(word, [draft.body(then)?, draft.body(otherwise)?]))
        })
    }

    /// Runs the case with the number in `index`, counted from 0, or none if there is no such case. There
    /// can be up to 4,096.
    pub fn switch(
        &mut self,
        index: impl Into<Word>,
        cases: impl FnOnce(&mut Branches<'_>) -> Result<()>,
    ) -> Result<()> {
        self.nest(Construct::Conditional("switch"), |draft| {
            Ok(Statement::Switch(draft.word(index.into())?, draft.branches(MAX_CASES, cases)?))
        })
    }

    /// Runs `body` for as long as `condition` is not zero, which is read before each pass.
    pub fn while_loop(
        &mut self,
        condition: impl Into<Word>,
        body: impl FnOnce(&mut Sequence<'_>) -> Result<()>,
    ) -> Result<()> {
        self.nest(Construct::Conditional("while_loop"), |draft| {
            Ok(Statement::While(draft.word(condition.into())?, draft.body(body)?))
        })
    }

    /// Runs `body` once, and again for as long as `condition` is not zero at its end.
    pub fn do_while(
        &mut self,
        condition: impl Into<Word>,
        body: impl FnOnce(&mut Sequence<'_>) -> Result<()>,
    ) -> Result<()> {
        self.nest(Construct::Conditional("do_while"), |draft| {
            Ok(Statement::DoWhile(draft.word(condition.into())?, draft.body(body)?))
        })
    }

    /// Runs `body`, and yields with `label` if `flag` is not zero at a test point: nothing else then runs
    /// in that launch, nor in the [launches](Replay::launch) that are queued behind it. [`Replay::resume`] with this label starts at the entry test.
    ///
    /// The test points are the checkpoint's entry and end, those of the checkpoints within it, and, outside
    /// parallel branches, the entry of each loop within it and the end of each pass. If several flags are
    /// raised, the outermost checkpoint yields. Clearing the flag is the caller's part.
    pub fn checkpoint(
        &mut self,
        label: Label,
        flag: impl Into<Word>,
        body: impl FnOnce(&mut Sequence<'_>) -> Result<()>,
    ) -> Result<()> {
        self.nest(Construct::Checkpoint(label), |draft| {
            let checkpoint = Checkpoint { label, flag: draft.word(flag.into())? };
            Ok(Statement::Checkpoint(checkpoint, draft.body(body)?))
        })
    }

    /// Marks a place for [`Replay::resume`] to start at. It tests nothing, and costs nothing.
    pub fn resume_point(&mut self, label: Label) -> Result<()> {
        self.draft.claim(label)?;
        self.tree.push(Statement::ResumePoint(label));
        Ok(())
    }
}

impl Branches<'_> {
    /// Adds the next branch or case.
    pub fn branch(&mut self, body: impl FnOnce(&mut Sequence<'_>) -> Result<()>) -> Result<()> {
        if self.trees.len() == self.room {
            return Err(invalid(format!("a switch has up to {} cases", self.room)));
        }
        self.trees.push(self.draft.attempt(|draft| draft.body(body))?);
        Ok(())
    }
}

impl ReplayBuilder {
    /// Builds the replay from a [program](crate::flow), which `write` gives to the sequence. The builder
    /// must have no steps of its own.
    pub fn program(
        mut self,
        write: impl FnOnce(&mut Sequence<'_>) -> Result<()>,
    ) -> Result<Replay> {
        let blame = |error: Error| error.reporting("build a program");
        let mut draft = Draft::new(self.context());
        let tree = draft.body(write).map_err(blame)?;

        let yielding = draft
            .has_checkpoint()
            .then(|| Yielding { stop: self.scratch("stop"), status: self.output("status", 2) });
        let Draft { context, steps, words, .. } = draft;
        let emitter = Emitter::new(steps, Operands { context, replay: self.id(), words, yielding });
        let wiring = emitter.wire(&tree, false).map_err(blame)?;
        let wire = move |start| {
            let Start::At(label) = start else { return emitter.wire(&tree, true) };
            let unknown = || Error::new(ErrorKind::NotFound, "its program has no such label");
            emitter.wire(&tree::rest(&tree, label).ok_or_else(unknown)?, false)
        };
        let status = yielding.map(|yielding| yielding.status);
        self.build_wired(wiring, Program { status, wire: Box::new(wire) })
    }
}

impl fmt::Debug for Sequence<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Sequence({} statements)", self.tree.len())
    }
}

impl fmt::Debug for Branches<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Branches({})", self.trees.len())
    }
}
