//! Changes to graphs: adding nodes and edges, and copying and destroying graphs.

use std::{collections::HashMap, sync::Arc};

use crate::{
    graph::{EdgeData, Frozen, FrozenNode, Graph, Node, Op},
    id::Id,
    objects::Outcome,
    state::State,
};

impl State {
    pub(crate) fn add_node(
        &mut self,
        graph: Id,
        op: Op,
        after: Vec<(Id, EdgeData)>,
    ) -> Outcome<Id> {
        let (device, owner) = (self.graphs.device_of(graph)?, self.graphs.get(graph)?);
        owner.has_allocations |= matches!(op, Op::Allocate(_) | Op::Free(_));
        let (attributes, before, lent_args) = Default::default();
        let number = owner.added;
        owner.added += 1;
        let node = Node { graph, number, op, attributes, after: Vec::new(), before, lent_args };
        let id = self.nodes.insert(device, node);
        owner.nodes.insert(id);
        after.into_iter().try_for_each(|edge| self.link(edge, id)).map(|()| id)
    }

    pub(crate) fn link(&mut self, edge: (Id, EdgeData), to: Id) -> Outcome {
        let after = &mut self.nodes.get(to)?.after;
        let position = after.len();
        after.push(edge);
        self.nodes.get(edge.0).map(|from| _ = from.before.insert(to, position))
    }

    /// As in the driver, the node's last edge takes the place of the one that goes.
    pub(crate) fn unlink(&mut self, to: Id, position: usize) -> Outcome {
        let after = &mut self.nodes.get(to)?.after;
        let ((from, _), moved) = (after.swap_remove(position), after.get(position).copied());
        if let Some((moved, _)) = moved {
            self.nodes.get(moved)?.before.insert(to, position);
        }
        self.nodes.get(from).map(|from| _ = from.before.remove(&to))
    }

    pub(crate) fn freeze(&mut self, graph: Id) -> Outcome<Frozen> {
        let graph = self.graphs.get(graph)?;
        let (ids, conditions) = (graph.nodes.clone(), graph.conditions.clone());
        let (user_objects, added) = (graph.references(), graph.added);
        let positions: HashMap<_, _> = ids.iter().copied().zip(0..).collect();
        let mut within = HashMap::new();
        let mut nodes = Vec::new();
        for id in ids {
            let Node { number, op, attributes, after, .. } = self.nodes.get(id)?.clone();
            let after = after.into_iter().map(|(from, data)| (positions[&from], data)).collect();
            let bodies: Vec<_> =
                op.graphs().iter().map(|&body| self.freeze(body)).collect::<Outcome<_>>()?;
            for (index, body) in bodies.iter().enumerate() {
                within.extend(body.all_nodes().map(|node| (node.id, (nodes.len(), index))));
            }
            nodes.push(FrozenNode { id, number, op, attributes, after, is_enabled: true, bodies });
        }
        Ok(Frozen { nodes, added, within: Arc::new(within), conditions, user_objects })
    }

    pub(crate) fn clone_graph(&mut self, graph: Id, is_borrowed: bool) -> Outcome<Id> {
        let (device, original) = (self.graphs.device_of(graph)?, self.graphs.get(graph)?.clone());
        self.retain(&original.references())?;
        let (user_objects, added) = (original.user_objects, original.added);
        let clone = self.graphs.insert(
            device,
            Graph { added, user_objects, is_borrowed, original: Some(graph), ..Graph::default() },
        );
        let mut copies = HashMap::new();
        for id in original.nodes {
            let mut node = Node { graph: clone, ..self.nodes.get(id)?.clone() };
            if let Op::Child(body) = &mut node.op {
                *body = self.clone_graph(*body, true)?;
            }
            copies.insert(id, self.nodes.insert(device, node));
            self.graphs.get(clone)?.nodes.insert(copies[&id]);
        }
        for &id in copies.values() {
            let Node { after, before, .. } = self.nodes.get(id)?;
            after.iter_mut().for_each(|(from, _)| *from = copies[from]);
            *before = before.iter().map(|(to, &position)| (copies[to], position)).collect();
        }
        self.graphs.get(clone)?.copies = copies;
        Ok(clone)
    }

    /// Returns the references to user objects that end with it.
    pub(crate) fn destroy_graph(&mut self, graph: Id) -> Outcome<Vec<Id>> {
        let graph = self.graphs.remove(graph)?;
        let mut user_objects = graph.references();
        for id in graph.nodes {
            for &body in self.nodes.remove(id)?.op.graphs() {
                user_objects.extend(self.destroy_graph(body)?);
            }
        }
        Ok(user_objects)
    }
}
