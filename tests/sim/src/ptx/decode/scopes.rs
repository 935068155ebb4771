//! The names of one function, in its nested braces.

use std::{collections::HashMap, iter, ops::Range};

use crate::ptx::code::Register;

#[derive(Clone)]
pub(super) enum Symbol {
    /// It is given one when it is first used.
    Register(Option<Register>),
    /// One of the kernel's parameters.
    Argument(Range<usize>),
    /// One of a function's or of a call's.
    Param(Range<usize>),
    /// At this offset among the function's local variables.
    Local(usize),
    /// In this segment.
    Shared(usize),
    /// The labels of an indexed branch.
    Targets(Vec<usize>),
}

#[derive(Default)]
struct Scope<'a> {
    parent: Option<usize>,
    symbols: HashMap<&'a str, Symbol>,
    /// The prefix and the count of each declaration like `%r<12>`.
    numbered: Vec<(&'a str, u64)>,
    labels: HashMap<&'a str, usize>,
}

pub(super) struct Scopes<'a> {
    all: Vec<Scope<'a>>,
    current: usize,
}

impl<'a> Scopes<'a> {
    pub(super) fn new() -> Self {
        Self { all: vec![Scope::default()], current: 0 }
    }

    pub(super) fn current(&self) -> usize {
        self.current
    }

    pub(super) fn open(&mut self) {
        self.all.push(Scope { parent: Some(self.current), ..Scope::default() });
        self.current = self.all.len() - 1;
    }

    pub(super) fn close(&mut self) {
        self.current = self.all[self.current].parent.unwrap_or(0);
    }

    pub(super) fn declare(&mut self, name: &'a str, symbol: Symbol) {
        self.all[self.current].symbols.insert(name, symbol);
    }

    pub(super) fn declare_numbered(&mut self, prefix: &'a str, count: u64) {
        self.all[self.current].numbered.push((prefix, count));
    }

    pub(super) fn declare_label(&mut self, name: &'a str, position: usize) {
        self.all[self.current].labels.insert(name, position);
    }

    fn outwards(&self, from: usize) -> impl Iterator<Item = usize> {
        iter::successors(Some(from), |&scope| self.all[scope].parent)
    }

    pub(super) fn find(&mut self, name: &'a str) -> Option<&mut Symbol> {
        let is_numbered = |&(prefix, count): &(&str, u64)| {
            name.strip_prefix(prefix)
                .and_then(|it| it.parse().ok())
                .is_some_and(|it: u64| it < count)
        };
        let scope = self.outwards(self.current).find(|&scope| {
            let Scope { symbols, numbered, .. } = &self.all[scope];
            symbols.contains_key(name) || numbered.iter().any(is_numbered)
        })?;
        Some(self.all[scope].symbols.entry(name).or_insert(Symbol::Register(None)))
    }

    pub(super) fn find_label(&self, from: usize, name: &str) -> Option<usize> {
        self.outwards(from).find_map(|scope| self.all[scope].labels.get(name).copied())
    }
}
