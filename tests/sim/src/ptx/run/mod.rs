//! Runs a decoded kernel's grid on the calling thread.
//!
//! Blocks run one after another, in the order of their indices. While all that have started keep polling, more are
//! started beside them, up to as many as a GPU would hold.

mod access;
mod block;
mod calls;
mod collective;
mod fault;
mod global;
mod printf;
mod segments;
mod special;
mod warp;

use std::{
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use cuda_sys::CUresult;

use self::{
    block::{Block, Turn},
    global::Global,
    segments::Segments,
};
use super::code::Kernel;
use crate::{
    MULTIPROCESSORS,
    kernel::{Abort, Find, Launch, Teams},
    memory::Allocation,
};

/// What a multiprocessor holds at once.
const RESIDENT_BLOCKS: u32 = 32;
const RESIDENT_THREADS: u32 = 2048;

const WORKSPACE_BYTES: usize = 8;

/// A grid that only polls leaves the host's core to others, once in so many turns.
const TURNS_PER_REST: u64 = 256;
const REST: Duration = Duration::from_micros(50);

/// What all the blocks of a launch share.
struct Grid<'a> {
    kernel: &'a Kernel,
    launch: &'a Launch,
    teams: Teams,
    arguments: Segments,
    workspace: Segments,
    global: Global<'a>,
}

/// The place in `shape` of the `index`th thread or block.
fn coordinates(index: u64, shape: [u32; 3]) -> [u32; 3] {
    let [x, y, _] = shape.map(u64::from);
    [index % x, index / x % y, index / x / y].map(|it| it as u32)
}

/// `pointees` are the allocations that the arguments point into.
pub(crate) fn run(
    kernel: &Kernel,
    launch: &Launch,
    teams: Teams,
    pointees: &[Arc<Allocation>],
    find: Find<'_>,
) -> Result<(), Abort> {
    let (mut arguments, mut workspace) = (Segments::default(), Segments::default());
    arguments.push(launch.args.len()).copy_from_slice(&launch.args);
    workspace.push(WORKSPACE_BYTES).fill(0);
    let global = Global::new(launch, pointees, find);
    let mut grid = Grid { kernel, launch, teams, arguments, workspace, global };
    grid.run_blocks()?;
    grid.global.finish()
}

impl Grid<'_> {
    fn run_blocks(&mut self) -> Result<(), Abort> {
        let ([blocks, threads], start) = (self.launch.shape, Instant::now());
        let mut unstarted = 0..blocks.map(u64::from).iter().product();
        let fitting = RESIDENT_THREADS / threads.iter().product::<u32>();
        let capacity = (MULTIPROCESSORS * fitting.min(RESIDENT_BLOCKS)) as usize;
        let (mut resident, mut spare) = (Vec::<Block>::new(), Vec::new());
        let (mut room, mut idle_turns) = (1, 0);
        loop {
            for index in unstarted.by_ref().take(room - resident.len()) {
                let mut block = spare.pop().unwrap_or_else(|| Block::new(self));
                block.start(self, coordinates(index, blocks));
                resident.push(block);
            }
            if resident.is_empty() {
                spare.into_iter().take(1).for_each(|block: Block| block.retire(self.kernel));
                return Ok(());
            }
            let mut all_poll = true;
            for mut block in std::mem::take(&mut resident) {
                if start.elapsed() > self.kernel.timeout {
                    return Err(self.timed_out(&block));
                }
                let turn =
                    block.take_turn(self).map_err(|fault| fault.report(self, block.index))?;
                all_poll &= turn == Turn::Polls;
                if turn == Turn::Ended { &mut spare } else { &mut resident }.push(block);
            }
            if all_poll {
                (room, idle_turns) = ((2 * room).min(capacity), idle_turns + 1);
                if idle_turns % TURNS_PER_REST == 0 {
                    thread::sleep(REST);
                }
            }
        }
    }

    fn timed_out(&self, block: &Block) -> Abort {
        let what = format!(
            "has not ended after {:?}; if it is only slow, raise `Options::kernel_timeout` or build `cuda-sim` \
            with optimizations",
            self.kernel.timeout
        );
        block.fault(CUresult::CUDA_ERROR_LAUNCH_TIMEOUT, what).report(self, block.index)
    }
}
