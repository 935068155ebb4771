//! Reads what another library's node does from the driver.
#![allow(unsafe_code)]

use std::{collections::hash_map::Entry, ffi::c_void, ptr, slice};

use cuda_handles::{Error, ErrorKind, GraphEditor, GridWait, ParamInfo, Result, sys::*};
use rustc_hash::FxHashMap;

use super::{allocations::Allocations, topology::RawNode};
use crate::{
    base::grid::{Dim3, Grid},
    memory::buffer::MemoryKind,
    op::{
        Action, Attributes, CopyAction, FillAction, ForeignHost, KernelAction, NodeType, Operand,
        OperandKind, Pattern, Pitched, Priority, Ptr, RawFunction, Steps, memory_kind,
    },
};

/// Each `unsafe` method asks that its node is of the locked graph, and that what it uses is alive.
pub(super) struct Reader<'a> {
    graph: &'a GraphEditor<'a>,
    /// The parameters of each kernel that was seen, and the cluster that it was compiled for. The
    /// size of packed arguments is part of the key, since the driver takes fewer than the kernel
    /// has.
    kernels: FxHashMap<(RawFunction, Option<usize>), (Vec<ParamInfo>, Dim3)>,
}

/// The node's arguments, if it has them packed.
///
/// # Safety
/// `node` is as `cuGraphKernelNodeGetParams` gave it, and the node stays as it is meanwhile.
unsafe fn packed(node: &CUDA_KERNEL_NODE_PARAMS) -> Option<&[u8]> {
    let (mut pair, mut start, mut size) = (node.extra, ptr::null_mut::<c_void>(), 0);
    // SAFETY: `extra` is null or a list of pairs with an end, and the buffer has the size that it
    // gives.
    unsafe {
        while !pair.is_null() && *pair != CU_LAUNCH_PARAM_END {
            match *pair {
                CU_LAUNCH_PARAM_BUFFER_POINTER => start = *pair.add(1),
                CU_LAUNCH_PARAM_BUFFER_SIZE => size = *(*pair.add(1)).cast::<usize>(),
                _ => {}
            }
            pair = pair.add(2);
        }
        (node.kernelParams.is_null() && !start.is_null())
            .then(|| slice::from_raw_parts(start.cast(), size))
    }
}

/// # Safety
/// As for [`packed`], and its kernel has these `params`.
unsafe fn args_of(node: &CUDA_KERNEL_NODE_PARAMS, params: &[ParamInfo]) -> Vec<u8> {
    let mut args = vec![0; params.last().map_or(0, |last| last.offset + last.size)];
    // SAFETY: the caller's promise, and a list has one pointer for each parameter.
    unsafe {
        if let Some(packed) = packed(node) {
            let len = packed.len().min(args.len());
            args[..len].copy_from_slice(&packed[..len]);
            return args;
        }
        for (index, param) in params.iter().enumerate() {
            let value = slice::from_raw_parts((*node.kernelParams.add(index)).cast(), param.size);
            args[param.offset..][..param.size].copy_from_slice(value);
        }
    }
    args
}

impl<'a> Reader<'a> {
    pub(super) fn new(graph: &'a GraphEditor<'a>) -> Self {
        Self { graph, kernels: FxHashMap::default() }
    }

