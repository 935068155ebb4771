//! A program as text, with a line for each node.
//!
//! A node that has edges or a lane starts with its number, and ends with those of the nodes that it
//! follows.

use std::fmt::{self, Write};

use super::{Flag, Helper, NodeId, Op, Program, Region, Rule, Setter, Test};
use crate::base::id::ConditionIndex;

/// Such as `[stopped? test 1 c0=w2 report]`.
impl fmt::Display for Helper {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let tests = self.tests.iter().map(|Test(flag, _)| match flag {
            Flag::Of(checkpoint) => format!("test {}", checkpoint.label),
            Flag::Cancel => "cancelled?".into(),
        });
        let setters = self.setters.iter().map(|&Setter(ConditionIndex(index), rule)| match rule {
            Rule::Always | Rule::Enter(_) => format!("c{index}=1"),
            Rule::NonZero(word) | Rule::Select(word) | Rule::Again(word) => {
                format!("c{index}=w{}", word.0)
            }
            Rule::Equal(word, value) => format!("c{index}=(w{}=={value})", word.0),
        });
        let first = self.may_be_stopped.then(|| "stopped?".into()).into_iter();
        let last = self.reports.then(|| "report".into());
        write!(f, "[{}]", Vec::from_iter(first.chain(tests).chain(setters).chain(last)).join(" "))
    }
}

impl fmt::Display for Op {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Step(step) => write!(f, "s{}", step.0),
            Self::Imported(step) => write!(f, "block s{}", step.0),
            Self::Probe => f.write_str("probe"),
            Self::Parallel => f.write_str("parallel"),
            Self::Wired => f.write_str("wired"),
            Self::Declare(scratch) => write!(f, "scratch t{}", scratch.0),
            Self::IfElse(word) => write!(f, "if_else w{}", word.0),
            Self::Switch(word) => write!(f, "switch w{}", word.0),
            Self::While(it) => write!(f, "while_loop w{}", it.word.0),
            Self::DoWhile(it) => write!(f, "do_while w{}", it.word.0),
            Self::Continue(it) => write!(f, "continue w{}", it.word.0),
            Self::Checkpoint(it) => write!(f, "checkpoint {} w{}", it.label, it.flag.0),
            Self::Inside(it) => write!(f, "inside checkpoint {} w{}", it.label, it.flag.0),
            Self::ResumePoint(label) => write!(f, "resume_point {label}"),
            Self::Helper(helper) => helper.fmt(f),
            Self::Conditional(kind, condition) => write!(f, "{kind} c{}", condition.0),
        }
    }
}

impl Program {
    /// `comment` can add to a node's line.
    pub(crate) fn print(
        &self,
        out: &mut impl Write,
        comment: &impl Fn(NodeId) -> Option<String>,
    ) -> fmt::Result {
        self.print_region(out, &self.root, 0, comment)
    }

    fn print_region(
        &self,
        out: &mut impl Write,
        region: &Region,
        indent: usize,
        comment: &impl Fn(NodeId) -> Option<String>,
    ) -> fmt::Result {
        let has_edges = region.iter().any(|&id| !self[id].after.is_empty());
        for &id in region {
            let node = &self[id];
            write!(out, "{:indent$}", "")?;
            if has_edges || node.lane.is_some() {
                write!(out, "{}: ", id.0)?;
            }
            write!(out, "{}", node.op)?;
            for (index, dependency) in node.after.iter().enumerate() {
                write!(out, "{} {}", if index == 0 { " after" } else { "," }, dependency.from.0)?;
            }
            out.write_str(if node.bodies.is_empty() { "" } else { " {" })?;
            comment(id).map_or(Ok(()), |comment| write!(out, "  // {comment}"))?;
            writeln!(out)?;
            for (index, body) in (1..).zip(&node.bodies) {
                self.print_region(out, body, indent + 2, comment)?;
                let end = if index < node.bodies.len() { '|' } else { '}' };
                writeln!(out, "{:indent$}{end}", "")?;
            }
        }
        Ok(())
    }

    /// The text on one line.
    #[cfg(test)]
    pub(crate) fn to_line(&self) -> String {
        Vec::from_iter(self.to_string().split_whitespace()).join(" ")
    }
}

impl fmt::Display for Program {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.print(f, &|_| None)
    }
}
