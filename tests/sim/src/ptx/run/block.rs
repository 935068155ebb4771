//! A block's warps, which take turns, and its barriers.
//!
//! As on a GPU a barrier counts warps. One arrives when all its threads that have not ended wait there.

use std::mem;

use cuda_sys::CUresult;

use super::{
    Grid,
    fault::{Fault, Faults},
    segments::Segments,
    warp::{Group, Scope, State, Warp},
};
use crate::ptx::code::*;

const BARRIERS: usize = 16;
/// How often each warp runs before the next block has a turn.
const ROUNDS_PER_TURN: usize = 16;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Turn {
    Ended,
    /// It may be waiting for another block.
    Polls,
    Works,
}

/// Who has come to a barrier since it last opened.
#[derive(Clone, Copy, Default)]
struct Arrivals {
    warps: usize,
    /// How many it waits for, if not for all that have not ended.
    expected: Option<usize>,
    /// A bit for each warp that waits.
    waiting: u32,
    /// How many threads have brought a false predicate, and how many a true one.
    votes: [u64; 2],
}

pub(super) struct Block {
    pub(super) index: [u32; 3],
    warps: Vec<Warp>,
    shared: Segments,
    barriers: [Arrivals; BARRIERS],
}

fn barrier_of<'a>(kernel: &'a Kernel, group: &Group) -> Option<&'a Barrier> {
    match (&kernel.code[group.position].op, group.state) {
        (Op::Control(Control::Barrier(it)), State::AtBarrier | State::Counted) => Some(it),
        _ => None,
    }
}

fn thread_count(grid: &Grid<'_>) -> usize {
    grid.launch.shape[1].iter().product::<u32>() as usize
}

impl Warp {
    /// The barrier that all its lanes have newly come to, if there is one.
    fn arrival<'a>(&self, kernel: &'a Kernel) -> Option<(usize, &'a Barrier)> {
        let at = |group: &Group| {
            let barrier = barrier_of(kernel, group).filter(|_| group.state == State::AtBarrier)?;
            Some((self.first_value(barrier.id, group) % BARRIERS, barrier))
        };
        let first = at(self.groups.first()?)?;
        self.groups
            .iter()
            .all(|group| at(group).is_some_and(|(id, _)| id == first.0))
            .then_some(first)
    }

    fn first_value(&self, register: Register, group: &Group) -> usize {
        self.registers[register][group.mask.trailing_zeros() as usize] as u32 as usize
    }

    fn pass_barrier(&mut self, kernel: &Kernel, [against, in_favour]: [u64; 2]) {
        for group in mem::take(&mut self.groups) {
            match barrier_of(kernel, &group).map(|it| (it.kind, it.to)) {
                Some((BarrierKind::Count, to)) => self.set(to, group.mask, |_| in_favour),
                Some((BarrierKind::All, to)) => self.set(to, group.mask, |_| (against == 0).into()),
                Some((BarrierKind::Any, to)) => {
                    self.set(to, group.mask, |_| (in_favour > 0).into())
                }
                _ => {}
            }
            self.add(group.next());
        }
    }
}

impl Block {
    pub(super) fn new(grid: &Grid<'_>) -> Self {
        let warps =
            (0..thread_count(grid).div_ceil(WARP)).map(|it| Warp::new(grid.kernel, it)).collect();
        Self { index: [0; 3], warps, shared: Segments::default(), barriers: Default::default() }
    }

    /// Leaves its registers to the kernel's next launch.
    pub(super) fn retire(self, kernel: &Kernel) {
        if let Ok(mut spare) = kernel.spare_registers.lock() {
            spare.extend(self.warps.into_iter().map(|warp| warp.registers));
        }
    }

    /// It is new, or has ended.
    pub(super) fn start(&mut self, grid: &Grid<'_>, index: [u32; 3]) {
        (self.index, self.barriers) = (index, Default::default());
        self.shared.truncate(0);
        self.shared.push(grid.launch.shared_bytes as usize);
        grid.kernel.shared.iter().for_each(|&(_, size)| _ = self.shared.push(size));
        for warp in &mut self.warps {
            warp.start(grid.kernel, WARP.min(thread_count(grid) - warp.index * WARP));
        }
    }

    pub(super) fn take_turn(&mut self, grid: &mut Grid<'_>) -> Faults<Turn> {
        for _ in 0..ROUNDS_PER_TURN {
            for index in 0..self.warps.len() {
                let warp = &mut self.warps[index];
                if warp.has(State::Ready) || warp.has(State::Paused) {
                    warp.run(&mut Scope { grid, shared: &mut self.shared, block: self.index })?;
                    self.count_arrival(grid.kernel, index);
                    self.open_barriers(grid.kernel);
                }
            }
            let has = |state| self.warps.iter().any(|warp| warp.has(state));
            if has(State::Paused) {
                return Ok(Turn::Polls);
            } else if self.warps.iter().all(|warp| warp.groups.is_empty()) {
                return Ok(Turn::Ended);
            } else if !has(State::Ready) {
                let waiting = self.groups().map(|(_, group)| group.mask.count_ones()).sum::<u32>();
                let what = format!(
                    "has a barrier that can never complete: the {waiting} threads of a block that have not ended all wait"
                );
                return Err(self.fault(CUresult::CUDA_ERROR_LAUNCH_TIMEOUT, what));
            }
        }
        Ok(Turn::Works)
    }

    fn count_arrival(&mut self, kernel: &Kernel, index: usize) {
        let warp = &mut self.warps[index];
        let Some((id, barrier)) = warp.arrival(kernel) else { return };
        let arrivals = &mut self.barriers[id];
        arrivals.warps += 1;
        arrivals.expected =
            barrier.threads.map(|it| warp.first_value(it, &warp.groups[0]).div_ceil(WARP));
        if barrier.kind == BarrierKind::Arrive {
            return warp.pass_barrier(kernel, [0; 2]);
        }
        arrivals.waiting |= 1 << index;
        for group in &mut warp.groups {
            let votes = &warp.registers[barrier_of(kernel, group).map_or(SINK, |it| it.vote)];
            let in_favour = lanes_where(|lane| votes[lane] & 1 == 1);
            arrivals.votes[0] += u64::from((group.mask & !in_favour).count_ones());
            arrivals.votes[1] += u64::from((group.mask & in_favour).count_ones());
            group.state = State::Counted;
        }
    }

    fn open_barriers(&mut self, kernel: &Kernel) {
        for arrivals in self.barriers.iter_mut().filter(|it| it.warps > 0) {
            let alive = || self.warps.iter().filter(|warp| !warp.groups.is_empty()).count();
            if arrivals.warps >= arrivals.expected.unwrap_or_else(alive) {
                let Arrivals { waiting, votes, .. } = mem::take(arrivals);
                lanes(waiting).for_each(|index| self.warps[index].pass_barrier(kernel, votes));
            }
        }
    }

    fn groups(&self) -> impl Iterator<Item = (usize, &Group)> {
        self.warps.iter().flat_map(|warp| warp.groups.iter().map(|group| (warp.index, group)))
    }

    /// Blames the first thread that can run, or else the first that waits.
    pub(super) fn fault(&self, code: CUresult, what: String) -> Box<Fault> {
        let places = self.groups().map(|(warp, group)| {
            let waits = !matches!(group.state, State::Ready | State::Paused);
            (waits, warp * WARP + group.mask.trailing_zeros() as usize, group.position)
        });
        let (_, thread, position) = places.min().unwrap_or_default();
        Box::new(Fault { code, what: Some(what), thread, position })
    }
}
