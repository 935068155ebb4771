//! How often each thing has happened.

use std::{collections::BTreeMap, fmt};

/// Counts by name. It prints a line for each.
#[derive(Clone, Debug, Default)]
pub struct Counts(BTreeMap<&'static str, usize>);

impl Counts {
    /// The count of this name, which is 0 if that has never happened.
    pub fn of(&self, name: &str) -> usize {
        self.0.get(name).copied().unwrap_or(0)
    }

    pub(super) fn add(&mut self, name: &'static str, count: impl Into<usize>) {
        *self.0.entry(name).or_default() += count.into();
    }

    pub(super) fn merge(&mut self, other: &Self) {
        other.0.iter().for_each(|(name, &count)| self.add(name, count));
    }
}

impl fmt::Display for Counts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().try_for_each(|(name, count)| writeln!(f, "{count:>12}  {name}"))
    }
}
