//! A graph made from a plan and its steps' work.

use std::borrow::Cow;

use cuda_handles::Result;
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::plan::{Plan, StepIndex, Work};
use crate::{
    graph::{Graph, Node},
    op::{Condition, Operation},
};

pub(super) struct Assembly {
    pub(super) graph: Graph,
    conditions: Vec<Condition>,
}

impl Assembly {
    /// Also returns each step's node.
    pub(super) fn new<'a>(
        plan: &Plan,
        work: impl Iterator<Item = &'a Work>,
    ) -> Result<(Self, Vec<Node>)> {
        let (mut graph, wiring) = (Graph::new(&plan.context)?, &plan.wiring);
        let conditions = wiring
            .conditions
            .iter()
            .map(|(label, initial)| graph.condition(label.clone(), *initial));
        let mut this = Self { conditions: conditions.collect::<Result<_>>()?, graph };
        let mut nodes = Vec::<Node>::with_capacity(wiring.steps.len());
        let mut bodies = FxHashMap::<usize, Vec<Node>>::default();
        for (index, (step, work)) in wiring.steps.iter().zip(work).enumerate() {
            let start = step.within.map(|(conditional, body)| &bodies[&conditional.0][body]);
            let after: SmallVec<[_; 4]> =
                step.after.iter().map(|step| &nodes[step.0]).chain(start).collect();
            let added = this.add(plan, work, &after);
            drop(after);
            let (node, its_bodies) = added.map_err(|e| plan.blame(e, "add", StepIndex(index)))?;
            nodes.push(node);
            if !its_bodies.is_empty() {
                bodies.insert(index, its_bodies);
            }
        }
        Ok((this, nodes))
    }

    /// Returns the node and its bodies.
    fn add(&mut self, plan: &Plan, work: &Work, after: &[&Node]) -> Result<(Node, Vec<Node>)> {
        let node = match work {
            Work::Operation(operation) => {
                self.graph.add(self.resolved(plan, operation).into_owned(), after)
            }
            Work::Block(block) if block.definition.allocations.is_empty() => {
                self.graph.embed(block, after)
            }
            Work::Block(block) => (self.graph.embed(block, after))
                .map_err(|error| error.advising("give the library a workspace of its own")),
            Work::Conditional(kind, condition) => {
                return self.graph.add_conditional(*kind, &self.conditions[condition.0], after);
            }
        };
        Ok((node?, Vec::new()))
    }

    /// `operation`, with this graph's conditions in the place of the plan's.
    #[inline]
    pub(super) fn resolved<'a>(&self, plan: &Plan, operation: &'a Operation) -> Cow<'a, Operation> {
        let mut operation = Cow::Borrowed(operation);
        if !self.conditions.is_empty() && operation.0.uses.conditions().next().is_some() {
            operation.to_mut().0.resolve(plan.id, &self.conditions);
        }
        operation
    }
}
