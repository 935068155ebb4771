//! Gives scratch buffers their offsets in one arena. Two share bytes only if the edges already put
//! every use of one before every use of the other, so sharing never adds an edge.
//!
//! A buffer belongs to the innermost region that holds all its uses and is in no more loops than
//! its declaration. Each region is packed by itself, and is then one block to the region around it.

use std::{cmp::Reverse, collections::BTreeMap, ops::Range};

use cuda_handles::ALIGNMENT;

use super::{
    lifetimes::Lifetime,
    schedule::{Clock, Schedule, WIDTH},
};
use crate::{
    op::ConditionalKind,
    program::{Access, Accesses, NodeId, Op, Program, Resource},
};

/// How many free ranges a block tries before it goes to the arena's end. That keeps the pass
/// linear.
const MAX_TRIES: usize = 64;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Placement {
    /// By scratch buffer. One that no step uses, or that crosses a label, has none.
    pub(crate) ranges: Vec<Option<Range<u64>>>,
    pub(crate) bytes: u64,
}

impl Placement {
    /// `accesses` by their places in the arena, for a program with other edges than the one that
    /// was placed.
    pub(crate) fn locate(&self, accesses: &Accesses) -> Accesses {
        accesses.map(|access| match access.resource {
            Resource::Scratch(scratch) => self.ranges[scratch.0].as_ref().map_or(access, |range| {
                let (start, end) = (range.start + access.start, range.start + access.end);
                Access { resource: Resource::Arena, start, end, ..access }
            }),
            _ => access,
        })
    }
}

#[derive(Clone, Copy)]
enum Content {
    Scratch(usize),
    Region(usize),
}

struct Block {
    content: Content,
    bytes: u64,
    offset: u64,
    /// Its first user and its last. Lowering numbers the nodes of a region in order.
    users: [NodeId; 2],
    /// What has ended whenever a user starts.
    starts: Clock,
    /// What has ended once all users have.
    ends: Clock,
}

impl Block {
    /// The users are of one region, and in order.
    fn new(content: Content, bytes: u64, users: &[NodeId], schedule: &Schedule) -> Self {
        let timings = users.iter().map(|user| schedule.timings[user.0]);
        Self {
            content,
            bytes,
            offset: 0,
            users: [users[0], users[users.len() - 1]],
            starts: timings.clone().map(|it| it.start).fold(Clock([u32::MAX; WIDTH]), Clock::meet),
            ends: timings.map(|it| it.end()).fold(Clock::default(), Clock::join),
        }
    }
}

#[derive(Default)]
struct Packing {
    /// By its start, a range's end and what must have ended before it is used again.
    free: BTreeMap<u64, (u64, Clock)>,
    bytes: u64,
}

impl Packing {
    /// Takes the first room that fits.
    fn take(&mut self, Block { bytes, starts, .. }: &Block) -> u64 {
        let usable = |(&start, &(end, clock)): (&u64, &(u64, Clock))| {
            starts.covers(clock).then_some(start..end)
        };
        let mut run = 0..0;
        let fit = self.free.iter().take(MAX_TRIES).filter_map(usable).find_map(|range| {
            run = if range.start == run.end { run.start..range.end } else { range };
            (run.end - run.start >= *bytes).then_some(run.start)
        });
        let offset = fit.unwrap_or_else(|| {
            let last = self.free.iter().rev().take(MAX_TRIES).map_while(usable);
            last.fold(self.bytes, |end, range| if range.end == end { range.start } else { end })
        });
        let end = offset.saturating_add(*bytes);
        while let Some((&start, &rest)) = self.free.range(offset..end).next() {
            self.free.remove(&start);
            self.free.extend((rest.0 > end).then_some((end, rest)));
        }
        self.bytes = self.bytes.max(end);
        offset
    }

