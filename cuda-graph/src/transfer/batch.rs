//! Many copies as one pipeline.
#![allow(unsafe_code)]

use std::{fmt, marker::PhantomData, mem, sync::OnceLock};

use cuda_handles::{Completion, Error, HostAccess, Result};
use scopeguard::{ScopeGuard, guard};

use super::{
    apart::expect_apart,
    blocks::Blocks,
    eager::check,
    pipeline::{self, Lane},
    progress::{Progress, Watcher},
    task::Task,
};
use crate::{
    memory::view::{IntoView, Pair, Source, Writable, trace},
    op::{CopyUse, Operation, Transfer},
    stream::Stream,
    strided::plan::{DESTINATION, MODES, Route, SLOT_BYTES, SOURCE, Site},
};

/// Copies that run together, so that the link stays busy from one to the next. Use it to load many
/// tensors, or to swap out the blocks of a KV cache.
///
/// The copies run in no particular order, so no destination may overlap another operand. All
/// buffers must be of one context.
///
/// ```
/// # use cuda_graph::{*, half::f16, transfer::*};
/// # let context = Context::with_driver(cuda_sim::Sim::new()?.driver(), 0)?;
/// let (queries, keys) = ([1.0f32; 4], [2u8; 2]);
/// let fused = DeviceBuffer::<f16>::zeroed(&context, 6)?;
///
/// let mut batch = Batch::new();
/// batch.add(convert(&queries), &fused.slice(..4)?)?;
/// batch.add(convert(&keys), &fused.slice(4..)?)?;
/// batch.run_with_progress(None, |progress| println!("{} of {}", progress.done, progress.total))?;
/// assert_eq!(fused.to_vec()?[3..5], [1.0, 2.0].map(f16::from_f32));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
///
/// # Short copies
///
/// The driver takes about as long for one call as the link does for 128 KiB. So contiguous copies of
/// up to that size go by one kernel for each 170 of them, and those of ordinary memory and files
/// also share the slots of the [ring](super#the-staging-ring). Fewer than eight between buffers are
/// left to the device's copy engines.
///
/// Only the bytes that are copied are guarded, so other threads can use the pinned memory between
/// them meanwhile.
#[derive(Default)]
#[must_use = "nothing is copied until this is run"]
pub struct Batch<'a> {
    blocks: Blocks,
    /// The other copies, each with its number.
    pairs: Vec<(usize, Pair)>,
    operands: PhantomData<&'a mut [u8]>,
}

/// Queues the copies that the device does alone, each of which comes with its bytes. Returns points to report, each
/// with the bytes since the one before.
fn submit_all(
    stream: &Stream,
    copies: impl Iterator<Item = Result<(Operation, usize)>>,
) -> Result<Vec<(Completion, usize)>> {
    let (mut marks, mut unmarked) = (Vec::new(), 0);
    for copy in copies {
        let (operation, bytes) = copy?;
        stream.submit_now(operation)?;
        unmarked += bytes;
        if unmarked >= SLOT_BYTES {
            marks.push((stream.completion()?, mem::take(&mut unmarked)));
        }
    }
    if unmarked > 0 {
        marks.push((stream.completion()?, unmarked));
    }
    Ok(marks)
}

impl<'a> Batch<'a> {
    /// Has no copies yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a copy, whose operands are as for [`copy`](super::copy). A `Vec` that is handed over counts
    /// as borrowed.
    ///
    /// # Errors
    /// If the operands do not fit each other, or are of two contexts.
    pub fn add<S, D>(&mut self, source: S, destination: D) -> Result<()>
    where
        S: Source<Place: 'a>,
        D: IntoView<Element = S::Element, Place: Writable + 'a>,
    {
        let number = self.len();
        let add = || {
            let source = source.into_reading()?;
            let ends = [source.view.end, destination.into_view()?.end];
            if !self.blocks.add(number, &ends) {
                let pair = Pair::new(ends, source.overflow)?;
                pair.expect_one_context()?;
                self.pairs.push((number, pair));
            }
            Ok(())
        };
        add().map_err(|error: Error| error.reporting(format_args!("add copy {number} to a batch")))
    }

    /// Runs the copies, and returns when all have arrived, even if it is given a stream. It first waits
    /// for the work that each would follow as a [`copy`](super::copy) with that `stream`.
    ///
    /// # Errors
    /// If a destination overlaps another operand, and as for [`copy`](super::copy).
    pub fn run(self, stream: Option<&Stream>) -> Result<()> {
        self.run_reporting(stream, &OnceLock::new(), None)
            .map_err(|error| error.reporting("run a batch of copies"))
    }

    /// As [`run`](Self::run), and calls `report` on this thread every few megabytes and at the end. A
    /// copy between two buffers is counted as a whole, once it has arrived.
    pub fn run_with_progress(
        self,
        stream: Option<&Stream>,
        report: impl FnMut(Progress),
    ) -> Result<()> {
        let mut watcher = Watcher::new(self.total(), report);
        self.run_reporting(stream, &OnceLock::new(), Some(&mut |done| watcher.advance(done)))
            .map_err(|error| error.reporting("run a batch of copies"))?;
        watcher.finish();
        Ok(())
    }

