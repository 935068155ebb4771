//! A program as the nodes of a graph, still without a driver. It prints on one line.

use std::fmt;

use super::tree::{Checkpoint, StepId, WordId};
use crate::{base::id::ConditionIndex, op::ConditionalKind};

/// What the larger helper kernel has room for.
pub(super) const MAX_TESTS: usize = 8;
pub(super) const MAX_SETTERS: usize = 4;

/// When a conditional node runs a body. After a yield none does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Rule {
    Always,
    NonZero(WordId),
    Equal(WordId, u32),
    /// The word is the number of the body.
    Select(WordId),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Setter(pub(super) ConditionIndex, pub(super) Rule);

/// One kernel: it tests the flags in order, and then sets the conditions.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Helper {
    /// Whether an earlier one can have yielded.
    pub(super) may_be_stopped: bool,
    pub(super) tests: Vec<Checkpoint>,
    pub(super) setters: Vec<Setter>,
    /// Whether it gives the host the status, as the last node of the launch.
    pub(super) reports: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Item {
    Step(StepId),
    /// No branch is empty.
    Parallel(Vec<Vec<Item>>),
    Helper(Helper),
    Conditional(ConditionalKind, ConditionIndex, Vec<Vec<Item>>),
}

pub(super) struct Lowered {
    pub(super) items: Vec<Item>,
    /// The label and the initial value of each.
    pub(super) conditions: Vec<(String, u32)>,
}

fn joined(parts: impl IntoIterator<Item = String>, separator: &str) -> String {
    Vec::from_iter(parts).join(separator)
}

fn line(items: &[Item]) -> String {
    joined(items.iter().map(Item::to_string), " ")
}

/// Such as `[stopped? test 1 c0=w2 report]`.
impl fmt::Display for Helper {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let tests = self.tests.iter().map(|checkpoint| format!("test {}", checkpoint.label));
        let setters = self.setters.iter().map(|&Setter(ConditionIndex(index), rule)| match rule {
            Rule::Always => format!("c{index}=1"),
            Rule::NonZero(word) | Rule::Select(word) => format!("c{index}=w{}", word.0),
            Rule::Equal(word, value) => format!("c{index}=(w{}=={value})", word.0),
        });
        let first = self.may_be_stopped.then(|| "stopped?".into()).into_iter();
        let last = self.reports.then(|| "report".into());
        write!(f, "[{}]", joined(first.chain(tests).chain(setters).chain(last), " "))
    }
}

impl fmt::Display for Item {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let all = |lines: &[Vec<Item>]| joined(lines.iter().map(|items| line(items)), " | ");
        match self {
            Self::Step(step) => write!(f, "s{}", step.0),
            Self::Parallel(branches) => write!(f, "({})", all(branches)),
            Self::Helper(helper) => helper.fmt(f),
            Self::Conditional(kind, condition, bodies) => {
                write!(f, "{kind} c{} {{ {} }}", condition.0, all(bodies))
            }
        }
    }
}

impl fmt::Display for Lowered {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&line(&self.items))
    }
}
