//! The lock for calls that copy or destroy a graph.
//!
//! The driver lists a graph's clones, embedded copies and executables with that graph, and changes
//! those lists without a lock. So two such calls corrupt the heap even if each has its own objects
//! to itself, as when one thread instantiates a graph while another destroys an older executable.

use std::sync::Mutex;

use crate::sync::lock;

/// The innermost of all locks.
#[derive(Default)]
pub(crate) struct Lineage(Mutex<()>);

impl Lineage {
    pub(crate) fn changing<T>(&self, call: impl FnOnce() -> T) -> T {
        let _turn = lock(&self.0);
        call()
    }
}
