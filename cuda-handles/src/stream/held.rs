//! What some submissions to a stream hold.
#![allow(unsafe_code)]

use std::{mem, ptr, sync::Arc};

use crate::{
    base::stream_id::StreamId,
    effects::{
        HostEffects,
        failure::{Failure, QueuedRun, Token},
    },
    ownership::owner::Owner,
};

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
    /// The runs of this stream's callbacks.
    own_runs: Vec<(Arc<QueuedRun>, HostEffects)>,
    /// Those on other streams that it has been made to wait for.
    pub(super) followed_runs: Vec<Arc<QueuedRun>>,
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

    /// Each owner, with how many references to it this has.
    pub(super) fn owners(&self) -> impl Iterator<Item = (&Owner, usize)> {
        self.owners.iter().map(|hoard| (&hoard.owner, hoard.clones + 1))
    }

    /// For a submission that has just been queued on that stream.
    pub(super) fn expect_runs(&mut self, effects: &[HostEffects], token: &Token, stream: StreamId) {
        self.own_runs.extend(effects.iter().filter_map(|effects| {
            let run = QueuedRun::new(effects.clone(), effects.expect_run()?, token.clone(), stream);
            Some((run, effects.clone()))
        }));
    }

    pub(super) fn runs(&self) -> impl Iterator<Item = &Arc<QueuedRun>> {
        self.followed_runs.iter().chain(self.own_runs.iter().map(|(run, _)| run))
    }

    /// For work that has finished.
    pub(super) fn failures(&self) -> impl Iterator<Item = (&Arc<QueuedRun>, Failure)> {
        let followed = self.followed_runs.iter().filter_map(|run| Some((run, run.failure()?)));
        followed.chain(self.own_runs.iter().filter_map(|(run, _)| Some((run, run.settle()?))))
    }

    pub(super) fn has_callbacks(&self) -> bool {
        self.own_runs.iter().any(|(_, effects)| effects.has_callback())
    }

    pub(super) fn is_empty(&self) -> bool {
        self.owners.is_empty() && self.runs().next().is_none()
    }
}