    /// Each operand has just the room that the node uses.
    pub(super) unsafe fn action(
        &mut self,
        node: RawNode,
        allocations: &Allocations,
    ) -> Result<Action> {
        let (driver, node, mut node_type) =
            (self.graph.driver(), node.0, NodeType::CU_GRAPH_NODE_TYPE_EMPTY);
        let (mut event, mut address) = (ptr::null_mut(), 0);
        // SAFETY: the caller's promise. Each call is that of the node's type, with a valid place.
        unsafe {
            driver.cuGraphNodeGetType(node, &mut node_type)?;
            Ok(match node_type {
                NodeType::CU_GRAPH_NODE_TYPE_KERNEL => Action::Kernel(self.kernel(node)?),
                NodeType::CU_GRAPH_NODE_TYPE_MEMCPY => Action::Copy(self.copy(node, allocations)?),
                NodeType::CU_GRAPH_NODE_TYPE_MEMSET => Action::Fill(self.fill(node, allocations)?),
                NodeType::CU_GRAPH_NODE_TYPE_HOST => {
                    let mut host = CUDA_HOST_NODE_PARAMS::default();
                    driver.cuGraphHostNodeGetParams(node, &mut host)?;
                    Action::ForeignHost(ForeignHost(host.fn_, Ptr(host.userData)))
                }
                NodeType::CU_GRAPH_NODE_TYPE_EVENT_RECORD => {
                    driver.cuGraphEventRecordNodeGetEvent(node, &mut event)?;
                    Action::Record(Ptr(event))
                }
                NodeType::CU_GRAPH_NODE_TYPE_WAIT_EVENT => {
                    driver.cuGraphEventWaitNodeGetEvent(node, &mut event)?;
                    Action::Wait(Ptr(event))
                }
                NodeType::CU_GRAPH_NODE_TYPE_MEM_ALLOC => {
                    let mut allocation = CUDA_MEM_ALLOC_NODE_PARAMS::default();
                    driver.cuGraphMemAllocNodeGetParams(node, &mut allocation)?;
                    Action::Allocation { address: allocation.dptr, bytes: allocation.bytesize }
                }
                NodeType::CU_GRAPH_NODE_TYPE_MEM_FREE => {
                    driver.cuGraphMemFreeNodeGetParams(node, &mut address)?;
                    Action::Free { address }
                }
                NodeType::CU_GRAPH_NODE_TYPE_EMPTY => Action::Empty,
                NodeType::CU_GRAPH_NODE_TYPE_GRAPH => Action::Child,
                other => Action::Other(other),
            })
        }
    }

    unsafe fn kernel(&mut self, node: CUgraphNode) -> Result<KernelAction> {
        let (driver, context) = (self.graph.driver(), self.graph.context());
        let attribute = |id| {
            let mut value = CUlaunchAttributeValue::default();
            // SAFETY: the caller's promise, and `value` is a valid place.
            unsafe { driver.cuGraphKernelNodeGetAttribute(node, id, &mut value) }.map(|()| value)
        };
        let mut p = CUDA_KERNEL_NODE_PARAMS::default();
        // SAFETY: the caller's promise. Each attribute is read as the member that it is given in.
        unsafe {
            driver.cuGraphKernelNodeGetParams(node, &mut p)?;
            if p.func.is_null() {
                driver.cuKernelGetFunction(&mut p.func, p.kern)?;
            }
            let function = RawFunction(p.func, GridWait::MachineCode, None);
            let is_cooperative =
                attribute(CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_COOPERATIVE)?.cooperative != 0;
            // A cooperative node is given its arguments one by one, and so needs them all.
            let bytes = packed(&p).map(|args| if is_cooperative { usize::MAX } else { args.len() });
            let (params, compiled_for) = match self.kernels.entry((function, bytes)) {
                Entry::Occupied(known) => known.into_mut(),
                Entry::Vacant(new) => {
                    let params = match bytes {
                        Some(bytes) => function.params(context, bytes),
                        None => ParamInfo::listed(driver, p.func, p.kernelParams),
                    };
                    new.insert((params?, function.limits(context)?.cluster))
                }
            };
            let cluster =
                attribute(CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION)?.clusterDim;
            let grid = Grid::new(
                (p.gridDimX, p.gridDimY, p.gridDimZ),
                (p.blockDimX, p.blockDimY, p.blockDimZ),
            )
            .with_shared_bytes(p.sharedMemBytes)
            .with_cluster((cluster.x, cluster.y, cluster.z))
            .or_cluster(*compiled_for);
            let attributes = Attributes {
                is_cooperative,
                priority: Priority::from_raw(
                    attribute(CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PRIORITY)?.priority,
                ),
            };
            let args = args_of(&p, params).into();
            let inherited = Priority::default();
            Ok(KernelAction {
                function,
                grid,
                attributes,
                args,
                is_builtin: false,
                leaves_gaps: false,
                inherited,
                idle: None,
            })
        }
    }

