//! The beginning and the end of a capture, around the caller's closure.
#![allow(unsafe_code)]

use cuda_handles::{CallbackResult, CaptureMode, Error, ErrorKind, Result};
use rustc_hash::FxHashSet;

use super::Capture;
use crate::{
    device::context::Context,
    graph::{Graph, Insertion, RawNode},
    op::Ptr,
    stream::{
        Stream,
        recording::{self, Listing, Recording},
    },
};

/// The options of [`Graph::capture_with`].
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct CaptureOptions {
    mode: CaptureMode,
    stream: Option<Stream>,
    allows_empty: bool,
}

impl CaptureOptions {
    /// The options that [`Graph::capture`] uses: a private non-blocking stream, the thread-local
    /// mode, and an error if nothing is captured.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets which threads are forbidden the driver calls that are unsafe during a capture. The
    /// default is [`CaptureMode::ThreadLocal`], which is the capturing thread alone.
    pub fn mode(self, mode: CaptureMode) -> Self {
        Self { mode, ..self }
    }

    /// Captures `stream` in place of a private stream. This is for code that is tied to one stream,
    /// such as a model of another library. Work that the stream has queued already goes on.
    ///
    /// Unless the stream is [non-blocking](Stream::non_blocking), no thread can use the default
    /// stream meanwhile. The default stream itself cannot be captured.
    pub fn on(self, stream: &Stream) -> Self {
        Self { stream: Some(stream.clone()), ..self }
    }

    /// Gives an empty graph, and not an error, if nothing is captured.
    pub fn allow_empty(self) -> Self {
        Self { allows_empty: true, ..self }
    }
}

fn failed(cause: impl Into<String>) -> Error {
    Error::new(ErrorKind::CaptureFailed, cause)
}

impl Recording {
    /// For a capture that the driver has ended well, with its first stream behind `ends`.
    fn finish(&mut self, ends: &[RawNode], allows_empty: bool) -> Result<()> {
        let graph = &mut self.graph;
        graph.is_being_captured = false;
        // The driver misses a fork whose nodes were all added directly. NCCL leaves such nodes on
        // purpose.
        let members = graph.topology.members(None).into_iter();
        let mut members = members.filter(|&slot| !self.importer.has_imported(slot));
        let ends = FxHashSet::from_iter(ends.iter().map(|raw| raw.0));
        let is_loose = |&slot: &_| {
            graph.topology[slot].before.is_empty() && !ends.contains(&graph.topology[slot].raw.0)
        };
        if let Some(name) = members.find(is_loose).map(|slot| graph.name(slot)) {
            let error = failed(format!("the fork that ends in {name} was not joined"));
            return Err(error.with_label(name.label.as_deref()));
        }
        if graph.topology.len() == 0 && !allows_empty {
            return Err(failed(
                "nothing was captured; if the work went to another stream, give it `Capture::stream`, \
                 and if there is none, use `CaptureOptions::allow_empty`",
            ));
        }
        graph.expect_no_escape(
            "drop the result before the capture ends, allocate it before the capture, or have the \
             library forget it and copy it out with `Foreign::returns`",
        )?;
        graph.expect_sound()
    }
}

