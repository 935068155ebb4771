//! Stream capture: beginning and ending one, and reaching its graph meanwhile.
//!
//! The driver owns that graph until the capture ends, and destroys it if the capture fails. So it
//! is reached only through a capturing stream, under the context's capture lock, which ending takes
//! too. Even asking for a capture's id needs that lock, because the driver can crash if another thread
//! is ending the capture.
#![allow(unsafe_code)]

use std::{cell::RefCell, mem, ptr, slice};

use cuda_sys::{
    CUgraphEdgeData, CUgraphNode, CUresult, CUstream, CUstreamCaptureMode,
    CUstreamCaptureStatus as Status, CUstreamUpdateCaptureDependencies_flags, Driver,
};
use scopeguard::{ScopeGuard, defer, guard};

use super::{Stream, kind::Kind, queue::Queue};
use crate::{
    base::{
        error::{Error, ErrorKind, ErrorScope, Result},
        stream_id::CaptureId,
        this_thread,
    },
    context::is_capturing,
    effects::access::Patience,
    graph::{Graph, GraphEditor},
    ownership::owner::Owner,
};

/// Which threads the driver forbids its calls that are unsafe during a capture, such as a
/// synchronous allocation. This library's own calls work in all three. Only in a relaxed capture
/// does it let the capturing thread wait for other streams, events and completions.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum CaptureMode {
    /// All threads.
    Global,
    /// The capturing thread.
    #[default]
    ThreadLocal,
    /// None.
    Relaxed,
}

/// A capture under way, from [`Stream::begin_capture`]. Dropping it ends the capture and discards
/// the graph.
///
/// While it exists, the first error that this library gives this thread fails the capture. The
/// library refuses to read memory on this thread, and to wait there unless the mode is relaxed.
#[derive(Debug)]
pub struct ActiveCapture {
    stream: Stream,
    /// `None` if the driver failed to give it.
    id: Option<CaptureId>,
    graph: Graph,
    /// `None` once the capture has ended.
    scope: Option<ErrorScope>,
    /// The graph that the work goes into, if that was there before.
    target: Option<Graph>,
}

thread_local! {
    /// Those that were dropped at a capture point, which holds the lock that their end needs.
    static POSTPONED: RefCell<Vec<ActiveCapture>> = const { RefCell::new(Vec::new()) };
}

/// Where a capturing stream stands in its graph.
#[derive(Debug)]
pub struct CapturePoint<'a> {
    id: CaptureId,
    graph: GraphEditor<'a>,
    stream: CUstream,
    dependencies: Vec<(CUgraphNode, CUgraphEdgeData)>,
}

impl Queue {
    /// Also true of a capture that was invalidated. The context must be current.
    #[inline]
    pub(super) fn is_capturing(&self, driver: &Driver) -> Result<bool> {
        Ok(self.may_be_capturing() && self.ask_if_capturing(driver)?)
    }

    #[inline]
    pub(super) fn ask_if_capturing(&self, driver: &Driver) -> Result<bool> {
        self.kind.expect_reachable()?;
        // SAFETY: the stream lives as long as `self`.
        Ok(unsafe { is_capturing(driver, self.raw.0) }?)
    }

    /// The capture that the stream is part of, unless that has been invalidated. The context must
    /// be current.
    pub(super) fn capture_id(&self, driver: &Driver) -> Option<CaptureId> {
        self.kind.expect_reachable().ok()?;
        let _turn = self.context.captures().lock().ok()?;
        let (mut status, mut id) = (Status::CU_STREAM_CAPTURE_STATUS_NONE, 0);
        let (graph, nodes, data, count) = Default::default();
        // SAFETY: the stream lives as long as `self`, and each place is valid or may be null.
        unsafe {
            driver.cuStreamGetCaptureInfo(
                self.raw.0,
                &mut status,
                &mut id,
                graph,
                nodes,
                data,
                count,
            )
        }
        .ok()?;
        (status == Status::CU_STREAM_CAPTURE_STATUS_ACTIVE).then_some(CaptureId(id))
    }

