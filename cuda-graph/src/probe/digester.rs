//! Probes that log a digest of what each step has written, each time that it runs.
#![allow(unsafe_code)]

use std::collections::BTreeSet;

use cuda_handles::{AccessMode, Result, Span};

use super::{
    kernels::{self, Digest, LogDigest, striding},
    log::Log,
};
use crate::{
    base::grid::Grid,
    compile::{Expanded, ProbeSpot, Probing, Work},
    device::context::Context,
    flow::Description,
    memory::buffer::DeviceBuffer,
    op::OperationData,
    program::{NodeId, Op, StepId},
};

pub(crate) struct Digester {
    digest: Digest,
    log_digest: LogDigest,
    log: Log,
    is_serial: bool,
}

/// The bytes that it declares that it writes, each with the operation that does. A block's
/// temporaries are not among them.
pub(crate) fn written(work: &Work) -> Vec<(Span, &OperationData)> {
    let (imported, mut all) = (work.imported(), Vec::new());
    let temporaries = imported.and_then(|it| it.room.as_ref()).map(DeviceBuffer::start);
    let is_kept = |it: &Span| {
        it.mode == AccessMode::Write && *it != Span::UNKNOWN && Some(it.start) != temporaries
    };
    for (part, data) in work.operations().into_iter().enumerate().filter(|_| !work.is_idle()) {
        let foreign = imported.into_iter().flat_map(|it| it.import.declared_writes(part));
        all.extend(data.uses.spans().chain(foreign).filter(is_kept).map(|it| (it, data)));
    }
    all
}

/// A step, or a parallel or wired part, whose digest is logged each time that it has run.
///
/// Steps that run beside each other may write the same bytes, as with atomics. So theirs count only
/// if that of the whole differs too.
pub(crate) struct Unit<'a> {
    node: NodeId,
    /// For a step this is its number. For a part, it is the number of steps in the program and that
    /// of the part's first.
    pub(crate) id: usize,
    /// Each with its number.
    pub(crate) steps: Vec<(usize, &'a Work)>,
}

/// Each comes before the part that it is within.
pub(crate) fn units<'a>(description: &Description, all: &Expanded<'a>) -> Vec<Unit<'a>> {
    /// Its recursion is as deep as the program nests.
    fn visit<'a>(
        all: &Expanded<'a>,
        (node, part_ids): (NodeId, Option<usize>),
        units: &mut Vec<Unit<'a>>,
    ) {
        let (op, first) = (&all.program[node].op, units.len());
        if let &(Op::Step(StepId(id)) | Op::Imported(StepId(id))) = op {
            return units.push(Unit { node, id, steps: vec![(id, all.work[node.0])] });
        }
        let is_part = matches!(op, Op::Parallel | Op::Wired);
        for &inner in all.program[node].bodies.iter().flatten() {
            visit(all, (inner, part_ids.filter(|_| !is_part)), units);
        }
        if let Some((ids, start)) = part_ids.filter(|_| is_part).zip(units.get(first)) {
            let (id, steps) =
                (ids + start.id, units[first..].iter().flat_map(|it| it.steps.clone()).collect());
            units.push(Unit { node, id, steps });
        }
    }
    let mut units = Vec::new();
    all.program
        .root
        .iter()
        .for_each(|&node| visit(all, (node, Some(description.step_count())), &mut units));
    units
}

impl Digester {
    /// If it `is_serial`, the steps run in plain order.
    pub(crate) fn new(context: &Context, is_serial: bool) -> Result<Self> {
        Ok(Self {
            digest: kernels::load(context, "cuda_graph_digest")?,
            log_digest: kernels::load(context, "cuda_graph_log_digest")?,
            log: Log::new(context)?,
            is_serial,
        })
    }

    pub(super) fn plan(&self, description: &Description, all: &Expanded<'_>) -> Result<Probing> {
        let digests =
            DeviceBuffer::<u64>::zeroed(&description.context, 2 * description.step_count())?;
        let mut probing = if self.is_serial { Probing::serial() } else { Probing::default() };
        for Unit { node, id, steps } in units(description, all) {
            let digest = digests.slice(id..=id)?;
            let spans = BTreeSet::from_iter(
                steps.iter().flat_map(|it| written(it.1)).map(|(it, _)| (it.start, it.end)),
            );
            for (start, end) in spans {
                let size = if (start | end).is_multiple_of(4) { 4 } else { 1 };
                let len = (end - start) / u64::from(size);
                // SAFETY: it reads the span in elements that are aligned. The step holds the span
                // in the same graph, and `Probes::serve_for` has that graph made anew when the step
                // changes.
                let launch =
                    unsafe { self.digest.launch(striding(len), (start, len, size, &digest)) };
                probing.add(ProbeSpot::After(node), launch);
            }
            let args = (self.log.argument(), &digest, id as u32);
            // SAFETY: one thread touches the digest, and an entry that the log has room for.
            probing.add(ProbeSpot::After(node), unsafe {
                self.log_digest.launch(Grid::new(1, 1), args)
            });
        }
        Ok(probing)
    }

    /// Each run's unit and digest in the order of their ends, and whether those are all. The
    /// launches have ended.
    pub(crate) fn digests(&self) -> Result<(Vec<(usize, u64)>, bool)> {
        let (entries, is_whole) = self.log.read()?;
        Ok((entries.iter().map(|it| (it.sites[0] as usize, it.values[0])).collect(), is_whole))
    }
}
