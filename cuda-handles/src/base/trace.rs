//! Failures that nobody waits to hear of, and stalls. With the `tracing` feature they are events,
//! and else unseen.

use std::time::Duration;

use crate::base::error::Result;

/// Reports a failure to release `what`. A subscriber is the program's code, so no lock may be held.
pub(crate) fn released(what: &'static str, outcome: Result<()>) {
    #[cfg(feature = "tracing")]
    if let Err(error) = outcome {
        use crate::base::unwind::{TRACE_TARGET, contain};
        contain(|| tracing::warn!(target: TRACE_TARGET, what, %error, "a release failed"));
    }
    #[cfg(not(feature = "tracing"))]
    let _ = (what, outcome);
}

/// Reports that new work was held back for `took`, so that `objects` of `bytes` could be released.
pub(crate) fn stalled(why: &'static str, objects: usize, bytes: usize, took: Duration) {
    #[cfg(feature = "tracing")]
    {
        use crate::base::unwind::{TRACE_TARGET, contain};
        contain(|| tracing::info!(target: TRACE_TARGET, why, objects, bytes, ?took, "stalled"));
    }
    #[cfg(not(feature = "tracing"))]
    let _ = (why, objects, bytes, took);
}
