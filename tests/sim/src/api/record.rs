//! Checks the parameters of a launch, a copy or a fill, and records what they do.

use std::{
    ffi::c_void,
    slice,
    sync::{Arc, atomic::Ordering::SeqCst},
};

use cuda_sys::*;

use crate::{
    call::Call,
    graph::{Attributes, Given, Op},
    id::Id,
    image::MAX_THREADS,
    kernel::{Body, Launch},
    memory::{Allocation, Miss, Place, Span},
    objects::{Failure, INVALID_VALUE, Outcome},
    races::Actor,
    work::{HostFn, KernelWork, Rows, Work},
};

pub(super) const DEFAULT_SHARED_BYTES: u32 = 48 << 10;
const MAX_RESIDENT_BLOCKS: u64 = crate::MULTIPROCESSORS as u64 * 32;

const INVALID_CLUSTER_SIZE: Failure = Failure::Code(CUresult::CUDA_ERROR_INVALID_CLUSTER_SIZE);

fn freed(address: u64) -> Failure {
    Failure::Misuse(format!("the memory at {address:#x} was freed"))
}

pub(super) fn span(call: &mut Call<'_>, address: u64, len: usize) -> Outcome<Span> {
    let span = span_of_any_context(call, address, len)?;
    call.expect_current(span.allocation.device).map(|()| span)
}

pub(super) fn span_of_any_context(call: &mut Call<'_>, address: u64, len: usize) -> Outcome<Span> {
    match call.state().heap.find(address, len) {
        Ok(_) if len == 0 => Err(INVALID_VALUE),
        Ok(span) => Ok(span),
        Err(Miss::Freed) => Err(freed(address)),
        Err(Miss::Outside) => Err(INVALID_VALUE),
    }
}

/// # Safety
/// `params` and `extra` are as `cuLaunchKernel` takes them.
pub(super) unsafe fn kernel(
    call: &mut Call<'_>,
    handle: CUfunction,
    shape: [[u32; 3]; 2],
    shared_bytes: u32,
    params: *mut *mut c_void,
    extra: *mut *mut c_void,
) -> Outcome<Op> {
    let owner = call.state().functions.device_of(handle)?;
    call.expect_current(owner)?;
    let limits = [i32::MAX as u32, 65_535, 65_535, MAX_THREADS, MAX_THREADS, 64];
    let in_range =
        shape.as_flattened().iter().zip(limits).all(|(n, limit)| (1..=limit).contains(n));
    if !in_range
        || !call.state().functions.get(handle)?.bounds.allow_block(shape[1])
        || shared_bytes > call.state().functions.get(handle)?.max_shared_bytes
    {
        return Err(INVALID_VALUE);
    }

    let state = call.state();
    let function = state.functions.get(handle)?;
    let bounds = function.bounds;
    if bounds.cluster != [0; 3] && !bounds.allow_cluster(shape[0], bounds.cluster) {
        return Err(INVALID_CLUSTER_SIZE);
    }
    let mut args = vec![0; function.params.last().map_or(0, |last| last.end)];
    // SAFETY: the caller's promise.
    unsafe {
        match (params.is_null(), extra.is_null()) {
            (true, true) if args.is_empty() => {}
            (false, true) => {
                for (index, range) in function.params.iter().enumerate() {
                    args[range.clone()]
                        .as_mut_ptr()
                        .copy_from(params.add(index).read().cast(), range.len());
                }
            }
            (true, false) => match *slice::from_raw_parts(extra, 4) {
                [CU_LAUNCH_PARAM_BUFFER_POINTER, bytes, CU_LAUNCH_PARAM_BUFFER_SIZE, size]
                | [CU_LAUNCH_PARAM_BUFFER_SIZE, size, CU_LAUNCH_PARAM_BUFFER_POINTER, bytes]
                    if size.cast::<usize>().read() == args.len() =>
                {
                    args.as_mut_ptr().copy_from(bytes.cast(), args.len());
                }
                _ => return Err(INVALID_VALUE),
            },
            _ => return Err(INVALID_VALUE),
        }
    }

    // Any aligned word may be a pointer.
    let mut pointees = Vec::new();
    for word in args.as_chunks().0.iter().map(|&word| u64::from_ne_bytes(word)) {
        match state.heap.find(word, 1) {
            Ok(span) => pointees.push(span.allocation),
            // An empty slice may point just past the end of its allocation.
            Err(Miss::Freed) if state.heap.find(word, 0).is_err() => return Err(freed(word)),
            Err(_) => {}
        }
    }
    let symbol = function.name.to_string_lossy();
    let original = symbol.strip_suffix("$twin");
    let (name, is_twin): (Arc<str>, _) = (original.unwrap_or(&symbol).into(), original.is_some());
    let params = function.params.clone();
    let body = state.bodies.get(&*name).cloned().or_else(|| {
        let program = function.program.as_ref()?;
        program.kernel((&symbol, &name), &params, &mut state.heap, owner).map(Body::Ptx)
    });
    let launch = Launch { name, is_twin, body, bounds, shape, shared_bytes, params, args };
    let kernel = KernelWork {
        launch,
        function: handle.into(),
        is_packed: !extra.is_null(),
        required_cluster: bounds.cluster,
        module: function.module.clone(),
        pointees,
    };
    Ok(Op::Kernel(Arc::new(kernel)))
}

