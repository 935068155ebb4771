//! The functions that are simulated.

use std::{ffi::*, ptr};

use cuda_sys::*;

use super::enter;
use crate::{
    api::{self, FromArg},
    call::Needs,
};

macro_rules! entries {
    ($($needs:ident { $($name:ident as $typedef:ident($($arg:ident: $type:ty),*);)* })*) => {
        /// The entry of a slot, by the name of its typedef.
        #[allow(clippy::too_many_arguments)]
        pub(super) fn lookup<const SLOT: usize>(typedef: &str) -> *mut c_void {
            match typedef {
                $($(stringify!($typedef) => {
                    unsafe fn body(slot: usize, $($arg: $type),*) -> CUresult {
                        // SAFETY: the entry's caller vouches for the arguments.
                        enter(slot, stringify!($name), Needs::$needs, &mut |call| unsafe {
                            $(let $arg = call.resolve($arg);)*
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
        cuDevicePrimaryCtxGetState as PFN_cuDevicePrimaryCtxGetState_v7000(
            a: CUdevice, b: *mut c_uint, c: *mut c_int
        );
        cuCtxCreate as PFN_cuCtxCreate_v11040(
            a: *mut CUcontext, b: *mut CUexecAffinityParam, c: c_int, d: c_uint, e: CUdevice
        );
        cuCtxDestroy as PFN_cuCtxDestroy_v4000(a: CUcontext);
        cuCtxGetCurrent as PFN_cuCtxGetCurrent_v4000(a: *mut CUcontext);
        cuCtxPushCurrent as PFN_cuCtxPushCurrent_v4000(a: CUcontext);
        cuCtxPopCurrent as PFN_cuCtxPopCurrent_v4000(a: *mut CUcontext);
        cuThreadExchangeStreamCaptureMode as PFN_cuThreadExchangeStreamCaptureMode_v10010(
            a: *mut CUstreamCaptureMode
        );
    }
    Context {
        cuStreamCreate as PFN_cuStreamCreate_v2000(a: *mut CUstream, b: c_uint);
        cuStreamCreateWithPriority as PFN_cuStreamCreateWithPriority_v5050(
            a: *mut CUstream, b: c_uint, c: c_int
        );
        cuStreamGetPriority as PFN_cuStreamGetPriority_v5050(a: CUstream, b: *mut c_int);
        cuStreamWriteValue32 as PFN_cuStreamWriteValue32_v11070(
            a: CUstream, b: CUdeviceptr, c: cuuint32_t, d: c_uint
        );
        cuStreamWaitValue32 as PFN_cuStreamWaitValue32_v11070(
            a: CUstream, b: CUdeviceptr, c: cuuint32_t, d: c_uint
        );
        cuDeviceCanAccessPeer as PFN_cuDeviceCanAccessPeer_v4000(
            a: *mut c_int, b: CUdevice, c: CUdevice
        );
        cuCtxEnablePeerAccess as PFN_cuCtxEnablePeerAccess_v4000(a: CUcontext, b: c_uint);
        cuMemPoolGetAccess as PFN_cuMemPoolGetAccess_v11020(
            a: *mut CUmemAccess_flags, b: CUmemoryPool, c: *mut CUmemLocation
        );
        cuMemPoolSetAccess as PFN_cuMemPoolSetAccess_v11020(
            a: CUmemoryPool, b: *const CUmemAccessDesc, c: usize
        );
        cuMemcpyPeerAsync as PFN_cuMemcpyPeerAsync_v4000(
            a: CUdeviceptr, b: CUcontext, c: CUdeviceptr, d: CUcontext, e: usize, f: CUstream
        );
        cuMemGetInfo as PFN_cuMemGetInfo_v3020(a: *mut usize, b: *mut usize);
        cuMemPoolGetAttribute as PFN_cuMemPoolGetAttribute_v11020(
            a: CUmemoryPool, b: CUmemPool_attribute, c: *mut c_void
        );
        cuCtxGetDevice as PFN_cuCtxGetDevice_v2000(a: *mut CUdevice);
        cuStreamGetCtx as PFN_cuStreamGetCtx_v9020(a: CUstream, b: *mut CUcontext);
        cuFuncGetModule as PFN_cuFuncGetModule_v11000(a: *mut CUmodule, b: CUfunction);
        cuStreamWaitEvent as PFN_cuStreamWaitEvent_v3020(a: CUstream, b: CUevent, c: c_uint);
        cuStreamBeginCapture as PFN_cuStreamBeginCapture_v10010(
            a: CUstream, b: CUstreamCaptureMode
        );
        cuStreamBeginCaptureToGraph as PFN_cuStreamBeginCaptureToGraph_v12030(
            a: CUstream, b: CUgraph, c: *const CUgraphNode, d: *const CUgraphEdgeData, e: usize,
            f: CUstreamCaptureMode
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
        cuGraphConditionalHandleCreate as PFN_cuGraphConditionalHandleCreate_v12030(
            a: *mut CUgraphConditionalHandle, b: CUgraph, c: CUcontext, d: c_uint, e: c_uint
        );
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
        cuGraphLaunch as PFN_cuGraphLaunch_v10000(a: CUgraphExec, b: CUstream);
        cuGraphExecNodeSetParams as PFN_cuGraphExecNodeSetParams_v12020(
            a: CUgraphExec, b: CUgraphNode, c: *mut CUgraphNodeParams
        );
        cuGraphExecUpdate as PFN_cuGraphExecUpdate_v12000(
            a: CUgraphExec, b: CUgraph, c: *mut CUgraphExecUpdateResultInfo
        );
        cuStreamIsCapturing as PFN_cuStreamIsCapturing_v10000(
            a: CUstream, b: *mut CUstreamCaptureStatus
        );
        cuStreamGetCaptureInfo as PFN_cuStreamGetCaptureInfo_v12030(
            a: CUstream, b: *mut CUstreamCaptureStatus, c: *mut cuuint64_t, d: *mut CUgraph,
            e: *mut *const CUgraphNode, f: *mut *const CUgraphEdgeData, g: *mut usize
        );
        cuStreamUpdateCaptureDependencies as PFN_cuStreamUpdateCaptureDependencies_v12030(
            a: CUstream, b: *mut CUgraphNode, c: *const CUgraphEdgeData, d: usize, e: c_uint
        );
        cuLaunchKernelEx as PFN_cuLaunchKernelEx_v11060(
            a: *const CUlaunchConfig, b: CUfunction, c: *mut *mut c_void, d: *mut *mut c_void
        );
        cuFuncSetAttribute as PFN_cuFuncSetAttribute_v9000(
            a: CUfunction, b: CUfunction_attribute, c: c_int
        );
        cuTensorMapEncodeTiled as PFN_cuTensorMapEncodeTiled_v12000(
            a: *mut CUtensorMap, b: CUtensorMapDataType, c: u32, d: *mut c_void, e: *const u64,
            f: *const u64, g: *const u32, h: *const u32, i: CUtensorMapInterleave,
            j: CUtensorMapSwizzle, k: CUtensorMapL2promotion, l: CUtensorMapFloatOOBfill
        );
        cuFuncGetName as PFN_cuFuncGetName_v12030(a: *mut *const c_char, b: CUfunction);
        cuMemcpyDtoDAsync as PFN_cuMemcpyDtoDAsync_v3020(
            a: CUdeviceptr, b: CUdeviceptr, c: usize, d: CUstream
        );
        cuMemcpy3DAsync as PFN_cuMemcpy3DAsync_v3020(a: *const CUDA_MEMCPY3D, b: CUstream);
        cuMemsetD2D8Async as PFN_cuMemsetD2D8Async_v3020(
            a: CUdeviceptr, b: usize, c: c_uchar, d: usize, e: usize, f: CUstream
        );
        cuMemsetD2D16Async as PFN_cuMemsetD2D16Async_v3020(
            a: CUdeviceptr, b: usize, c: c_ushort, d: usize, e: usize, f: CUstream
        );
        cuMemsetD2D32Async as PFN_cuMemsetD2D32Async_v3020(
            a: CUdeviceptr, b: usize, c: c_uint, d: usize, e: usize, f: CUstream
        );
        cuMemAllocAsync as PFN_cuMemAllocAsync_v11020(a: *mut CUdeviceptr, b: usize, c: CUstream);
        cuMemFreeAsync as PFN_cuMemFreeAsync_v11020(a: CUdeviceptr, b: CUstream);
        cuPointerGetAttributes as PFN_cuPointerGetAttributes_v7000(
            a: c_uint, b: *mut CUpointer_attribute, c: *mut *mut c_void, d: CUdeviceptr
        );
        cuDeviceGetGraphMemAttribute as PFN_cuDeviceGetGraphMemAttribute_v11040(
            a: CUdevice, b: CUgraphMem_attribute, c: *mut c_void
        );
        cuGraphAddKernelNode as PFN_cuGraphAddKernelNode_v12000(
            a: *mut CUgraphNode, b: CUgraph, c: *const CUgraphNode, d: usize,
            e: *const CUDA_KERNEL_NODE_PARAMS
        );
        cuGraphExecKernelNodeSetParams as PFN_cuGraphExecKernelNodeSetParams_v12000(
            a: CUgraphExec, b: CUgraphNode, c: *const CUDA_KERNEL_NODE_PARAMS
        );
        cuGraphClone as PFN_cuGraphClone_v10000(a: *mut CUgraph, b: CUgraph);
        cuGraphNodeFindInClone as PFN_cuGraphNodeFindInClone_v10000(
            a: *mut CUgraphNode, b: CUgraphNode, c: CUgraph
        );
        cuGraphDestroyNode as PFN_cuGraphDestroyNode_v10000(a: CUgraphNode);
        cuGraphAddDependencies as PFN_cuGraphAddDependencies_v12030(
            a: CUgraph, b: *const CUgraphNode, c: *const CUgraphNode, d: *const CUgraphEdgeData,
            e: usize
        );
        cuGraphRemoveDependencies as PFN_cuGraphRemoveDependencies_v12030(
            a: CUgraph, b: *const CUgraphNode, c: *const CUgraphNode, d: *const CUgraphEdgeData,
            e: usize
        );
        cuGraphGetNodes as PFN_cuGraphGetNodes_v10000(
            a: CUgraph, b: *mut CUgraphNode, c: *mut usize
        );
        cuGraphNodeGetDependencies as PFN_cuGraphNodeGetDependencies_v12030(
            a: CUgraphNode, b: *mut CUgraphNode, c: *mut CUgraphEdgeData, d: *mut usize
        );
        cuGraphNodeGetType as PFN_cuGraphNodeGetType_v10000(
            a: CUgraphNode, b: *mut CUgraphNodeType
        );
        cuGraphKernelNodeGetParams as PFN_cuGraphKernelNodeGetParams_v12000(
            a: CUgraphNode, b: *mut CUDA_KERNEL_NODE_PARAMS
        );
        cuGraphKernelNodeGetAttribute as PFN_cuGraphKernelNodeGetAttribute_v11000(
            a: CUgraphNode, b: CUkernelNodeAttrID, c: *mut CUkernelNodeAttrValue
        );
        cuGraphKernelNodeSetAttribute as PFN_cuGraphKernelNodeSetAttribute_v11000(
            a: CUgraphNode, b: CUkernelNodeAttrID, c: *const CUkernelNodeAttrValue
        );
        cuGraphMemcpyNodeGetParams as PFN_cuGraphMemcpyNodeGetParams_v10000(
            a: CUgraphNode, b: *mut CUDA_MEMCPY3D
        );
        cuGraphMemsetNodeGetParams as PFN_cuGraphMemsetNodeGetParams_v10000(
            a: CUgraphNode, b: *mut CUDA_MEMSET_NODE_PARAMS
        );
        cuGraphHostNodeGetParams as PFN_cuGraphHostNodeGetParams_v10000(
            a: CUgraphNode, b: *mut CUDA_HOST_NODE_PARAMS
        );
        cuGraphEventRecordNodeGetEvent as PFN_cuGraphEventRecordNodeGetEvent_v11010(
            a: CUgraphNode, b: *mut CUevent
        );
        cuGraphEventWaitNodeGetEvent as PFN_cuGraphEventWaitNodeGetEvent_v11010(
            a: CUgraphNode, b: *mut CUevent
        );
        cuGraphChildGraphNodeGetGraph as PFN_cuGraphChildGraphNodeGetGraph_v10000(
            a: CUgraphNode, b: *mut CUgraph
        );
        cuGraphMemAllocNodeGetParams as PFN_cuGraphMemAllocNodeGetParams_v11040(
            a: CUgraphNode, b: *mut CUDA_MEM_ALLOC_NODE_PARAMS
        );
        cuGraphMemFreeNodeGetParams as PFN_cuGraphMemFreeNodeGetParams_v11040(
            a: CUgraphNode, b: *mut CUdeviceptr
        );
        cuGraphUpload as PFN_cuGraphUpload_v11010(a: CUgraphExec, b: CUstream);
        cuGraphNodeSetEnabled as PFN_cuGraphNodeSetEnabled_v11060(
            a: CUgraphExec, b: CUgraphNode, c: c_uint
        );
        cuGraphExecChildGraphNodeSetParams as PFN_cuGraphExecChildGraphNodeSetParams_v11010(
            a: CUgraphExec, b: CUgraphNode, c: CUgraph
        );
    }
    NoCapture {
        cuStreamDestroy as PFN_cuStreamDestroy_v4000(a: CUstream);
        cuStreamSynchronize as PFN_cuStreamSynchronize_v2000(a: CUstream);
        cuStreamQuery as PFN_cuStreamQuery_v2000(a: CUstream);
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
        cuMemHostAlloc as PFN_cuMemHostAlloc_v2020(a: *mut *mut c_void, b: usize, c: c_uint);
        cuMemHostRegister as PFN_cuMemHostRegister_v6050(a: *mut c_void, b: usize, c: c_uint);
        cuMemHostUnregister as PFN_cuMemHostUnregister_v4000(a: *mut c_void);
        cuMemHostGetDevicePointer as PFN_cuMemHostGetDevicePointer_v3020(
            a: *mut CUdeviceptr, b: *mut c_void, c: c_uint
        );
        cuMemCreate as PFN_cuMemCreate_v10020(
            a: *mut CUmemGenericAllocationHandle, b: usize, c: *const CUmemAllocationProp,
            d: c_ulonglong
        );
        cuMemRelease as PFN_cuMemRelease_v10020(a: CUmemGenericAllocationHandle);
        cuMemAddressReserve as PFN_cuMemAddressReserve_v10020(
            a: *mut CUdeviceptr, b: usize, c: usize, d: CUdeviceptr, e: c_ulonglong
        );
        cuMemAddressFree as PFN_cuMemAddressFree_v10020(a: CUdeviceptr, b: usize);
        cuMemMap as PFN_cuMemMap_v10020(
            a: CUdeviceptr, b: usize, c: usize, d: CUmemGenericAllocationHandle, e: c_ulonglong
        );
        cuMemSetAccess as PFN_cuMemSetAccess_v10020(
            a: CUdeviceptr, b: usize, c: *const CUmemAccessDesc, d: usize
        );
        cuMemUnmap as PFN_cuMemUnmap_v10020(a: CUdeviceptr, b: usize);
        cuMemcpyDtoHAsync as PFN_cuMemcpyDtoHAsync_v3020(
            a: *mut c_void, b: CUdeviceptr, c: usize, d: CUstream
        );
        cuMemFreeHost as PFN_cuMemFreeHost_v2000(a: *mut c_void);
        cuMemcpyDtoH as PFN_cuMemcpyDtoH_v3020(a: *mut c_void, b: CUdeviceptr, c: usize);
        cuGraphExecDestroy as PFN_cuGraphExecDestroy_v10000(a: CUgraphExec);
        cuMemAlloc as PFN_cuMemAlloc_v3020(a: *mut CUdeviceptr, b: usize);
        cuMemAllocManaged as PFN_cuMemAllocManaged_v6000(a: *mut CUdeviceptr, b: usize, c: c_uint);
        cuMemFree as PFN_cuMemFree_v3020(a: CUdeviceptr);
        cuArrayCreate as PFN_cuArrayCreate_v3020(a: *mut CUarray, b: *const CUDA_ARRAY_DESCRIPTOR);
        cuArrayDestroy as PFN_cuArrayDestroy_v2000(a: CUarray);
        cuDeviceGraphMemTrim as PFN_cuDeviceGraphMemTrim_v11040(a: CUdevice);
        cuGraphInstantiateWithParams as PFN_cuGraphInstantiateWithParams_v12000(
            a: *mut CUgraphExec, b: CUgraph, c: *mut CUDA_GRAPH_INSTANTIATE_PARAMS
        );
    }
}
