//! Allocates a model's tensors on the device, and fills them.
//!
//! New memory takes up to a fifth as long to map as to fill. So the tensors go in parts that grow, and a helper begins to fill
//! each while the next is allocated. Their batches share the threads, which go from one to the next without a pause.
#![allow(unsafe_code)]

use std::{
    collections::BTreeMap,
    mem,
    sync::{
        Mutex, OnceLock,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use cuda_handles::{DeviceMemory, Error, HostAccess, Result};

use super::{Tensor, TensorFile};
use crate::{
    base::sync::lock,
    device::context::Context,
    memory::{
        buffer::DeviceBuffer,
        view::{DeviceView, view},
    },
    strided::{element::Dynamic, host},
    transfer::{Batch, Progress, progress::Watcher},
};

/// How many times as large each part is as all before it.
const GROWTH: usize = 3;

/// A smaller part would take longer to hand to a helper than to allocate.
const LEAST_PART_BYTES: usize = 32 << 20;

/// The most that a load fills before it knows that all the tensors have room.
const MOST_EARLY_BYTES: usize = 1 << 30;

/// How far a [load](TensorFile::load_with_progress) has got. What is done has arrived or is about to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct LoadProgress {
    /// The bytes so far. It grows from call to call, and is the total only in the last.
    pub bytes_done: usize,
    /// The bytes of all the tensors.
    pub bytes_total: usize,
    /// An estimate of the tensors so far: as many of the first ones as fit in `bytes_done`. It is the
    /// total only in the last call.
    pub tensors_done: usize,
    /// The number of tensors.
    pub tensors_total: usize,
}

impl TensorFile {
    /// Loads every tensor into new device memory of its own, and gives a view with its type and shape.
    /// All shards load as one pipeline. [`TensorFile`] has an example.
    ///
    /// To convert a tensor on its way, or to put it in memory that you have, such as part of a fused
    /// weight, add its [`view`](Tensor::view) to a [`Batch`] instead.
    ///
    /// # Packed and other types
    ///
    /// Every tensor loads, scalars and empty ones included. One whose type is no
    /// [`ElementType`](crate::transfer::ElementType), or which has more than
    /// [`MAX_RANK`](crate::transfer::MAX_RANK) axes, arrives as its bytes, of type `u8`.
    /// [`tensor`](Self::tensor) still gives its own type and shape.
    ///
    /// | In the file | On the device | Why |
    /// |---|---|---|
    /// | `F4` of `[128, 64]` | `u8` of `[128, 32]` | Rows that are whole bytes keep their axes, and the last axis counts bytes. |
    /// | `F8_E8M0` of `[128, 2]` | `u8` of `[128, 2]` | The same holds for elements of one byte or more. |
    /// | `F4` of `[2, 3]` | `u8` of `[3]` | Its rows share a byte. |
    /// | too many axes, or a type that is newer than this library | `u8` with one axis | No view has that rank, or the size of an element is not known. |
    ///
    /// # The page cache
    ///
    /// Up to 16 threads read a model in 16 stripes, which keeps the disk about as busy as direct I/O does.
    /// They read through the page cache, so the next load, or another process's, does not wait for the
    /// disk. On Linux, a load that skips more than a quarter of what it spans of a file turns off the
    /// system's reading ahead there.
    ///
    /// # Errors
    /// If the device has no room, or a file cannot be read or has changed. Then no memory stays in use.
    pub fn load(&self, context: &Context) -> Result<BTreeMap<String, DeviceView<Dynamic>>> {
        self.load_reporting(context, None)
    }

    /// As [`load`](Self::load), and calls `report` on this thread every few megabytes and at the end.
    ///
    /// ```
    #[doc = example_model!()]
    /// let weights = TensorFile::open(path)?.load_with_progress(&context, |progress| {
    ///     eprint!("\r{} of {} bytes", progress.bytes_done, progress.bytes_total);
    /// })?;
    /// # assert_eq!(weights.len(), 3);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn load_with_progress(
        &self,
        context: &Context,
        mut report: impl FnMut(LoadProgress),
    ) -> Result<BTreeMap<String, DeviceView<Dynamic>>> {
        self.load_reporting(context, Some(&mut report))
    }

    fn load_reporting(
        &self,
        context: &Context,
        mut report: Option<&mut dyn FnMut(LoadProgress)>,
    ) -> Result<BTreeMap<String, DeviceView<Dynamic>>> {
        // A helper would not notice that this thread may not wait.
        HostAccess::expect_allowed().map_err(|error| error.reporting("load a file's tensors"))?;
        // The system reads ahead only if neighbours are read one after another.
        let mut tensors = Vec::from_iter(&self.tensors);
        tensors.sort_by_cached_key(|tensor| tensor.position());
        let mut total = 0;
        let ends = Vec::from_iter(tensors.iter().map(|tensor| {
            total = tensor.bytes().len().saturating_add(total);
            total
        }));

        let (mut cuts, mut early) =
            (vec![tensors.len()], (total / (GROWTH + 1)).min(MOST_EARLY_BYTES));
        while early >= LEAST_PART_BYTES {
            cuts.insert(0, ends.partition_point(|&end| end <= early));
            early /= GROWTH + 1;
        }
        let (is_watched, done) = (report.is_some(), AtomicUsize::new(0));
        let mut watcher = Watcher::new(total, |Progress { done, total }| {
            let Some(report) = &mut report else { return };
            report(LoadProgress {
                bytes_done: done,
                bytes_total: total,
                tensors_done: ends.partition_point(|&end| end <= done),
                tensors_total: ends.len(),
            });
        });
        let (load, mut loaded) = (
            Load { context, tensors: &tensors, is_watched, done, failure: OnceLock::new() },
            Vec::new(),
        );
        load.parts(&cuts, &mut loaded, &mut |done| watcher.advance(done))?;
        watcher.finish();
        Ok(tensors.iter().map(|tensor| tensor.name().to_owned()).zip(loaded).collect())
    }
}

