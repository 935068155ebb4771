//! Copies of a run of elements by linear index, between views of any shapes.
#![allow(unsafe_code)]

use std::ops::{Range, RangeBounds};

use cuda_handles::{Error, ErrorKind, HostAccess, Result};

use super::eager;
use crate::{
    base::error::invalid,
    device::context::Context,
    memory::{
        buffer::DeviceBuffer,
        view::{End, Handover, IntoView, Pair, Source, Store, Writable},
    },
    stream::Stream,
    strided::{
        element::F8Overflow,
        layout::{Layout, Order, resolve},
        plan::{DESTINATION, SOURCE, Site, boxes},
    },
};

/// The most that a temporary holds, where a copy can go through it in pieces.
const TEMPORARY_BYTES: usize = 64 << 20;

/// The elements of an end with these row-major indices.
#[derive(Clone)]
pub(super) struct Run<'a>(pub(super) &'a End, pub(super) Range<usize>);

impl<'a> Run<'a> {
    /// The same elements along one axis, if they are evenly spaced.
    pub(super) fn flat(&self) -> Option<End> {
        let (Self(end, run), mut layout) = (self, self.0.layout.clone());
        layout.reshape(&[layout.len()], Order::RowMajor).ok()?;
        layout.slice(0, (run.start_bound(), run.end_bound())).ok()?;
        Some(End { layout, ..(*end).clone() })
    }

    /// Its boxes, each with as many elements of `flat` in the same shape, in order. It is on `side` of each.
    pub(super) fn beside(&self, side: usize, flat: &End) -> Result<Vec<[End; 2]>> {
        let mut next = 0;
        let both = |layout: Layout| {
            let (mut other, run) = (flat.clone(), next..next + layout.len());
            other.layout.slice(0, (run.start_bound(), run.end_bound()))?;
            other.layout.reshape(&layout.shape, Order::RowMajor)?;
            next = run.end;
            let ours = End { layout, ..self.0.clone() };
            Ok(if side == SOURCE { [ours, other] } else { [other, ours] })
        };
        boxes(&self.0.layout, self.1.clone())?.into_iter().map(both).collect()
    }

    fn overlaps(&self, other: &Self) -> Result<bool> {
        if !self.0.overlaps(other.0)? {
            return Ok(false);
        }
        let [ours, theirs] = [self, other].map(|Self(end, run)| {
            let addresses = |part: &Layout| part.footprint_at(end.store.base() as usize);
            boxes(&end.layout, run.clone())?.iter().map(addresses).collect::<Result<Vec<_>>>()
        });
        let (ours, theirs) = (ours?, theirs?);
        Ok(ours.iter().any(|ours| theirs.iter().any(|theirs| ours.overlaps(theirs))))
    }

    /// The same elements, up to `len` at a time.
    pub(super) fn pieces(self, len: usize) -> impl Iterator<Item = Self> + use<'a> {
        let Self(end, run) = self;
        run.clone().step_by(len).map(move |first| Self(end, first..run.end.min(first + len)))
    }
}

/// How many of `len` elements like those of `end` go through a temporary at a time.
pub(super) fn piece_len(end: &End, len: usize) -> usize {
    len.min((TEMPORARY_BYTES / end.layout.size).max(1))
}

/// Room on the device for `len` elements like those of `end`, along one axis.
///
/// # Safety
/// Each is written before it is read.
pub(super) unsafe fn temporary(context: &Context, end: &End, len: usize) -> Result<End> {
    let (size, item) = (end.layout.size, end.item);
    // SAFETY: the caller's promise.
    let store = unsafe { DeviceBuffer::<u8>::uninit(context, len * size) }?.into_view()?.end.store;
    Ok(End { store, layout: Layout::run(0..len * size, size), item })
}

