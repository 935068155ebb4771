//! A world's optimized programs, some of them in a cache, and the random things that a thread does with them.

use cuda_graph::{CacheBudget, Replay, ReplayCache, Result};
use fastrand::Rng;

use super::{
    Mix,
    counts::Counts,
    program::{Guest, Model, Row, Shape},
};
use crate::Rig;

const ROWS: usize = 6;
/// How many programs are kept outside the cache, and how many within. There are twelve shapes.
const ROOM: usize = 4;
const CACHE: CacheBudget = CacheBudget { replays: 8, bytes: usize::MAX };

pub struct Programs {
    rng: Rng,
    guest: Guest,
    rows: Vec<Row>,
    kept: Vec<(Replay, Model)>,
    cache: ReplayCache<Shape, Model>,
    facts: Counts,
}

impl Programs {
    pub fn new(t: &Rig, guest: &Guest, seed: u64) -> Result<Self> {
        let mut rng = Rng::with_seed(seed);
        let rows = (0..ROWS).map(|_| Row::new(&t.context, &mut rng)).collect::<Result<_>>()?;
        let (guest, cache) = (guest.clone(), ReplayCache::new(CACHE));
        Ok(Self { rng, guest, rows, kept: Vec::new(), cache, facts: Counts::default() })
    }

    /// Does one thing, and returns its name.
    pub fn act(&mut self, t: &Rig, mix: Mix) -> Result<&'static str> {
        let Self { rng, guest, rows, kept, cache, facts } = self;
        let (choice, index, shape) = (rng.u8(..100), rng.usize(..ROWS), Shape::random(rng, mix));
        let three = [0, 1, 2].map(|offset| &rows[(index + offset) % ROWS]);
        let mut build = || Model::build(t, (shape, guest), three, facts);
        Ok(match choice {
            // A program that is bound to the old row is then its last owner.
            0..5 => {
                rows[index].check(&t.stream)?;
                rows[index] = Row::new(&t.context, rng)?;
                "row: check and replace"
            }
            5..10 => rows[index].check(&t.stream).map(|()| "row: check")?,
            10..22 => {
                let (replay, model) = cache.get_or_build(&shape, build)?;
                model.rebind(replay, &rows[rng.usize(..ROWS)], rng, facts)?;
                model.launch(replay, &t.stream, rng)?;
                "cache: look up, rebind and launch"
            }
            // One makes room, with its launches in flight.
            _ if choice < 26 || kept.is_empty() => {
                kept.insert(0, build()?);
                kept.truncate(ROOM);
                if kept[0].1.is_imported() {
                    "program with blocks: build"
                } else {
                    "program: build"
                }
            }
            26..50 => {
                let (replay, model) = pick(rng, kept);
                model.rebind(replay, &rows[index], rng, facts)?;
                if model.is_imported() { "program with blocks: rebind" } else { "program: rebind" }
            }
            _ => {
                let (replay, model) = pick(rng, kept);
                model.launch(replay, &t.stream, rng)?;
                if model.is_imported() { "program with blocks: launch" } else { "program: launch" }
            }
        })
    }

    pub fn check(&self, t: &Rig) -> Result<()> {
        self.rows.iter().try_for_each(|row| row.check(&t.stream))
    }

    /// What the optimizer, the rebinds and the cache have done.
    pub fn facts(&self) -> Counts {
        let (mut facts, stats) = (self.facts.clone(), self.cache.stats());
        facts.add("cache hits", stats.hits as usize);
        facts.add("cache evictions", stats.evictions as usize);
        facts
    }
}

fn pick<'a, T>(rng: &mut Rng, all: &'a mut [T]) -> &'a mut T {
    let index = rng.usize(..all.len());
    &mut all[index]
}
