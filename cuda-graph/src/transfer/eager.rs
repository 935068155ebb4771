//! The copy call: it checks its operands, and takes their route.
#![allow(unsafe_code)]

use std::{ptr, sync::Arc};

use cuda_handles::{AccessMode, Error, ErrorKind, HostAccess, Owner, Result};

use super::{
    deferred,
    linear::temporary,
    peer,
    pipeline::{self, Lane},
    snapshot::snapshot,
    task::Task,
};
use crate::{
    base::error::{invalid, outside_its_graph},
    device::context::Context,
    memory::{
        buffer::{MemoryKind, Storage},
        view::{Handover, IntoView, Mapped, Pair, Place, Source, Store, Writable, trace},
    },
    op::{CopyUse, Operation, Transfer},
    stream::Stream,
    strided::{
        host::pointer,
        layout::Order,
        plan::{DESTINATION, Route, SOURCE, Site},
    },
};

type Outcome<S, D> = <D as Place>::Outcome<<S as Place>::Outcome<()>>;

/// Copies `source` to `destination`, which has the same shape. Each can be on the device, pinned, or
/// in ordinary host memory. The source can also be in a file, and can be [converted](super::convert).
///
/// ```
/// # use cuda_graph::{*, transfer::*};
/// # let context = Context::with_driver(cuda_sim::Sim::new()?.driver(), 0)?;
/// # let stream = Stream::new(&context)?;
/// let on_device = DeviceBuffer::<u32>::zeroed(&context, 3)?;
/// copy(&[1, 2, 3], &on_device, Some(&stream))?;
///
/// // This follows the upload, and writes every second element.
/// let mut spread = [0; 6];
/// copy(&on_device, view(&mut spread)?.step(0, 2)?, None)?;
/// assert_eq!(spread, [1, 0, 2, 0, 3, 0]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
///
/// It returns `()`, or a [`Completion`](crate::Completion) with the `Vec` if one is
/// [handed over](super::hand_over). If both operands are handed over, it takes only the destination.
///
/// # Operands
///
/// - The source may repeat its elements, as a [broadcast](super::View::broadcast) does. The
///   destination may not.
/// - Bytes between the destination's elements are never written. An empty copy succeeds.
/// - If the two overlap, it is as if the whole source were read first, because it goes through a
///   temporary of its size on the device. Graphs and batches have no temporary, and refuse that.
/// - Views that only interleave, such as two blocks of columns, do not overlap. To tell that takes a
///   search, and views for which 100,000 guesses do not settle it count as overlapping.
///
/// # When it returns
///
/// Without a stream, the copy follows the queued work that writes its source or uses its destination,
/// on whichever stream, as [`to_vec`](crate::DeviceBuffer::to_vec) does. With a stream it is ordered
/// on that stream, and a download also follows the writes to its source on every other [`Stream`].
/// The call is always done with borrowed memory when it returns, which can mean a wait:
///
/// | Stream | Operands | It returns |
/// |---|---|---|
/// | none | any | when the data has arrived |
/// | given | device and pinned buffers, and views that a [scope](super::pin_scope) has pinned | at once |
/// | given | a `Vec` that is [handed over](super::hand_over) | at once, with a completion that gives the `Vec` back |
/// | given | an upload of borrowed memory | once that is in the [ring](super#the-staging-ring). A stream can have 15 slots queued, which hold up to 30 MiB, and past that the call waits for the stream. |
/// | given | a download to borrowed memory | when the data has arrived |
/// | being captured | buffers, or a borrowed source, of which it takes a [snapshot](Transfer::snapshot) | at once, having added a node |
///
/// A copy that the host does alone waits only for the work that uses its pinned operands.
///
/// Two things can make a call wait that would otherwise not:
///
/// - Two other streams can hold all the slots that may be queued ahead. A copy of ordinary memory
///   then waits for its own stream, and returns when the data has arrived.
/// - A stream is [full](Stream::has_room) at 1,021 entries, and a `Vec` that is handed over takes
///   about five for each 6 MiB.
///
/// # Between two devices
///
/// The operands can be device buffers of two contexts. No stream can order the work of both, so the
/// call waits for the given stream, which can be of either, and for the queued work on both operands.
/// It returns when the data has arrived. A [`Batch`](super::Batch), a [`Transfer`] and a capture
/// refuse such a pair, and so does every copy if one of the two is pinned.
///
/// Where the devices are peers, the first copy gives the source's context lasting access to the
/// destination's memory, and the data goes directly. Otherwise the driver takes it through the host.
/// A side that is not contiguous, or a conversion, goes through a temporary of up to 64 MiB on its
/// own device.
///
/// **Copies between two devices have run only on the simulator.** On a GPU they have run between two
/// contexts of one device.
///
/// # Errors
///
/// Operands that do not fit each other, or a conflicting guard, are refused before anything is
/// written. After a failure of the driver or of a file, the destination's elements can be anything.
/// A copy that would wait is refused on a capturing thread, whichever stream it is given.
#[inline]
pub fn copy<S, D>(
    source: S,
    destination: D,
    stream: Option<&Stream>,
) -> Result<Outcome<S::Place, D::Place>>
where
    S: Source,
    D: IntoView<Element = S::Element, Place: Writable>,
{
    let copy = || {
        let (pair, mut handover) = (Pair::of(source, destination)?, Handover::default());
        let vecs = pair.ends.each_ref().map(|end| match end.store {
            Store::Host { vec, .. } => vec,
            _ => None,
        });
        // SAFETY: the operands are borrowed until this returns. `handover` takes a `Vec` or revokes its
        // loan before that, and each `Vec` goes to the place of its own view.
        unsafe {
            run(&pair, stream, &mut handover)?;
            Ok(D::Place::outcome(vecs[DESTINATION], handover, |handover| {
                S::Place::outcome(vecs[SOURCE], handover, drop)
            }))
        }
    };
    copy().map_err(|error: Error| error.reporting("copy"))
}