struct Load<'a> {
    context: &'a Context,
    tensors: &'a [&'a Tensor],
    is_watched: bool,
    /// The bytes of all parts that are under way.
    done: AtomicUsize,
    /// The first of any part, which stops them all.
    failure: OnceLock<Error>,
}

impl Load<'_> {
    /// Adds the tensors that follow those that are `loaded`, in parts that end at `cuts`. If this fails, some that it
    /// has added are not filled. Only this thread calls `report`.
    fn parts(
        &self,
        cuts: &[usize],
        loaded: &mut Vec<DeviceView<Dynamic>>,
        report: &mut dyn FnMut(usize),
    ) -> Result<()> {
        let Some((&end, later)) = cuts.split_first() else { return Ok(()) };
        let batch = Mutex::new(Some(self.allocate(&self.tensors[loaded.len()..end], loaded)?));
        let fill = |report: &mut dyn FnMut(usize)| {
            let batch = lock(&batch).take();
            if let Some(Err(error)) = batch.map(|batch| self.fill(batch, report)) {
                self.failure.get_or_init(|| error);
            }
        };
        let threads = if later.is_empty() { 1 } else { 2 };
        let rest = || {
            let loaded = self.parts(later, loaded, report);
            loaded.inspect_err(|error| _ = self.failure.get_or_init(|| error.clone()))
        };
        host::share(threads, &|| fill(&mut |_| {}), rest)?;
        // No helper may have come.
        fill(report);
        let blame = |error: &Error| Err(error.clone().reporting("load a file's tensors"));
        self.failure.get().map_or(Ok(()), blame)
    }

    /// Adds new memory for `tensors` to those that are `loaded`. Returns the copies that fill it.
    fn allocate<'a>(
        &self,
        tensors: &[&'a Tensor],
        loaded: &mut Vec<DeviceView<Dynamic>>,
    ) -> Result<Batch<'a>> {
        let blame = |(index, error): (usize, Error)| {
            error.reporting(format_args!("load tensor `{}`", tensors[index].name()))
        };
        let lens = Vec::from_iter(tensors.iter().map(|tensor| tensor.bytes().len()));
        // SAFETY: the batch writes all of it, and it is dropped unread unless the load succeeds.
        let all =
            unsafe { DeviceMemory::uninit_each(self.context.handle(), &lens) }.map_err(blame)?;
        let mut batch = Batch::new();
        for (index, (tensor, memory)) in tensors.iter().zip(all).enumerate() {
            let add = || {
                let source = tensor.bytes();
                let bytes = view(&DeviceBuffer::<u8>::of(memory, 0..lens[index], self.context))?;
                batch.add(&source, bytes.clone().reshape(source.shape())?)?;
                tensor.shaped(bytes)
            };
            loaded.push(add().map_err(|error| blame((index, error)))?);
        }
        Ok(batch)
    }

    fn fill(&self, batch: Batch<'_>, report: &mut dyn FnMut(usize)) -> Result<()> {
        let (total, mut counted) = (batch.total(), 0);
        let mut count = |done: usize| {
            let more = done - mem::replace(&mut counted, done);
            report(self.done.fetch_add(more, Relaxed) + more);
        };
        batch.run_reporting(None, &self.failure, self.is_watched.then_some(&mut count as _))?;
        count(total);
        Ok(())
    }
}
