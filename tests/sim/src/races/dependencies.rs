//! Which nodes of one graph launch are ordered before which.

use std::sync::{Arc, OnceLock};

use super::clock::Clock;
use crate::id::Id;

/// The edges between a launch's nodes at every depth, by their positions in a topological order. A node with
/// bodies has one position before theirs and one after.
pub(crate) struct Dependencies {
    pub(super) launch: Id,
    /// What each position depends on, one list after the other, and where each list ends.
    edges: Vec<usize>,
    ends: Vec<usize>,
    /// Most launches never ask.
    ancestries: OnceLock<Vec<Ancestry>>,
}

/// A node follows the earlier ones of its chain, and those in its clock.
struct Ancestry {
    chain: usize,
    clock: Arc<Clock<usize>>,
}

fn tick(position: usize) -> u64 {
    position as u64 + 1
}

impl Dependencies {
    pub(crate) fn new() -> Self {
        Self { launch: Id::new(), edges: Vec::new(), ends: Vec::new(), ancestries: OnceLock::new() }
    }

    /// Adds a position, and returns it.
    pub(crate) fn push(&mut self, after: impl IntoIterator<Item = usize>) -> usize {
        self.edges.extend(after);
        self.ends.push(self.edges.len());
        self.ends.len() - 1
    }

    /// `first` has run before `second`, or is the same.
    pub(super) fn orders(&self, first: usize, second: usize) -> bool {
        let all = self.ancestries.get_or_init(|| self.find_ancestries());
        let chain = all[first].chain;
        chain == all[second].chain || all[second].clock.has(chain, tick(first))
    }

    fn find_ancestries(&self) -> Vec<Ancestry> {
        let mut all = Vec::<Ancestry>::with_capacity(self.ends.len());
        // The tick of each chain's last node.
        let (mut tails, mut start) = (Vec::new(), 0);
        for (position, &end) in self.ends.iter().enumerate() {
            let ancestry = match self.edges[start..end] {
                [only] if tails[all[only].chain] == tick(only) => {
                    Ancestry { chain: all[only].chain, clock: all[only].clock.clone() }
                }
                ref after => {
                    let mut clock = Clock::default();
                    for &from in after {
                        clock.join(&all[from].clock);
                        clock.add(all[from].chain, tick(from));
                    }
                    // Going on with a chain that has ended keeps them about as few as the graph is wide.
                    let ended = clock.ticks().iter().find(|&&(chain, tick)| tails[chain] == tick);
                    let chain = ended.map_or(tails.len(), |entry| entry.0);
                    Ancestry { chain, clock: Arc::new(clock) }
                }
            };
            match tails.get_mut(ancestry.chain) {
                Some(tail) => *tail = tick(position),
                None => tails.push(tick(position)),
            }
            all.push(ancestry);
            start = end;
        }
        all
    }
}
