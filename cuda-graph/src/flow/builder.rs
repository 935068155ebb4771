//! Writing a program.

use std::{fmt, sync::Arc};

use cuda_handles::{CallbackResult, Error, ErrorKind, Result};
use rustc_hash::FxHashSet;

use super::{
    emit::Emitter,
    helper::{Operands, Yielding},
    tree::{self, Checkpoint, Statement, StepId, Tree, WordId},
    word::Word,
};
use crate::{
    capture::{Capture, CaptureOptions},
    context::Context,
    error::invalid,
    graph::MAX_CASES,
    op::Operation,
    replay::{Label, Program, Replay, ReplayBuilder, Source, Values},
};

const MAX_DEPTH: usize = 64;

/// What all parts of a program have been given.
struct Draft {
    context: Context,
    steps: Vec<Source>,
    words: Vec<Word>,
    labels: FxHashSet<Label>,
    /// The same, in the order of their adding.
    label_order: Vec<Label>,
}

#[derive(Clone, Copy, Default)]
struct Nesting {
    depth: usize,
    is_parallel: bool,
}

/// Statements that run one after another: a whole [program](crate::flow), or a body within one.
///
/// Each closure that writes a body is called once, at once. A statement that fails is not added. Loops,
/// branches, checkpoints and parallel parts nest up to 64 deep.
pub struct Sequence<'a> {
    draft: &'a mut Draft,
    nesting: Nesting,
    tree: Tree,
}

/// The branches of a [`parallel`](Sequence::parallel) or the cases of a [`switch`](Sequence::switch).
pub struct Branches<'a> {
    draft: &'a mut Draft,
    nesting: Nesting,
    /// How many there can be.
    room: usize,
    trees: Vec<Tree>,
}

impl Draft {
    /// If `write` fails, its labels are free again.
    fn attempt<T>(&mut self, write: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        let before = self.label_order.len();
        write(self).inspect_err(|_| {
            self.label_order.drain(before..).for_each(|label| _ = self.labels.remove(&label));
        })
    }