/// The copies that make up one between two runs of the same length, which is not 0. A temporary is on `device`,
/// or else in `spare`.
fn steps(
    [from, to]: [Run<'_>; 2],
    overflow: Option<F8Overflow>,
    device: Option<&Context>,
    spare: &mut Vec<u8>,
) -> Result<Vec<Pair>> {
    let overlaps = from.overlaps(&to)?;
    let mut ends = Vec::new();
    match (from.flat(), to.flat()) {
        (_, Some(flat)) if !overlaps => ends = from.beside(SOURCE, &flat)?,
        (Some(flat), _) if !overlaps => ends = to.beside(DESTINATION, &flat)?,
        // Rows of two lengths have no boxes in common, so the elements are laid in a line first.
        _ => {
            let Layout { size, .. } = from.0.layout;
            let len = if overlaps { from.1.len() } else { piece_len(from.0, from.1.len()) };
            let line = match device {
                // SAFETY: each piece is written and then read.
                Some(context) => unsafe { temporary(context, from.0, len) }?,
                None => {
                    *spare = bytemuck::try_zeroed_vec(len * size).map_err(|()| {
                        Error::new(ErrorKind::OutOfMemory, "the host has no room for a temporary")
                    })?;
                    let (store, layout) =
                        (spare.into_view()?.end.store, Layout::run(0..len * size, size));
                    End { store, layout, item: from.0.item }
                }
            };
            for (from, to) in from.pieces(len).zip(to.pieces(len)) {
                ends.extend(from.beside(SOURCE, &line)?);
                ends.extend(to.beside(DESTINATION, &line)?);
            }
        }
    }
    ends.into_iter().map(|ends| Pair::new(ends, overflow)).collect()
}

/// Copies a run of elements between two views whose shapes need not match.
///
/// The elements of both views are counted off in `order`. Those of `source` whose numbers are in
/// `range` go to `destination`, from its element number `start` on. To count one view in the other
/// order, transpose it.
///
/// ```
/// use cuda_graph::transfer::{Order, copy_linear, view};
///
/// let (wide, mut square) = ([1, 2, 3, 4, 5, 6], [0; 4]);
/// let (from, to) = (view(&wide)?.reshape(&[2, 3])?, view(&mut square)?.reshape(&[2, 2])?);
/// // Down the columns the source is 1, 4, 2, 5, 3, 6.
/// copy_linear(from, 1..4, to, 0, Order::ColumnMajor, None)?;
/// assert_eq!(square, [4, 5, 2, 0]);
/// # Ok::<(), cuda_graph::Error>(())
/// ```
///
/// In all else it is as [`copy`](super::copy), also between two devices, except that a `Vec` that is
/// handed over counts as borrowed.
///
/// # Cost
///
/// If the elements of either view are evenly spaced in that order, this takes at most two copies for
/// each axis of the other. Otherwise they pass through a temporary of up to 64 MiB. Runs that overlap
/// take a temporary of their whole size.
///
/// # Errors
/// If the run reaches past the end of either view, and as for [`copy`](super::copy).
pub fn copy_linear<S, D>(
    source: S,
    range: impl RangeBounds<usize>,
    destination: D,
    start: usize,
    order: Order,
    stream: Option<&Stream>,
) -> Result<()>
where
    S: Source,
    D: IntoView<Element = S::Element, Place: Writable>,
{
    let copy = || {
        let source = source.into_reading()?;
        let ends = [source.view.end, destination.into_view()?.end];
        let (bounds, len) = ((range.start_bound(), range.end_bound()), ends[SOURCE].layout.len());
        let range =
            resolve(bounds, len).map_err(|error| error.reporting("take a run of the source"))?;
        // SAFETY: the operands are borrowed until this returns.
        unsafe { run(ends, (range, start, order), source.overflow, stream) }
    };
    copy().map_err(|error: Error| error.reporting("copy by linear index"))
}

/// # Safety
/// The ends' borrowed memory is valid.
unsafe fn run(
    mut ends: [End; 2],
    (range, start, order): (Range<usize>, usize, Order),
    overflow: Option<F8Overflow>,
    mut stream: Option<&Stream>,
) -> Result<()> {
    for end in &mut ends {
        if let Store::Host { vec, .. } = &mut end.store {
            *vec = None;
        }
        if order == Order::ColumnMajor {
            end.layout.transpose();
        }
    }
    let ([from, to], count) = (&ends, range.len());
    if to.layout.len().checked_sub(start).is_none_or(|room| room < count) {
        return Err(invalid(format!(
            "the destination has {} elements, and {count} from index {start} do not fit",
            to.layout.len()
        )));
    }
    to.layout.expect_distinct().map_err(|e| invalid(format!("the destination {e}")))?;
    // An empty copy between the same operands is refused for whatever else this one would be.
    let nothing = |end: &End| End { layout: Layout::run(0..0, end.layout.size), ..end.clone() };
    let empty = Pair::new(ends.each_ref().map(nothing), overflow)?;
    let is_captured = stream.map_or(Ok(false), |stream| stream.handle().is_capturing())?;
    // In a capture it would be one more node.
    if count == 0 || !is_captured || empty.peers().is_some() {
        // SAFETY: it has no elements.
        unsafe { eager::run(&empty, stream, &mut Handover::default()) }?;
    }
    if empty.peers().is_some() {
        // The steps are of two contexts, so no stream can order them.
        stream.take().map_or(Ok(()), Stream::synchronize)?;
    }
    // A temporary lies where the steps follow the same work as the whole copy would.
    let is_queued = is_captured || stream.is_some() && empty.buffers().count() == 2;
    let device = empty.context().filter(|_| is_queued || empty.sites().contains(&Site::Device));
    let (runs, mut spare) = ([Run(from, range), Run(to, start..start + count)], Vec::new());
    let steps = if count == 0 { Vec::new() } else { steps(runs, overflow, device, &mut spare)? };
    if !is_captured {
        steps.iter().try_for_each(Pair::expect_unguarded)?;
    }
    if let Some(stream) = stream.filter(|_| !is_captured && empty.is_download()) {
        // Its steps need not be downloads, which alone follow other streams.
        let mut access = HostAccess::default();
        for pair in steps.iter().filter(|pair| pair.ends[SOURCE].store.is_same(&from.store)) {
            pair.declare(&mut access, false);
        }
        access.precede(stream.handle())?;
    }
    // SAFETY: the caller's promise, `spare` outlives the steps, and nothing is handed over.
    steps.iter().try_for_each(|pair| unsafe { eager::run(pair, stream, &mut Handover::default()) })
}
