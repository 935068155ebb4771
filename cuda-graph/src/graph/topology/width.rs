//! How many of a graph's nodes can run side by side.

use super::{Entry, Topology};
use crate::id::Slot;

#[derive(Clone, Copy, Default)]
struct Visit {
    /// How many of the node's dependencies, and of its dependents, have been visited.
    dependencies: usize,
    dependents: usize,
    /// The lines that have reached it and have not gone on.
    lines: usize,
}

impl Topology {
    /// The number of lines along the edges that it takes to cover every node, or a few more.
    pub(crate) fn width(&self) -> usize {
        let is_line = |entry: &Entry| entry.after.len() <= 1 && entry.before.len() <= 1;
        if self.interiors.is_empty() && self.iter().all(|(_, entry)| is_line(entry)) {
            return self.iter().filter(|(_, entry)| entry.after.is_empty()).count();
        }
        self.width_within(None, &mut vec![Visit::default(); self.entries.len()])
    }

    /// Its recursion is as deep as child nodes and bodies nest.
    fn width_within(&self, parent: Option<Slot>, visits: &mut [Visit]) -> usize {
        let (mut ready, mut width) = (self.members(parent), 0);
        ready.retain(|&slot| self[slot].after.is_empty());
        while let Some(slot) = ready.pop() {
            let inner = self.interior(slot).map(|_| self.width_within(Some(slot), visits));
            let (needed, mut lines) = (inner.unwrap_or(1).max(1), 0);
            for link in &self[slot].after {
                let from = &mut visits[link.from.index()];
                from.dependents += 1;
                let is_last = from.dependents == self[link.from].before.len();
                let taken =
                    if is_last { from.lines } else { from.lines.min(needed.saturating_sub(lines)) };
                (from.lines, lines) = (from.lines - taken, lines + taken);
            }
            width += needed.saturating_sub(lines);
            visits[slot.index()].lines = lines.max(needed);
            for dependent in &self[slot].before {
                let visit = &mut visits[dependent.to.index()];
                visit.dependencies += 1;
                if visit.dependencies == self[dependent.to].after.len() {
                    ready.push(dependent.to);
                }
            }
        }
        width
    }
}