    fn body(
        &mut self,
        nesting: Nesting,
        write: impl FnOnce(&mut Sequence<'_>) -> Result<()>,
    ) -> Result<Tree> {
        let mut sequence = Sequence { draft: self, nesting, tree: Vec::new() };
        write(&mut sequence).map(|()| sequence.tree)
    }

    fn branches(
        &mut self,
        nesting: Nesting,
        room: usize,
        write: impl FnOnce(&mut Branches<'_>) -> Result<()>,
    ) -> Result<Vec<Tree>> {
        let mut branches = Branches { draft: self, nesting, room, trees: Vec::new() };
        write(&mut branches).map(|()| branches.trees)
    }

    /// `what` is the statement that reads it.
    fn word(&mut self, word: Word, what: impl fmt::Display) -> Result<WordId> {
        word.check_if_fixed(&self.context).map_err(|e| e.attempting(format_args!("add {what}")))?;
        self.words.push(word);
        Ok(WordId(self.words.len() - 1))
    }

    fn claim(&mut self, label: Label, nesting: Nesting) -> Result<()> {
        let refusal = if nesting.is_parallel {
            invalid("it is within a parallel branch, where a launch can neither yield nor resume")
                .advising("put it before, after or around the `parallel`")
        } else if self.labels.insert(label) {
            self.label_order.push(label);
            return Ok(());
        } else {
            invalid("the program has that label already")
        };
        Err(refusal.attempting(format_args!("add label {label}")))
    }
}

impl Sequence<'_> {
    fn step(&mut self, source: Source) -> Result<()> {
        self.tree.push(Statement::Step(StepId(self.draft.steps.len())));
        self.draft.steps.push(source);
        Ok(())
    }

    /// Adds a statement that has bodies.
    fn nest(&mut self, write: impl FnOnce(&mut Draft, Nesting) -> Result<Statement>) -> Result<()> {
        if self.nesting.depth == MAX_DEPTH {
            return Err(invalid(format!("a program nests at most {MAX_DEPTH} deep")));
        }
        let nesting = Nesting { depth: self.nesting.depth + 1, ..self.nesting };
        self.tree.push(self.draft.attempt(|draft| write(draft, nesting))?);
        Ok(())
    }

    /// Adds a step that runs `operation`, whatever the parameters are.
    ///
    /// Host callbacks, events and copies with other than device or pinned memory cannot be in a loop, in a
    /// branch of an `if` or a `switch`, or in or after a checkpoint. The program is then refused.
    pub fn run(&mut self, operation: impl Into<Operation>) -> Result<()> {
        let operation = operation.into();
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
        self.nest(|draft, nesting| {
            draft
                .branches(Nesting { is_parallel: true, ..nesting }, usize::MAX, branches)
                .map(Statement::Parallel)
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

    /// Runs `then` if `condition` is not zero, and else `otherwise`. The condition is read once.
    pub fn if_else(
        &mut self,
        condition: impl Into<Word>,
        then: impl FnOnce(&mut Sequence<'_>) -> Result<()>,
        otherwise: impl FnOnce(&mut Sequence<'_>) -> Result<()>,
    ) -> Result<()> {
        self.nest(|draft, nesting| {
            let word = draft.word(condition.into(), "an `if`")?;
            Ok(Statement::IfElse(
                word,
                [draft.body(nesting, then)?, draft.body(nesting, otherwise)?],
            ))
        })
    }

    /// Runs the case with the number in `index`, counted from 0, or none if there is no such case. There
    /// can be up to 4,096.
    pub fn switch(
        &mut self,
        index: impl Into<Word>,
        cases: impl FnOnce(&mut Branches<'_>) -> Result<()>,
    ) -> Result<()> {
        self.nest(|draft, nesting| {
            let word = draft.word(index.into(), "a `switch`")?;
            Ok(Statement::Switch(word, draft.branches(nesting, MAX_CASES, cases)?))
        })
    }

    /// Runs `body` for as long as `condition` is not zero, which is read before each pass.
    pub fn while_loop(
        &mut self,
        condition: impl Into<Word>,
        body: impl FnOnce(&mut Sequence<'_>) -> Result<()>,
    ) -> Result<()> {
        self.nest(|draft, nesting| {
            let word = draft.word(condition.into(), "a `while_loop`")?;
            Ok(Statement::While(word, draft.body(nesting, body)?))
        })
    }

    /// Runs `body` once, and again for as long as `condition` is not zero at its end.
    pub fn do_while(
        &mut self,
        condition: impl Into<Word>,
        body: impl FnOnce(&mut Sequence<'_>) -> Result<()>,
    ) -> Result<()> {
        self.nest(|draft, nesting| {
            let word = draft.word(condition.into(), "a `do_while`")?;
            Ok(Statement::DoWhile(word, draft.body(nesting, body)?))
        })
    }

    /// Runs `body`, and yields with `label` if `flag` is not zero at a test point: nothing else then runs
    /// in that launch. [`Replay::resume`] with this label starts at the entry test.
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
        self.nest(|draft, nesting| {
            let flag = draft.word(flag.into(), format_args!("checkpoint {label}"))?;
            draft.claim(label, nesting)?;
            Ok(Statement::Checkpoint(Checkpoint { label, flag }, draft.body(nesting, body)?))
        })
    }

    /// Marks a place for [`Replay::resume`] to start at. It tests nothing, and costs nothing.
    pub fn resume_point(&mut self, label: Label) -> Result<()> {
        self.draft.claim(label, self.nesting)?;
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
        let nesting = self.nesting;
        self.trees.push(self.draft.attempt(|draft| draft.body(nesting, body))?);
        Ok(())
    }
}

impl ReplayBuilder {
    /// Builds the replay from a [program](crate::flow), which `write` gives to the sequence. The builder
    /// must have no steps of its own.
    ///
    /// A context's first program with a loop, a branch or a checkpoint loads the helper kernels, which
    /// waits for the work that is running.
    pub fn program(
        mut self,
        write: impl FnOnce(&mut Sequence<'_>) -> Result<()>,
    ) -> Result<Replay> {
        let blame = |error: Error| error.attempting("build a program");
        let (steps, words, labels, label_order) = Default::default();
        let mut draft =
            Draft { context: self.context().clone(), steps, words, labels, label_order };
        let tree = draft.body(Nesting::default(), write).map_err(blame)?;

        let Draft { context, steps, words, .. } = draft;
        let yielding = tree::has_checkpoint(&tree)
            .then(|| Yielding { stop: self.scratch("stop"), status: self.output("status", 1) });
        let emitter = Emitter::new(steps, Operands { context, replay: self.id(), words, yielding });
        let wiring = emitter.wire(&tree).map_err(blame)?;
        let rest = move |label| {
            let unknown = || Error::new(ErrorKind::NotFound, "its program has no such label");
            emitter.wire(&tree::rest(&tree, label).ok_or_else(unknown)?)
        };
        let status = yielding.map(|yielding| yielding.status);
        self.build_wired(wiring, Program { status, rest: Box::new(rest) })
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