    fn len(&self) -> usize {
        self.blocks.len() + self.pairs.len()
    }

    fn pairs(&self) -> impl Iterator<Item = &Pair> {
        self.pairs.iter().map(|(_, pair)| pair)
    }

    pub(super) fn total(&self) -> usize {
        let bytes = self.pairs().map(|pair| pair.walk.bytes(DESTINATION));
        bytes.fold(self.blocks.bytes(), usize::saturating_add)
    }

    /// Refuses a guard that conflicts with the blocks or with `direct`. Unless they have a stream to order them, this
    /// waits for the queued work on their pinned operands.
    fn admit(&self, direct: &[&Pair], has_stream: bool) -> Result<()> {
        for (side, mode) in MODES.into_iter().enumerate() {
            for end in direct.iter().map(|pair| &pair.ends[side]) {
                if has_stream { end.expect_unguarded(mode) } else { end.reserve(mode).map(drop) }?;
            }
            for (memory, bytes) in self.blocks.pinned(side) {
                if has_stream {
                    memory.strided_access(bytes, mode)?.expect_unguarded()?;
                } else {
                    memory.reserve(bytes, mode)?;
                }
            }
        }
        Ok(())
    }

    /// As [`pipeline::run_reporting`].
    pub(super) fn run_reporting(
        mut self,
        stream: Option<&Stream>,
        failure: &OnceLock<Error>,
        mut report: Option<&mut dyn FnMut(usize)>,
    ) -> Result<()> {
        self.blocks.sort();
        trace::blocks(self.blocks.len(), self.blocks.bytes());
        let operands = || self.pairs().flat_map(Pair::buffers).chain(&self.blocks.operands);
        let context = stream.map(Stream::context).or_else(|| Some(&operands().next()?.context));
        operands().try_for_each(|operand| check(operand, context))?;
        expect_apart(&self.pairs, &self.blocks)?;

        let (mut tasks, mut direct, total) = (Vec::new(), Vec::new(), self.total());
        let (mut short, mut access) = ([Vec::new(), Vec::new()], HostAccess::default());
        for pair in self.pairs().filter(|pair| !pair.is_empty()) {
            let sites = pair.sites();
            let route = Route::of(&pair.walk, sites, false);
            trace::routed(pair, route);
            pair.declare(&mut access, stream.is_some());
            let host = if sites[SOURCE] == Site::Device { DESTINATION } else { SOURCE };
            let peers = total / pair.walk.bytes(DESTINATION);
            match route {
                Route::Direct => direct.push(pair),
                Route::Host => tasks.push(Task::new(pair, None, peers)),
                _ if pair.walk.is_block() => short[host].push(pair),
                _ => tasks.push(Task::new(pair, Some(host), peers).suited_to_threads()),
            }
        }
        // A pack can take many reads of a disk, so none is left for the end.
        let packs = [SOURCE, DESTINATION].map(|host| Task::of_blocks(&short[host], host, total));
        tasks.splice(..0, packs.into_iter().flatten());
        let describe = |pair: &&Pair| {
            Ok((Transfer::of(pair, CopyUse::Stream)?.into(), pair.walk.bytes(DESTINATION)))
        };
        let copies = direct.iter().map(describe).collect::<Result<Vec<_>>>()?;

        let lane = context.map(|context| Lane { context, stream });
        self.blocks.declare(&mut access, stream.is_some());
        lane.map_or(Ok(()), |lane| lane.wait_for(&access))?;
        let _reservations = tasks.iter().map(Task::reserve).collect::<Result<Vec<_>>>()?;
        self.admit(&direct, stream.is_some())?;

        let is_needed = |_: &Lane<'_>| direct.len() + self.blocks.len() > 0;
        let queue = lane.filter(is_needed).map(|lane| lane.stream(SOURCE)).transpose()?;
        // However the batch ends, what it has queued ends first.
        let queue = guard(queue, |queue| drop(queue.map(|queue| queue.synchronize())));
        let marks = queue.as_ref().map_or(Ok(Vec::new()), |queue| {
            submit_all(
                queue,
                copies.into_iter().map(Ok).chain(self.blocks.operations(queue.context())),
            )
        })?;
        let mut done = total.saturating_sub(marks.iter().map(|(_, bytes)| bytes).sum());
        // SAFETY: `self` borrows the host memory. Above, the operands were found to be apart and of one
        // context, the lane caught up, and `_reservations` took the pinned ones.
        unsafe {
            pipeline::run_reporting(
                &tasks,
                lane,
                failure,
                report.as_mut().map(|report| &mut **report as _),
            )
        }?;
        for (completion, bytes) in marks {
            completion.wait()?;
            done += bytes;
            report.iter_mut().for_each(|report| report(done));
        }
        ScopeGuard::into_inner(queue);
        Ok(())
    }
}

impl fmt::Debug for Batch<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Batch({} copies)", self.len())
    }
}
