//! The C entry points, and how each finds its simulator.
//!
//! A function pointer carries no data, and some of the driver's functions take no handle. So each
//! entry exists once for each of a fixed number of slots, and a simulator takes a slot.

use std::{
    ffi::*,
    ptr,
    sync::{Arc, Mutex, PoisonError, Weak},
    thread,
    time::{Duration, Instant},
};

use cuda_sys::*;

use crate::{
    api::{self, FromArg},
    call::{self, Call, Needs},
    objects::Outcome,
    state::Shared,
};

const PATIENCE: Duration = Duration::from_secs(30);

static SLOTS: [Mutex<Weak<Shared>>; LOOKUPS.len()] = [const { Mutex::new(Weak::new()) }; 64];

macro_rules! lookups {
    ($($slot:literal)*) => { [$(lookup::<$slot>),*] };
}

const LOOKUPS: [fn(&str) -> *mut c_void; 64] = lookups!(
    0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18 19 20 21 22 23 24 25 26 27 28 29 30 31
    32 33 34 35 36 37 38 39 40 41 42 43 44 45 46 47 48 49 50 51 52 53 54 55 56 57 58 59 60 61 62 63
);

pub(crate) fn driver(shared: &Arc<Shared>) -> Result<Driver, Error> {
    let start = Instant::now();
    let take = |slot: &Mutex<Weak<Shared>>| {
        let mut slot = slot.lock().unwrap_or_else(PoisonError::into_inner);
        (slot.strong_count() == 0).then(|| *slot = Arc::downgrade(shared)).is_some()
    };
    let slot = loop {
        match SLOTS.iter().position(take) {
            Some(slot) => break slot,
            None if start.elapsed() < PATIENCE => thread::sleep(Duration::from_millis(1)),
            None => return Err(Error::NoDriver(format!("{} simulators are in use", SLOTS.len()))),
        }
    };
    let shared = shared.clone();
    let lookup = move |name: &CStr, version: Version| {
        if version > shared.options.version && name != c"cuDriverGetVersion" {
            return ptr::null_mut();
        }
        LOOKUPS[slot](&format!("PFN_{}_v{}", name.to_string_lossy(), version.as_raw()))
    };
    // SAFETY: each entry is checked against the typedef that it is found by, and the look-up holds
    // the simulator and so its slot.
    unsafe { Driver::from_lookup(lookup) }
}