pub(super) fn with_attribute(
    mut all: Attributes,
    id: CUlaunchAttributeID,
    value: &CUlaunchAttributeValue,
) -> Outcome<Attributes> {
    // SAFETY: the id says which member is set.
    unsafe {
        match id {
            CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION => {
                all.cluster = [value.clusterDim.x, value.clusterDim.y, value.clusterDim.z];
            }
            CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_COOPERATIVE => {
                all.is_cooperative = value.cooperative != 0
            }
            CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PRIORITY => all.priority = value.priority,
            CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_MEM_SYNC_DOMAIN => {
                all.sync_domain = value.memSyncDomain.0
            }
            _ => return Err(Failure::Misuse(format!("attribute {} is not simulated", id.0))),
        }
    }
    Ok(all)
}

pub(super) fn check_node_attributes(op: &Op, attributes: Attributes) -> Outcome {
    check_attributes(op, attributes)?;
    let is_packed = matches!(op, Op::Kernel(kernel) if kernel.is_packed);
    if attributes.is_cooperative && is_packed { Err(INVALID_VALUE) } else { Ok(()) }
}

/// For a kernel that is to run on a stream.
pub(super) fn check_launch(op: &Op, attributes: Attributes) -> Outcome {
    if let Op::Kernel(kernel) = op {
        kernel.launch.body().map_err(Failure::Misuse)?;
        if kernel.launch.bounds.lack_cluster(attributes.cluster) {
            return Err(INVALID_CLUSTER_SIZE);
        }
    }
    check_attributes(op, attributes)
}

fn check_attributes(op: &Op, attributes: Attributes) -> Outcome {
    let Op::Kernel(kernel) = op else {
        return if attributes == Attributes::default() { Ok(()) } else { Err(INVALID_VALUE) };
    };
    let (blocks, cluster) = (kernel.launch.shape[0], attributes.cluster);
    if cluster != [0; 3] && !kernel.launch.bounds.allow_cluster(blocks, cluster) {
        Err(INVALID_CLUSTER_SIZE)
    } else if attributes.is_cooperative
        && blocks.map(u64::from).iter().product::<u64>() > MAX_RESIDENT_BLOCKS
    {
        Err(Failure::Code(CUresult::CUDA_ERROR_COOPERATIVE_LAUNCH_TOO_LARGE))
    } else {
        Ok(())
    }
}

/// One side of a copy, as `CUDA_MEMCPY3D` has it.
struct Side {
    kind: CUmemorytype,
    host: *const c_void,
    device: CUdeviceptr,
    array: CUarray,
    origin: [usize; 3],
    pitch: usize,
    layer_rows: usize,
}

