//! An action as the parameters and attributes of a node.
//!
//! The driver wants every unused byte of them to be zero, padding included. So fields are set one
//! by one, in a union whose every member is valid when it is all zeros.
#![allow(unsafe_code)]

use std::{ffi::c_void, ptr};

use cuda_handles::{Context, Result, sys::*};
use smallvec::SmallVec;

use super::{
    action::{Action, ForeignHost},
    copy::{CopyAction, Pitched},
    kernel_action::{Attributes, KernelAction},
};
use crate::base::grid::{Dim3, Grid};

/// Runs `call` with the `extra` list of a launch, which points to the packed arguments.
#[inline]
pub(super) fn with_extra<T>(args: &[u8], call: impl FnOnce(*mut *mut c_void) -> T) -> T {
    let mut size = args.len();
    let mut extra = [
        CU_LAUNCH_PARAM_BUFFER_POINTER,
        args.as_ptr().cast_mut().cast(),
        CU_LAUNCH_PARAM_BUFFER_SIZE,
        (&raw mut size).cast(),
        CU_LAUNCH_PARAM_END,
    ];
    call(if args.is_empty() { ptr::null_mut() } else { extra.as_mut_ptr() })
}

/// What must be set to get from the `old` attributes to the `new`.
pub(crate) fn attribute_values(
    (old_cluster, old): (Dim3, Attributes),
    (cluster, new): (Dim3, Attributes),
) -> SmallVec<[CUlaunchAttribute; 3]> {
    let mut values = SmallVec::new();
    let mut set = |id, write: &dyn Fn(&mut CUlaunchAttributeValue)| {
        let mut attribute = CUlaunchAttribute { id, ..Default::default() };
        write(&mut attribute.value);
        values.push(attribute);
    };
    if cluster != old_cluster {
        set(CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, &|value| {
            (value.clusterDim.x, value.clusterDim.y) = (cluster.x, cluster.y);
            value.clusterDim.z = cluster.z;
        });
    }
    if new.is_cooperative != old.is_cooperative {
        set(CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_COOPERATIVE, &|value| {
            value.cooperative = new.is_cooperative.into();
        });
    }
    if new.priority != old.priority {
        set(CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PRIORITY, &|value| {
            value.priority = new.priority.as_raw();
        });
    }
    values
}

impl KernelAction {
    /// As [`Action::with_node_params`], for the calls that take only kernels. Those are faster.
    #[inline(always)]
    pub(crate) unsafe fn with_kernel_params<T>(
        &self,
        context: &Context,
        call: impl FnOnce(&CUDA_KERNEL_NODE_PARAMS) -> Result<T>,
    ) -> Result<T> {
        let stand_in = self.idle.map(|idle| self.idling(idle));
        let this = stand_in.as_deref().unwrap_or(self);
        let Grid { blocks, threads, shared_bytes, .. } = this.grid;
        let mut node = CUDA_KERNEL_NODE_PARAMS::default();
        (node.gridDimX, node.gridDimY, node.gridDimZ) = (blocks.x, blocks.y, blocks.z);
        (node.blockDimX, node.blockDimY, node.blockDimZ) = (threads.x, threads.y, threads.z);
        (node.func, node.sharedMemBytes) = (this.function.0, shared_bytes);
        if this.attributes.is_cooperative {
            // SAFETY: the caller's promise.
            return unsafe { this.with_unpacked(context, node, call) };
        }
        with_extra(&this.args, |extra| {
            node.extra = extra;
            call(&node)
        })
    }

    /// The driver takes no packed arguments for a cooperative node. The kernel must be alive and of
    /// `context`.
    #[cold]
    unsafe fn with_unpacked<T>(
        &self,
        context: &Context,
        mut node: CUDA_KERNEL_NODE_PARAMS,
        call: impl FnOnce(&CUDA_KERNEL_NODE_PARAMS) -> Result<T>,
    ) -> Result<T> {
        // SAFETY: the caller's promise.
        let params = unsafe { self.function.params(context, self.args.len()) }?;
        let pointers =
            params.iter().map(|param| self.args[param.offset..].as_ptr().cast_mut().cast());
        let mut pointers: Vec<*mut c_void> = pointers.collect();
        if !pointers.is_empty() {
            node.kernelParams = pointers.as_mut_ptr();
        }
        call(&node)
    }
}

