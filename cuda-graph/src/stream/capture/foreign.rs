//! Capturing the work of other libraries.
#![allow(unsafe_code)]

use std::sync::Arc;

use bytemuck::Pod;
use cuda_handles::{
    AccessMode, CallbackResult, Error, ErrorKind, Owner, Result,
    sys::{CUdeviceptr, CUstream},
};

use super::Capture;
use crate::{
    graph::{ForeignUses, Node},
    memory::buffer::{AnyBuffer, Buffer, Memory},
    op::{KernelCatalog, Ptr, Transfer},
    stream::recording::Recording,
};

/// The list of what another library's work uses. In [`Capture::foreign`] it also has the raw stream for
/// that work, and in [`Graph::from_raw`](crate::Graph::from_raw) it is a `Foreign<()>`, which has none.
///
/// Each of the work's nodes holds all the memory that is declared here. A copy or a fill within declared
/// memory holds only that, and can be [changed](crate::Change::bytes) to any size that fits.
#[derive(Debug)]
pub struct Foreign<S = CUstream> {
    stream: S,
    pub(super) declared: ForeignUses,
    results: Vec<(CUdeviceptr, AnyBuffer<u8>)>,
}

impl Foreign {
    /// The capturing stream. Its context is current.
    pub fn stream(&self) -> CUstream {
        self.stream
    }

    /// Gives the work its one catalog, which the caller of [`Capture::foreign`] vouches for. In a [block](crate::ReplayBuilder::capture) of a replay,
    /// the kernels that it knows then get only the edges that their pointers need. The catalog is [kept](Self::keep).
    pub fn kernels(&mut self, catalog: &KernelCatalog) -> &mut Self {
        self.declared.catalog = Some(catalog.clone());
        self.keep(Arc::new(catalog.clone()))
    }

    /// Has each launch copy the result at `address` to `buffer` after the work, as many bytes as that has.
    ///
    /// This is for a result that the work allocates, which exists only during a launch. The library must
    /// forget it and not free it, as cudarc's `CudaSlice::leak` does. Each launch frees it at its end.
    pub fn returns<T: Pod>(
        &mut self,
        address: CUdeviceptr,
        buffer: &Buffer<T, impl Memory>,
    ) -> &mut Self {
        self.results.push((
            address,
            Buffer::of(buffer.memory().to_any(), buffer.bytes(), buffer.context()),
        ));
        self
    }
}

impl<S> Foreign<S> {
    pub(super) fn new(stream: S) -> Self {
        Self { stream, declared: ForeignUses::default(), results: Vec::new() }
    }

    /// Keeps one of the library's objects alive, such as a module, a handle or a communicator: for as long
    /// as the graph, and its copies, executables and launches. It is dropped as a
    /// [foreign owner](crate::Context::foreign_owner) is.
    pub fn keep(&mut self, owner: impl Into<Owner>) -> &mut Self {
        self.declared.keep(owner.into());
        self
    }

    /// Declares a buffer that the work reads. It is held and guarded like an operand of ours.
    pub fn reads<T: Pod>(&mut self, buffer: &Buffer<T, impl Memory>) -> &mut Self {
        self.declared.declare(buffer, AccessMode::Read);
        self
    }

    /// As [`reads`](Self::reads), for a buffer that the work also writes.
    pub fn writes<T: Pod>(&mut self, buffer: &Buffer<T, impl Memory>) -> &mut Self {
        self.declared.declare(buffer, AccessMode::Write);
        self
    }

    /// Declares ordinary host memory that the work copies from, as it does anew at each launch. It cannot be pinned
    /// meanwhile.
    pub fn reads_pageable<T: Pod + Send + Sync>(&mut self, elements: &Arc<[T]>) -> &mut Self {
        self.declared.declare_pageable(elements.clone());
        self
    }

    /// Vouches for all memory of the work's copies and fills that the host can reach and that is not
    /// declared: ordinary, pinned by another library, or managed. It is [kept](Self::keep) or outlives every
    /// launch, and each launch uses what it holds at that time. Otherwise such a copy or fill is refused,
    /// with [`Unowned`](ErrorKind::Unowned).
    pub fn trust_pageable(&mut self) -> &mut Self {
        self.declared.trusts_host_memory = true;
        self
    }

