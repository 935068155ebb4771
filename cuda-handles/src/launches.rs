//! What an executable remembers of its launches.

use std::{fmt, sync::Arc};

use crate::stream::{Fence, Position};

/// The launches that an executable has queued, from [`Exec::launches`](crate::Exec::launches). The
/// driver runs those of one executable in turn, and [`Exec::follow`](crate::Exec::follow)
/// extends that to its successor.
#[derive(Clone, Default)]
pub struct Launches {
    pub(crate) last: Option<Position>,
    /// What the next launch must follow.
    pub(crate) inherited: Vec<Arc<Fence>>,
}

impl fmt::Debug for Launches {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Launches").finish_non_exhaustive()
    }
}