    fn operand(
        &self,
        kind: OperandKind,
        address: CUdeviceptr,
        allocations: &Allocations,
    ) -> Result<Operand> {
        let memory = match kind {
            OperandKind::Array => MemoryKind::Array,
            _ if allocations.contains(address) => MemoryKind::Graph,
            _ => memory_kind(self.graph.context(), address)?,
        };
        Ok(Operand { kind, memory, address, room: 0 })
    }

    unsafe fn copy(&self, node: CUgraphNode, allocations: &Allocations) -> Result<CopyAction> {
        let mut p = CUDA_MEMCPY3D::default();
        // SAFETY: the caller's promise, and `p` is a valid place.
        unsafe { self.graph.driver().cuGraphMemcpyNodeGetParams(node, &mut p) }?;
        let operand = |memory_type, host: *const c_void, device| {
            let (kind, address) = match memory_type {
                CUmemorytype::CU_MEMORYTYPE_HOST => {
                    (OperandKind::Host, host.expose_provenance() as u64)
                }
                CUmemorytype::CU_MEMORYTYPE_DEVICE => (OperandKind::Device, device),
                CUmemorytype::CU_MEMORYTYPE_UNIFIED => (OperandKind::Unified, device),
                CUmemorytype::CU_MEMORYTYPE_ARRAY => (OperandKind::Array, 0),
                CUmemorytype(other) => {
                    let cause = format!("a copy has an operand of the unknown type {other}");
                    return Err(Error::new(ErrorKind::Unsupported, cause));
                }
            };
            self.operand(kind, address, allocations)
        };
        let mut operands = [
            operand(p.srcMemoryType, p.srcHost, p.srcDevice)?,
            operand(p.dstMemoryType, p.dstHost, p.dstDevice)?,
        ];
        let steps = [
            Steps {
                origin: [p.srcXInBytes, p.srcY, p.srcZ],
                pitch: p.srcPitch,
                layer_rows: p.srcHeight,
            },
            Steps {
                origin: [p.dstXInBytes, p.dstY, p.dstZ],
                pitch: p.dstPitch,
                layer_rows: p.dstHeight,
            },
        ];
        let (rows, layers) = (p.Height, p.Depth);
        let pitched = ((rows, layers) != (1, 1)).then(|| Box::new(Pitched { rows, layers, steps }));
        for (operand, steps) in operands.iter_mut().zip(steps) {
            if pitched.is_none() && operand.kind != OperandKind::Array {
                operand.address += steps.offset([0; 3]) as u64;
            }
        }
        let mut copy = CopyAction { operands, bytes: p.WidthInBytes, pitched, kernel: None };
        [copy.operands[0].room, copy.operands[1].room] = copy.extents();
        Ok(copy)
    }

    unsafe fn fill(&self, node: CUgraphNode, allocations: &Allocations) -> Result<FillAction> {
        let mut p = CUDA_MEMSET_NODE_PARAMS::default();
        // SAFETY: the caller's promise, and `p` is a valid place.
        unsafe { self.graph.driver().cuGraphMemsetNodeGetParams(node, &mut p) }?;
        let size = (p.elementSize as usize).clamp(1, 4);
        let mut fill = FillAction {
            to: self.operand(OperandKind::Device, p.dst, allocations)?,
            pattern: Pattern { bits: u64::from(p.value) & ((1 << (8 * size)) - 1), size },
            bytes: p.width * size,
            rows: p.height,
            pitch: if p.height > 1 { p.pitch } else { 0 },
            kernel: None,
            zeroes_allocation: false,
        };
        fill.to.room = fill.extent();
        Ok(fill)
    }
}
