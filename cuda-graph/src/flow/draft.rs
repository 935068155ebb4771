//! What a program has been given while it is being written, and what it refuses.

use cuda_handles::Result;
use rustc_hash::FxHashSet;

use super::{
    tree::{StepId, WordId},
    word::Word,
};
use crate::{
    base::error::invalid,
    device::context::Context,
    graph::check_within,
    op::Operation,
    replay::{Label, Source},
};

const MAX_DEPTH: usize = 64;

/// A statement that has bodies.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Construct {
    Parallel,
    /// A loop or a branch, by the name of its method.
    Conditional(&'static str),
    Checkpoint(Label),
}

impl Construct {
    fn name(self) -> String {
        match self {
            Self::Parallel => "parallel".into(),
            Self::Conditional(name) => name.into(),
            Self::Checkpoint(label) => format!("checkpoint {label}"),
        }
    }
}

pub(super) struct Draft {
    pub(super) context: Context,
    pub(super) steps: Vec<Source>,
    pub(super) words: Vec<Word>,
    labels: FxHashSet<Label>,
    /// The same, in the order of their adding.
    label_order: Vec<Label>,
    /// Those that are being written, outermost first.
    open: Vec<Construct>,
    last_checkpoint: Option<Label>,
}

impl Draft {
    pub(super) fn new(context: &Context) -> Self {
        let (steps, words, labels, label_order, open, last_checkpoint) = Default::default();
        Self { context: context.clone(), steps, words, labels, label_order, open, last_checkpoint }
    }

    pub(super) fn has_checkpoint(&self) -> bool {
        self.last_checkpoint.is_some()
    }

    /// If `write` fails, nothing of it stays.
    pub(super) fn attempt<T>(&mut self, write: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        let (steps, words, labels) = (self.steps.len(), self.words.len(), self.label_order.len());
        let last_checkpoint = self.last_checkpoint;
        write(self).inspect_err(|_| {
            self.steps.truncate(steps);
            self.words.truncate(words);
            self.label_order.drain(labels..).for_each(|label| _ = self.labels.remove(&label));
            self.last_checkpoint = last_checkpoint;
        })
    }

    /// As [`attempt`](Self::attempt), for the inside of `construct`.
    pub(super) fn within<T>(
        &mut self,
        construct: Construct,
        write: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        let depth = self.open.len();
        if depth >= MAX_DEPTH {
            return Err(invalid(format!("a program nests at most {MAX_DEPTH} deep")));
        }
        self.open.push(construct);
        let written = self.attempt(|draft| {
            if let Construct::Checkpoint(label) = construct {
                draft.claim(label)?;
                draft.last_checkpoint = Some(label);
            }
            write(draft)
        });
        self.open.truncate(depth);
        written
    }

    pub(super) fn step(&mut self, source: Source) -> StepId {
        self.steps.push(source);
        StepId(self.steps.len() - 1)
    }

    /// Refuses an operation that cannot be the next step.
    pub(super) fn check(&self, Operation(parts): &Operation) -> Result<()> {
        let path = || {
            let around = self.open.iter().filter(|&&construct| construct != Construct::Parallel);
            let path = Vec::from_iter(around.map(|construct| construct.name()));
            let after = self.last_checkpoint.filter(|_| path.is_empty());
            after.map_or(path, |label| vec![format!("after checkpoint {label}")])
        };
        (parts.check(self.context.handle()).and_then(|()| check_within(&parts.action, path)))
            .map_err(|error| parts.blame(error, "add"))
    }

    /// For the innermost construct.
    pub(super) fn word(&mut self, word: Word) -> Result<WordId> {
        word.check_if_fixed(&self.context).map_err(|error| {
            let name = self.open.last().map(|construct| construct.name()).unwrap_or_default();
            error.reporting(format_args!("add `{name}`"))
        })?;
        self.words.push(word);
        Ok(WordId(self.words.len() - 1))
    }

    pub(super) fn claim(&mut self, label: Label) -> Result<()> {
        let refusal = if self.open.contains(&Construct::Parallel) {
            invalid("it is within a parallel branch, where a launch can neither yield nor resume")
                .advising("put it before, after or around the `parallel`")
        } else if self.labels.insert(label) {
            self.label_order.push(label);
            return Ok(());
        } else {
            invalid("the program has that label already")
        };
        Err(refusal.reporting(format_args!("add label {label}")))
    }
}
