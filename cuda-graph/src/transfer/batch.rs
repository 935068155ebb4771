//! Many copies as one pipeline.
#![allow(unsafe_code)]

use std::{fmt, marker::PhantomData};

use cuda_handles::{AccessMode, Error, FootprintSet, Result, Span};
use scopeguard::{ScopeGuard, guard};

use super::{
    direct::DirectCopies,
    eager::check,
    pipeline::{self, Lane},
    task::Task,
};
use crate::{
    base::error::invalid,
    memory::view::{IntoView, Pair, Source, Writable, trace},
    stream::Stream,
    strided::plan::{DESTINATION, Route, SOURCE, Site},
};

/// Copies that run together, so that the link stays busy from one to the next. They are in no order,
/// so no destination may overlap another operand.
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
#[derive(Default)]
#[must_use = "nothing is copied until this is run"]
pub struct Batch<'a> {
    pairs: Vec<Pair>,
    operands: PhantomData<&'a mut [u8]>,
}

/// How far a [`Batch`] has got, in bytes of its destinations.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Progress {
    /// What has arrived or is about to. It grows from call to call, and is the total only in the last.
    pub done: usize,
    /// All that the batch writes.
    pub total: usize,
}

/// Refuses a destination that overlaps any other operand.
fn expect_apart(pairs: &[Pair]) -> Result<()> {
    let mut spans = Vec::with_capacity(2 * pairs.len());
    for (number, pair) in pairs.iter().enumerate() {
        for side in
            [SOURCE, DESTINATION].into_iter().filter(|&it| pair.ends[it].store.mapped().is_some())
        {
            spans.push((pair.walk.span(side, AccessMode::Read), side, number));
        }
    }
    // Only operands whose spans form a chain need a closer look, and most have none but their own.
    spans.sort_unstable_by_key(|(span, ..)| span.start);
    let mut end = 0;
    let is_chained = |(before, ..): &(Span, _, _), (next, ..): &(Span, _, _)| {
        end = end.max(before.end);
        next.start < end
    };
    for chain in spans.chunk_by_mut(is_chained).filter(|chain| chain.len() > 1) {
        // Sources may overlap each other, so they come last and are only looked up.
        chain.sort_unstable_by_key(|&(_, side, number)| (side == SOURCE, number));
        let mut destinations = FootprintSet::<usize>::default();
        for &(_, side, number) in &*chain {
            let bytes = pairs[number].ends[side].addresses()?;
            if let Some((_, other)) = destinations.overlapping(&bytes).next() {
                let name = if side == SOURCE { "source" } else { "destination" };
                return Err(invalid(format!(
                    "the destination of copy {other} overlaps the {name} of copy {number}"
                )));
            }
            if side == DESTINATION {
                destinations.insert(&bytes, number);
            }
        }
    }
    Ok(())
}

impl<'a> Batch<'a> {
    /// Has no copies yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a copy, whose operands are as for [`copy`](super::copy). A `Vec` that is handed over counts
    /// as borrowed.
    pub fn add<S, D>(&mut self, source: S, destination: D) -> Result<()>
    where
        S: Source<Place: 'a>,
        D: IntoView<Element = S::Element, Place: Writable + 'a>,
    {
        let number = self.pairs.len();
        let pair =
            Pair::of(source, destination).and_then(|it| it.expect_one_context().map(|()| it));
        self.pairs
            .push(pair.map_err(|e| e.reporting(format_args!("add copy {number} to a batch")))?);
        Ok(())
    }

    /// Waits for the work that each [copy](super::copy) follows, with or without a stream. Then
    /// it runs the copies, and returns when all have arrived.
    ///
    /// # Errors
    /// As for [`copy`](super::copy).
    pub fn run(self, stream: Option<&Stream>) -> Result<()> {
        self.run_reporting(stream, None)
    }

    /// As [`run`](Self::run), and calls `report` on this thread every few megabytes and at the end. A
    /// copy between buffers counts all at once.
    pub fn run_with_progress(
        self,
        stream: Option<&Stream>,
        mut report: impl FnMut(Progress),
    ) -> Result<()> {
        let total = self.total();
        let mut report_unless_done = |done| {
            if done < total {
                report(Progress { done, total });
            }
        };
        self.run_reporting(stream, Some(&mut report_unless_done))?;
        report(Progress { done: total, total });
        Ok(())
    }

    fn total(&self) -> usize {
        self.pairs.iter().map(|pair| pair.walk.bytes(DESTINATION)).fold(0, usize::saturating_add)
    }

    fn run_reporting(
        self,
        stream: Option<&Stream>,
        mut report: Option<&mut dyn FnMut(usize)>,
    ) -> Result<()> {
        let context =
            stream.map(Stream::context).or_else(|| self.pairs.iter().find_map(Pair::context));
        let mut run = || {
            self.pairs.iter().try_for_each(|pair| check(pair, context))?;
            expect_apart(&self.pairs)?;
            let (mut tasks, mut direct, total) = (Vec::new(), Vec::new(), self.total());
            let mut blocks = [Vec::new(), Vec::new()];
            for pair in self.pairs.iter().filter(|pair| !pair.is_empty()) {
                let sites = pair.sites();
                let route = Route::of(&pair.walk, sites, false);
                trace::routed(pair, route);
                let host = if sites[SOURCE] == Site::Device { DESTINATION } else { SOURCE };
                let peers = total / pair.walk.bytes(DESTINATION);
                match route {
                    Route::Direct => direct.push(pair),
                    Route::Host => tasks.push(Task::new(pair, None, peers)),
                    _ if pair.walk.is_block() => blocks[host].push(pair),
                    _ => tasks.push(Task::new(pair, Some(host), peers)),
                }
            }
            // A pack can take many reads of a disk, so none is left for the end.
            let packs =
                [SOURCE, DESTINATION].map(|host| Task::of_blocks(&blocks[host], host, total));
            tasks.splice(..0, packs.into_iter().flatten());
            let lane = context.map(|context| Lane { context, stream });
            lane.map_or(Ok(()), |lane| lane.catch_up(&self.pairs))?;
            let _reservations = tasks.iter().map(Task::reserve).collect::<Result<Vec<_>>>()?;

            let direct_lane = lane.filter(|_| !direct.is_empty());
            let copies =
                direct_lane.map(|it| DirectCopies::new(it.context, &direct, stream.is_some()));
            let queue = direct_lane.map(|lane| lane.stream(SOURCE)).transpose()?;
            let copies = copies.transpose()?;
            // However the batch ends, what it has queued ends first.
            let queue = guard(queue, |queue| drop(queue.map(|queue| queue.synchronize())));
            let marks = copies.zip(queue.as_ref());
            let marks = marks.map_or(Ok(Vec::new()), |(copies, queue)| copies.submit(queue))?;
            let mut done = total.saturating_sub(marks.iter().map(|(_, bytes)| bytes).sum());
            // SAFETY: `self` borrows the host memory, and the rest was checked and reserved above.
            unsafe {
                pipeline::run(&tasks, lane, report.as_mut().map(|report| &mut **report as _))
            }?;
            for (completion, bytes) in marks {
                completion.wait()?;
                done += bytes;
                report.iter_mut().for_each(|report| report(done));
            }
            ScopeGuard::into_inner(queue);
            Ok(())
        };
        run().map_err(|error: Error| error.reporting("run a batch of copies"))
    }
}

impl fmt::Debug for Batch<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Batch({} copies)", self.pairs.len())
    }
}
