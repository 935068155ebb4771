//! The limit on what an executable holds and no longer uses.

/// An amount of superseded owners: the buffers and other values that a [`Replay`](crate::Replay)
/// was bound to, and holds until its next whole update.
///
/// By default it keeps up to 1,024 of them and 256 MiB. Launches in flight hold what they were
/// queued with on top of that. Each counts in full even if the program holds it too, so buffers that
/// take turns need a budget that fits them, or each swap is a whole update. An
/// [`Executable`](crate::Executable) keeps to the default.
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
