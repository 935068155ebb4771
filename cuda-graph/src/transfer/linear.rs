//! Copies of a run of elements by linear index, between views of any shapes.
#![allow(unsafe_code)]

use std::ops::{Range, RangeBounds};

use cuda_handles::{Error, Result};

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
pub(super) const TEMPORARY_BYTES: usize = 64 << 20;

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

    /// The same elements, up to `len` at a time.
    pub(super) fn pieces(self, len: usize) -> impl Iterator<Item = Self> + use<'a> {
        let Self(end, run) = self;
        run.clone().step_by(len).map(move |first| Self(end, first..run.end.min(first + len)))
    }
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

/// The copies that make up one between two runs of the same length, which is not 0. They may use `spare`.
fn steps(
    [from, to]: [Run<'_>; 2],
    overflow: Option<F8Overflow>,
    stream: Option<&Stream>,
    spare: &mut Vec<u8>,
) -> Result<Vec<Pair>> {
    let overlaps = from.0.overlaps(to.0)?;
    let mut ends = Vec::new();
    match (from.flat(), to.flat()) {
        (_, Some(flat)) if !overlaps => ends = from.beside(SOURCE, &flat)?,
        (Some(flat), _) if !overlaps => ends = to.beside(DESTINATION, &flat)?,
        // Rows of two lengths have no boxes in common, so the elements are laid in a line first.
        _ => {
            let Layout { size, .. } = from.0.layout;
            let most = if overlaps { usize::MAX } else { (TEMPORARY_BYTES / size).max(1) };
            let len = from.1.len().min(most);
            let stores = [&from.0.store, &to.0.store].into_iter();
            let by_device = stores.filter(|store| stream.is_some() || store.site() == Site::Device);
            let line = match { by_device }.find_map(Store::mapped) {
                // SAFETY: each piece is written and then read.
                Some(mapped) => unsafe { temporary(&mapped.context, from.0, len) }?,
                None => {
                    *spare = bytemuck::try_zeroed_vec(len * size)
                        .map_err(|()| invalid("the host has no room for a temporary"))?;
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

/// Copies the elements of `source` whose linear indices are in `range` to `destination`, from the linear index `start`
/// on. Both are counted off in `order`, and their shapes can be any. To count one the other way, transpose it.
///
/// Otherwise it is as [`copy`](super::copy), except that a `Vec` that is handed over counts as borrowed.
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
/// # Errors
/// If the run reaches past the end of either, and as for [`copy`](super::copy).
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
        let range = resolve((range.start_bound(), range.end_bound()), ends[SOURCE].layout.len())
            .map_err(|error| error.explained("that is the source's"))?;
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
    if empty.peers().is_some() {
        // The steps are of two contexts, so no stream can order them.
        // SAFETY: nothing is borrowed.
        unsafe { eager::run(&empty, stream, &mut Handover::default()) }?;
        stream.take().map_or(Ok(()), Stream::synchronize)?;
    }
    let mut spare = Vec::new();
    let steps = match count {
        0 => vec![empty],
        _ => {
            steps([Run(from, range), Run(to, start..start + count)], overflow, stream, &mut spare)?
        }
    };
    if !stream.map_or(Ok(false), |stream| stream.handle().is_capturing())? {
        steps.iter().try_for_each(Pair::expect_unguarded)?;
    }
    // SAFETY: the caller's promise, `spare` outlives the steps, and nothing is handed over.
    steps.iter().try_for_each(|pair| unsafe { eager::run(pair, stream, &mut Handover::default()) })
}
