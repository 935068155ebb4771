//! A replay as text, and for Graphviz.

use cuda_handles::Result;
use rustc_hash::FxHashMap;

use super::{
    Replay,
    assembly::{Assembly, Purpose},
};
use crate::{
    compile::{Task, explain},
    passes::Form,
    program::{Dependency, NodeId, Op},
};

impl Replay {
    fn reason(&self, edge: (Dependency, NodeId)) -> String {
        explain((&self.running.ordered.program, &self.running.work), edge, |it| {
            self.description.name_of(it)
        })
    }

    pub(super) fn label_of(&self, node: NodeId) -> Option<&str> {
        match (&self.running.ordered.program[node].op, &self.running.work[node.0].task) {
            (Op::Step(_), Task::Operation(operation)) => operation.0.label.as_deref(),
            (_, Task::Block(block)) => block.label.as_deref(),
            _ => None,
        }
    }

    /// What the next launch does, as [`Graph::to_dot`](crate::Graph::to_dot) prints it. Each edge says why it is
    /// there, such as ``read after write of `q` ``.
    pub fn to_dot(&self) -> Result<String> {
        let Assembly { graph, emitted, .. } = Assembly::new(
            &self.description,
            &self.running.ordered.program,
            &self.running.work,
            Purpose::Drawing(&self.running.assembly),
        )?;
        // An edge from or to a parallel part stands for many of the graph's.
        let mut known = FxHashMap::default();
        let reasons = emitted.edges.into_iter().map(|(ends, edge @ (dependency, to))| {
            (ends, known.entry((dependency.from, to)).or_insert_with(|| self.reason(edge)).clone())
        });
        graph.to_dot_with(&reasons.collect())
    }

    /// The compiled program as text for people to read: the places of its scratch buffers, and a line for each node
    /// with those that it follows and why. `s3` is step 3, and a [helper kernel](crate::flow) is in brackets.
    pub fn to_text(&self) -> String {
        let (mut text, program) = (String::new(), &self.running.ordered.program);
        for (id, scratch) in self.description.scratch.iter().enumerate() {
            let name = self.description.parameters.name(scratch.parameter);
            let place = match &self.scratch.placement.ranges[id] {
                Some(range) => format!("at {} of the arena", range.start),
                None => "outside the arena".into(),
            };
            text += &format!("scratch {name:?}: {} B {place}\n", self.scratch.sizes[id]);
        }
        let comment = |node: NodeId| {
            let work = &self.running.work[node.0];
            let start = self
                .label_of(node)
                .map(|it| format!("{it:?}"))
                .into_iter()
                .chain(work.is_skipped.then(|| "skipped".into()));
            let start =
                start.chain(match (&program[node].op, &self.running.assembly.emitted.gates) {
                    (Op::Conditional(_, condition), Some(gates)) => {
                        match gates.forms[condition.0] {
                            Form::Node(_) => None,
                            Form::Gate => Some("a gate".into()),
                            Form::Unrolled(passes) => Some(format!("{passes} passes to a body")),
                        }
                    }
                    _ => None,
                });
            let reasons = program[node]
                .after
                .iter()
                .map(|&it| self.reason((it, node)).replace(char::is_control, " "));
            Some(Vec::from_iter(start.chain(reasons)).join("; ")).filter(|it| !it.is_empty())
        };
        // Writing to a string cannot fail.
        let _ = program.print(&mut text, &comment);
        text
    }
}
