//! The limit on what an executable holds and no longer uses.

/// A limit on superseded owners. Those are the buffers and other values that a
/// [`Replay`](crate::Replay) was bound to before, and that it holds until its next whole update.
///
/// By default a replay keeps up to 1,024 of them and 256 MiB. Launches in flight hold what they
/// were queued with on top of that. Each owner counts in full even if the program holds it too. So
/// buffers that take turns need a budget that fits them all, or else each swap is a whole update.
///
/// An [`Executable`](crate::Executable#what-node-updates-hold) always uses the default.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Budget {
    /// How many there are.
    pub owners: usize,
    /// The memory that they keep alive.
    pub bytes: usize,
}

impl Default for Budget {
    fn default() -> Self {
        Self { owners: 1024, bytes: 256 << 20 }
    }
}
