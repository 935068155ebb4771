//! Puts probes between the nodes of an expanded program. All its nodes keep their numbers.

use std::{mem, ops::Range};

use rustc_hash::FxHashMap;

use super::{Expanded, Task, Work};
use crate::{
    op::Operation,
    program::{Accesses, Cause, Dependency, NodeId, Op, Program, Region},
};

/// Where a probe stands. Those in one place run in the order of their adding.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum ProbeSpot {
    Start,
    Before(NodeId),
    /// All that waited for the node waits for the probe.
    After(NodeId),
    End,
}

#[derive(Default)]
pub(crate) struct Probing {
    work: Vec<Work>,
    /// Each with its probes' places in `work`.
    spots: FxHashMap<ProbeSpot, Vec<usize>>,
    /// Whether each node is to wait for the whole of the one before it, in parallel and wired parts
    /// and in blocks too.
    pub(crate) is_serial: bool,
}

impl Probing {
    pub(crate) fn serial() -> Self {
        Self { is_serial: true, ..Self::default() }
    }

    pub(crate) fn add(&mut self, spot: ProbeSpot, probe: impl Into<Operation>) {
        self.spots.entry(spot).or_default().push(self.work.len());
        self.work.push(Work::of(Task::Operation(probe.into()), Accesses::default()));
    }

    /// `all` are the nodes of all probes.
    fn at(&self, spot: ProbeSpot, all: &Range<usize>) -> impl Iterator<Item = NodeId> + use<'_> {
        let first = all.start;
        self.spots.get(&spot).into_iter().flatten().map(move |index| NodeId(first + index))
    }

    /// Its recursion is as deep as the program nests.
    fn insert(&self, program: &mut Program, region: Region, all: &Range<usize>) -> Region {
        let (mut out, mut last_of) = (Region::new(), FxHashMap::default());
        for id in region {
            let mut bodies = mem::take(&mut program[id].bodies);
            if self.is_serial && program[id].op == Op::Parallel {
                bodies = vec![bodies.concat()];
            }
            program[id].bodies =
                bodies.into_iter().map(|it| self.insert(program, it, all)).collect();

            let (first, lane) = (out.len(), program[id].lane);
            let mut after = mem::take(&mut program[id].after);
            out.extend(
                self.at(ProbeSpot::Before(id), all)
                    .chain([id])
                    .chain(self.at(ProbeSpot::After(id), all)),
            );
            for edge in &mut after {
                // Another library's programmatic edge is one between its own kernels.
                if last_of[&edge.from] != edge.from || out[first] != id {
                    *edge = follow(last_of[&edge.from]);
                }
            }
            if self.is_serial {
                after = out[..first].last().copied().map(follow).into_iter().collect();
            }
            for &node in &out[first..] {
                (program[node].after, program[node].lane) = (after, lane);
                after = [follow(node)].into();
                last_of.insert(id, node);
            }
        }
        out
    }
}

fn follow(from: NodeId) -> Dependency {
    Dependency { from, cause: Cause::InOrder }
}

impl<'a> Expanded<'a> {
    pub(crate) fn insert(&mut self, probing: &'a Probing) {
        let program = self.program.to_mut();
        let all = program.nodes.len()..program.nodes.len() + probing.work.len();
        all.clone().for_each(|_| _ = program.add(Op::Probe, Vec::new()));
        self.work.extend(&probing.work);

        let inner = mem::take(&mut program.root);
        let (inner, mut root) = (probing.insert(program, inner, &all), Region::new());
        for id in probing.at(ProbeSpot::Start, &all) {
            program[id].after.extend(root.last().copied().map(follow));
            root.push(id);
        }
        for &id in &inner {
            let start = root.last().filter(|_| program[id].after.is_empty());
            program[id].after.extend(start.copied().map(follow));
        }
        root.extend(inner);
        for id in probing.at(ProbeSpot::End, &all) {
            program[id].after = program.ends(&root).map(follow).collect();
            root.push(id);
        }
        program.root = root;
    }
}