    fn pack(blocks: &mut [Block], shares: bool) -> u64 {
        let mut this = Self::default();
        // As `free`, by the last user and the start.
        let mut taken = BTreeMap::<(NodeId, u64), _>::new();
        blocks.sort_by_key(|block| (block.users[0], Reverse(block.bytes)));
        for block in blocks {
            while let Some(done) = taken.first_entry().filter(|it| it.key().0 < block.users[0]) {
                this.free.insert(done.key().1, done.remove());
            }
            block.offset = this.take(block);
            let end = block.offset.saturating_add(block.bytes);
            taken.extend(shares.then_some(((block.users[1], block.offset), (end, block.ends))));
        }
        this.bytes
    }
}

/// The node that stands for each of `users` in the region that their buffer belongs to.
fn lift(program: &Program, schedule: &Schedule, users: &mut [NodeId], loops: usize) {
    let region = |node: NodeId| &schedule.regions[schedule.timings[node.0].region];
    let at_depth =
        |node, depth| schedule.path(node).find(|&it| region(it).depth <= depth).unwrap_or(node);
    let is_loop =
        |it: &NodeId| matches!(program[*it].op, Op::Conditional(ConditionalKind::While, _));
    let is_home = |&candidate: &NodeId| {
        let (number, home) = (schedule.timings[candidate.0].region, region(candidate));
        // The users are in the program's order, so a region that holds the first and the last holds
        // all.
        schedule.timings[at_depth(users[users.len() - 1], home.depth).0].region == number
            && home.parent.is_none_or(|parent| program[parent].op != Op::Wired)
            && schedule.path(candidate).skip(1).filter(is_loop).count() <= loops
    };
    let depth = schedule.path(users[0]).find(is_home).map_or(0, |node| region(node).depth);
    users.iter_mut().for_each(|user| *user = at_depth(*user, depth));
}

/// `buffers` has the size and the lifetime of each. Unless it `shares`, no two have the same bytes.
pub(crate) fn place<'a>(
    program: &Program,
    schedule: &Schedule,
    accesses: impl Fn(NodeId) -> &'a Accesses,
    buffers: &[(u64, Lifetime)],
    shares: bool,
) -> Placement {
    let mut users = vec![Vec::new(); buffers.len()];
    let mut stack = Vec::from_iter(program.root.iter().rev().copied());
    while let Some(node) = stack.pop() {
        accesses(node).of_scratch().for_each(|(scratch, _)| users[scratch.0].push(node));
        stack.extend(program[node].bodies.iter().flatten().rev());
    }
    let mut blocks = Vec::from_iter(schedule.regions.iter().map(|_| Vec::new()));
    for (scratch, (users, &(bytes, lifetime))) in users.iter_mut().zip(buffers).enumerate() {
        if users.is_empty() || lifetime.crosses_label {
            continue;
        }
        lift(program, schedule, users, lifetime.loops);
        let bytes = bytes.max(1).checked_next_multiple_of(ALIGNMENT as u64).unwrap_or(u64::MAX);
        let block = Block::new(Content::Scratch(scratch), bytes, users, schedule);
        blocks[schedule.timings[users[0].0].region].push(block);
    }

    let mut placement = Placement { ranges: vec![None; buffers.len()], bytes: 0 };
    for (number, region) in schedule.regions.iter().enumerate().rev() {
        let bytes = Packing::pack(&mut blocks[number], shares);
        match region.parent {
            None => placement.bytes = bytes,
            Some(_) if bytes == 0 => {}
            Some(parent) => {
                let block = Block::new(Content::Region(number), bytes, &[parent], schedule);
                blocks[schedule.timings[parent.0].region].push(block);
            }
        }
    }
    let mut bases = vec![0u64; blocks.len()];
    for (number, blocks) in blocks.iter().enumerate() {
        for block in blocks {
            let start = bases[number].saturating_add(block.offset);
            match block.content {
                Content::Scratch(it) => {
                    placement.ranges[it] = Some(start..start.saturating_add(block.bytes))
                }
                Content::Region(inner) => bases[inner] = start,
            }
        }
    }
    placement
}
