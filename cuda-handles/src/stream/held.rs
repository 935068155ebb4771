//! What some submissions to a stream hold.
#![allow(unsafe_code)]

use std::{mem, ptr};

use crate::{callback::Run, effects::HostEffects, owner::Owner};

/// How many of the latest owners a new one is compared with.
const LOOK_BACK: usize = 8;

/// An owner, and a number of forgotten clones of it.
struct Hoard {
    owner: Owner,
    clones: usize,
}

impl Drop for Hoard {
    fn drop(&mut self) {
        for _ in 0..self.clones {
            // SAFETY: each copy takes the place of one clone that was forgotten.
            drop(unsafe { ptr::read(&self.owner) });
        }
    }
}

#[derive(Default)]
pub(super) struct Held {
    owners: Vec<Hoard>,
    /// The runs whose failures have yet to be collected.
    pub(super) callbacks: Vec<(HostEffects, Run)>,
}

impl Held {
    /// Work tends to reuse its operands. Counting such a repeat costs the submitting thread neither
    /// memory nor an atomic operation.
    #[inline]
    pub(super) fn keep(&mut self, owner: Owner) {
        let first = self.owners.len().saturating_sub(LOOK_BACK);
        match self.owners[first..].iter_mut().find(|hoard| hoard.owner == owner) {
            Some(hoard) => {
                hoard.clones += 1;
                mem::forget(owner);
            }
            None => self.owners.push(Hoard { owner, clones: 0 }),
        }
    }

    pub(super) fn expect_runs(&mut self, effects: &[HostEffects]) {
        self.callbacks.extend(effects.iter().filter_map(HostEffects::expect_run));
    }

    pub(super) fn is_empty(&self) -> bool {
        self.owners.is_empty() && self.callbacks.is_empty()
    }
}
