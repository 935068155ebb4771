//! A replay as text, and for Graphviz.

use cuda_handles::Result;
use rustc_hash::FxHashMap;

use super::{
    Replay,
    assembly::{Assembly, Purpose},
};
use crate::{
    compile::{Expanded, explain},
    graph::{Annotations, Highlight},
    passes::Form,
    program::{Dependency, NodeId, Op},
};

impl Replay {
    /// Its program as its graph has it.
    pub(super) fn expanded(&self) -> Expanded<'_> {
        Expanded::of(&self.running.ordered.program, &self.running.work)
    }

    fn reason(&self, all: &Expanded<'_>, edge: (Dependency, NodeId)) -> String {
        explain((&all.program, &all.work), edge, |it| self.description.name_of(it))
    }

    /// Draws what the next launch does for Graphviz, as [`Graph::to_dot`](crate::Graph::to_dot)
    /// does.
    ///
    /// Each edge says why it is there, such as ``read after write of `q` ``, and programmatic edges
    /// are dashed. An unrolled loop shows each pass of its body, and a step names the gate that it
    /// stands behind.
    pub fn to_dot(&self) -> Result<String> {
        self.draw([])
    }

    /// The nodes are those of its [expanded](Self::expanded) program.
    pub(super) fn draw(
        &self,
        highlights: impl IntoIterator<Item = (NodeId, Highlight)>,
    ) -> Result<String> {
        let Assembly { graph, emitted, .. } = Assembly::new(
            &self.description,
            &self.running.ordered.program,
            &self.running.work,
            Purpose::Drawing(&self.running.assembly),
        )?;
        // An edge from or to a parallel part stands for many of the graph's.
        let (mut known, all) = (FxHashMap::default(), self.expanded());
        let reasons = emitted.edges.into_iter().map(|(ends, edge @ (dependency, to))| {
            (
                ends,
                known
                    .entry((dependency.from, to))
                    .or_insert_with(|| self.reason(&all, edge))
                    .clone(),
            )
        });
        let highlights = highlights.into_iter().flat_map(|(node, highlight)| {
            emitted.nodes[node.0].instances.iter().map(move |it| (it.slot, highlight.clone()))
        });
        graph.to_dot_with(&Annotations {
            reasons: reasons.collect(),
            highlights: highlights.collect(),
        })
    }

    /// The compiled program as text for people to read.
    ///
    /// It has the places of the scratch buffers, and then a line for each node with the nodes that
    /// it follows and why. `s3` is step 3: steps are numbered from 0 in the order of their adding,
    /// and the fill of a scratch buffer is one too. A [helper kernel](crate::flow#the-graph) is in
    /// brackets.
    ///
    /// ```text
    /// scratch "x": 2304 B at 0 of the arena
    /// 0: s0
    /// 1: s1 after 0  // read after write of `x`
    /// 2: s2 after 0  // read after write of `x`
    /// ```
    pub fn to_text(&self) -> String {
        let (mut text, all) = (String::new(), self.expanded());
        let (program, declared) = (&*all.program, self.description.declared_scratch().len());
        let scratch = self.description.scratch.iter().enumerate();
        for (id, scratch) in scratch.filter(|&(id, _)| id < declared || self.scratch.sizes[id] > 0)
        {
            let name = self.description.parameters.name(scratch.parameter);
            let place = match &self.scratch.placement.ranges[id] {
                Some(range) => format!("at {} of the arena", range.start),
                None => "outside the arena".into(),
            };
            text += &format!("scratch {name:?}: {} B {place}\n", self.scratch.sizes[id]);
        }
        let comment = |node: NodeId| {
            let work = all.work[node.0];
            let start = all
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
                .map(|&it| self.reason(&all, (it, node)).replace(char::is_control, " "));
            Some(Vec::from_iter(start.chain(reasons)).join("; ")).filter(|it| !it.is_empty())
        };
        // Writing to a string cannot fail.
        let _ = program.print(&mut text, &comment);
        text
    }
}