impl CopyAction {
    pub(super) fn write(&self, copy: &mut CUDA_MEMCPY3D) {
        let [from, to] = self.operands.map(|operand| operand.fields());
        (copy.srcMemoryType, copy.srcHost, copy.srcDevice) = (from.0, from.1, from.2);
        (copy.dstMemoryType, copy.dstHost, copy.dstDevice) = to;
        let Pitched { rows, layers, steps: [from, to] } = self.layout();
        (copy.WidthInBytes, copy.Height, copy.Depth) = (self.bytes.max(1), rows, layers);
        [copy.srcXInBytes, copy.srcY, copy.srcZ] = from.origin;
        [copy.dstXInBytes, copy.dstY, copy.dstZ] = to.origin;
        (copy.srcPitch, copy.srcHeight) = (from.pitch, from.layer_rows);
        (copy.dstPitch, copy.dstHeight) = (to.pitch, to.layer_rows);
    }
}

impl Action {
    /// Whether [`with_node_params`](Self::with_node_params) gives all that a node of this needs.
    pub(crate) fn is_self_contained(&self) -> bool {
        match self {
            Self::Child | Self::Allocation { .. } | Self::Free { .. } | Self::Other(_) => false,
            Self::Conditional(..) | Self::Body => false,
            Self::Copy(copy) => !copy.has_array(),
            _ => true,
        }
    }

    /// Runs `call` with the parameters of a node that does this.
    ///
    /// # Safety
    /// What the action uses is alive and of `context`.
    pub(crate) unsafe fn with_node_params<T>(
        &self,
        context: &Context,
        call: impl FnOnce(&mut CUgraphNodeParams) -> Result<T>,
    ) -> Result<T> {
        let mut params = CUgraphNodeParams { type_: self.node_type(), ..Default::default() };
        let stand_in = self.stand_in();
        let Some(kernel) = self.as_kernel().or(stand_in.as_ref()) else {
            self.write(context, &mut params);
            return call(&mut params);
        };
        // SAFETY: the caller's promise, and the member is all zeros.
        unsafe {
            kernel.with_kernel_params(context, |k| {
                let node = &mut params.__bindgen_anon_1.kernel;
                (node.gridDimX, node.gridDimY, node.gridDimZ) =
                    (k.gridDimX, k.gridDimY, k.gridDimZ);
                (node.blockDimX, node.blockDimY, node.blockDimZ) =
                    (k.blockDimX, k.blockDimY, k.blockDimZ);
                (node.func, node.sharedMemBytes) = (k.func, k.sharedMemBytes);
                (node.kernelParams, node.extra) = (k.kernelParams, k.extra);
                call(&mut params)
            })
        }
    }

    /// `params` has its type, and is all zeros otherwise.
    fn write(&self, context: &Context, params: &mut CUgraphNodeParams) {
        let fields = &mut params.__bindgen_anon_1;
        match self {
            Self::Copy(copy) => {
                // SAFETY: it is all zeros.
                let node = unsafe { &mut fields.memcpy };
                node.copyCtx = context.as_raw();
                copy.write(&mut node.copyParams);
            }
            Self::Fill(fill) => {
                // SAFETY: it is all zeros.
                let node = unsafe { &mut fields.memset };
                (node.value, node.elementSize) =
                    (fill.pattern.bits as u32, fill.pattern.size as u32);
                (node.width, node.height, node.pitch) = (fill.width(), fill.rows, fill.pitch);
                (node.dst, node.ctx) = (fill.to.address, context.as_raw());
            }
            Self::Host(callback) => *params = callback.node_params(),
            Self::ForeignHost(ForeignHost(function, data)) => {
                (fields.host.fn_, fields.host.userData) = (*function, data.0);
            }
            Self::Record(event) => fields.eventRecord.event = event.0,
            Self::Wait(event) => fields.eventWait.event = event.0,
            Self::Allocation { bytes, .. } => {
                // SAFETY: it is all zeros.
                let node = unsafe { &mut fields.alloc };
                node.poolProps.allocType = CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED;
                node.poolProps.location.type_ = CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE;
                (node.poolProps.location.id, node.bytesize) = (context.device(), (*bytes).max(1));
            }
            Self::Free { address } => fields.free.dptr = *address,
            Self::Kernel(_) | Self::Empty | Self::Child | Self::Other(_) => {}
            Self::Conditional(..) | Self::Body => {}
        }
    }
}
