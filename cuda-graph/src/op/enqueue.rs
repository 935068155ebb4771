//! An action as a call on a stream.
#![allow(unsafe_code)]

use std::ptr;

use cuda_handles::sys::{self, *};

use super::{
    action::Action,
    kernel_action::KernelAction,
    node_params::{attribute_values, with_extra},
    pattern::FillAction,
};
use crate::base::grid::Grid;

type Enqueued = Result<(), sys::Error>;

// Each function here has the contract of `Action::enqueue`.

impl KernelAction {
    #[inline(always)]
    unsafe fn enqueue(&self, driver: &Driver, stream: CUstream) -> Enqueued {
        if self.idle.is_some() {
            return Ok(());
        }
        let Grid { blocks: b, threads: t, shared_bytes, cluster } = self.grid;
        let (function, unpacked) = (self.function.0, ptr::null_mut());
        // SAFETY: the caller's promise, and whoever made the launch vouched for it.
        with_extra(&self.args, |extra| unsafe {
            if (cluster, self.attributes) != Action::NO_ATTRIBUTES {
                return self.enqueue_with_attributes(driver, stream, extra);
            }
            driver.cuLaunchKernel(
                function,
                b.x,
                b.y,
                b.z,
                t.x,
                t.y,
                t.z,
                shared_bytes,
                stream,
                unpacked,
                extra,
            )
        })
    }

    #[inline(never)]
    unsafe fn enqueue_with_attributes(
        &self,
        driver: &Driver,
        stream: CUstream,
        extra: *mut *mut std::ffi::c_void,
    ) -> Enqueued {
        let Grid { blocks, threads, shared_bytes, cluster } = self.grid;
        let mut attributes = attribute_values(Action::NO_ATTRIBUTES, (cluster, self.attributes));
        let config = CUlaunchConfig {
            gridDimX: blocks.x,
            gridDimY: blocks.y,
            gridDimZ: blocks.z,
            blockDimX: threads.x,
            blockDimY: threads.y,
            blockDimZ: threads.z,
            sharedMemBytes: shared_bytes,
            hStream: stream,
            attrs: attributes.as_mut_ptr(),
            numAttrs: attributes.len() as u32,
        };
        // SAFETY: as in `enqueue`, and the list has this many attributes.
        unsafe { driver.cuLaunchKernelEx(&config, self.function.0, ptr::null_mut(), extra) }
    }
}

impl FillAction {
    unsafe fn enqueue(&self, driver: &Driver, stream: CUstream) -> Enqueued {
        let (to, bits, width) = (self.to.address, self.pattern.bits, self.width());
        let Self { rows, pitch, .. } = *self;
        // SAFETY: the caller's promise, and the rows were checked when the fill was made.
        unsafe {
            match (self.pattern.size, rows) {
                (1, 1) => driver.cuMemsetD8Async(to, bits as u8, width, stream),
                (2, 1) => driver.cuMemsetD16Async(to, bits as u16, width, stream),
                (_, 1) => driver.cuMemsetD32Async(to, bits as u32, width, stream),
                (1, _) => driver.cuMemsetD2D8Async(to, pitch, bits as u8, width, rows, stream),
                (2, _) => driver.cuMemsetD2D16Async(to, pitch, bits as u16, width, rows, stream),
                (_, _) => driver.cuMemsetD2D32Async(to, pitch, bits as u32, width, rows, stream),
            }
        }
    }
}

impl Action {
    /// # Safety
    /// This is the action of an [`Operation`](crate::Operation) whose context is current, `stream`
    /// is a live stream of that, and the operation's owners and effects are submitted with this.
    #[inline]
    pub(crate) unsafe fn enqueue(&self, driver: &Driver, stream: CUstream) -> Enqueued {
        // SAFETY: the caller's promise.
        unsafe {
            match self {
                Self::Kernel(kernel) => kernel.enqueue(driver, stream),
                _ => self.enqueue_other(driver, stream),
            }
        }
    }

    #[inline(never)]
    unsafe fn enqueue_other(&self, driver: &Driver, stream: CUstream) -> Enqueued {
        // SAFETY: the caller keeps the operands alive, and their bounds were checked when the
        // operation was made.
        unsafe {
            if let Some(kernel) = self.stand_in() {
                return kernel.enqueue(driver, stream);
            }
            match self {
                Self::Copy(copy) if copy.pitched.is_some() => {
                    let mut params = CUDA_MEMCPY3D::default();
                    copy.write(&mut params);
                    driver.cuMemcpy3DAsync(&params, stream)
                }
                Self::Copy(copy) => {
                    let [from, to] = copy.operands;
                    driver.cuMemcpyAsync(to.address, from.address, copy.bytes.max(1), stream)
                }
                Self::Fill(fill) => fill.enqueue(driver, stream),
                Self::Host(callback) => {
                    let params = callback.params();
                    driver.cuLaunchHostFunc(stream, params.fn_, params.userData)
                }
                // A stream sees to events itself, and the rest do nothing or are only ever nodes.
                _ => Ok(()),
            }
        }
    }
}