impl Graph {
    /// Runs `record`, and turns the work that it gives its [`Capture`] into a new graph, which can
    /// be instantiated or embedded. None of that work runs. Returns the graph and what `record`
    /// returned, such as nodes. [`Capture`] has an example.
    ///
    /// Allocating, instantiating and dropping are safe during any capture, on any thread. The
    /// capturing thread cannot wait for the device or read from it. In a
    /// [relaxed](CaptureMode::Relaxed) capture, it can wait for streams, events and completions
    /// that are not captured, as an autotuner does.
    ///
    /// # Errors
    /// However `record` ends, every stream leaves the capture and nothing leaks. If it panics, the
    /// panic goes on.
    ///
    /// | What happens | Error |
    /// |---|---|
    /// | Any call into this library fails on the capturing thread, even if its error is ignored. | That first error, since the graph may lack the work. So look up optional kernels before the capture. |
    /// | An operation that another thread submits to the capture is refused. | that error |
    /// | The capturing thread waits or reads, as `to_vec`, `read`, `write`, `synchronize` and `wait` do. | [`Capturing`](ErrorKind::Capturing), before the call reaches the driver |
    /// | [Another library](Capture::foreign) copies or fills ordinary, pinned or managed memory that is not declared. | [`Unowned`](ErrorKind::Unowned), with the node |
    /// | What another library has allocated is neither freed nor returned when the capture ends. | `Unowned`, with the node |
    /// | `record` returns an error, a fork is not joined, nothing is captured, or a raw call invalidates the capture. | [`CaptureFailed`](ErrorKind::CaptureFailed) |
    pub fn capture<T>(
        context: &Context,
        record: impl FnOnce(&Capture) -> CallbackResult<T>,
    ) -> Result<(Graph, T)> {
        Self::capture_with(context, CaptureOptions::new(), record)
    }

    /// As [`capture`](Self::capture), with options.
    pub fn capture_with<T>(
        context: &Context,
        options: CaptureOptions,
        record: impl FnOnce(&Capture) -> CallbackResult<T>,
    ) -> Result<(Graph, T)> {
        Self::capture_at(context, options, None, record)
    }

    /// With an `insertion`, the work goes there. The graph that this gives then only describes it.
    pub(crate) fn capture_at<T>(
        context: &Context,
        options: CaptureOptions,
        insertion: Option<Insertion>,
        record: impl FnOnce(&Capture) -> CallbackResult<T>,
    ) -> Result<(Graph, T)> {
        let blame = |error: Error| error.reporting("capture a graph");
        let stream = options.stream.map_or_else(|| Stream::non_blocking(context), Ok)?;
        context
            .handle()
            .expect_same(stream.handle().context().id(), "the stream")
            .map_err(blame)?;

        // Declared first, so that it stays listed until the capture has ended.
        let listing;
        let place = insertion.as_ref().map(|it| (&it.graph, it.after.0));
        // SAFETY: an insertion's node is of its graph, which nothing else uses meanwhile.
        let under_way = unsafe { stream.handle().begin_capture_in(options.mode, place) }?;
        let id = stream.handle().at_capture_point(|point| Ok(point.id()));
        listing = Listing::new(
            id.and_then(|id| id.ok_or_else(recording::ended)).map_err(blame)?,
            under_way.graph(),
            insertion.as_ref(),
        );
        let capture = Capture { stream, session: listing.0.clone() };
        let recorded =
            record(&capture).map_err(|error| Error::from_closure(ErrorKind::CaptureFailed, error));

        let ends = listing.0.at(capture.stream.handle(), |recording, point| {
            if recording.is_lent {
                return Err(failed("another library's work panicked or has not returned"));
            }
            // SAFETY: nothing here copies or instantiates the capture's graph.
            recording.importer.expect_complete(unsafe { point.graph() })?;
            Ok(Vec::from_iter(point.dependencies().iter().map(|&(raw, _)| Ptr(raw))))
        });
        let mut recording = listing.take().ok_or_else(recording::ended).map_err(blame)?;
        let failure = under_way
            .first_error()
            .into_iter()
            .chain(recording.failure.take())
            .reduce(Error::or_earlier);
        let outcome = match failure.map_or(recorded, Err) {
            Ok(value) => under_way.end().and_then(|_| {
                let finished = ends.and_then(|ends| recording.finish(&ends, options.allows_empty));
                finished.map(|()| value).map_err(blame)
            }),
            Err(error) => {
                drop(under_way);
                Err(blame(error))
            }
        };
        match outcome {
            Ok(value) => Ok((Graph::of(recording.graph, context), value)),
            Err(error) => {
                // The driver may have let go already.
                context.handle().drop_later(recording);
                Err(error)
            }
        }
    }
}
