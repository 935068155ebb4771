//! From a program as it was written to a graph.
//!
//! ```text
//! program ─► rest ─► lower ─► (the steps are described) ─► lifetimes ─► order ─► place ─► expand ─► gate ─► overlap ─► emit ─► graph
//! ```
//!
//! Lowering comes first, because it does not depend on the parameters' values. So a program keeps
//! its nodes for good, and a rebind needs only the later passes. A block is [imported](import) when
//! its step is described, and counts as one node until the program is expanded.

mod block;
mod decision;
mod emit;
mod emitted;
mod expand;
mod explain;
mod gates;
mod helper;
pub(crate) mod import;
mod overlap;
mod probing;
mod work;

pub use self::import::NotImported;
pub(crate) use self::{
    block::{Asked, Block, Body, Imported, Outline, Record},
    decision::{Decision, Outcomes, ScalarType, Term},
    emit::Emitter,
    emitted::{Emitted, with_twin},
    expand::Expanded,
    explain::explain,
    helper::{CANCEL, HelperKernels, Operands},
    overlap::Overlap,
    probing::{ProbeSpot, Probing},
    work::{Named, Task, Work, may_use_variable},
};
use crate::{
    passes::{self, Lifetime, Placement, Schedule, Target},
    program::{Accesses, Label, NodeId, Program, StepId, verify},
};

/// Scratch buffers that have no more than this in all do not share. A small decoder ran 1% slower
/// when they did.
const UNSHARED_BYTES: u64 = 1 << 20;

/// A lowered program with its edges.
#[derive(Clone)]
pub(crate) struct Ordered {
    pub(crate) program: Program,
    pub(crate) schedule: Schedule,
}

impl Ordered {
    /// This with more edges, if it needs any now that some nodes have other accesses.
    #[inline]
    pub(crate) fn revised(
        &self,
        changed: impl Iterator<Item = NodeId>,
        work: &[Work],
    ) -> Option<Self> {
        let accesses = |node: NodeId| &work[node.0].accesses;
        if self.schedule.allows(&self.program, changed, accesses) {
            return None;
        }
        // Where nothing is optimized, no node can run beside another.
        Some(arrange(self.program.clone(), accesses, &[], true).0)
            .filter(|new| new.program != self.program)
    }
}

#[track_caller]
fn check(verdict: impl FnOnce() -> Result<(), String>) {
    if cfg!(debug_assertions)
        && let Err(fault) = verdict()
    {
        panic!("a pass has a fault: {fault}");
    }
}

/// The nodes for a launch that starts at the top or at `label`. Gives `None` if there is no such
/// label.
pub(crate) fn lower(
    source: &Program,
    label: Option<Label>,
    prelude: &[StepId],
    target: Target,
) -> Option<Program> {
    let lowered = match label {
        Some(label) => passes::lower(&passes::rest(source, label)?, prelude, target),
        None => passes::lower(source, prelude, target),
    };
    check(|| verify::lowered(&lowered));
    Some(lowered)
}

/// Gives a lowered program its edges, and each of `scratch` a place. Each has its size and its
/// lifetime.
pub(crate) fn arrange<'a>(
    lowered: Program,
    accesses: impl Fn(NodeId) -> &'a Accesses + Copy,
    scratch: &[(u64, Lifetime)],
    optimizes: bool,
) -> (Ordered, Placement) {
    let (program, schedule) = passes::order(lowered, accesses, optimizes);
    check(|| verify::ordered(&program, accesses));
    let mut placement = Placement::default();
    if !scratch.is_empty() {
        let total = scratch.iter().fold(0u64, |sum, &(bytes, _)| sum.saturating_add(bytes));
        placement = passes::place(
            &program,
            &schedule,
            accesses,
            scratch,
            optimizes && total > UNSHARED_BYTES,
        );
        check(|| verify::placed(&program, accesses, &placement.ranges));
    }
    (Ordered { program, schedule }, placement)
}