/// Refuses an operand that cannot be copied now in `context`.
#[inline]
pub(super) fn check(operand: &Mapped, context: Option<&Context>) -> Result<()> {
    if let Some(context) = context {
        context.handle().expect_same(operand.context.handle().id(), "an operand")?;
    }
    match operand.memory.kind() {
        MemoryKind::Graph => Err(outside_its_graph("a graph allocation")),
        _ => Ok(()),
    }
}

/// # Safety
/// The pair's borrowed memory is valid until this returns, and a `Vec` that is handed over for as long
/// as a loan that this leaves in `handover` stands.
pub(super) unsafe fn run(
    pair: &Pair,
    stream: Option<&Stream>,
    handover: &mut Handover,
) -> Result<()> {
    let sites = pair.sites();
    if let Some(stream) = stream
        && stream.handle().is_capturing()?
    {
        // SAFETY: the caller's promise.
        return stream.submit(unsafe { recorded(pair, sites) }?);
    }
    if let Some(sides) = pair.peers() {
        return peer::run(pair, sides, stream);
    }
    pair.buffers().try_for_each(|operand| check(operand, stream.map(Stream::context)))?;
    match pair.context() {
        _ if pair.is_empty() => {}
        Some(context) if pair.overlaps()? => through_temporary(pair, context, stream)?,
        // SAFETY: the caller's promise.
        _ => unsafe {
            take_route(pair, Route::of(&pair.walk, sites, stream.is_some()), stream, handover)
        }?,
    }
    if sites.contains(&Site::Taken) {
        handover.completion = stream.map(Stream::completion).transpose()?;
    }
    Ok(())
}

/// # Safety
/// As for [`run`].
unsafe fn recorded(pair: &Pair, sites: [Site; 2]) -> Result<Transfer> {
    match sites {
        [Site::Device | Site::Pinned, Site::Device | Site::Pinned] => {
            Transfer::of(pair, CopyUse::Any)
        }
        // SAFETY: the caller's promise.
        [Site::Borrowed | Site::File, Site::Device | Site::Pinned] => unsafe { snapshot(pair) },
        _ => {
            let cause = "the stream is being captured, and a graph cannot write ordinary host memory \
                or give back a `Vec`; use a pinned buffer";
            Err(Error::new(ErrorKind::Capturing, cause))
        }
    }
}

/// For two views of one buffer.
fn through_temporary(pair: &Pair, context: &Context, stream: Option<&Stream>) -> Result<()> {
    let [from, to] = pair.ends.clone();
    // SAFETY: the first copy writes all that the second reads.
    let mut temporary = unsafe { temporary(context, &from, from.layout.len()) }?;
    temporary.layout.reshape(&from.layout.shape, Order::RowMajor)?;
    [Pair::new([from, temporary.clone()], None)?, Pair::new([temporary, to], pair.overflow)?]
        .iter()
        // SAFETY: nothing is borrowed.
        .try_for_each(|pair| unsafe { run(pair, stream, &mut Handover::default()) })
}

