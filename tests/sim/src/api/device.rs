//! Devices, their contexts, and each thread's state.

use std::{
    ffi::{c_char, c_int, c_uint},
    ptr,
};

use cuda_sys::*;

use super::Out;
use crate::{
    call::Call,
    id::Id,
    objects::{Failure, INVALID_VALUE, Outcome},
    state::{Device, State},
};

pub(super) fn index(call: &mut Call<'_>, device: CUdevice) -> Outcome<usize> {
    let index =
        usize::try_from(device).ok().filter(|&index| index < call.shared.options.devices.into());
    index.ok_or(Failure::Code(CUresult::CUDA_ERROR_INVALID_DEVICE))
}

pub(crate) fn cuDriverGetVersion(call: &mut Call<'_>, out: Out<c_int>) -> Outcome {
    out.set(call.shared.options.version.as_raw())
}

pub(crate) fn cuInit(call: &mut Call<'_>, _flags: c_uint) -> Outcome {
    index(call, 0).map(drop).map_err(|_| Failure::Code(CUresult::CUDA_ERROR_NO_DEVICE))
}

pub(crate) fn cuDeviceGetCount(call: &mut Call<'_>, out: Out<c_int>) -> Outcome {
    out.set(call.shared.options.devices.into())
}

pub(crate) fn cuDeviceGet(call: &mut Call<'_>, out: Out<CUdevice>, ordinal: c_int) -> Outcome {
    index(call, ordinal)?;
    out.set(ordinal)
}

pub(crate) unsafe fn cuDeviceGetName(
    call: &mut Call<'_>,
    name: *mut c_char,
    len: c_int,
    device: CUdevice,
) -> Outcome {
    index(call, device)?;
    let text = c"simulated GPU";
    let count = usize::try_from(len - 1).map_err(|_| INVALID_VALUE)?.min(text.count_bytes());
    // SAFETY: the buffer has `len` bytes, which is more than `count`.
    unsafe {
        name.copy_from(text.as_ptr(), count);
        name.add(count).write(0);
    }
    Ok(())
}

pub(crate) fn cuDeviceTotalMem(call: &mut Call<'_>, out: Out<usize>, device: CUdevice) -> Outcome {
    index(call, device)?;
    out.set(call.shared.options.device_memory)
}

pub(crate) fn cuDeviceGetAttribute(
    call: &mut Call<'_>,
    out: Out<c_int>,
    attribute: CUdevice_attribute,
    device: CUdevice,
) -> Outcome {
    index(call, device)?;
    out.set(match attribute {
        CUdevice_attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR => {
            call.shared.options.compute_capability.0.into()
        }
        CUdevice_attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR => {
            call.shared.options.compute_capability.1.into()
        }
        CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT => {
            crate::MULTIPROCESSORS.cast_signed()
        }
        CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN => {
            crate::MAX_SHARED_BYTES.cast_signed()
        }
        CUdevice_attribute::CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS => {
            call.shared.options.concurrent_managed_access.into()
        }
        CUdevice_attribute::CU_DEVICE_ATTRIBUTE_HOST_NUMA_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED
            if call.shared.options.version < Version::new(12, 9) =>
        {
            return Err(INVALID_VALUE);
        }
        CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED
        | CUdevice_attribute::CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED
        | CUdevice_attribute::CU_DEVICE_ATTRIBUTE_HOST_NUMA_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED => {
            call.shared.options.memory_pools.into()
        }
        CUdevice_attribute::CU_DEVICE_ATTRIBUTE_HOST_NUMA_ID => 0,
        _ => return Err(Failure::Misuse(format!("attribute {} is not simulated", attribute.0))),
    })
}

pub(crate) fn cuDevicePrimaryCtxRetain(
    call: &mut Call<'_>,
    out: Out<CUcontext>,
    device: CUdevice,
) -> Outcome {
    let index = index(call, device)?;
    let device = &mut call.state().devices[index];
    out.set(device.context.handle())?;
    device.retains += 1;
    Ok(())
}

pub(crate) fn cuDevicePrimaryCtxRelease(call: &mut Call<'_>, device: CUdevice) -> Outcome {
    let index = index(call, device)?;
    release(call.state(), index)
}

fn release(state: &mut State, index: usize) -> Outcome {
    let retains = &mut state.devices[index].retains;
    *retains = retains.checked_sub(1).ok_or(Failure::Misuse("it is not retained".into()))?;
    // After a fault nothing can be destroyed.
    if *retains == 0
        && state.devices[index].fault.is_none()
        && let Some((kind, _)) = state.children().find(|&(_, owner)| owner == index)
    {
        return Err(Failure::Misuse(format!("the context dies before its {kind}")));
    }
    Ok(())
}

pub(crate) fn cuDevicePrimaryCtxGetState(
    call: &mut Call<'_>,
    device: CUdevice,
    flags: Out<c_uint>,
    is_active: Out<c_int>,
) -> Outcome {
    let index = index(call, device)?;
    flags.set(0).and(is_active.set((call.state().devices[index].retains > 0).into()))
}

pub(crate) fn cuCtxCreate(
    call: &mut Call<'_>,
    out: Out<CUcontext>,
    _affinities: *mut CUexecAffinityParam,
    _count: c_int,
    _flags: c_uint,
    device: CUdevice,
) -> Outcome {
    let (context, state) = (Device::new(index(call, device)?, 1), call.state());
    out.set(context.context.handle())?;
    let index = state.devices.len();
    state.devices.push(context);
    state.thread().contexts.push(index);
    Ok(())
}

pub(super) fn live(state: &State, context: CUcontext) -> Outcome<usize> {
    let index = state.devices.iter().position(|d| d.context == Id::from(context) && d.retains > 0);
    index.ok_or(Failure::Misuse("the context was released or never existed".into()))
}

pub(crate) fn cuCtxDestroy(call: &mut Call<'_>, context: CUcontext) -> Outcome {
    let index = live(call.state(), context)?;
    if index < call.shared.options.devices.into() {
        return Err(Failure::Code(CUresult::CUDA_ERROR_INVALID_CONTEXT));
    }
    release(call.state(), index)
}

pub(crate) fn cuCtxGetDevice(call: &mut Call<'_>, out: Out<CUdevice>) -> Outcome {
    let current = call.device;
    out.set(call.state().devices[current].ordinal as CUdevice)
}

pub(crate) fn cuCtxGetCurrent(call: &mut Call<'_>, out: Out<CUcontext>) -> Outcome {
    let state = call.state();
    let current = state.thread().contexts.last().copied();
    out.set(current.map_or(ptr::null_mut(), |index| state.devices[index].context.handle()))
}

pub(crate) fn cuCtxPushCurrent(call: &mut Call<'_>, context: CUcontext) -> Outcome {
    let state = call.state();
    let index = live(state, context)?;
    state.thread().contexts.push(index);
    Ok(())
}

pub(crate) fn cuCtxPopCurrent(call: &mut Call<'_>, out: Out<CUcontext>) -> Outcome {
    let state = call.state();
    let index = state.thread().contexts.pop();
    let index = index.ok_or(Failure::Code(CUresult::CUDA_ERROR_INVALID_CONTEXT))?;
    out.set(state.devices[index].context.handle())
}

pub(crate) fn cuThreadExchangeStreamCaptureMode(
    call: &mut Call<'_>,
    mode: Option<&mut CUstreamCaptureMode>,
) -> Outcome {
    let mode = mode.ok_or(INVALID_VALUE)?;
    let before = call.state().thread().capture_mode.replace(*mode);
    *mode = before.unwrap_or(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL);
    Ok(())
}
