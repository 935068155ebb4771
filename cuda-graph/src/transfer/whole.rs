//! Whole buffers from slices and into `Vec`s.
#![allow(unsafe_code)]

use bytemuck::Pod;
use cuda_handles::{DeviceMemory, Error, ErrorKind, HostAccess, Result};

use super::{
    pipeline::{self, Lane},
    task::Task,
};
use crate::{
    device::context::Context,
    memory::{
        buffer::{Allocate, Buffer, DeviceBuffer},
        view::{IntoView, Pair},
    },
    strided::{
        host,
        plan::{DESTINATION, SOURCE},
    },
};

/// From this size on, the ring's threads are faster than the one that the driver stages with.
const LARGE_BYTES: usize = 1 << 20;

impl<T: Pod, M: Allocate> Buffer<T, M> {
    /// A new buffer with a copy of `elements`. It is ready for any stream.
    ///
    /// From 1 MiB on, the threads of the [staging ring](crate::transfer#the-staging-ring) share the copy,
    /// unless this thread may not wait or no pinned memory is left.
    pub fn from_slice(context: &Context, elements: &[T]) -> Result<Self> {
        let by_driver = || {
            Self::allocate(context, elements.len(), |_| {
                M::from_bytes(context.handle(), bytemuck::cast_slice(elements))
            })
        };
        // A thread that may not wait for queued work may not wait for the ring either.
        if size_of_val(elements) < LARGE_BYTES || HostAccess::expect_allowed().is_err() {
            return by_driver();
        }
        // SAFETY: the buffer is returned only if the copy below has written all of it.
        let uninit = |bytes| unsafe { M::uninit(context.handle(), bytes) };
        let buffer = Self::allocate(context, elements.len(), uninit)?;
        let from = bytemuck::cast_slice::<T, u8>(elements).into_view()?.end;
        let mut to = buffer.as_bytes().into_view()?.end;
        let host = buffer.memory().device().map(|_| SOURCE);
        if host.is_none() {
            to.store = to.store.as_host();
        }
        let (pair, lane) = (Pair::new([from, to], None)?, Lane { context, stream: None });
        // SAFETY: `elements` is borrowed until this returns. Nobody else has the new memory, so it needs no
        // reservation, and the lane has no work to follow.
        match unsafe { pipeline::run(&[Task::new(&pair, host, 1)], Some(lane)) } {
            // The driver needs no more pinned memory than it has.
            Err(error) if error.kind() == ErrorKind::OutOfMemory => {
                drop((pair, buffer));
                by_driver()
            }
            filled => filled.map(|()| buffer).map_err(|error| error.reporting("fill a new buffer")),
        }
    }
}

impl<T: Pod> DeviceBuffer<T> {
    /// Downloads the elements, once the queued work that writes them has finished, on whichever stream.
    /// [`Buffer`](Buffer#what-the-host-waits-for) says exactly what that waits for.
    ///
    /// From 1 MiB on, the threads of the [staging ring](crate::transfer#the-staging-ring) share the copy,
    /// unless no pinned memory is left.
    ///
    /// # Errors
    /// A device fault, or a failure of a host callback before that work that no wait has reported yet.
    /// A thread that is capturing is refused.
    pub fn to_vec(&self) -> Result<Vec<T>> {
        if self.bytes().len() < LARGE_BYTES {
            return self.download(DeviceMemory::copy_to);
        }
        let mut elements = self.zeroed_vec()?;
        let pair = Pair::of(&self.as_bytes(), bytemuck::cast_slice_mut::<T, u8>(&mut elements))?;
        let (task, lane) = (
            Task::new(&pair, Some(DESTINATION), 1),
            Lane { context: self.context(), stream: None },
        );
        // SAFETY: nothing else uses the new `Vec` meanwhile, and the lane has caught up.
        match lane.catch_up(&pair).and_then(|()| unsafe { pipeline::run(&[task], Some(lane)) }) {
            Err(error) if error.kind() == ErrorKind::OutOfMemory => {
                self.memory()
                    .copy_to(self.bytes().start, bytemuck::cast_slice_mut(&mut elements))?;
            }
            read => read.map_err(|error| error.reporting("read device memory"))?,
        }
        Ok(elements)
    }

    /// Downloads what the elements are now, and waits for no queued work. This is for watching a running
    /// kernel or loop, so an element of more than one word can be torn.
    pub fn peek(&self) -> Result<Vec<T>> {
        self.download(DeviceMemory::peek)
    }

    fn download(&self, copy: fn(&DeviceMemory, usize, &mut [u8]) -> Result<()>) -> Result<Vec<T>> {
        let mut elements = self.zeroed_vec()?;
        copy(self.memory(), self.bytes().start, bytemuck::cast_slice_mut(&mut elements))?;
        Ok(elements)
    }

    /// A large one is untouched, so the threads that fill it share the faults of its pages.
    fn zeroed_vec(&self) -> Result<Vec<T>> {
        let mut elements = bytemuck::try_zeroed_vec(self.len()).map_err(|()| {
            Error::new(ErrorKind::OutOfMemory, "the host has too little memory")
                .reporting(format_args!("download {} bytes", self.bytes().len()))
        })?;
        host::prefer_huge_pages(bytemuck::cast_slice_mut(&mut elements));
        Ok(elements)
    }
}
