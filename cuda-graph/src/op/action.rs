//! The driver parameters that every operation lowers to. Streams, graphs and executables see only
//! these, so each operation and each target is written once.
#![allow(unsafe_code)]

use std::{ffi::c_void, fmt, ptr};

use cuda_handles::{
    Callback, Context,
    sys::{self, CUgraphNodeType as NodeType, *},
};
use smallvec::SmallVec;

use crate::{buffer::Place, grid::Grid};

/// Arguments of up to this many bytes take no allocation of their own.
pub(crate) const INLINE_ARGS: usize = 64;
pub(crate) type ArgBytes = SmallVec<[u8; INLINE_ARGS]>;

#[derive(Clone, Copy, Debug)]
pub(crate) struct RawFunction(pub(crate) CUfunction);

// SAFETY: the driver's functions are immutable and not tied to a thread.
unsafe impl Send for RawFunction {}
// SAFETY: as for `Send`.
unsafe impl Sync for RawFunction {}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Operand {
    pub(crate) place: Place,
    pub(crate) address: CUdeviceptr,
}

impl Operand {
    fn fields(self) -> (CUmemorytype, *mut c_void, CUdeviceptr) {
        match self.place {
            Place::Device => (CUmemorytype::CU_MEMORYTYPE_DEVICE, ptr::null_mut(), self.address),
            Place::Pinned => {
                let host = ptr::with_exposed_provenance_mut(self.address as usize);
                (CUmemorytype::CU_MEMORYTYPE_HOST, host, 0)
            }
        }
    }
}

/// What the driver can fill with.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Pattern {
    U8(u8),
    U16(u16),
    U32(u32),
}

/// Whose kernel it is, so that errors name the operation that the user wrote.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Purpose {
    User,
    Fill,
    Copy,
}

/// Addresses in here are kept valid by the owners of the operation that holds it.
#[derive(Clone, Debug)]
pub(crate) enum Action {
    Kernel { function: RawFunction, purpose: Purpose, grid: Grid, args: ArgBytes },
    Copy { from: Operand, to: Operand, bytes: usize },
    Fill { address: CUdeviceptr, pattern: Pattern, count: usize },
    Host(Callback),
}

/// What of an action an executable cannot change.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Shape {
    Kernel(Purpose),
    Copy { from: Place, to: Place },
    Fill,
    Host,
}

impl fmt::Display for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Kernel(Purpose::User) => f.write_str("a kernel"),
            Self::Kernel(Purpose::Fill) => {
                f.write_str("a fill of 8-byte elements, run as a kernel")
            }
            Self::Kernel(Purpose::Copy) => {
                f.write_str("a copy between pinned buffers, run as a kernel")
            }
            Self::Copy { from, to } => write!(f, "a copy from {from} to {to}"),
            Self::Fill => f.write_str("a fill"),
            Self::Host => f.write_str("a host callback"),
        }
    }
}

/// Runs `call` with the `extra` list of a launch, which points to the packed arguments.
#[inline]
fn with_extra<T>(args: &[u8], call: impl FnOnce(*mut *mut c_void) -> T) -> T {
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

impl Action {
    #[inline]
    pub(crate) fn shape(&self) -> Shape {
        match self {
            Self::Kernel { purpose, .. } => Shape::Kernel(*purpose),
            Self::Copy { from, to, .. } => Shape::Copy { from: from.place, to: to.place },
            Self::Fill { .. } => Shape::Fill,
            Self::Host(_) => Shape::Host,
        }
    }

    /// # Safety
    /// The operation's context is current, `stream` is a live stream of it, and the operation's
    /// owners and effects are submitted with this.
    #[inline]
    pub(crate) unsafe fn enqueue(
        &self,
        driver: &Driver,
        stream: CUstream,
    ) -> Result<(), sys::Error> {
        // SAFETY: the caller keeps the operands alive. Their bounds were checked when the operation
        // was made, and whoever made a kernel launch vouched for it.
        unsafe {
            match *self {
                Self::Kernel { function, grid, ref args, .. } => with_extra(args, |extra| {
                    let Grid { blocks: b, threads: t, shared_bytes } = grid;
                    let (function, unpacked) = (function.0, ptr::null_mut());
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
                }),
                Self::Copy { from, to, bytes } => {
                    driver.cuMemcpyAsync(to.address, from.address, bytes, stream)
                }
                Self::Fill { address, pattern, count } => match pattern {
                    Pattern::U8(value) => driver.cuMemsetD8Async(address, value, count, stream),
                    Pattern::U16(value) => driver.cuMemsetD16Async(address, value, count, stream),
                    Pattern::U32(value) => driver.cuMemsetD32Async(address, value, count, stream),
                },
                Self::Host(ref callback) => {
                    let params = callback.params();
                    driver.cuLaunchHostFunc(stream, params.fn_, params.userData)
                }
            }
        }
    }

    /// Runs `call` with the parameters of a node that does this.
    #[inline]
    pub(crate) fn with_node_params<T>(
        &self,
        context: &Context,
        call: impl FnOnce(&mut CUgraphNodeParams) -> T,
    ) -> T {
        // The driver wants every unused byte to be zero, padding included, so this sets fields one
        // by one and never a whole struct.
        let mut params = CUgraphNodeParams::default();
        let fields = &mut params.__bindgen_anon_1;
        match *self {
            Self::Kernel {
                function,
                grid: Grid { blocks, threads, shared_bytes },
                ref args,
                ..
            } => {
                params.type_ = NodeType::CU_GRAPH_NODE_TYPE_KERNEL;
                // SAFETY: zeros are a valid value of every member of this union.
                let node = unsafe { &mut fields.kernel };
                node.func = function.0;
                (node.gridDimX, node.gridDimY, node.gridDimZ) = (blocks.x, blocks.y, blocks.z);
                (node.blockDimX, node.blockDimY, node.blockDimZ) =
                    (threads.x, threads.y, threads.z);
                node.sharedMemBytes = shared_bytes;
                return with_extra(args, |extra| {
                    params.__bindgen_anon_1.kernel.extra = extra;
                    call(&mut params)
                });
            }
            Self::Copy { from, to, bytes } => {
                params.type_ = NodeType::CU_GRAPH_NODE_TYPE_MEMCPY;
                // SAFETY: as above.
                let node = unsafe { &mut fields.memcpy };
                node.copyCtx = context.as_raw();
                let (copy, (from_type, from_host, from_device)) =
                    (&mut node.copyParams, from.fields());
                (copy.srcMemoryType, copy.srcHost, copy.srcDevice) =
                    (from_type, from_host, from_device);
                (copy.dstMemoryType, copy.dstHost, copy.dstDevice) = to.fields();
                (copy.WidthInBytes, copy.Height, copy.Depth) = (bytes, 1, 1);
            }
            Self::Fill { address, pattern, count } => {
                params.type_ = NodeType::CU_GRAPH_NODE_TYPE_MEMSET;
                // SAFETY: as above.
                let node = unsafe { &mut fields.memset };
                (node.value, node.elementSize) = match pattern {
                    Pattern::U8(value) => (value.into(), 1),
                    Pattern::U16(value) => (value.into(), 2),
                    Pattern::U32(value) => (value, 4),
                };
                (node.dst, node.width, node.height, node.ctx) =
                    (address, count, 1, context.as_raw());
            }
            Self::Host(ref callback) => {
                params.type_ = NodeType::CU_GRAPH_NODE_TYPE_HOST;
                let host = callback.params();
                (fields.host.fn_, fields.host.userData) = (host.fn_, host.userData);
            }
        }
        call(&mut params)
    }
}
