//! Checks what each pass promises, by brute force and with none of the passes' own means.
//!
//! Builds with debug assertions run these after each pass. The checks of pairs look only at small
//! programs.

use std::{mem, ops::Range};

use super::{Accesses, NodeId, Op, Program, Region, ScratchId};

/// The most nodes for which pairs are checked.
const SMALL: usize = u128::BITS as usize;

type Verdict = Result<(), String>;

fn require(holds: bool, program: &Program, fault: impl FnOnce() -> String) -> Verdict {
    if holds { Ok(()) } else { Err(format!("{}, in\n{program}", fault())) }
}

fn regions(program: &Program) -> impl Iterator<Item = (Option<&Op>, &Region)> {
    let bodies =
        program.nodes.iter().flat_map(|it| it.bodies.iter().map(|body| (Some(&it.op), body)));
    bodies.chain([(None, &program.root)])
}

/// Each node is one of a graph and is in one region, edges go forwards, each condition has one
/// node, and no parallel part has a conditional one.
pub(crate) fn lowered(program: &Program) -> Verdict {
    let mut places = vec![None; program.nodes.len()];
    let mut is_taken = vec![false; program.conditions.len()];
    for (number, (_, region)) in regions(program).enumerate() {
        for &id in region {
            let node = &program[id];
            let is_known = |from: NodeId| places[from.0] == Some(number);
            let goes_forwards = node.after.iter().all(|dependency| is_known(dependency.from));
            require(goes_forwards, program, || format!("{id:?} has a stray edge"))?;
            let is_new = places[id.0].replace(number).is_none();
            require(is_new && node.op.is_lowered(), program, || format!("{id:?} is misplaced"))?;
            let is_conditional = &mut |it: NodeId| matches!(program[it].op, Op::Conditional(..));
            let can_hang = node.op == Op::Parallel && program.any_within(id, is_conditional);
            require(!can_hang, program, || format!("{id:?} has a conditional node in a branch"))?;
            if let Op::Conditional(kind, condition) = node.op {
                let fits = kind.bodies() == node.bodies.len()
                    && !mem::replace(&mut is_taken[condition.0], true);
                require(fits, program, || format!("{id:?} does not fit its condition"))?;
            }
        }
    }
    let is_whole = places.iter().all(Option::is_some) && !is_taken.contains(&false);
    require(is_whole, program, || "a node or a condition is unused".into())
}

/// By node, it and those within it.
fn members(program: &Program) -> Vec<u128> {
    let mut all = Vec::<u128>::new();
    for (index, node) in program.nodes.iter().enumerate() {
        all.push(node.bodies.iter().flatten().fold(1 << index, |set, inner| set | all[inner.0]));
    }
    all
}

/// By node, those that have ended when it starts.
fn ancestors(program: &Program, members: &[u128]) -> Vec<u128> {
    let mut all = vec![0; program.nodes.len()];
    let mut pending = vec![(&program.root, 0)];
    while let Some((region, outer)) = pending.pop() {
        for &id in region {
            let before = program[id].after.iter().map(|it| members[it.from.0] | all[it.from.0]);
            all[id.0] = before.fold(outer, |set, more| set | more);
            pending.extend(program[id].bodies.iter().map(|body| (body, all[id.0])));
        }
    }
    all
}

fn each(set: u128) -> impl Iterator<Item = NodeId> + Clone {
    (0..SMALL).filter(move |index| set >> index & 1 == 1).map(NodeId)
}

/// Nodes that conflict are in the order of their region, unless the caller has wired that.
pub(crate) fn ordered<'a>(program: &Program, accesses: impl Fn(NodeId) -> &'a Accesses) -> Verdict {
    lowered(program)?;
    if program.nodes.len() > SMALL {
        return Ok(());
    }
    let members = members(program);
    let ancestors = ancestors(program, &members);
    for (_, region) in regions(program).filter(|&(op, _)| op != Some(&Op::Wired)) {
        let mut earlier = 0;
        for &id in region {
            for later in each(members[id.0]) {
                let mut unordered = each(earlier & !ancestors[later.0]);
                let first = unordered.find(|&it| accesses(it).conflict(accesses(later)).is_some());
                require(first.is_none(), program, || format!("{later:?} must follow {first:?}"))?;
            }
            earlier |= members[id.0];
        }
    }
    Ok(())
}

/// Of two scratch buffers that share bytes, one is done with before the other is first used.
pub(crate) fn placed<'a>(
    program: &Program,
    accesses: impl Fn(NodeId) -> &'a Accesses,
    ranges: &[Option<Range<u64>>],
) -> Verdict {
    if program.nodes.len().max(ranges.len()) > SMALL {
        return Ok(());
    }
    let ancestors = ancestors(program, &members(program));
    let mut users = vec![0u128; ranges.len()];
    for id in program.ids() {
        accesses(id).of_scratch().for_each(|(ScratchId(scratch), _)| users[scratch] |= 1 << id.0);
    }
    let precedes = |a: usize, b: usize| each(users[b]).all(|it| users[a] & !ancestors[it.0] == 0);
    let placed = ranges.iter().enumerate().filter_map(|(index, it)| Some((index, it.as_ref()?)));
    for (a, ours) in placed.clone() {
        for (b, theirs) in placed.clone().take_while(|&(b, _)| b < a) {
            let are_apart = ours.end <= theirs.start || theirs.end <= ours.start;
            let is_sound = are_apart || precedes(a, b) || precedes(b, a);
            require(is_sound, program, || {
                format!("t{a} and t{b} share bytes while both are live")
            })?;
        }
    }
    Ok(())
}
