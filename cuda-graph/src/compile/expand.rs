//! Puts the nodes of imported blocks into the program that has those blocks.

use std::{borrow::Cow, sync::Arc};

use rustc_hash::{FxHashMap, FxHashSet};

use super::{Task, Work};
use crate::{
    graph::RareAttributes,
    program::{Dependency, NodeId, Op, Program, ProgramNode},
};

/// An ordered program in which each imported block has its parts as its body. Those come after all
/// other nodes.
pub(crate) struct Expanded<'a> {
    pub(crate) program: Cow<'a, Program>,
    /// By node.
    pub(crate) work: Vec<&'a Work>,
    /// Of the parts that have any.
    pub(super) attributes: FxHashMap<NodeId, &'a RareAttributes>,
    /// The parts that only [compute results](super::import::Wiring::computes_results).
    pub(super) products: FxHashSet<NodeId>,
}

impl<'a> Expanded<'a> {
    pub(crate) fn of(program: &'a Program, work: &'a [Work]) -> Self {
        let mut this = Self {
            program: Cow::Borrowed(program),
            work: work.iter().collect(),
            attributes: FxHashMap::default(),
            products: FxHashSet::default(),
        };
        for (block, work) in program.ids().zip(work) {
            let (Op::Step(step), Some(imported)) = (&program[block].op, work.imported()) else {
                continue;
            };
            let (expanded, wiring) = (this.program.to_mut(), &imported.import.wiring);
            let (first, parts) =
                (expanded.nodes.len(), &wiring.program.nodes[..imported.parts.len()]);
            let moved = |it: &Dependency| Dependency { from: NodeId(first + it.from.0), ..*it };
            let part = |it: &ProgramNode| ProgramNode {
                after: it.after.iter().map(moved).collect(),
                ..it.clone()
            };
            expanded.nodes.extend(parts.iter().map(part));
            let ids = Vec::from_iter((first..expanded.nodes.len()).map(NodeId));
            let attributes = ids.iter().copied().zip(&wiring.attributes);
            this.attributes.extend(attributes.filter(|(_, it)| !it.is_empty()));
            this.products.extend(
                ids.iter().zip(&wiring.computes_results).filter(|it| *it.1).map(|it| *it.0),
            );
            this.work.extend(&imported.parts);
            (expanded[block].op, expanded[block].bodies) = (Op::Imported(*step), vec![ids]);
        }
        this
    }

    /// The label of a step's operation or block.
    pub(crate) fn label_of(&self, node: NodeId) -> Option<&Arc<str>> {
        match (&self.program[node].op, &self.work[node.0].task) {
            (Op::Step(_), Task::Operation(operation)) => operation.0.label.as_ref(),
            (_, Task::Block(block)) => block.label.as_ref(),
            _ => None,
        }
    }
}