fn operand(
    call: &mut Call<'_>,
    side: &Side,
    [len, rows, layers]: [usize; 3],
) -> Outcome<(Span, Rows)> {
    let (address, pitch) = match side.kind {
        CUmemorytype::CU_MEMORYTYPE_HOST => (side.host.addr() as u64, side.pitch),
        // An array's handle is the address of its bytes, and whole rows are copied.
        CUmemorytype::CU_MEMORYTYPE_ARRAY => (side.array.addr() as u64, len),
        _ => (side.device, side.pitch),
    };
    if len * rows * layers == 0
        || rows * layers > 1 && pitch < len
        || (layers > 1 || side.layer_rows > 0) && side.layer_rows < rows
    {
        return Err(INVALID_VALUE);
    }
    let [x, y, z] = side.origin;
    let offset = |index| ((z + index / rows) * side.layer_rows + y + index % rows) * pitch + x;
    let rows = Rows { offsets: (0..rows * layers).map(offset).collect(), len };
    let span = match call.state().heap.find(address, 1) {
        Err(Miss::Outside) => Span::pageable(address, rows.extent()),
        _ => Some(span(call, address, rows.extent())?),
    };
    let is_of_its_kind = |span: &Span| match (side.kind, span.allocation.place) {
        (CUmemorytype::CU_MEMORYTYPE_UNIFIED, Place::Managed) => {
            call.shared.options.concurrent_managed_access
        }
        (CUmemorytype::CU_MEMORYTYPE_UNIFIED, _) => true,
        (kind, place) => (kind == CUmemorytype::CU_MEMORYTYPE_HOST) == place.is_on_host(),
    };
    Ok((span.filter(is_of_its_kind).ok_or(INVALID_VALUE)?, rows))
}

pub(super) fn copy(call: &mut Call<'_>, c: &CUDA_MEMCPY3D) -> Outcome<Op> {
    let from = Side {
        kind: c.srcMemoryType,
        host: c.srcHost,
        device: c.srcDevice,
        array: c.srcArray,
        origin: [c.srcXInBytes, c.srcY, c.srcZ],
        pitch: c.srcPitch,
        layer_rows: c.srcHeight,
    };
    let to = Side {
        kind: c.dstMemoryType,
        host: c.dstHost,
        device: c.dstDevice,
        array: c.dstArray,
        origin: [c.dstXInBytes, c.dstY, c.dstZ],
        pitch: c.dstPitch,
        layer_rows: c.dstHeight,
    };
    let extent = [c.WidthInBytes, c.Height, c.Depth];
    let (from, to) = (operand(call, &from, extent)?, operand(call, &to, extent)?);
    Ok(Op::Copy(Work::Copy { spans: [from.0, to.0], rows: [from.1, to.1] }, Box::new(Given(*c))))
}

pub(super) fn fill(call: &mut Call<'_>, fill: CUDA_MEMSET_NODE_PARAMS) -> Outcome<Op> {
    let size = fill.elementSize as usize;
    let len = fill.width.checked_mul(size).ok_or(INVALID_VALUE)?;
    let is_aligned =
        [1, 2, 4].contains(&size) && (fill.dst as usize | fill.pitch).is_multiple_of(size);
    if !is_aligned || len == 0 || fill.height > 1 && fill.pitch < len {
        return Err(INVALID_VALUE);
    }
    let rows = Rows { offsets: (0..fill.height).map(|row| row * fill.pitch).collect(), len };
    let (to, pattern) =
        (span(call, fill.dst, rows.extent())?, fill.value.to_le_bytes()[..size].into());
    Ok(Op::Fill(Work::Store { to, rows, pattern, actor: Actor::Fill }, fill))
}

pub(super) fn host(function: CUhostFn, data: *mut c_void) -> Outcome<HostFn> {
    Ok(HostFn(function.ok_or(INVALID_VALUE)?, data))
}

pub(super) fn allocate(call: &mut Call<'_>, len: usize) -> Outcome<Arc<Allocation>> {
    let (device, heap) = (call.device, &mut call.state().heap);
    let address = heap.allocate(Place::Graph, device, len);
    address
        .and_then(|address| heap.at(address, Place::Graph))
        .ok_or(Failure::Code(CUresult::CUDA_ERROR_OUT_OF_MEMORY))
}

pub(super) fn free(call: &mut Call<'_>, address: CUdeviceptr) -> Outcome<Op> {
    let allocation = call.state().heap.at(address, Place::Graph);
    allocation.filter(|a| !a.has_free_node.swap(true, SeqCst)).map(Op::Free).ok_or(INVALID_VALUE)
}

/// The driver adds no copy or fill of an allocation that has its free node.
pub(super) fn expect_not_freed(op: &Op) -> Outcome {
    let spans = match op {
        Op::Copy(Work::Copy { spans, .. }, _) => &spans[..],
        Op::Fill(Work::Store { to, .. }, _) => slice::from_ref(to),
        _ => &[],
    };
    if spans.iter().any(|span| span.allocation.has_free_node.load(SeqCst)) {
        Err(INVALID_VALUE)
    } else {
        Ok(())
    }
}

