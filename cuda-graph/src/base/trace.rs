//! The events of executables in the `tracing` feature. Without that feature, these do nothing.
//!
//! A subscriber is the program's code, so no lock may be held.
#![cfg_attr(not(feature = "tracing"), expect(unused_variables))]

use std::{fmt::Display, time::Instant};

pub(crate) fn instantiated(label: Option<&str>, nodes: usize, since: Instant) {
    #[cfg(feature = "tracing")]
    tracing::debug!(target: "cuda_graph::exec", label, nodes, took = ?since.elapsed(), "instantiated");
}

pub(crate) fn updated(reason: &dyn Display) {
    #[cfg(feature = "tracing")]
    tracing::debug!(target: "cuda_graph::exec", %reason, "updated as a whole");
}

pub(crate) fn rebuilt(reason: &dyn Display) {
    #[cfg(feature = "tracing")]
    tracing::info!(target: "cuda_graph::exec", %reason, "rebuilt");
}
