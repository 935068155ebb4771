//! Probes that log a digest of what each step has written, each time that it runs.
#![allow(unsafe_code)]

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
    program::{Access, NodeId, Op, Resource},
};

pub(crate) struct Digester {
    digest: Digest,
    log_digest: LogDigest,
    log: Log,
    is_serial: bool,
}

/// The bytes that it is known to write. A block's temporaries are not among them.
pub(crate) fn written(work: &Work) -> Vec<Span> {
    let mut spans = match work.imported() {
        _ if work.is_idle() => Vec::new(),
        Some(imported) => {
            let all = imported.import.accesses();
            let is_empty = |it: &Access| it.is_nominal && it.end - it.start == 1;
            let known = all.iter().filter(|it| it.resource == Resource::Memory && !is_empty(it));
            Vec::from_iter(known.map(|it| Span { start: it.start, end: it.end, mode: it.mode }))
        }
        None => work.operations().into_iter().flat_map(|it| it.uses.spans()).collect(),
    };
    spans.retain(|&span| span.mode == AccessMode::Write && span != Span::UNKNOWN);
    spans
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
        let (program, mut pending) = (&*all.program, all.program.root.clone());
        let digests = DeviceBuffer::<u64>::zeroed(&description.context, description.step_count())?;
        let mut probing = if self.is_serial { Probing::serial() } else { Probing::default() };
        while let Some(id) = pending.pop() {
            // The branches of a parallel part may write the same bytes, so it counts as one step, which is its first.
            if !matches!(program[id].op, Op::Step(_) | Op::Imported(_) | Op::Parallel) {
                pending.extend(program[id].bodies.iter().flatten());
                continue;
            }
            let mut steps = Vec::new();
            steps_within(all, id, &mut steps);
            let Some(&(step, _)) = steps.first() else { continue };
            let digest = digests.slice(step..=step)?;
            for Span { start, end, .. } in steps.iter().flat_map(|it| written(it.1)) {
                let size = if (start | end).is_multiple_of(4) { 4 } else { 1 };
                let len = (end - start) / u64::from(size);
                // SAFETY: it reads aligned elements that the step holds.
                let launch =
                    unsafe { self.digest.launch(striding(len), (start, len, size, &digest)) };
                probing.add(ProbeSpot::After(id), launch);
            }
            let args = (self.log.argument(), &digest, step as u32);
            // SAFETY: one thread touches the digest, and an entry that the log has room for.
            probing.add(ProbeSpot::After(id), unsafe {
                self.log_digest.launch(Grid::new(1, 1), args)
            });
        }
        Ok(probing)
    }

    /// Each run's step and digest in the order of their ends, and whether those are all. The launches have ended.
    pub(crate) fn digests(&self) -> Result<(Vec<(usize, u64)>, bool)> {
        let (entries, is_whole) = self.log.read()?;
        Ok((entries.iter().map(|it| (it.sites[0] as usize, it.values[0])).collect(), is_whole))
    }
}

fn steps_within<'a>(all: &Expanded<'a>, id: NodeId, steps: &mut Vec<(usize, &'a Work)>) {
    match all.program[id].op {
        Op::Step(step) | Op::Imported(step) => steps.push((step.0, all.work[id.0])),
        _ => all.program[id].bodies.iter().flatten().for_each(|&it| steps_within(all, it, steps)),
    }
}