    pub(super) fn expect_not_capturing(&self, driver: &Driver) -> Result<()> {
        if self.is_capturing(driver)? {
            let cause = "the stream is being captured, so its work does not run now";
            return Err(Error::new(ErrorKind::Capturing, cause));
        }
        Ok(())
    }

    /// The context must be current.
    fn at_capture_point<T>(
        &self,
        driver: &Driver,
        visit: impl FnOnce(&CapturePoint<'_>) -> Result<T>,
    ) -> Result<Option<T>> {
        self.kind.expect_reachable()?;
        defer!(drop(POSTPONED.try_with(RefCell::take)));
        let (_turn, stream) = (self.context.captures().lock()?, self.raw.0);
        let (mut status, mut id, mut graph) =
            (Status::CU_STREAM_CAPTURE_STATUS_NONE, 0, ptr::null_mut());
        let (mut nodes, mut data, mut count) = (ptr::null(), ptr::null(), 0);
        // SAFETY: the stream lives as long as `self`, and all places are valid.
        unsafe {
            let (nodes, data, count) = (&mut nodes, &mut data, &mut count);
            driver.cuStreamGetCaptureInfo(
                stream,
                &mut status,
                &mut id,
                &mut graph,
                nodes,
                data,
                count,
            )
        }?;
        match status {
            Status::CU_STREAM_CAPTURE_STATUS_NONE => return Ok(None),
            Status::CU_STREAM_CAPTURE_STATUS_ACTIVE => {}
            _ => return Err(Error::new(ErrorKind::CaptureFailed, INVALIDATED)),
        }
        let mut dependencies = Vec::new();
        if count > 0 {
            // SAFETY: both lists have `count` entries until the next call on the stream.
            let (nodes, data) = unsafe {
                (slice::from_raw_parts(nodes, count), slice::from_raw_parts(data, count))
            };
            dependencies.extend(nodes.iter().copied().zip(data.iter().copied()));
        }
        let graph = GraphEditor::new(graph, &self.context);
        let point = CapturePoint { id: CaptureId(id), graph, stream, dependencies };
        this_thread::locked(|| visit(&point)).map(Some)
    }

    /// Has `enqueue` add to the stream's capture, whose graph takes the owners.
    #[cold]
    pub(super) fn capture_work(
        &self,
        driver: &Driver,
        mut owners: Vec<Owner>,
        enqueue: impl FnOnce(&Driver, CUstream) -> Result<()>,
    ) -> Result<()> {
        // Whoever has the graph can launch it unseen.
        owners.iter().for_each(Owner::lend);
        let captured = self.at_capture_point(driver, |point| {
            let attachment = (!owners.is_empty())
                .then(|| point.graph.attach(mem::take(&mut owners)))
                .transpose()?;
            enqueue(driver, point.stream).inspect_err(|_| {
                // SAFETY: it was attached above, and no node came to use it.
                drop(attachment.map(|attachment| unsafe { point.graph.detach(attachment) }));
            })
        });
        if !owners.is_empty() {
            self.context.drop_later(owners);
        }
        captured?.ok_or_else(|| Error::new(ErrorKind::CaptureFailed, "the capture has just ended"))
    }
}

const INVALIDATED: &str = "the driver has invalidated the capture, as it does after a call that a \
    capture does not allow, such as a wait, a synchronous allocation or work on the default stream";

impl Stream {
    /// Makes later work on this stream, and on streams that wait for its events, go into a new
    /// graph instead of running.
    ///
    /// [`submit`](Self::submit) refuses work with [`HostEffects`](crate::HostEffects) meanwhile,
    /// since the graph's launches would not know of them. Add such a node to the graph afterwards,
    /// and name them in each [launch](crate::Executable::launch).
    pub fn begin_capture(&self, mode: CaptureMode) -> Result<ActiveCapture> {
        // SAFETY: there is no graph.
        unsafe { self.begin_capture_in(mode, None) }
    }

