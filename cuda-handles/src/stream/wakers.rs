//! The wakers of the futures that are pending on a stream.

use std::{collections::BTreeMap, sync::Mutex, task::Waker};

use crate::effects::access::Seq;

/// The work that a future waits for, and how many began to wait on the stream before it.
pub(super) type Place = (Seq, u64);

#[derive(Default)]
pub(super) struct List {
    pub(super) wakers: BTreeMap<Place, Waker>,
    pub(super) arrivals: u64,
    pub(super) is_watched: bool,
}

/// A waker is the program's code, so none is cloned, woken or dropped under this lock.
pub(super) type Wakers = Mutex<List>;
