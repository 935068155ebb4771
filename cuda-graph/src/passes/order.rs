//! Gives a lowered program the edges that its accesses need, and no edge that others imply.
//!
//! - A loop, a branch or a parallel part counts as one node that has the accesses of all within it.
//! - A node joins a lane whose last node it follows anyway, or starts one. If there is none to
//!   start, it waits for the lane that is likely to end first.
//! - A program that has been ordered before keeps its lanes and its order, and only gains edges. So
//!   values that take turns cost one new graph each at most.

use std::{borrow::Cow, mem};

use smallvec::SmallVec;

use super::{
    history::History,
    schedule::{Clock, Lanes, Schedule, Timing, WIDTH},
};
use crate::program::{Accesses, Cause, Dependency, NodeId, Op, Program};

/// The accesses of `node` and of all within it.
pub(crate) fn summary<'a>(
    program: &Program,
    node: NodeId,
    accesses: &impl Fn(NodeId) -> &'a Accesses,
) -> Cow<'a, Accesses> {
    if program[node].bodies.is_empty() {
        return Cow::Borrowed(accesses(node));
    }
    let mut all = Vec::new();
    program.any_within(node, &mut |inner| {
        all.push(accesses(inner));
        false
    });
    Cow::Owned(Accesses::union(all))
}

/// Unless it `infers`, each node follows the one before it.
pub(crate) fn order<'a>(
    mut program: Program,
    accesses: impl Fn(NodeId) -> &'a Accesses,
    infers: bool,
) -> (Program, Schedule) {
    let timings = vec![Timing::default(); program.nodes.len()];
    let mut schedule = Schedule { timings, ..Schedule::default() };
    let mut pending = vec![(program.root.clone(), Lanes::default())];
    while let Some((region, lanes)) = pending.pop() {
        let (number, depth) = (schedule.regions.len(), lanes.depth + 1);
        let is_wired = lanes.parent.is_some_and(|parent| program[parent].op == Op::Wired);
        schedule.regions.push(lanes);
        for &node in &region {
            schedule.timings[node.0].region = number;
            let lanes = Lanes { parent: Some(node), depth, ..Lanes::default() };
            pending.extend(program[node].bodies.iter().map(|body| (body.clone(), lanes.clone())));
        }
        if !is_wired {
            let known = region.iter().filter(|_| infers && region.len() > 1);
            let known = Vec::from_iter(known.map(|&node| summary(&program, node, &accesses)));
            order_region(&mut program, &mut schedule, &region, &known);
        }
    }
    (program, schedule)
}

/// `accesses` are those of the region's nodes, or none.
fn order_region(
    program: &mut Program,
    schedule: &mut Schedule,
    region: &[NodeId],
    accesses: &[Cow<'_, Accesses>],
) {
    let Schedule { timings, regions, has_branches } = schedule;
    let Some(Lanes { lanes, .. }) = regions.last_mut() else { return };
    let cause = if accesses.is_empty() { Cause::InOrder } else { Cause::Accesses };
    let mut history = History::new(accesses.iter().flat_map(|accesses| accesses.iter()));
    let (mut barrier, mut located) = (Clock::default(), Vec::new());
    for (index, &node) in region.iter().enumerate() {
        let known = accesses.get(index).filter(|accesses| !accesses.is_barrier);
        let all = Clock(lanes.each_ref().map(|lane| lane.len() as u32));
        let needed = known.map_or(all, |known| {
            located.extend(known.iter().map(|access| history.locate(access)));
            located.iter().map(|&access| history.conflicts(access)).fold(barrier, Clock::join)
        });
        let earlier = mem::take(&mut program[node].after);
        let mut start = last_nodes(lanes, needed)
            .chain(earlier.iter().map(|dependency| dependency.from))
            .fold(Clock::default(), |clock, from| clock.join(timings[from.0].end()));

        let lane =
            program[node].lane.map_or_else(|| choose_lane(lanes, timings, start), usize::from);
        let is_crowded = start.0[lane] < all.0[lane];
        start = lanes[lane].last().map_or(start, |last| start.join(timings[last.0].end()));

        let candidates = SmallVec::<[_; WIDTH]>::from_iter(last_nodes(lanes, start));
        let is_implied = |from: NodeId| {
            candidates.iter().any(|other| timings[other.0].start.covers(timings[from.0].end()))
        };
        let dependency = |&from: &NodeId| {
            let cause =
                if timings[from.0].lane == lane && is_crowded { Cause::Width } else { cause };
            earlier.iter().copied().find(|it| it.from == from).unwrap_or(Dependency { from, cause })
        };
        program[node].after =
            candidates.iter().filter(|&&it| !is_implied(it)).map(dependency).collect();
        program[node].lane = Some(lane as u8);
        (timings[node.0].lane, timings[node.0].start) = (lane, start);
        lanes[lane].push(node);
        *has_branches |= lane > 0;
        match known {
            Some(_) => located.drain(..).for_each(|it| history.note(it, lane, all.0[lane] + 1)),
            None => barrier = timings[node.0].end(),
        }
    }
}

/// Of each lane, the last node that `clock` counts.
fn last_nodes(lanes: &[Vec<NodeId>; WIDTH], clock: Clock) -> impl Iterator<Item = NodeId> {
    lanes.iter().zip(clock.0).filter_map(|(lane, count)| lane[..count as usize].last().copied())
}

/// For a node that must follow `start`.
fn choose_lane(lanes: &[Vec<NodeId>; WIDTH], timings: &[Timing], start: Clock) -> usize {
    let is_free = |&lane: &usize| start.0[lane] as usize == lanes[lane].len();
    // Nothing is known of how long a node takes, so each counts the same.
    let backlog = |&lane: &usize| {
        lanes[lane].last().and_then(|last| timings[last.0].end().0.into_iter().max())
    };
    let free = (0..WIDTH).rev().filter(is_free).max_by_key(|&lane| lanes[lane].last());
    free.or_else(|| (0..WIDTH).min_by_key(backlog)).unwrap_or_default()
}