    /// As [`begin_capture`](Self::begin_capture). With a `place`, the work goes into that graph,
    /// behind that node, and the capture's own graph has no handle. If the capture is invalidated
    /// or a fork is not joined, the driver destroys that graph, which then has none either.
    ///
    /// # Safety
    /// The node is of the graph, which is of this context. Nothing else uses the graph until the
    /// capture has ended.
    #[doc(hidden)]
    pub unsafe fn begin_capture_in(
        &self,
        mode: CaptureMode,
        place: Option<(&Graph, CUgraphNode)>,
    ) -> Result<ActiveCapture> {
        let is_relaxed = mode == CaptureMode::Relaxed;
        let mode = match mode {
            CaptureMode::Global => CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL,
            CaptureMode::ThreadLocal => CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL,
            CaptureMode::Relaxed => CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED,
        };
        let raw_place =
            place.map(|(graph, node)| graph.edit(|it| Ok((it.as_raw(), node)))).transpose()?;
        let (queue, captures) = (&self.0, self.context().captures());
        let begin = |driver: &Driver| {
            this_thread::may_block()?;
            if queue.kind == Kind::Default {
                return Err(Error::new(
                    ErrorKind::Unsupported,
                    "the default stream cannot be captured",
                )
                .advising("give the library a stream of its own, or the per-thread stream"));
            }
            self.context().keep_pace();
            self.mark_before_capture()?;
            captures.begin();
            let counted = guard((), |()| self.context().capture_ended());
            // No submission or fence is half way while this is held.
            let open = &mut *queue.lock()?;
            queue.expect_not_capturing(driver)?;
            // The last chance to mark the work that is queued, for whoever comes to need that.
            queue.fence(driver, open)?;
            // SAFETY: the stream is alive, and the caller vouches for the place.
            unsafe {
                match raw_place {
                    None => driver.cuStreamBeginCapture(queue.raw.0, mode),
                    Some((graph, node)) => driver.cuStreamBeginCaptureToGraph(
                        queue.raw.0,
                        graph,
                        &node,
                        ptr::null(),
                        1,
                        mode,
                    ),
                }
            }?;
            let id = queue.capture_id(driver).inspect(|&id| captures.open(id));
            open.before_capture = id.map(|id| (id, queue.in_flight.submitted()));
            ScopeGuard::into_inner(counted);
            Ok(id)
        };
        let id = self.context().enter(begin).map_err(|error| error.reporting("begin a capture"))?;
        let graph = Graph::pending(self.context());
        Ok(ActiveCapture {
            stream: self.clone(),
            id,
            graph,
            scope: Some(ErrorScope::start(is_relaxed)),
            target: place.map(|(graph, _)| graph.clone()),
        })
    }

    /// Reads cannot ask a capturing stream for what is queued on it, so that is marked beforehand.
    pub(super) fn mark_before_capture(&self) -> Result<()> {
        match (self.is_capturing()?, self.is_lent()) {
            (true, _) => Ok(()),
            (false, true) => self.mark_unknown_work(Patience::Wait).map(drop),
            (false, false) => self.0.fence_now(Patience::Wait).map(drop),
        }
    }

    /// Runs `visit` with the context current and the graph of the stream's capture locked, or gives
    /// `None` if the stream is not capturing. Within `visit`, a call that uses a stream or waits
    /// gives [`ErrorKind::WrongThread`], and a capture that is dropped ends once `visit` returns.
    ///
    /// # Errors
    /// Those of `visit`, and [`ErrorKind::CaptureFailed`] if the capture has been invalidated.
    pub fn at_capture_point<T>(
        &self,
        visit: impl FnOnce(&CapturePoint<'_>) -> Result<T>,
    ) -> Result<Option<T>> {
        self.context().enter(|driver| self.0.at_capture_point(driver, visit))
    }
}

impl CapturePoint<'_> {
    /// The capture that the stream is part of.
    pub fn id(&self) -> CaptureId {
        self.id
    }

    /// The graph so far. Nodes cannot be removed from it.
    ///
    /// # Safety
    /// Others have added nodes to it. So whoever copies or instantiates it sees to it that each
    /// launch names their [`HostEffects`](crate::HostEffects).
    pub unsafe fn graph(&self) -> &GraphEditor<'_> {
        &self.graph
    }

    /// The nodes that the stream's next work follows.
    pub fn dependencies(&self) -> &[(CUgraphNode, CUgraphEdgeData)] {
        &self.dependencies
    }

