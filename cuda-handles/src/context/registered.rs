//! A `Vec` that is pinned where it lies.
#![allow(unsafe_code)]

use std::{any::Any, ffi::c_void, mem};

use bytemuck::Pod;
use cuda_sys::{CU_MEMHOSTREGISTER_DEVICEMAP, CU_MEMHOSTREGISTER_PORTABLE, Driver};
use scopeguard::{ScopeGuard, guard};

use crate::{
    base::error::{Error, ErrorKind, Result},
    ownership::handle::Raw,
};

/// Its methods need the context to be current. If it is dropped, the `Vec` is leaked, because the
/// driver still has its pages.
pub(crate) struct Registered {
    pub(crate) start: Raw<c_void>,
    /// The bytes that the `Vec` has allocated.
    pub(crate) capacity: usize,
    vec: mem::ManuallyDrop<Box<dyn Any + Send + Sync>>,
}

impl Registered {
    /// Takes the contents of `vec`, unless it fails.
    pub(crate) fn new<T: Pod + Send + Sync>(driver: &Driver, vec: &mut Vec<T>) -> Result<Self> {
        if size_of::<T>() == 0 {
            return Err(Error::new(ErrorKind::InvalidArgument, "the type has no size"));
        }
        // The driver takes no empty range.
        vec.reserve(usize::from(vec.is_empty()));
        let (start, len) = (vec.as_mut_ptr().cast(), vec.len().max(1) * size_of::<T>());
        let (flags, mut address) = (CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP, 0);
        // SAFETY: the bytes are the vector's, which is not freed or grown while they are registered.
        let registered = unsafe {
            driver.cuMemHostRegister(start, len, flags)?;
            let registered = guard((), |()| drop(driver.cuMemHostUnregister(start)));
            driver.cuMemHostGetDevicePointer(&mut address, start, 0)?;
            registered
        };
        if address != start.addr() as u64 {
            let cause = "this device would see the memory at another address than the host does";
            return Err(Error::new(ErrorKind::Unsupported, cause).advising("copy it instead"));
        }
        ScopeGuard::into_inner(registered);
        let capacity = vec.capacity() * size_of::<T>();
        Ok(Self {
            start: Raw(start),
            capacity,
            vec: mem::ManuallyDrop::new(Box::new(mem::take(vec))),
        })
    }

    pub(crate) fn is_of<T: 'static>(&self) -> bool {
        self.vec.is::<Vec<T>>()
    }

    /// Waits for the device.
    ///
    /// # Safety
    /// No queued work uses the memory.
    pub(crate) unsafe fn release(
        self,
        driver: &Driver,
    ) -> Result<Box<dyn Any + Send + Sync>, (Self, cuda_sys::Error)> {
        // SAFETY: the caller's promise.
        match unsafe { driver.cuMemHostUnregister(self.start.0) } {
            Ok(()) => Ok(mem::ManuallyDrop::into_inner(self.vec)),
            Err(error) => Err((self, error)),
        }
    }
}
