//! Allocates a model's tensors on the device, and fills them with one batch.
#![allow(unsafe_code)]

use std::collections::BTreeMap;

use cuda_handles::{HostAccess, Result};

use super::{Tensor, TensorFile};
use crate::{
    device::context::Context,
    memory::{
        buffer::DeviceBuffer,
        view::{DeviceView, view},
    },
    strided::element::Dynamic,
    transfer::{Batch, Progress},
};

/// How far a [load](TensorFile::load_with_progress) has got. What is done has arrived or is about to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct LoadProgress {
    /// It grows from call to call, and is the total only in the last.
    pub bytes_done: usize,
    /// The bytes of all the tensors.
    pub bytes_total: usize,
    /// It never falls, and is the total only in the last call.
    pub tensors_done: usize,
    /// The number of tensors.
    pub tensors_total: usize,
}

impl TensorFile {
    /// Loads every tensor into new device memory of its own, with its type and shape. All shards load as one
    /// pipeline. To convert tensors, or to load them into memory that you have, put their
    /// [views](Tensor::view) in a [`Batch`].
    ///
    /// A tensor that has no view, for its type or its rank, arrives as its bytes, of type `u8`, and
    /// [`tensor`](Self::tensor) gives its own type and shape. If its rows are whole bytes, and its rank allows,
    /// it keeps its axes, and the last counts bytes. Otherwise it has one axis.
    ///
    /// # Errors
    /// If the device has no room, or a file cannot be read or has changed. Then no memory stays in use.
    pub fn load(&self, context: &Context) -> Result<BTreeMap<String, DeviceView<Dynamic>>> {
        self.load_by(context, |batch, _| batch.run(None))
    }

    /// As [`load`](Self::load), and calls `report` on this thread every few megabytes and at the end.
    ///
    /// ```no_run
    /// # use cuda_graph::{Context, transfer::safetensors::TensorFile};
    /// # let context = Context::new(0)?;
    /// let weights = TensorFile::open("llama")?.load_with_progress(&context, |progress| {
    ///     eprint!("\r{} of {} tensors", progress.tensors_done, progress.tensors_total);
    /// })?;
    /// # Ok::<(), cuda_graph::Error>(())
    /// ```
    pub fn load_with_progress(
        &self,
        context: &Context,
        mut report: impl FnMut(LoadProgress),
    ) -> Result<BTreeMap<String, DeviceView<Dynamic>>> {
        self.load_by(context, |batch, ends| {
            batch.run_with_progress(None, |Progress { done, total }| {
                report(LoadProgress {
                    bytes_done: done,
                    bytes_total: total,
                    tensors_done: ends.partition_point(|&end| end <= done),
                    tensors_total: ends.len(),
                });
            })
        })
    }

    /// `run` runs the batch, and is told how many bytes each copy and those before it have.
    fn load_by(
        &self,
        context: &Context,
        run: impl FnOnce(Batch<'_>, &[usize]) -> Result<()>,
    ) -> Result<BTreeMap<String, DeviceView<Dynamic>>> {
        // This waits for nothing. It refuses a thread that may not wait before anything is allocated.
        (HostAccess::default().wait(context.handle()))
            .map_err(|error| error.reporting("load a file's tensors"))?;
        // A disk is fastest when each file is read from its start to its end.
        let mut in_order = Vec::from_iter(&self.tensors);
        in_order.sort_by_cached_key(|tensor| tensor.position());

        let (mut batch, mut ends, mut loaded) = (Batch::new(), Vec::new(), Vec::new());
        let mut add = |tensor: &Tensor| {
            let source = tensor.bytes();
            ends.push(ends.last().unwrap_or(&0) + source.len());
            // SAFETY: the batch writes all of it, and it is dropped unread unless the batch succeeds.
            let bytes = view(&unsafe { DeviceBuffer::<u8>::uninit(context, source.len()) }?)?;
            batch.add(&source, bytes.clone().reshape(source.shape())?)?;
            tensor.shaped(bytes)
        };
        for tensor in in_order {
            let name = tensor.name();
            let added = add(tensor).map_err(|e| e.reporting(format_args!("load tensor `{name}`")));
            loaded.push((name.to_owned(), added?));
        }
        run(batch, &ends).map(|()| loaded.into_iter().collect())
    }
}
