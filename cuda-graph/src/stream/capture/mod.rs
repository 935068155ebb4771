//! Stream capture.

mod foreign;
mod raw;
mod scope;

use std::{fmt, sync::Arc};

use cuda_handles::{Error, ErrorKind, Result};

pub use self::{foreign::Foreign, scope::CaptureOptions};
use crate::{
    graph::{Graph, Node},
    op::Operation,
    stream::{
        Stream,
        recording::{self, Session},
    },
};

/// One stream of a capture, from [`Graph::capture`] or [`fork`](Self::fork). The work that it is
/// given becomes nodes that follow each other.
///
/// ```
/// # use cuda_graph::*;
/// # let context = Context::with_driver(cuda_sim::Sim::new()?.driver(), 0)?;
/// # let stream = Stream::new(&context)?;
/// let (a, b) = (DeviceBuffer::<u32>::zeroed(&context, 2)?, DeviceBuffer::zeroed(&context, 4)?);
/// let (graph, fill) = Graph::capture(&context, |capture| {
///     let side = capture.fork()?;
///     side.submit(Fill::new(&b, 9)?)?;
///     let fill = capture.submit(Fill::new(&a, 1)?)?;
///     capture.join(&side)?;
///     capture.stream().submit(Transfer::new(&a, &b.slice(..2)?)?)?; // as any code that takes a stream
///     Ok(fill)
/// })?;
///
/// let mut exec = graph.instantiate()?;
/// exec.update_node(&fill, Fill::new(&a, 2)?)?;
/// exec.launch(&stream)?;
/// assert_eq!(b.to_vec()?, [2, 2, 9, 9]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
///
/// # This library's operations
/// They become the nodes that [`Graph::add`] would make, with their owners, whichever thread
/// submits them. A kernel with no priority of its own keeps that of the stream that captured it,
/// also through node updates.
///
/// | Call | Becomes |
/// |---|---|
/// | [`Stream::record`] | an event record node, so that events can time each launch |
/// | [`Stream::wait_for`] an event of the same capture | an edge; the waiting stream joins the capture |
/// | `Stream::wait_for` any other event | an event wait node |
/// | [`fork`](Self::fork), [`join`](Self::join) | edges, and no node |
///
/// A launch of an [`Executable`](crate::Executable) or a [`Replay`](crate::Replay) on a capturing
/// stream gives [`Capturing`](ErrorKind::Capturing), and the capture goes on. Instead,
/// [embed](Self::embed) the graph, submit its operations one by one, or use
/// [`Replay::capture_into`](crate::Replay::capture_into).
///
/// # Other libraries' calls
/// They go inside [`foreign`](Self::foreign). Raw work anywhere else fails the capture, since
/// nothing would say what it uses.
pub struct Capture {
    stream: Stream,
    session: Arc<Session>,
}

impl Capture {
    /// The stream, for code that takes one. What is submitted to it is captured, with its owners.
    /// Calls on its raw handle belong in [`foreign`](Self::foreign), and fail the capture
    /// elsewhere.
    pub fn stream(&self) -> &Stream {
        &self.stream
    }

    /// Adds `operation`, just as [`Graph::add`] would, and returns its node.
    pub fn submit(&self, operation: impl Into<Operation>) -> Result<Node> {
        let (stream, operation) = (self.stream.handle(), operation.into().0);
        recording::follow_if_wait(stream, &operation)?;
        self.session.submit(stream, operation)
    }

    /// Adds a child node, just as [`Graph::embed`] would.
    pub fn embed(&self, child: &Graph) -> Result<Node> {
        let embedded = self.session.at(self.stream.handle(), |recording, point| {
            recording.append(point, |graph, root, place| graph.embed(root, place, child))
        });
        self.session.failing_on(embedded.map_err(|error| child.blame_embedding(error)))
    }

    /// Starts a branch behind this stream's work so far. It must be [joined](Self::join) before the
    /// capture ends.
    pub fn fork(&self) -> Result<Capture> {
        let fork = || {
            let side = Self {
                stream: Stream::with_priority(self.stream.context(), self.stream.priority())?,
                session: self.session.clone(),
            };
            side.follow(self).map(|()| side)
        };
        self.session.failing_on(fork().map_err(|error: Error| error.reporting("fork a capture")))
    }

    /// Makes this stream's later work follow the work that `other` has so far.
    pub fn join(&self, other: &Capture) -> Result<()> {
        let joined =
            self.session.expect_member(self.stream.handle()).and_then(|()| self.follow(other));
        self.session.failing_on(joined.map_err(|error| error.reporting("join a fork")))
    }

    fn follow(&self, other: &Capture) -> Result<()> {
        if !Arc::ptr_eq(&self.session, &other.session) {
            return Err(Error::new(ErrorKind::WrongGraph, "it is of another capture"));
        }
        self.session.follow(self.stream.handle(), &self.session.mark(other.stream.handle())?)
    }
}

impl fmt::Debug for Capture {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Capture").field(&self.stream).finish()
    }
}
