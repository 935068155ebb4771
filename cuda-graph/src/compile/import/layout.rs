//! Gives the nodes of a recording their edges, and its temporaries their places.

use super::{
    Request, accesses,
    nodes::Captured,
    pointees::Pointees,
    temporaries::{Groups, Pointer, Temporary},
};
use crate::{
    compile::arrange,
    passes::{Lifetime, Placement},
    program::{Accesses, Cause, Dependency, NodeId, Op, Program},
};

/// Temporaries that are placed one by one may take twice the memory that they did in the recording,
/// and this much more.
const SPARE_BYTES: u64 = 64 << 20;

pub(super) struct Layout {
    /// It has a node for each of the recording's, and then one whose body they are.
    pub(super) program: Program,
    pub(super) placement: Placement,
    groups: Groups,
    /// By node.
    accesses: Vec<Accesses>,
}

/// Unless the nodes are a chain, none of the recording's has been left out.
fn unordered(nodes: &[Captured<'_>], is_chain: bool, request: &Request<'_>) -> Program {
    let earlier =
        request.earlier.map(|it| &it.program).filter(|it| it.nodes.len() == nodes.len() + 1);
    if let Some(earlier) = earlier.filter(|it| is_chain && it.nodes[nodes.len()].op == Op::Parallel)
    {
        return earlier.clone();
    }
    let mut program = Program::default();
    let parts =
        Vec::from_iter(nodes.iter().map(|_| program.add(Op::Step(request.step), Vec::new())));
    for (node, captured) in program.nodes.iter_mut().zip(nodes).filter(|_| !is_chain) {
        let given = captured.after.iter().map(|it| NodeId(it.from.index()));
        node.after = given.map(|from| Dependency { from, cause: Cause::Given }).collect();
    }
    program.root = vec![program.add(if is_chain { Op::Parallel } else { Op::Wired }, vec![parts])];
    program
}

impl Layout {
    pub(super) fn of(
        (nodes, is_chain): (&[Captured<'_>], bool),
        temporaries: &[Temporary],
        pointees: &Pointees,
        request: &Request<'_>,
    ) -> Self {
        let lay_out = |groups: Groups| {
            let mut accesses =
                accesses::find(nodes, (temporaries, &groups), (pointees, &request.scratch));
            accesses.push(Accesses::default());
            let needs = Vec::from_iter(groups.bytes.iter().map(|&it| (it, Lifetime::default())));
            let program = unordered(nodes, is_chain, request);
            let (ordered, placement) =
                arrange(program, |node| &accesses[node.0], &needs, request.optimizes);
            Self { program: ordered.program, placement, groups, accesses }
        };
        let as_recorded = Groups::as_recorded(temporaries);
        let most = 2 * as_recorded.bytes.iter().sum::<u64>() + SPARE_BYTES;
        let can_part = is_chain && request.optimizes && !nodes.iter().any(Captured::is_unknown);
        let apart = can_part.then(|| lay_out(Groups::apart(temporaries)));
        let mut this =
            apart.filter(|it| it.placement.bytes <= most).unwrap_or_else(|| lay_out(as_recorded));
        for (node, ordered) in nodes.iter().zip(&mut this.program.nodes) {
            for Dependency { from, cause } in &mut ordered.after {
                match node.starts_beside() == Some(nodes[from.0].number) {
                    true => *cause = Cause::Programmatic,
                    false if *cause == Cause::Programmatic => *cause = Cause::Accesses,
                    false => {}
                }
            }
        }
        this
    }

    /// Where it points among all the temporaries.
    pub(super) fn offset(&self, pointer: &Pointer) -> u64 {
        let (group, offset) = self.groups.members[pointer.temporary];
        self.placement.ranges[group].as_ref().expect("a node uses it").start
            + offset
            + pointer.offset
    }

    /// With the temporaries by their offsets.
    pub(super) fn accesses(&self, node: usize) -> Accesses {
        self.placement.locate(&self.accesses[node])
    }
}
