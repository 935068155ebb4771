//! The critical path of a program, by the total time of each step.

use std::time::Duration;

use rustc_hash::{FxHashMap, FxHashSet};

use super::{StepTime, by_place};
use crate::{
    probe::Site,
    program::{NodeId, Op, Program},
};

/// Its length, and the nodes on it that have no bodies.
type Path = (Duration, Vec<NodeId>);

/// Its recursion is as deep as the program nests.
fn longest(program: &Program, region: &[NodeId], times: &FxHashMap<NodeId, Duration>) -> Path {
    // By node, the length of the longest path that ends with it, the node before it there, and its
    // own part of that path.
    let mut ends = FxHashMap::<NodeId, (Duration, Option<NodeId>, Vec<NodeId>)>::default();
    for &id in region {
        let bodies = program[id].bodies.iter().map(|body| longest(program, body, times));
        let (time, nodes) = match program[id].op {
            _ if program[id].bodies.is_empty() => {
                (times.get(&id).copied().unwrap_or_default(), vec![id])
            }
            Op::Parallel => bodies.max().unwrap_or_default(),
            // The bodies of a switch take turns.
            _ => bodies.fold(Path::default(), |(time, nodes), more| {
                (time + more.0, [nodes, more.1].concat())
            }),
        };
        let before = program[id].after.iter().map(|edge| edge.from).max_by_key(|it| ends[it].0);
        ends.insert(id, (before.map_or(Duration::ZERO, |it| ends[&it].0) + time, before, nodes));
    }
    let mut last = region.iter().copied().max_by_key(|it| ends[it].0);
    let mut path = (last.map_or(Duration::ZERO, |it| ends[&it].0), Vec::new());
    while let Some((_, before, nodes)) = last.and_then(|it| ends.remove(&it)) {
        path.1.extend(nodes);
        last = before;
    }
    path
}

/// `sites` are those of `program`.
pub(super) fn mark(program: &Program, sites: &[(NodeId, Site)], steps: &mut [StepTime]) {
    let (times, place) = (by_place(steps), |site: &Site| (site.step, site.part));
    let times = sites.iter().map(|(node, site)| (*node, times[&place(site)].total)).collect();
    let path = FxHashSet::from_iter(longest(program, &program.root, &times).1);
    let places =
        FxHashSet::from_iter(sites.iter().filter(|it| path.contains(&it.0)).map(|it| place(&it.1)));
    for step in steps {
        step.is_critical = step.runs > 0 && places.contains(&(step.step, step.node));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        base::id::ConditionIndex,
        op::ConditionalKind,
        program::{Cause, Dependency, StepId},
    };

    #[test]
    fn the_path_takes_the_slower_of_two_branches_and_every_case_of_a_switch() {
        let mut program = Program::default();
        let [a, b, c, d, e, f, g] = [(); 7].map(|()| program.add(Op::Step(StepId(0)), Vec::new()));
        let parallel = program.add(Op::Parallel, vec![vec![c], vec![d]]);
        let switch = program.add(
            Op::Conditional(ConditionalKind::Switch(2), ConditionIndex(0)),
            vec![vec![e], vec![f]],
        );
        for (from, to) in [(a, b), (a, parallel), (b, switch), (parallel, switch)] {
            program[to].after.push(Dependency { from, cause: Cause::Accesses });
        }
        let path = |seconds: [u64; 7]| {
            let times = program.ids().zip(seconds.map(Duration::from_secs)).collect();
            let (time, mut nodes) = longest(&program, &[a, b, parallel, switch, g], &times);
            nodes.sort();
            (time.as_secs(), nodes)
        };
        assert_eq!(path([1, 5, 3, 4, 1, 2, 8]), (9, vec![a, b, e, f]));
        assert_eq!(path([1, 5, 3, 6, 1, 2, 8]), (10, vec![a, d, e, f]));
        assert_eq!(path([1, 5, 3, 6, 1, 2, 11]), (11, vec![g]));
    }
}
