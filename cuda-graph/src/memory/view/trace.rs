//! The events of copies in the `tracing` feature. No lock may be held.
#![cfg_attr(not(feature = "tracing"), expect(unused_variables))]

use std::fmt::Display;

use super::Pair;
use crate::strided::plan::Route;

#[inline]
pub(crate) fn routed(pair: &Pair, route: Route) {
    #[cfg(feature = "tracing")]
    tracing::trace!(
        target: "cuda_graph::transfer",
        route = route.name(),
        from = ?pair.sites()[crate::strided::plan::SOURCE],
        to = ?pair.sites()[crate::strided::plan::DESTINATION],
        bytes = pair.walk.bytes(crate::strided::plan::DESTINATION),
        converts = pair.walk.conversion.is_some(),
        "copy"
    );
}

/// For a copy that the device does in one step.
#[inline]
pub(crate) fn lowered(pair: &Pair, action: &dyn Display) {
    #[cfg(feature = "tracing")]
    tracing::trace!(
        target: "cuda_graph::transfer",
        step = %action,
        bytes = pair.walk.bytes(crate::strided::plan::DESTINATION),
        "transfer"
    );
}

/// For the short runs of a batch that the device copies alone.
pub(crate) fn blocks(count: usize, bytes: usize) {
    #[cfg(feature = "tracing")]
    if count > 0 {
        tracing::trace!(target: "cuda_graph::transfer", count, bytes, "blocks");
    }
}