    /// Gives each of the nodes this label.
    pub fn label(&mut self, label: impl Into<Arc<str>>) -> &mut Self {
        self.declared.label = Some(label.into());
        self
    }
}

impl Capture {
    /// Captures what `work` puts on the raw stream, and returns the new nodes in order. They can be
    /// read, changed and replaced like any others. Our own operations are refused until `work` returns.
    ///
    /// What `work` allocates on that stream exists only during a launch. So it must be freed before the
    /// capture ends, by this work or a later one, or be given to [`Foreign::returns`]. Otherwise the
    /// capture fails with [`Unowned`](ErrorKind::Unowned).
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
    /// # Errors
    /// [`Unowned`](ErrorKind::Unowned) for a copy or a fill with ordinary, pinned or managed memory that
    /// was neither [declared](Foreign::reads) nor [vouched for](Foreign::trust_pageable).
    ///
    /// # Safety
    /// - The work is sound each time that it runs, with whatever contents and ordering the program
    ///   gives its buffers.
    /// - All that it uses, its kernels' modules and the host memory of its copies included, is named
    ///   to the [`Foreign`] or outlives every launch. A [`PinnedBuffer`](crate::PinnedBuffer) is
    ///   declared, and the host does not use other host memory while a launch does.
    /// - Each [catalog](Foreign::kernels) is right about the kernels.
    /// - `work` does not end the capture, change nodes that it did not make, or leave a thread
    ///   behind that adds to it. If this is a fork on another thread, the capture does not end before
    ///   this returns.
    pub unsafe fn foreign(
        &self,
        work: impl FnOnce(&mut Foreign) -> CallbackResult,
    ) -> Result<Vec<Node>> {
        let stream = self.stream.handle();
        let mut foreign = Foreign::new(stream.as_raw());
        // After the capture's end, the work would run at once and nothing would hold its owners.
        let lent = self.session.at(stream, |recording, point| {
            recording.expect_not_lent()?;
            // SAFETY: the graph is not copied or instantiated.
            let root = unsafe { point.graph() };
            recording.importer.expect_complete(root)?;
            foreign.declared.attach_to(root)?;
            recording.is_lent = true;
            Ok(())
        });
        let captured = lent.and_then(|()| {
            let from_closure = |error| Error::from_closure(ErrorKind::CaptureFailed, error);
            stream.context().enter(|_| work(&mut foreign).map_err(from_closure))?;
            let mut nodes: Vec<_> = self.session.at(stream, |recording, point| {
                let Recording { importer, graph, is_lent, .. } = recording;
                let end = point.dependencies().last().map(|&(raw, _)| Ptr(raw));
                // SAFETY: the caller's promise. The graph is not copied or instantiated.
                let slots =
                    unsafe { importer.import(graph, point.graph(), &mut foreign.declared, end) }?;
                *is_lent = false;
                Ok(slots.into_iter().map(|slot| graph.node(slot)).collect())
            })?;
            for (address, buffer) in &foreign.results {
                let blame =
                    |e: Error| e.reporting(format_args!("return the result at {address:#x}"));
                nodes.extend(self.copy_result(*address, buffer).map_err(blame)?);
            }
            Ok(nodes)
        });
        let label = foreign.declared.label.clone();
        let name =
            label.as_ref().map_or("another library's work".into(), |label| format!("`{label}`"));
        self.session.failing_on(captured.map_err(|error| {
            error.reporting(format_args!("capture {name}")).with_label(label.as_deref())
        }))
    }

    fn copy_result(&self, address: CUdeviceptr, buffer: &AnyBuffer<u8>) -> Result<Option<Node>> {
        let (stream, context) = (self.stream.handle(), self.stream.context());
        let result = self.session.at(stream, |Recording { graph, .. }, _| {
            graph.allocations.note_returned(address);
            (!buffer.is_empty())
                .then(|| graph.allocated(context, address, buffer.len()))
                .transpose()
        })?;
        result.map(|result| self.submit(Transfer::new(&result, buffer)?)).transpose()
    }
}