/// # Safety
/// As for [`run`]. The pair is checked, not empty, and does not overlap.
unsafe fn take_route(
    pair: &Pair,
    route: Route,
    stream: Option<&Stream>,
    handover: &mut Handover,
) -> Result<()> {
    trace::routed(pair, route);
    if matches!(route, Route::Deferred(_)) {
        pair.expect_unguarded()?;
    }
    match (route, pair.context(), stream) {
        (Route::Small | Route::Direct, Some(context), None) => {
            Lane { context, stream }.catch_up(pair)?;
        }
        (Route::Direct | Route::Deferred(_), _, Some(stream)) if pair.is_download() => {
            let mut access = HostAccess::default();
            pair.declare(&mut access, true);
            access.precede(stream.handle())?;
        }
        _ => {}
    }
    // SAFETY: the caller's promise.
    unsafe {
        let host = match (route, stream) {
            (Route::Small, _) => return small(pair, stream),
            (Route::Direct, _) => return direct(pair, stream),
            (Route::Host, _) => None,
            (Route::Deferred(host), Some(stream))
                if deferred::run(pair, host, stream, handover)? =>
            {
                return Ok(());
            }
            // The device is slow at it, but a copy between buffers must not wait.
            (Route::Deferred(_), _) if pair.ends.iter().all(|end| end.store.mapped().is_some()) => {
                return direct(pair, stream);
            }
            (Route::Staged(host) | Route::Deferred(host), _) => Some(host),
        };
        let task = Task::new(pair, host, 1);
        if let Some(stream) = stream
            && pipeline::run_ahead(&task, stream)?
        {
            return Ok(());
        }
        let lane = host.and(pair.context()).map(|context| Lane { context, stream });
        lane.map_or(Ok(()), |lane| lane.catch_up(pair))?;
        let _reservations = task.reserve()?;
        pipeline::run(&[task.suited_to_threads()], lane)
    }
}

fn direct(pair: &Pair, stream: Option<&Stream>) -> Result<()> {
    let operation = Operation::from(Transfer::of(pair, CopyUse::Stream)?);
    let (None, Some(context)) = (stream, pair.context()) else {
        return stream.map_or(Ok(()), |stream| stream.submit(operation));
    };
    let [from, to] = &pair.ends;
    let _reservations = [from.reserve(AccessMode::Read)?, to.reserve(AccessMode::Write)?];
    // SAFETY: the operation holds its operands, and the reservations keep the host away from them, until
    // the work has finished.
    context
        .handle()
        .on_side_stream(|driver, raw| unsafe { operation.0.action.enqueue(driver, raw) })
}

/// # Safety
/// As for [`take_route`], of a route that is [`Route::Small`].
unsafe fn small(pair: &Pair, stream: Option<&Stream>) -> Result<()> {
    let ([from, to], bytes) = (pair.walk.starts, pair.walk.bytes(SOURCE));
    let context = pair.context().ok_or_else(|| invalid("no operand is a buffer"))?;
    match (pair.ends[DESTINATION].store.mapped(), stream) {
        // SAFETY: both runs have this many bytes, and the copy ends before the call does.
        (None, _) => context.handle().on_side_stream(|driver, raw| unsafe {
            driver.cuMemcpyDtoHAsync(pointer(to).cast(), from, bytes, raw)
        }),
        // SAFETY: as above.
        (Some(_), None) => unsafe { context.handle().upload(to, pointer(from), bytes) },
        (Some(device), Some(stream)) => {
            // The driver would read the source later if it were pinned, as one behind a guard is.
            // SAFETY: the run has this many bytes.
            let ours =
                Arc::new(unsafe { &*ptr::slice_from_raw_parts(pointer(from), bytes) }.to_vec());
            let (start, written) = (ours.as_ptr(), pair.walk.span(DESTINATION, AccessMode::Write));
            let operands = [(Owner::new(ours), None), (device.memory.owner(), Some(written))];
            // SAFETY: the owners hold both runs, neither of which is pinned.
            unsafe {
                stream.handle().submit_declared(operands, &[], |driver, raw| {
                    driver.cuMemcpyHtoDAsync(to, start.cast(), bytes, raw)
                })
            }
        }
    }
}