/// # Safety
/// `params` is as `cuGraphAddNode` takes it.
pub(super) unsafe fn new_node(
    call: &mut Call<'_>,
    graph: Id,
    params: Option<&mut CUgraphNodeParams>,
) -> Outcome<Op> {
    let params = params.ok_or(INVALID_VALUE)?;
    let fields = &mut params.__bindgen_anon_1;
    // SAFETY: the caller's promise, and the type says which member is set.
    unsafe {
        match params.type_ {
            CUgraphNodeType::CU_GRAPH_NODE_TYPE_MEM_ALLOC if !call.shared.options.memory_pools => {
                Err(super::NOT_SUPPORTED)
            }
            CUgraphNodeType::CU_GRAPH_NODE_TYPE_MEM_ALLOC => {
                let allocation = allocate(call, fields.alloc.bytesize)?;
                fields.alloc.dptr = allocation.address();
                Ok(Op::Allocate(allocation))
            }
            CUgraphNodeType::CU_GRAPH_NODE_TYPE_MEM_FREE => free(call, fields.free.dptr),
            CUgraphNodeType::CU_GRAPH_NODE_TYPE_CONDITIONAL => {
                super::conditional::new_node(call, graph, &mut fields.conditional)
            }
            _ => node(call, params).and_then(|op| expect_not_freed(&op).map(|()| op)),
        }
    }
}

/// A child's graph is the caller's still.
///
/// # Safety
/// `params` is as `cuGraphNodeSetParams` takes it.
pub(super) unsafe fn node(call: &mut Call<'_>, params: &CUgraphNodeParams) -> Outcome<Op> {
    let fields = &params.__bindgen_anon_1;
    let mut event = |event: CUevent| call.state().events.get(event).map(|_| event.into());
    // SAFETY: the type says which member is set, and the caller vouches for its pointers.
    unsafe {
        match params.type_ {
            CUgraphNodeType::CU_GRAPH_NODE_TYPE_KERNEL => {
                let k = &fields.kernel;
                let shape =
                    [[k.gridDimX, k.gridDimY, k.gridDimZ], [k.blockDimX, k.blockDimY, k.blockDimZ]];
                kernel(call, k.func, shape, k.sharedMemBytes, k.kernelParams, k.extra)
            }
            CUgraphNodeType::CU_GRAPH_NODE_TYPE_MEMCPY => copy(call, &fields.memcpy.copyParams),
            CUgraphNodeType::CU_GRAPH_NODE_TYPE_MEMSET => {
                let CUDA_MEMSET_NODE_PARAMS_v2 {
                    dst,
                    pitch,
                    value,
                    elementSize,
                    width,
                    height,
                    ..
                } = fields.memset;
                fill(
                    call,
                    CUDA_MEMSET_NODE_PARAMS { dst, pitch, value, elementSize, width, height },
                )
            }
            CUgraphNodeType::CU_GRAPH_NODE_TYPE_HOST => {
                host(fields.host.fn_, fields.host.userData).map(Op::Host)
            }
            CUgraphNodeType::CU_GRAPH_NODE_TYPE_EVENT_RECORD => {
                event(fields.eventRecord.event).map(Op::Record)
            }
            CUgraphNodeType::CU_GRAPH_NODE_TYPE_WAIT_EVENT => {
                event(fields.eventWait.event).map(Op::Wait)
            }
            CUgraphNodeType::CU_GRAPH_NODE_TYPE_EMPTY => Ok(Op::Empty),
            CUgraphNodeType::CU_GRAPH_NODE_TYPE_GRAPH => Ok(Op::Child(fields.graph.graph.into())),
            _ => Err(Failure::Misuse("that type of node is not simulated".into())),
        }
    }
}

/// The same parameters, as the calls for any type of node take them.
pub(super) fn any_node(kernel: Option<&CUDA_KERNEL_NODE_PARAMS>) -> Outcome<CUgraphNodeParams> {
    let type_ = CUgraphNodeType::CU_GRAPH_NODE_TYPE_KERNEL;
    let mut params = CUgraphNodeParams { type_, ..Default::default() };
    // SAFETY: the two versions of these parameters differ only in their names.
    params.__bindgen_anon_1.kernel = unsafe {
        std::mem::transmute::<CUDA_KERNEL_NODE_PARAMS, CUDA_KERNEL_NODE_PARAMS_v3>(
            *kernel.ok_or(INVALID_VALUE)?,
        )
    };
    Ok(params)
}
