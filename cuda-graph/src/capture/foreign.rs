//! Capturing the work of other libraries.
#![allow(unsafe_code)]

use std::sync::Arc;

use bytemuck::Pod;
use cuda_handles::{AccessMode, CallbackResult, Error, ErrorKind, Owner, Result, sys::CUstream};

use super::Capture;
use crate::{
    buffer::{Buffer, Memory},
    graph::{Node, Provider},
    recording::Recording,
};

/// The raw stream for another library's calls, and the list of what they use, in
/// [`Capture::foreign`].
///
/// Each of their nodes holds all that is named here. A copy or a fill within declared buffers holds
/// only those, and can be [changed](crate::Change::bytes) to any size that fits them.
#[derive(Debug)]
pub struct Foreign {
    stream: CUstream,
    provider: Provider,
}

impl Foreign {
    /// The capturing stream. Its context is current.
    pub fn stream(&self) -> CUstream {
        self.stream
    }

    /// Keeps `owner` alive for as long as the work can run.
    pub fn keep(&mut self, owner: impl Into<Owner>) -> &mut Self {
        self.provider.keep(owner.into());
        self
    }

    /// Declares a buffer that the work reads. It is held and guarded like an operand of ours.
    pub fn reads<T: Pod>(&mut self, buffer: &Buffer<T, impl Memory>) -> &mut Self {
        self.provider.declare(buffer, AccessMode::Read);
        self
    }

    /// As [`reads`](Self::reads), for a buffer that the work also writes.
    pub fn writes<T: Pod>(&mut self, buffer: &Buffer<T, impl Memory>) -> &mut Self {
        self.provider.declare(buffer, AccessMode::Write);
        self
    }

    /// Gives each of the nodes this label.
    pub fn label(&mut self, label: impl Into<Arc<str>>) -> &mut Self {
        self.provider.label = Some(label.into());
        self
    }
}

impl Capture {
    /// Captures what `work` puts on the raw stream, and returns the new nodes in order. They can be
    /// read, changed and replaced like any others. What `work` allocates on that stream and does not
    /// free is freed at the end of each launch. Our own operations are refused until `work` returns.
    ///
    /// ```
    /// # #![allow(unsafe_code)]
    /// # use cuda_graph::*;
    /// # let context = Context::with_driver(cuda_sim::Sim::new()?.driver(), 0)?;
    /// # let stream = Stream::new(&context)?;
    /// # let driver = context.handle().driver();
    /// let (a, b) = (DeviceBuffer::from_slice(&context, &[1u8, 2])?, DeviceBuffer::<u8>::zeroed(&context, 2)?);
    /// let (mut graph, nodes) = Graph::capture(&context, |capture| {
    ///     // SAFETY: the copy uses the two buffers that are declared.
    ///     Ok(unsafe {
    ///         capture.foreign(|work| {
    ///             work.reads(&a).writes(&b);
    ///             Ok(driver.cuMemcpyAsync(b.address(), a.address(), 1, work.stream())?)
    ///         })
    ///     }?)
    /// })?;
    /// assert!(graph.params(&nodes[0])?.to_string().starts_with("copy 1 B from U"));
    /// graph.change_node(&nodes[0], Change::new().bytes(2))?;
    /// graph.instantiate()?.launch(&stream)?;
    /// assert_eq!(b.to_vec()?, [1, 2]);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Safety
    /// - The work is sound each time that it runs, with whatever contents and ordering the program
    ///   gives its buffers.
    /// - All that it uses, its kernels' modules and the host memory of its copies included, is named
    ///   to the [`Foreign`] or outlives every launch. A [`PinnedBuffer`](crate::PinnedBuffer) is
    ///   declared, and the host does not use other host memory while a launch does.
    /// - `work` does not end the capture, change nodes that it did not make, or leave a thread
    ///   behind that adds to it. If this is a fork on another thread, the capture does not end before
    ///   this returns.
    pub unsafe fn foreign(
        &self,
        work: impl FnOnce(&mut Foreign) -> CallbackResult,
    ) -> Result<Vec<Node>> {
        let stream = self.stream.handle();
        let mut foreign = Foreign { stream: stream.as_raw(), provider: Provider::default() };
        // After the capture's end, the work would run at once and nothing would hold its owners.
        let lent = self.session.at(stream, |recording, point| {
            recording.expect_not_lent()?;
            // SAFETY: the graph is not copied or instantiated.
            recording.importer.expect_complete(unsafe { point.graph() })?;
            recording.is_lent = true;
            Ok(())
        });
        let captured = lent.and_then(|()| {
            let from_closure = |error| Error::from_closure(ErrorKind::CaptureFailed, error);
            stream.context().enter(|_| work(&mut foreign).map_err(from_closure))?;
            self.session.at(stream, |recording, point| {
                let Recording { importer, graph, is_lent, .. } = recording;
                // SAFETY: the caller's promise. The graph is not copied or instantiated.
                let slots =
                    unsafe { importer.import(graph, point.graph(), &mut foreign.provider) }?;
                *is_lent = false;
                Ok(slots.into_iter().map(|slot| graph.node(slot)).collect())
            })
        });
        let label = foreign.provider.label.clone();
        let name =
            label.as_ref().map_or("another library's work".into(), |label| format!("`{label}`"));
        self.session.witness(captured.map_err(|error| {
            error.attempting(format_args!("capture {name}")).with_label(label.as_deref())
        }))
    }
}
