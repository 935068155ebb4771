//! Draws the order in which one launch runs its graph's nodes.

use fastrand::Rng;

use crate::{
    graph::{Frozen, Op},
    id::Id,
    races::Dependencies,
    work::{Step, Work},
};

pub(crate) enum Entry {
    Run(Step),
    Record(Id),
    Wait(Id),
}

/// An order that the edges allow, and those edges by the positions that the steps have.
pub(crate) fn draw(graph: &Frozen, rng: &mut Rng) -> (Vec<Entry>, Dependencies) {
    let (mut entries, mut dependencies) = (Vec::new(), Dependencies::new());
    append(graph, None, rng, &mut entries, &mut dependencies);
    (entries, dependencies)
}

/// Appends the nodes of `graph`, which follow the position `start`, and returns the positions of its sinks.
fn append(
    graph: &Frozen,
    start: Option<usize>,
    rng: &mut Rng,
    entries: &mut Vec<Entry>,
    dependencies: &mut Dependencies,
) -> Vec<usize> {
    let (mut ends, sinks) = (vec![0; graph.nodes.len()], graph.sinks());
    for index in shuffled(graph, sinks.clone(), rng).into_iter().rev() {
        let node = &graph.nodes[index];
        let after = node.after.iter().map(|&(from, _)| ends[from]);
        let position = dependencies.push(after.chain(start.filter(|_| node.after.is_empty())));
        let mut within = Vec::new();
        let work = match node.op {
            Op::Child(_) => {
                within = append(&node.bodies[0], Some(position), rng, entries, dependencies);
                None
            }
            Op::Conditional(conditional, _) => {
                let bodies = node.bodies.iter().map(|body| {
                    let mut entries = Vec::new();
                    within.extend(append(body, Some(position), rng, &mut entries, dependencies));
                    entries.into_iter().filter_map(Entry::into_step).collect()
                });
                Some(Work::Conditional(conditional, bodies.collect()))
            }
            Op::Record(event) => {
                entries.push(Entry::Record(event));
                None
            }
            Op::Wait(event) => {
                entries.push(Entry::Wait(event));
                None
            }
            _ => node.op.work(node.attributes).filter(|_| node.is_enabled),
        };
        entries.extend(work.map(|work| Entry::Run(Step { work, position })));
        ends[index] = if within.is_empty() { position } else { dependencies.push(within) };
    }
    sinks.into_iter().map(|index| ends[index]).collect()
}

/// The nodes of `graph` in a random order, each before those that it depends on. `ready` has the sinks.
fn shuffled(graph: &Frozen, mut ready: Vec<usize>, rng: &mut Rng) -> Vec<usize> {
    let mut dependents = vec![0; graph.nodes.len()];
    graph.nodes.iter().flat_map(|node| &node.after).for_each(|&(from, _)| dependents[from] += 1);
    // An even choice interleaves branches, but almost never lets a long one overtake a short one.
    let is_depth_first = rng.bool();
    let (mut order, mut first_new) = (Vec::with_capacity(graph.nodes.len()), 0);
    while !ready.is_empty() {
        rng.shuffle(&mut ready[first_new..]);
        let chosen = if is_depth_first { ready.len() - 1 } else { rng.usize(..ready.len()) };
        let index = ready.swap_remove(chosen);
        order.push(index);
        first_new = ready.len();
        for &(from, _) in &graph.nodes[index].after {
            dependents[from] -= 1;
            if dependents[from] == 0 {
                ready.push(from);
            }
        }
    }
    order
}

impl Entry {
    fn into_step(self) -> Option<Step> {
        if let Self::Run(step) = self { Some(step) } else { None }
    }
}
