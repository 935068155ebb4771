//! Finds how long each scratch buffer of a program must keep its contents, and refuses a read of
//! what no step has written. It walks the program as it was written, in order.

use std::{collections::BTreeMap, mem};

use cuda_handles::AccessMode;
use rustc_hash::FxHashMap;

use crate::program::{Access, Accesses, Loop, NodeId, Op, Program, ScratchId, StepId, WordId};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Lifetime {
    /// How many loops are around its declaration. It keeps its contents through the passes of those
    /// within.
    pub(crate) loops: usize,
    /// Whether a resume can need what an earlier launch left in it.
    pub(crate) crosses_label: bool,
}

/// What has accesses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum User {
    Step(StepId),
    Word(WordId),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Misuse {
    OutOfScope(ScratchId, User),
    Unwritten(ScratchId, User),
}

/// Ranges with gaps between them, from their starts to their ends.
#[derive(Default)]
struct Ranges(BTreeMap<u64, u64>);

impl Ranges {
    /// The end of the bytes that it has from `at` on.
    fn reach(&self, at: u64) -> u64 {
        self.0.range(..=at).next_back().map_or(at, |(_, &end)| end.max(at))
    }

    fn insert(&mut self, mut start: u64, mut end: u64) {
        while let Some((&first, &last)) =
            self.0.range(..=end).next_back().filter(|it| *it.1 >= start)
        {
            self.0.remove(&first);
            (start, end) = (start.min(first), end.max(last));
        }
        self.0.insert(start, end);
    }
}

type Written = FxHashMap<ScratchId, Ranges>;

#[derive(Clone, Default)]
struct Track {
    is_in_scope: bool,
    loops: Option<usize>,
    /// How many labels came before its first use.
    labels_before: Option<usize>,
    crosses_label: bool,
}

/// The accesses of a user, and whether it runs.
type Uses<'a, 'b> = &'b dyn Fn(User) -> (&'a Accesses, bool);

struct Walk<'a, 'b> {
    program: &'b Program,
    uses: Uses<'a, 'b>,
    tracks: Vec<Track>,
    labels: usize,
    /// For each loop around this place, whether it holds a label.
    loops: Vec<bool>,
    /// What has surely been written: at the top, and in each body around this place that may not
    /// run.
    written: Vec<Written>,
}

/// By scratch buffer, of which the program declares `count`. It passes over any others.
pub(crate) fn lifetimes<'a>(
    program: &Program,
    count: usize,
    uses: Uses<'a, '_>,
) -> Result<Vec<Lifetime>, Misuse> {
    let (tracks, written) = (vec![Track::default(); count], vec![Written::default()]);
    let mut walk = Walk { program, uses, tracks, labels: 0, loops: Vec::new(), written };
    walk.region(&program.root)?;
    let lifetime =
        |Track { loops, crosses_label, .. }| Lifetime { loops: loops.unwrap_or(0), crosses_label };
    Ok(walk.tracks.into_iter().map(lifetime).collect())
}

impl Walk<'_, '_> {
    fn region(&mut self, region: &[NodeId]) -> Result<(), Misuse> {
        region.iter().try_for_each(|&node| self.node(node))?;
        for &node in region {
            if let Op::Declare(scratch) = self.program[node].op {
                self.tracks[scratch.0].is_in_scope = false;
            }
        }
        Ok(())
    }

    /// Returns what it writes, which does not count afterwards.
    fn optional(
        &mut self,
        walk: impl FnOnce(&mut Self) -> Result<(), Misuse>,
    ) -> Result<Written, Misuse> {
        self.written.push(Written::default());
        walk(self).map(|()| self.written.pop().unwrap_or_default())
    }

