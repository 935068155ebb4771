//! Vector clocks of a bounded size.

const MAX_CHAINS: usize = 64;

/// A set of work. Work lies on chains that run in order, such as streams, and has ticks from one counter
/// that starts at 1.
#[derive(Clone)]
pub(crate) struct Clock<Chain> {
    /// It has all work up to this tick, on any chain.
    floor: u64,
    /// And that of these chains up to a later one. They are sorted.
    ticks: Vec<(Chain, u64)>,
}

impl<Chain> Default for Clock<Chain> {
    fn default() -> Self {
        Self { floor: 0, ticks: Vec::new() }
    }
}

impl<Chain: Copy + Ord> Clock<Chain> {
    fn find(&self, chain: Chain) -> Result<usize, usize> {
        self.ticks.binary_search_by_key(&chain, |entry| entry.0)
    }

    pub(super) fn ticks(&self) -> &[(Chain, u64)] {
        &self.ticks
    }

    pub(super) fn has(&self, chain: Chain, tick: u64) -> bool {
        tick <= self.floor || self.find(chain).is_ok_and(|index| tick <= self.ticks[index].1)
    }

    pub(super) fn add(&mut self, chain: Chain, tick: u64) {
        if tick <= self.floor {
            return;
        }
        match self.find(chain) {
            Ok(index) => self.ticks[index].1 = tick.max(self.ticks[index].1),
            Err(index) => self.ticks.insert(index, (chain, tick)),
        }
        if self.ticks.len() > MAX_CHAINS {
            self.raise_floor(self.ticks.iter().map(|entry| entry.1).fold(tick, u64::min));
        }
    }

    pub(super) fn raise_floor(&mut self, floor: u64) {
        if floor > self.floor {
            self.floor = floor;
            self.ticks.retain(|entry| entry.1 > floor);
        }
    }

    pub(crate) fn join(&mut self, other: &Self) {
        self.raise_floor(other.floor);
        for (index, &(chain, tick)) in other.ticks.iter().enumerate() {
            // Most clocks that meet have the same chains, which saves the search.
            match self.ticks.get_mut(index) {
                Some(ours) if ours.0 == chain => ours.1 = tick.max(ours.1),
                _ => self.add(chain, tick),
            }
        }
    }
}
