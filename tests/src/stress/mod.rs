//! Eight threads that build, capture, update, launch, copy and drop at random, in one context that other
//! threads keep busy.
//!
//! Each world is seeded, and so does the same in every run. Which thread has it, and what the others do
//! meanwhile, is left to chance.

mod churn;
mod counts;
mod optimized;
mod program;
mod watchdog;
mod work;
mod world;

use std::{
    collections::VecDeque,
    error::Error,
    sync::{
        Mutex,
        atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    },
    thread,
    time::{Duration, Instant},
};

use cuda_graph::{Fill, Graph, Result, transfer};

pub use self::counts::Counts;
use self::{program::Guest, watchdog::watched, world::World};
use crate::{Outcome, Rig, Traffic, TrafficLog, run, traffic::RaiseOnDrop, wants_gpu};

const THREADS: usize = 8;
/// A thread does this many operations in a world, and passes it on with its work in flight.
const TURN: usize = 50;
/// Its graphs are short, because every wait for a queue of the device that it shares lasts until they end.
const TRAFFIC: Traffic = Traffic { streams: 2, milliseconds: 8, limit: Duration::MAX };
const REPORT_EVERY: Duration = Duration::from_millis(100);

/// How long a stress run goes on.
#[derive(Clone, Copy)]
pub enum Length {
    /// For at least so many operations.
    Operations(usize),
    /// For this long.
    Time(Duration),
}

/// What the threads do.
#[derive(Clone, Copy, PartialEq)]
pub enum Mix {
    /// A little of all that they can.
    Everything,
    /// The same without loops, which memcheck can fault on in a busy context.
    WithoutLoops,
    /// Mostly build, rebind, launch and drop replays, of which most have a loop.
    Replays,
}

/// How far a stress run has come.
#[derive(Clone, Copy)]
pub struct Progress {
    /// Since the threads began.
    pub elapsed: Duration,
    /// In all threads.
    pub operations: usize,
}

/// What a stress run has done.
pub struct Summary {
    /// How far it came.
    pub progress: Progress,
    /// What the traffic saw.
    pub traffic: TrafficLog,
    /// The operations of each kind.
    pub operations: Counts,
    /// What became of the optimized programs, their blocks and their rebinds.
    pub programs: Counts,
}

impl Mix {
    /// How often a loop that is to have these passes runs. With one there is no loop.
    fn passes(self, wanted: u32) -> u32 {
        if self == Self::WithoutLoops { 1 } else { wanted }
    }
}

impl Length {
    fn is_reached(self, progress: Progress) -> bool {
        match self {
            Self::Operations(all) => progress.operations >= all,
            Self::Time(time) => progress.elapsed >= time,
        }
    }

    /// The most bytes in a buffer. A run that is there to measure memory needs large ones.
    fn largest_buffer(self) -> usize {
        if matches!(self, Self::Time(_)) { 32 << 20 } else { 256 << 10 }
    }
}

/// What the threads share.
struct Shared<'a> {
    worlds: Mutex<VecDeque<World>>,
    graph: Graph,
    mix: Mix,
    done: &'a AtomicUsize,
    is_over: AtomicBool,
}

impl Shared<'_> {
    fn work(&self) -> Result<()> {
        // If one thread fails, the others stop too.
        let _stop = RaiseOnDrop(&self.is_over);
        while !self.is_over.load(Relaxed) {
            let world = self.worlds.lock().unwrap().pop_front();
            let (mut world, mut count) = (world.expect("there are more than threads"), 0);
            while count < TURN {
                count += usize::from(world.act(self.mix, &self.graph)?);
            }
            self.done.fetch_add(count, Relaxed);
            self.worlds.lock().unwrap().push_back(world);
        }
        Ok(())
    }

    fn run_threads(
        &self,
        length: Length,
        mut report: impl FnMut(Progress) -> Outcome,
    ) -> Result<Progress, Box<dyn Error>> {
        let (start, mut due) = (Instant::now(), Duration::ZERO);
        let progress =
            || Progress { elapsed: start.elapsed(), operations: self.done.load(Relaxed) };
        thread::scope(|scope| {
            let stop = RaiseOnDrop(&self.is_over);
            let threads = [(); THREADS].map(|()| scope.spawn(|| self.work()));
            while !self.is_over.load(Relaxed) && !length.is_reached(progress()) {
                if start.elapsed() >= due {
                    report(progress())?;
                    due = start.elapsed() + REPORT_EVERY;
                }
                thread::sleep(Duration::from_millis(2));
            }
            drop(stop);
            threads.into_iter().try_for_each(|thread| thread.join().unwrap())?;
            Ok(progress())
        })
    }
}

/// Runs on the driver that `CUDA_SUITE_BACKEND` names, and calls `report` ten times a second.
///
/// An error, a wrong value or a leak is a panic. A hang ends the process, even in the last join or release.
pub fn stress(
    mix: Mix,
    length: Length,
    seed: u64,
    mut report: impl FnMut(&Rig, Progress) -> Outcome,
) -> Summary {
    let (done, mut end) = (AtomicUsize::new(0), None);
    let test = |t: &Rig| {
        transfer::load_kernels(&t.context)?;
        let guest = Guest::load(&t.context)?;
        let worlds = (0..THREADS as u64 + 2).map(|index| {
            World::new(t, &guest, seed << 8 | index, length.largest_buffer(), index == 0)
        });
        let shared = Shared {
            worlds: Mutex::new(worlds.collect::<Result<_>>()?),
            graph: t.graph_of(Fill::new(&t.word(0)?, 1)?)?.0,
            mix,
            done: &done,
            is_over: AtomicBool::new(false),
        };
        let (progress, traffic) =
            TRAFFIC.beside(t, || shared.run_threads(length, |now| report(t, now)))?;
        let (mut operations, mut programs) = (Counts::default(), Counts::default());
        for world in &shared.worlds.into_inner()? {
            world.check_all()?;
            operations.merge(&world.operations);
            programs.merge(&world.programs.facts());
        }
        end = Some(Summary { progress, traffic, operations, programs });
        Ok(())
    };
    // The simulator also runs under valgrind.
    watched(&done, Duration::from_secs(if wants_gpu() { 45 } else { 120 }), || run(test));
    end.expect("a run that fails panics")
}
