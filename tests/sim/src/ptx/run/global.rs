//! The allocations that a launch has used, and which of their bytes, for the race detector.

use std::{ops::Range, sync::Arc};

use crate::{
    kernel::{Abort, Find, Launch},
    memory::{Allocation, Miss},
    races::{Actor, Mode},
};

const MODES: [Mode; 3] = [Mode::Write, Mode::Read, Mode::Atomic];
/// Of the separate runs of bytes that are used in one way in one allocation, only so many are declared.
const MAX_RUNS: usize = 64;
/// An address that is no further from an allocation is described by it.
const NEAR: u64 = 1 << 16;
const WORD: u64 = u64::BITS as u64;

/// A bit for each byte of an allocation.
#[derive(Default)]
pub(super) struct Footprint {
    /// The address of the first bit, which is a multiple of 64.
    origin: u64,
    words: Vec<u64>,
    /// The words that may have a bit set.
    used: Option<Range<usize>>,
}

impl Footprint {
    /// The bytes are at most 32, and aligned to their number.
    #[inline]
    pub(super) fn add(&mut self, address: u64, len: u64) {
        let index = ((address - self.origin) / WORD) as usize;
        if self.words[index] == 0 {
            let used = self.used.get_or_insert(index..index);
            *used = used.start.min(index)..used.end.max(index + 1);
        }
        self.words[index] |= ((1 << len) - 1) << (address % WORD);
    }

    /// Empties it, and gives its first runs.
    fn take_runs(&mut self) -> Vec<Range<u64>> {
        let mut runs = Vec::<Range<u64>>::new();
        for index in self.used.take().unwrap_or_default() {
            let word = &mut self.words[index];
            if runs.len() > MAX_RUNS {
                *word = 0;
            }
            while *word != 0 {
                let skipped = word.trailing_zeros();
                let len = (*word >> skipped).trailing_ones();
                *word &= u64::MAX.checked_shl(skipped + len).unwrap_or(0);
                let start = self.origin + index as u64 * WORD + u64::from(skipped);
                match runs.last_mut() {
                    Some(last) if last.end == start => last.end += u64::from(len),
                    _ => runs.push(start..start + u64::from(len)),
                }
            }
        }
        runs.truncate(MAX_RUNS);
        runs
    }
}

struct Region {
    allocation: Arc<Allocation>,
    footprints: [Footprint; MODES.len()],
}

pub(super) struct Global<'a> {
    name: &'a Arc<str>,
    find: Find<'a>,
    /// Sorted by address. They are kept here so that an access does not take the simulator's lock.
    regions: Vec<Region>,
}

impl<'a> Global<'a> {
    pub(super) fn new(launch: &'a Launch, pointees: &[Arc<Allocation>], find: Find<'a>) -> Self {
        let mut this = Self { name: &launch.name, find, regions: Vec::new() };
        pointees.iter().for_each(|allocation| _ = this.insert(allocation.clone()));
        this
    }

    fn insert(&mut self, allocation: Arc<Allocation>) -> usize {
        let known =
            self.regions.binary_search_by_key(&allocation.address(), |it| it.allocation.address());
        known.unwrap_or_else(|index| {
            self.regions.insert(index, Region { allocation, footprints: Default::default() });
            index
        })
    }

    /// The addresses of the live allocation that has all these bytes, and where to note their use.
    pub(super) fn find(
        &mut self,
        address: u64,
        len: u64,
        mode: Mode,
    ) -> Result<(Range<u64>, &mut Footprint), Miss> {
        let before =
            self.regions.partition_point(|it| it.allocation.address() <= address).checked_sub(1);
        let index = match before.filter(|&it| address < self.regions[it].allocation.addresses().end)
        {
            Some(index) => index,
            None => self.insert(
                (self.find)(&Actor::Kernel(self.name.clone()), mode, address, 0)?.allocation,
            ),
        };
        let Region { allocation, footprints } = &mut self.regions[index];
        let (addresses, footprint) = (allocation.addresses(), &mut footprints[mode as usize]);
        if allocation.life.has_ended() {
            return Err(Miss::Freed);
        } else if address + len > addresses.end {
            return Err(Miss::Outside);
        }
        if footprint.words.is_empty() {
            footprint.origin = addresses.start / WORD * WORD;
            footprint.words = vec![0; (addresses.end - footprint.origin).div_ceil(WORD) as usize];
        }
        Ok((addresses, footprint))
    }

    /// The allocation that an address has most likely missed.
    pub(super) fn nearest(&self, address: u64) -> Option<Range<u64>> {
        let distance =
            |it: &Range<u64>| it.start.saturating_sub(address).max(address.saturating_sub(it.end));
        let all = self.regions.iter().map(|region| region.allocation.addresses());
        all.min_by_key(distance).filter(|it| distance(it) <= NEAR)
    }

    /// Tells the race detector of the accesses so far. That must come before other work can learn of them, and
    /// so at each fence.
    pub(super) fn declare(&mut self) {
        for region in &mut self.regions {
            for mode in MODES {
                for run in region.footprints[mode as usize].take_runs() {
                    let (actor, len) = (Actor::Kernel(self.name.clone()), run.end - run.start);
                    // Memory that has been freed since has no history.
                    _ = (self.find)(&actor, mode, run.start, len as usize);
                }
            }
        }
    }

    pub(super) fn finish(mut self) -> Result<(), Abort> {
        self.declare();
        let is_used = |region: &&Region| region.footprints.iter().any(|it| !it.words.is_empty());
        match self.regions.iter().filter(is_used).find(|it| it.allocation.life.has_ended()) {
            Some(Region { allocation, .. }) => Err(Abort::Misuse(format!(
                "kernel `{}` uses freed memory: the buffer at {:#x} was freed while it ran",
                self.name,
                allocation.address()
            ))),
            None => Ok(()),
        }
    }
}