    /// Makes the stream's next work follow `node` instead.
    ///
    /// # Safety
    /// `node` is of this graph.
    pub unsafe fn continue_after(&self, mut node: CUgraphNode) -> Result<()> {
        let set = CUstreamUpdateCaptureDependencies_flags::CU_STREAM_SET_CAPTURE_DEPENDENCIES.0;
        let driver = self.graph.driver();
        // SAFETY: the stream is capturing, and the caller vouches for the node.
        Ok(unsafe {
            driver.cuStreamUpdateCaptureDependencies(self.stream, &mut node, ptr::null(), 1, set)
        }?)
    }
}

impl ActiveCapture {
    /// The graph that [`end`](Self::end) gives. Until then it cannot be edited through this handle.
    #[doc(hidden)]
    pub fn graph(&self) -> &Graph {
        &self.graph
    }

    /// The first error that this library has given this thread since the capture began.
    #[doc(hidden)]
    pub fn first_error(&self) -> Option<Error> {
        self.scope.as_ref()?.first_error()
    }

    /// Takes every stream out of the capture, whatever the outcome.
    ///
    /// # Errors
    /// The first error that this library gave this thread meanwhile, or else
    /// [`ErrorKind::CaptureFailed`] if the driver invalidated the capture or found a stream that
    /// was not joined.
    pub fn end(mut self) -> Result<Graph> {
        let first = self.first_error();
        let ended = self.leave();
        let outcome = first.map_or(ended, Err).map(|()| self.graph.clone());
        outcome.map_err(|error| error.reporting("capture a graph"))
    }

    fn leave(&mut self) -> Result<()> {
        let Some(scope) = self.scope.take() else { return Ok(()) };
        if self.stream.context().captures().is_locked_here() {
            let (stream, graph) = (self.stream.clone(), self.graph.clone());
            let target = self.target.take();
            // If the thread's list is gone, so is all that could end the capture.
            let _ = POSTPONED.try_with(|all| {
                all.borrow_mut().push(Self {
                    stream,
                    id: self.id,
                    graph,
                    scope: Some(scope),
                    target,
                })
            });
            return Err(this_thread::reentered());
        }
        drop(scope);
        this_thread::may_call_driver()?;
        let context = self.stream.context();
        // This comes first, since another library can capture the stream as soon as it is free.
        self.id.inspect(|&id| context.captures().close(id));
        let ended = self.end_in_driver();
        // A stream that stayed in the capture would hold its owners, and those of other libraries,
        // for good.
        if ended.is_err() && !matches!(self.stream.is_capturing(), Ok(false)) {
            let _ = self.end_in_driver();
        }
        context.capture_ended();
        ended.map_err(|error| match error.code() {
            Some(CUresult::CUDA_ERROR_STREAM_CAPTURE_INVALIDATED) => error.explained(INVALIDATED),
            Some(CUresult::CUDA_ERROR_STREAM_CAPTURE_UNJOINED) => {
                error.explained("a forked stream was not joined")
            }
            _ => error,
        })
    }

    fn end_in_driver(&self) -> Result<()> {
        let context = self.stream.context();
        context.enter(|driver| {
            let (turn, mut raw) = (context.captures().lock()?, ptr::null_mut());
            // SAFETY: the stream is alive, and this is the thread that began its capture.
            let end = || unsafe { driver.cuStreamEndCapture(self.stream.0.raw.0, &mut raw) };
            // If it fails, it destroys the graph.
            let ended = context.changing_lineage(end);
            drop(turn);
            let discards = [
                CUresult::CUDA_ERROR_STREAM_CAPTURE_INVALIDATED,
                CUresult::CUDA_ERROR_STREAM_CAPTURE_UNJOINED,
            ];
            let ended = ended.map_err(Error::from);
            match (&self.target, ended.as_ref().err().and_then(Error::code)) {
                (None, _) => self.graph.fulfil(raw),
                (Some(target), Some(code)) if discards.contains(&code) => {
                    target.fulfil(ptr::null_mut())
                }
                _ => {}
            }
            ended
        })
    }
}

impl Drop for ActiveCapture {
    fn drop(&mut self) {
        let _ = self.leave();
    }
}
