//! Reading a node's parameters, and a kernel node's attributes.

use std::{ffi::c_void, ptr};

use cuda_sys::*;

use super::{Out, record};
use crate::{
    call::Call,
    graph::{Given, Op},
    objects::{Failure, INVALID_VALUE, Outcome},
};

pub(crate) fn cuGraphNodeGetType(
    call: &mut Call<'_>,
    node: CUgraphNode,
    out: Out<CUgraphNodeType>,
) -> Outcome {
    out.set(call.state().nodes.get(node)?.op.node_type())
}

macro_rules! getters {
    ($($name:ident -> $type:ty: $op:pat => $value:expr;)*) => {$(
        pub(crate) fn $name(call: &mut Call<'_>, node: CUgraphNode, out: Out<$type>) -> Outcome {
            match &call.state().nodes.get(node)?.op {
                $op => out.set($value),
                _ => Err(INVALID_VALUE),
            }
        }
    )*};
}

getters! {
    cuGraphMemcpyNodeGetParams -> CUDA_MEMCPY3D: Op::Copy(_, given) => given.0;
    cuGraphMemsetNodeGetParams -> CUDA_MEMSET_NODE_PARAMS: Op::Fill(_, given) => *given;
    cuGraphHostNodeGetParams -> CUDA_HOST_NODE_PARAMS: Op::Host(function) =>
        CUDA_HOST_NODE_PARAMS { fn_: Some(function.0), userData: function.1 };
    cuGraphEventRecordNodeGetEvent -> CUevent: Op::Record(event) => event.handle();
    cuGraphEventWaitNodeGetEvent -> CUevent: Op::Wait(event) => event.handle();
    cuGraphChildGraphNodeGetGraph -> CUgraph: Op::Child(body) => body.handle();
    cuGraphMemFreeNodeGetParams -> CUdeviceptr: Op::Free(allocation) => allocation.address();
    cuGraphMemAllocNodeGetParams -> CUDA_MEM_ALLOC_NODE_PARAMS: Op::Allocate(allocation) =>
        CUDA_MEM_ALLOC_NODE_PARAMS {
            bytesize: allocation.len(), dptr: allocation.address(), ..Default::default()
        };
}

pub(crate) fn cuGraphKernelNodeGetParams(
    call: &mut Call<'_>,
    node: CUgraphNode,
    out: Out<CUDA_KERNEL_NODE_PARAMS>,
) -> Outcome {
    let node = call.state().nodes.get(node)?;
    let Op::Kernel(kernel) = &node.op else { return Err(INVALID_VALUE) };
    let (launch, mut params) = (&kernel.launch, CUDA_KERNEL_NODE_PARAMS::default());
    // As in the driver, the arguments come back in the form that they were given in, right behind their
    // list. An `extra` list has two pairs, its end and the size.
    let listed = if kernel.is_packed { 6 } else { launch.params.len() };
    let lent = &mut node.lent_args;
    lent.resize(listed + launch.args.len().div_ceil(8), Given(ptr::null_mut()));
    let list = lent.as_mut_ptr().cast::<*mut c_void>();
    // SAFETY: there is room for the list, and behind it for the arguments.
    unsafe {
        let args = list.add(listed).cast::<c_void>();
        args.copy_from(launch.args.as_ptr().cast(), launch.args.len());
        if kernel.is_packed {
            list.cast::<[*mut c_void; 6]>().write([
                CU_LAUNCH_PARAM_BUFFER_SIZE,
                list.add(5).cast(),
                CU_LAUNCH_PARAM_BUFFER_POINTER,
                args,
                CU_LAUNCH_PARAM_END,
                ptr::without_provenance_mut(launch.args.len()),
            ]);
            params.extra = list;
        } else if listed > 0 {
            for (index, range) in launch.params.iter().enumerate() {
                list.add(index).write(args.byte_add(range.start));
            }
            params.kernelParams = list;
        }
    }
    [params.gridDimX, params.gridDimY, params.gridDimZ] = launch.shape[0];
    [params.blockDimX, params.blockDimY, params.blockDimZ] = launch.shape[1];
    (params.func, params.sharedMemBytes) = (kernel.function.handle(), launch.shared_bytes);
    out.set(params)
}

pub(crate) fn cuGraphKernelNodeGetAttribute(
    call: &mut Call<'_>,
    node: CUgraphNode,
    id: CUlaunchAttributeID,
    out: Out<CUlaunchAttributeValue>,
) -> Outcome {
    let (attributes, mut value) =
        (call.state().nodes.get(node)?.attributes, CUlaunchAttributeValue::default());
    match id {
        CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION => {
            [value.clusterDim.x, value.clusterDim.y, value.clusterDim.z] = attributes.cluster;
        }
        CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_COOPERATIVE => {
            value.cooperative = attributes.is_cooperative.into()
        }
        CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PRIORITY => {
            value.priority = attributes.priority.max(-5)
        }
        CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_MEM_SYNC_DOMAIN => {
            value.memSyncDomain = CUlaunchMemSyncDomain(attributes.sync_domain)
        }
        // These cannot be set here.
        CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_ACCESS_POLICY_WINDOW
        | CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_CLUSTER_SCHEDULING_POLICY_PREFERENCE
        | CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_MEM_SYNC_DOMAIN_MAP
        | CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_DEVICE_UPDATABLE_KERNEL_NODE
        | CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT => {}
        _ => return Err(Failure::Misuse(format!("attribute {} is not simulated", id.0))),
    }
    out.set(value)
}

pub(crate) fn cuGraphKernelNodeSetAttribute(
    call: &mut Call<'_>,
    node: CUgraphNode,
    id: CUlaunchAttributeID,
    value: Option<&CUlaunchAttributeValue>,
) -> Outcome {
    let node = call.state().nodes.get(node)?;
    let attributes = record::with_attribute(node.attributes, id, value.ok_or(INVALID_VALUE)?)?;
    record::check_node_attributes(&node.op, attributes).map(|()| node.attributes = attributes)
}
