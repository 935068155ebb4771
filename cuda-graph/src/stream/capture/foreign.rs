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

/// The declaration of what another library's work uses, so that the graph can own it.
///
/// In [`Capture::foreign`] it also has the raw stream for that work. In
/// [`Graph::from_raw`](crate::Graph::from_raw) it is a `Foreign<()>`, which has no stream.
///
/// | The work uses | Declare it with |
/// |---|---|
/// | an object of its library, such as a module, a handle or a model | [`keep`](Self::keep) |
/// | a buffer of this library | [`reads`](Self::reads) or [`writes`](Self::writes) |
/// | an `Arc<[T]>` that it uploads | [`reads_pageable`](Self::reads_pageable) |
/// | any other ordinary, pinned or managed memory, in a copy or a fill | [`trust_pageable`](Self::trust_pageable) |
/// | a result that it allocates and does not free | [`returns`](Self::returns) |
///
/// Nothing tells which kernel uses which buffer, so each of the work's nodes holds all the memory
/// that is declared here. Only a copy or a fill within declared memory holds just its own operands.
/// It can be [changed](crate::Change::bytes) to any size up to the end of the declared buffer.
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

    /// Says what is known of the work's kernels, which the caller of [`Capture::foreign`] vouches
    /// for. The work has one catalog, and that is [kept](Self::keep).
    ///
    /// Only a replay uses it. In one of its [blocks](crate::ReplayBuilder::capture), the kernels
    /// that the catalog knows get only the edges that their pointers need.
    pub fn kernels(&mut self, catalog: &KernelCatalog) -> &mut Self {
        self.declared.catalog = Some(catalog.clone());
        self.keep(Arc::new(catalog.clone()))
    }

    /// Has each launch copy a result of the work from `address` to `buffer`. It copies as many
    /// bytes as `buffer` has.
    ///
    /// This is for a result that the work allocates, which exists only during a launch. The graph
    /// frees it at the end of each launch. So the other library must forget the result and not free
    /// it, as cudarc's `CudaSlice::leak` does.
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

    /// Keeps one of the other library's objects alive, such as a module, a handle or a
    /// communicator. It is dropped as a [foreign owner](crate::Context::foreign_owner) is.
    ///
    /// The graph holds it, and so do the graph's copies, executables and launches, even if the
    /// work's nodes are removed or the capture fails. That is what NCCL needs, where the drop of a
    /// communicator waits for every graph that has captured it. Any order of drops then ends
    /// cleanly.
    pub fn keep(&mut self, owner: impl Into<Owner>) -> &mut Self {
        self.declared.keep(owner.into());
        self
    }

    /// Declares a buffer that the work reads. The nodes hold it, and pinned memory is guarded, as
    /// for an operand of this library's own operations.
    pub fn reads<T: Pod>(&mut self, buffer: &Buffer<T, impl Memory>) -> &mut Self {
        self.declared.declare(buffer, AccessMode::Read);
        self
    }

    /// As [`reads`](Self::reads), for a buffer that the work also writes.
    pub fn writes<T: Pod>(&mut self, buffer: &Buffer<T, impl Memory>) -> &mut Self {
        self.declared.declare(buffer, AccessMode::Write);
        self
    }

    /// Declares ordinary host memory that the work copies from. Each launch reads it anew, so the
    /// nodes hold it, and it cannot be pinned meanwhile.
    pub fn reads_pageable<T: Pod + Send + Sync>(&mut self, elements: &Arc<[T]>) -> &mut Self {
        self.declared.declare_pageable(elements.clone());
        self
    }

    /// Vouches for all undeclared memory of the work's copies and fills that the host can reach:
    /// ordinary memory, memory that another library has pinned, and managed memory. Without this
    /// call, such a copy or fill is refused with [`Unowned`](ErrorKind::Unowned).
    ///
    /// You promise that the memory is [kept](Self::keep) or outlives every launch. Each launch uses
    /// what the memory holds at that time, and not what it held during the capture.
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
    /// Captures the calls that another library makes on the [raw stream](Foreign::stream) within
    /// `work`, and returns the new nodes in order. They can be read, changed and replaced like any
    /// others.
    ///
    /// Only you know what those calls use, so `work` declares that to its [`Foreign`]. This
    /// library's own operations are refused until `work` returns.
    ///
    /// What `work` allocates on that stream exists only during a launch. So it must be freed before
    /// the capture ends, by this work or a later one, or be given to [`Foreign::returns`].
    /// Otherwise the capture fails with [`Unowned`](ErrorKind::Unowned).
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
    /// # NCCL
    /// Capture a collective like any other call, and [keep](Foreign::keep) its communicator. Each
    /// rank must launch the same collectives in the same order, as without graphs. A collective
    /// between hosts has host and event nodes, which no loop or branch can hold.
    ///
    /// # Errors
    /// [`Unowned`](ErrorKind::Unowned) for a copy or a fill with ordinary, pinned or managed memory
    /// that was neither [declared](Foreign::reads) nor [vouched for](Foreign::trust_pageable).
    ///
    /// # Safety
    /// - The work is sound each time that it runs, with whatever contents and ordering the program
    ///   gives its buffers.
    /// - All that it uses, its kernels' modules and the host memory of its copies included, is
    ///   named to the [`Foreign`] or outlives every launch. A [`PinnedBuffer`](crate::PinnedBuffer)
    ///   is declared, and the host does not use other host memory while a launch does.
    /// - Each [catalog](Foreign::kernels) is right about the kernels.
    /// - `work` does not end the capture, change nodes that it did not make, or leave a thread
    ///   behind that adds to it. If this is a fork on another thread, the capture does not end
    ///   before this returns.
    pub unsafe fn foreign(
        &self,
        work: impl FnOnce(&mut Foreign) -> CallbackResult,
    ) -> Result<Vec<Node>> {
        let stream = self.stream.handle();
        let mut foreign = Foreign::new(stream.as_raw());
        // After the capture's end, the work would run at once and nothing would hold its owners.
        let lent = self.session.at(stream, |recording, point| {
            recording.expect_not_lent()?;
            // SAFETY: nothing here copies or instantiates the capture's graph.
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