    fn node(&mut self, id: NodeId) -> Result<(), Misuse> {
        let (op, bodies) = (&self.program[id].op, &self.program[id].bodies);
        self.labels += usize::from(op.label().is_some());
        match *op {
            Op::Step(step) => self.visit(User::Step(step))?,
            Op::Declare(scratch) => {
                let (track, loops) = (&mut self.tracks[scratch.0], self.loops.len());
                (track.is_in_scope, track.loops) =
                    (true, Some(loops.min(track.loops.unwrap_or(loops))));
            }
            Op::IfElse(word) => {
                self.visit(User::Word(word))?;
                let then = self.optional(|walk| walk.region(&bodies[0]))?;
                let otherwise = self.optional(|walk| walk.region(&bodies[1]))?;
                self.keep_common(then, &otherwise);
            }
            Op::Switch(word) => {
                self.visit(User::Word(word))?;
                for body in bodies {
                    self.optional(|walk| walk.region(body))?;
                }
            }
            Op::While(Loop { word, .. }) => {
                self.visit(User::Word(word))?;
                self.optional(|walk| walk.passes(id, word))?;
            }
            Op::DoWhile(Loop { word, .. }) => self.passes(id, word)?,
            Op::Checkpoint(checkpoint) => {
                self.visit(User::Word(checkpoint.flag))?;
                self.region(&bodies[0])?;
                self.visit(User::Word(checkpoint.flag))?;
            }
            Op::Parallel => {
                let all = bodies.iter().map(|body| self.optional(|walk| walk.region(body)));
                for (scratch, Ranges(ranges)) in
                    all.collect::<Result<Vec<_>, _>>()?.into_iter().flatten()
                {
                    ranges.into_iter().for_each(|(start, end)| self.write(scratch, start, end));
                }
            }
            _ => bodies.iter().try_for_each(|body| self.region(body))?,
        }
        Ok(())
    }

    fn passes(&mut self, id: NodeId, word: WordId) -> Result<(), Misuse> {
        let program = self.program;
        self.loops.push(program.any_within(id, &mut |inner| program[inner].op.label().is_some()));
        self.region(&program[id].bodies[0])?;
        self.visit(User::Word(word))?;
        self.loops.pop();
        Ok(())
    }

    fn keep_common(&mut self, ours: Written, theirs: &Written) {
        for (scratch, Ranges(ours)) in ours {
            let Some(Ranges(theirs)) = theirs.get(&scratch) else { continue };
            for (start, end) in ours {
                let meeting = theirs.range(..end).rev().take_while(|&(_, &last)| last > start);
                meeting.for_each(|(&first, &last)| {
                    self.write(scratch, start.max(first), end.min(last))
                });
            }
        }
    }

    fn write(&mut self, scratch: ScratchId, start: u64, end: u64) {
        if let Some(innermost) = self.written.last_mut() {
            innermost.entry(scratch).or_default().insert(start, end);
        }
    }

    fn is_written(&self, scratch: ScratchId, Access { mut start, end, .. }: Access) -> bool {
        while start < end {
            let all = self.written.iter().filter_map(|written| written.get(&scratch));
            let reach = all.map(|ranges| ranges.reach(start)).max().unwrap_or(start);
            if mem::replace(&mut start, reach) == reach {
                return false;
            }
        }
        true
    }

    fn visit(&mut self, user: User) -> Result<(), Misuse> {
        let (accesses, runs) = (self.uses)(user);
        let count = self.tracks.len();
        for (scratch, access) in accesses.of_scratch().filter(|it| it.0.0 < count) {
            let track = &mut self.tracks[scratch.0];
            if !track.is_in_scope {
                return Err(Misuse::OutOfScope(scratch, user));
            }
            track.crosses_label |= *track.labels_before.get_or_insert(self.labels) != self.labels
                || track.loops.and_then(|outer| self.loops.get(outer)) == Some(&true);
            let reads = runs && access.mode == AccessMode::Read && !access.is_nominal;
            if reads && !self.is_written(scratch, access) {
                return Err(Misuse::Unwritten(scratch, user));
            }
        }
        for (scratch, Access { start, end, mode, is_nominal, .. }) in accesses.of_scratch() {
            if runs && mode == AccessMode::Write && !is_nominal {
                self.write(scratch, start, end);
            }
        }
        Ok(())
    }
}
