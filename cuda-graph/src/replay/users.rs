//! Which nodes use which parameters.

use cuda_handles::Result;

use crate::{
    compile::Work,
    flow::{Description, ParameterIndex, Values},
    program::{NodeId, Program},
};

/// By parameter, the nodes that have ever asked for it, in order.
pub(super) struct Users(Vec<Vec<NodeId>>);

/// Some nodes of a program.
pub(super) enum Nodes<'a> {
    /// All that use any of these.
    Using(&'a [ParameterIndex]),
    Listed(&'a [NodeId]),
}

impl Users {
    pub(super) fn new(parameters: usize) -> Self {
        Self(vec![Vec::new(); parameters])
    }

    #[inline]
    pub(super) fn of(&self, parameter: ParameterIndex) -> &[NodeId] {
        &self.0[parameter.0]
    }

    /// Each node that uses any of `parameters`, once.
    #[inline(never)]
    pub(super) fn of_any(&self, parameters: &[ParameterIndex]) -> Vec<NodeId> {
        let mut nodes = Vec::from_iter(parameters.iter().flat_map(|&it| self.of(it)).copied());
        nodes.sort_unstable();
        nodes.dedup();
        nodes
    }

    /// Gives `take` the work of each of `nodes`, and notes what they ask for. `earlier` gives the
    /// work that a node has had.
    #[inline]
    pub(super) fn describe<'a>(
        &mut self,
        (description, program): (&Description, &Program),
        nodes: Nodes<'_>,
        values: &mut Values<'_>,
        earlier: impl Fn(NodeId) -> Option<&'a Work>,
        mut take: impl FnMut(NodeId, Work),
    ) -> Result<()> {
        let merged;
        let (nodes, known) = match nodes {
            Nodes::Listed(nodes) => (nodes, None),
            Nodes::Using(&[only]) => (self.of(only), Some(only)),
            Nodes::Using(several) => {
                merged = self.of_any(several);
                (&merged[..], None)
            }
        };
        values.known = known;
        let mut unlisted = Vec::new();
        for &node in nodes {
            take(node, description.describe(&program[node].op, values, || earlier(node))?);
            let asked = &mut values.requests.get_mut().parameters;
            if !asked.is_empty() {
                let new = asked.drain(..).filter(|&it| self.of(it).binary_search(&node).is_err());
                unlisted.extend(new.map(|parameter| (parameter, node)));
            }
        }
        for (parameter, node) in unlisted {
            let users = &mut self.0[parameter.0];
            if let Err(position) = users.binary_search(&node) {
                users.insert(position, node);
            }
        }
        Ok(())
    }
}