fn enter(
    slot: usize,
    function: &'static str,
    needs: Needs,
    body: &mut dyn FnMut(&mut Call<'_>) -> Outcome,
) -> CUresult {
    let shared = SLOTS[slot].lock().unwrap_or_else(PoisonError::into_inner).upgrade();
    shared.map_or(CUresult::CUDA_ERROR_DEINITIALIZED, |shared| {
        call::dispatch(&shared, function, needs, body)
    })
}

macro_rules! entries {
    ($($needs:ident { $($name:ident as $typedef:ident($($arg:ident: $type:ty),*);)* })*) => {
        /// The entry of a slot, by the name of its typedef.
        #[allow(clippy::too_many_arguments)]
        fn lookup<const SLOT: usize>(typedef: &str) -> *mut c_void {
            match typedef {
                $($(stringify!($typedef) => {
                    unsafe fn body(slot: usize, $($arg: $type),*) -> CUresult {
                        // SAFETY: the entry's caller vouches for the arguments.
                        enter(slot, stringify!($name), Needs::$needs, &mut |call| unsafe {
                            api::$name(call, $(FromArg::from_arg($arg)),*)
                        })
                    }
                    unsafe extern "C" fn entry<const SLOT: usize>($($arg: $type),*) -> CUresult {
                        // SAFETY: as above.
                        unsafe { body(SLOT, $($arg),*) }
                    }
                    const _: $typedef = Some(entry::<0>);
                    entry::<SLOT> as *mut c_void
                })*)*
                _ => ptr::null_mut(),
            }
        }
    };
}

// By what each function needs of the calling thread.
entries! {
    Nothing {
        cuDriverGetVersion as PFN_cuDriverGetVersion_v2020(a: *mut c_int);
        cuInit as PFN_cuInit_v2000(a: c_uint);
        cuDeviceGetCount as PFN_cuDeviceGetCount_v2000(a: *mut c_int);
        cuDeviceGet as PFN_cuDeviceGet_v2000(a: *mut CUdevice, b: c_int);
        cuDeviceGetName as PFN_cuDeviceGetName_v2000(a: *mut c_char, b: c_int, c: CUdevice);
        cuDeviceTotalMem as PFN_cuDeviceTotalMem_v3020(a: *mut usize, b: CUdevice);
        cuDeviceGetAttribute as PFN_cuDeviceGetAttribute_v2000(
            a: *mut c_int, b: CUdevice_attribute, c: CUdevice
        );
        cuDevicePrimaryCtxRetain as PFN_cuDevicePrimaryCtxRetain_v7000(
            a: *mut CUcontext, b: CUdevice
        );
        cuDevicePrimaryCtxRelease as PFN_cuDevicePrimaryCtxRelease_v11000(a: CUdevice);
        cuCtxGetCurrent as PFN_cuCtxGetCurrent_v4000(a: *mut CUcontext);
        cuCtxPushCurrent as PFN_cuCtxPushCurrent_v4000(a: CUcontext);
        cuCtxPopCurrent as PFN_cuCtxPopCurrent_v4000(a: *mut CUcontext);
        cuThreadExchangeStreamCaptureMode as PFN_cuThreadExchangeStreamCaptureMode_v10010(
            a: *mut CUstreamCaptureMode
        );
    }
    Context {
        cuStreamCreate as PFN_cuStreamCreate_v2000(a: *mut CUstream, b: c_uint);
        cuStreamWaitEvent as PFN_cuStreamWaitEvent_v3020(a: CUstream, b: CUevent, c: c_uint);
        cuStreamBeginCapture as PFN_cuStreamBeginCapture_v10010(
            a: CUstream, b: CUstreamCaptureMode
        );
        cuStreamEndCapture as PFN_cuStreamEndCapture_v10000(a: CUstream, b: *mut CUgraph);
        cuEventCreate as PFN_cuEventCreate_v2000(a: *mut CUevent, b: c_uint);
        cuEventRecord as PFN_cuEventRecord_v2000(a: CUevent, b: CUstream);
        cuLaunchHostFunc as PFN_cuLaunchHostFunc_v10000(a: CUstream, b: CUhostFn, c: *mut c_void);
        cuLaunchKernel as PFN_cuLaunchKernel_v4000(
            a: CUfunction, b: c_uint, c: c_uint, d: c_uint, e: c_uint, f: c_uint, g: c_uint,
            h: c_uint, i: CUstream, j: *mut *mut c_void, k: *mut *mut c_void
        );
        cuFuncGetParamInfo as PFN_cuFuncGetParamInfo_v12040(
            a: CUfunction, b: usize, c: *mut usize, d: *mut usize
        );
        cuFuncGetAttribute as PFN_cuFuncGetAttribute_v2020(
            a: *mut c_int, b: CUfunction_attribute, c: CUfunction
        );
        cuMemcpyAsync as PFN_cuMemcpyAsync_v4000(
            a: CUdeviceptr, b: CUdeviceptr, c: usize, d: CUstream
        );
        cuMemcpyHtoDAsync as PFN_cuMemcpyHtoDAsync_v3020(
            a: CUdeviceptr, b: *const c_void, c: usize, d: CUstream
        );
        cuMemsetD8Async as PFN_cuMemsetD8Async_v3020(
            a: CUdeviceptr, b: c_uchar, c: usize, d: CUstream
        );
        cuMemsetD16Async as PFN_cuMemsetD16Async_v3020(
            a: CUdeviceptr, b: c_ushort, c: usize, d: CUstream
        );
        cuMemsetD32Async as PFN_cuMemsetD32Async_v3020(
            a: CUdeviceptr, b: c_uint, c: usize, d: CUstream
        );
        cuGraphCreate as PFN_cuGraphCreate_v10000(a: *mut CUgraph, b: c_uint);
        cuGraphDestroy as PFN_cuGraphDestroy_v10000(a: CUgraph);
        cuGraphAddNode as PFN_cuGraphAddNode_v12030(
            a: *mut CUgraphNode, b: CUgraph, c: *const CUgraphNode, d: *const CUgraphEdgeData,
            e: usize, f: *mut CUgraphNodeParams
        );
        cuGraphNodeSetParams as PFN_cuGraphNodeSetParams_v12020(
            a: CUgraphNode, b: *mut CUgraphNodeParams
        );
        cuUserObjectCreate as PFN_cuUserObjectCreate_v11030(
            a: *mut CUuserObject, b: *mut c_void, c: CUhostFn, d: c_uint, e: c_uint
        );
        cuUserObjectRelease as PFN_cuUserObjectRelease_v11030(a: CUuserObject, b: c_uint);
        cuGraphRetainUserObject as PFN_cuGraphRetainUserObject_v11030(
            a: CUgraph, b: CUuserObject, c: c_uint, d: c_uint
        );
        cuGraphReleaseUserObject as PFN_cuGraphReleaseUserObject_v11030(
            a: CUgraph, b: CUuserObject, c: c_uint
        );
        cuGraphInstantiateWithParams as PFN_cuGraphInstantiateWithParams_v12000(
            a: *mut CUgraphExec, b: CUgraph, c: *mut CUDA_GRAPH_INSTANTIATE_PARAMS
        );
        cuGraphLaunch as PFN_cuGraphLaunch_v10000(a: CUgraphExec, b: CUstream);
        cuGraphExecNodeSetParams as PFN_cuGraphExecNodeSetParams_v12020(
            a: CUgraphExec, b: CUgraphNode, c: *mut CUgraphNodeParams
        );
        cuGraphExecUpdate as PFN_cuGraphExecUpdate_v12000(
            a: CUgraphExec, b: CUgraph, c: *mut CUgraphExecUpdateResultInfo
        );
    }
    NoCapture {
        cuStreamDestroy as PFN_cuStreamDestroy_v4000(a: CUstream);
        cuStreamSynchronize as PFN_cuStreamSynchronize_v2000(a: CUstream);
        cuEventDestroy as PFN_cuEventDestroy_v4000(a: CUevent);
        cuEventQuery as PFN_cuEventQuery_v2000(a: CUevent);
        cuEventSynchronize as PFN_cuEventSynchronize_v2000(a: CUevent);
        cuEventElapsedTime as PFN_cuEventElapsedTime_v2000(a: *mut f32, b: CUevent, c: CUevent);
        cuModuleLoadDataEx as PFN_cuModuleLoadDataEx_v2010(
            a: *mut CUmodule, b: *const c_void, c: c_uint, d: *mut CUjit_option, e: *mut *mut c_void
        );
        cuModuleUnload as PFN_cuModuleUnload_v2000(a: CUmodule);
        cuModuleGetFunction as PFN_cuModuleGetFunction_v2000(
            a: *mut CUfunction, b: CUmodule, c: *const c_char
        );
        cuMemPoolCreate as PFN_cuMemPoolCreate_v11020(
            a: *mut CUmemoryPool, b: *const CUmemPoolProps
        );
        cuMemPoolSetAttribute as PFN_cuMemPoolSetAttribute_v11020(
            a: CUmemoryPool, b: CUmemPool_attribute, c: *mut c_void
        );
        cuMemPoolTrimTo as PFN_cuMemPoolTrimTo_v11020(a: CUmemoryPool, b: usize);
        cuMemPoolDestroy as PFN_cuMemPoolDestroy_v11020(a: CUmemoryPool);
        cuMemAllocFromPoolAsync as PFN_cuMemAllocFromPoolAsync_v11020(
            a: *mut CUdeviceptr, b: usize, c: CUmemoryPool, d: CUstream
        );
        cuMemFreeAsync as PFN_cuMemFreeAsync_v11020(a: CUdeviceptr, b: CUstream);
        cuMemHostAlloc as PFN_cuMemHostAlloc_v2020(a: *mut *mut c_void, b: usize, c: c_uint);
        cuMemFreeHost as PFN_cuMemFreeHost_v2000(a: *mut c_void);
        cuMemcpyDtoH as PFN_cuMemcpyDtoH_v3020(a: *mut c_void, b: CUdeviceptr, c: usize);
        cuGraphExecDestroy as PFN_cuGraphExecDestroy_v10000(a: CUgraphExec);
    }
}
