//! A copy as the driver records it: its operands, and its rows and layers.
#![allow(unsafe_code)]

use std::{ffi::c_void, fmt, ptr};

use bytemuck::Pod;
use cuda_handles::{
    Context, Error, ErrorKind, Footprint, Repeat, Result,
    sys::{CUdevice_attribute, CUdeviceptr, CUmemorytype, CUpointer_attribute, Driver},
};

use super::{function::RawFunction, kernel_action::KernelAction};
use crate::{
    base::{error::overlapping, grid::Grid},
    memory::buffer::{Buffer, Memory, MemoryKind},
};

/// The bytes that a thread of the copy kernel or the fill kernel writes at a time.
pub(super) const VECTOR_BYTES: usize = 16;

/// How a copy node has recorded one of its operands. [`NodeParams`](crate::NodeParams) give the
/// kind and print its letter, as in `copy 64 B from U 0x7f2c00000000 to U 0x7f2c00000200`.
///
/// | Kind | Recorded by | After the operand is replaced |
/// |---|---|---|
/// | `H`, host | a [`Transfer`](crate::Transfer) with a pinned buffer, or `cuMemcpyHtoDAsync` | `H` or `D`, by the new memory |
/// | `D`, device | a `Transfer` with a device buffer, or `cuMemcpyDtoDAsync` | `H` or `D`, by the new memory |
/// | `U`, unified | `cuMemcpyAsync` | `U` |
/// | `A`, array | `cuMemcpy3DAsync` and the like | it cannot be replaced |
///
/// # Kinds of memory
/// A graph's node can change to any memory. An executable cannot change how an operand is recorded,
/// and as a rule takes only memory of the [kind](MemoryKind) that the operand had. The driver tells
/// these kinds apart:
///
/// | Memory | Comes from |
/// |---|---|
/// | pool | every new [`DeviceBuffer`](crate::DeviceBuffer) |
/// | unpooled device | `cuMemAlloc` |
/// | graph | [`Graph::allocate`](crate::Graph::allocate) |
/// | mapped | every new [`PinnedBuffer`](crate::PinnedBuffer) |
/// | registered | `PinnedBuffer::pin`, and other libraries' pinned memory |
/// | pageable | ordinary host memory |
/// | managed | `cuMemAllocManaged` |
///
/// Mapped and registered memory both print as pinned. There are two exceptions to the rule: an `H`
/// operand can go between registered and pageable memory, and a `U` operand between unpooled device
/// and registered memory.
///
/// A `U` operand can be managed memory only if every device has concurrent managed access.
/// Otherwise the change gives [`ManagedMemory`](ErrorKind::ManagedMemory).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum OperandKind {
    /// A host address, printed as `H`.
    Host,
    /// A device address, printed as `D`.
    Device,
    /// Any address, for the driver to look up, as in a captured `cuMemcpyAsync`. It is printed as
    /// `U`.
    Unified,
    /// A CUDA array, printed as `A`.
    Array,
}

impl fmt::Display for OperandKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Host => "H",
            Self::Device => "D",
            Self::Unified => "U",
            Self::Array => "A",
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Operand {
    pub(crate) kind: OperandKind,
    pub(crate) memory: MemoryKind,
    /// 0 for an array.
    pub(crate) address: CUdeviceptr,
    /// How many bytes from there the operation is known to own.
    pub(crate) room: usize,
}

impl Operand {
    pub(super) fn new(memory: MemoryKind, address: CUdeviceptr, room: usize) -> Self {
        let kind = if memory.is_on_host() { OperandKind::Host } else { OperandKind::Device };
        Self { kind, memory, address, room }
    }

    pub(super) fn of<T: Pod>(buffer: &Buffer<T, impl Memory>) -> Self {
        Self::new(buffer.kind(), buffer.start(), buffer.bytes().len())
    }

    /// The driver's memory type, host pointer and device pointer.
    pub(super) fn fields(self) -> (CUmemorytype, *mut c_void, CUdeviceptr) {
        let (host, null) =
            (ptr::with_exposed_provenance_mut(self.address as usize), ptr::null_mut());
        match self.kind {
            OperandKind::Host => (CUmemorytype::CU_MEMORYTYPE_HOST, host, 0),
            OperandKind::Device => (CUmemorytype::CU_MEMORYTYPE_DEVICE, null, self.address),
            OperandKind::Unified => (CUmemorytype::CU_MEMORYTYPE_UNIFIED, null, self.address),
            OperandKind::Array => (CUmemorytype::CU_MEMORYTYPE_ARRAY, null, 0),
        }
    }
}

/// Gives zeros for an address that the driver does not know.
pub(crate) fn pointer_attributes<const N: usize>(
    driver: &Driver,
    mut attributes: [CUpointer_attribute; N],
    address: CUdeviceptr,
) -> Result<[u64; N]> {
    let mut values = [0u64; N];
    let mut places = values.each_mut().map(|value| (&raw mut *value).cast());
    // SAFETY: the callers ask only for attributes of up to 8 bytes, and the driver takes any
    // address.
    unsafe {
        driver.cuPointerGetAttributes(
            N as u32,
            attributes.as_mut_ptr(),
            places.as_mut_ptr(),
            address,
        )
    }?;
    Ok(values)
}

/// Asks the driver what lies at `address`. A graph's allocation looks pageable to it.
pub(crate) fn memory_kind(context: &Context, address: CUdeviceptr) -> Result<MemoryKind> {
    let attributes = [
        CUpointer_attribute::CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
        CUpointer_attribute::CU_POINTER_ATTRIBUTE_IS_MANAGED,
        CUpointer_attribute::CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE,
    ];
    let [memory_type, is_managed, pool] =
        context.enter(|driver| pointer_attributes(driver, attributes, address))?;
    Ok(match CUmemorytype(memory_type as u32) {
        _ if is_managed != 0 => MemoryKind::Managed,
        CUmemorytype::CU_MEMORYTYPE_HOST => MemoryKind::Pinned,
        CUmemorytype::CU_MEMORYTYPE_DEVICE if pool != 0 => MemoryKind::Pool,
        CUmemorytype::CU_MEMORYTYPE_DEVICE => MemoryKind::Device,
        _ => MemoryKind::Pageable,
    })
}

/// Where an operand's rows lie.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Steps {
    /// The first byte, row and layer. They are kept as recorded, because a whole update refuses a
    /// pitched copy that is written differently.
    pub(crate) origin: [usize; 3],
    /// The bytes from one row to the next.
    pub(crate) pitch: usize,
    /// The rows from one layer to the next.
    pub(crate) layer_rows: usize,
}

impl Steps {
    /// How far from the operand's address this byte of this row and layer of the copy lies.
    pub(crate) fn offset(&self, [byte, row, layer]: [usize; 3]) -> usize {
        let [x, y, z] = self.origin;
        let rows = z.saturating_add(layer).saturating_mul(self.layer_rows);
        let rows = rows.saturating_add(y).saturating_add(row);
        rows.saturating_mul(self.pitch).saturating_add(x).saturating_add(byte)
    }
}

/// Of a copy of more than one row.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Pitched {
    pub(crate) rows: usize,
    pub(crate) layers: usize,
    /// Of the source and the destination.
    pub(crate) steps: [Steps; 2],
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct CopyAction {
    /// The source and the destination.
    pub(crate) operands: [Operand; 2],
    /// In one row. With none, the operands are scratch memory, of which one byte is copied.
    pub(crate) bytes: usize,
    pub(crate) pitched: Option<Box<Pitched>>,
    /// What runs it, if the driver does not.
    pub(crate) kernel: Option<RawFunction>,
}

impl CopyAction {
    /// A plain copy is one row.
    pub(crate) fn layout(&self) -> Pitched {
        let one_row = Pitched { rows: 1, layers: 1, steps: Default::default() };
        self.pitched.as_deref().copied().unwrap_or(one_row)
    }

    /// How many bytes from its address each operand must have.
    pub(crate) fn extents(&self) -> [usize; 2] {
        let Pitched { rows, layers, steps } = self.layout();
        steps.map(|steps| {
            steps.offset([self.bytes, rows.saturating_sub(1), layers.saturating_sub(1)])
        })
    }

    pub(crate) fn has_array(&self) -> bool {
        self.operands.iter().any(|operand| operand.kind == OperandKind::Array)
    }

    pub(super) fn stand_in(&self) -> Option<KernelAction> {
        let [from, to] = self.operands;
        let args = [to.address, from.address, self.bytes as u64];
        Some(KernelAction::builtin(self.kernel?, Grid::striding(self.bytes / VECTOR_BYTES), &args))
    }

    /// Both operands have the room for their rows.
    pub(super) fn check_overlap(&self) -> Result<()> {
        let Pitched { rows, layers, steps } = self.layout();
        let [from, to] = [0, 1].map(|side| {
            let (Steps { pitch, layer_rows, .. }, skipped) =
                (steps[side], steps[side].offset([0; 3]));
            let repeats = [(rows, pitch), (layers, layer_rows.saturating_mul(pitch))];
            let repeats = repeats.map(|(count, stride)| Repeat { count, stride });
            Footprint::new(self.operands[side].address as usize + skipped, self.bytes, repeats)
        });
        if from?.overlaps(&to?) { Err(overlapping()) } else { Ok(()) }
    }

    /// Prepares this copy to replace `old` in a node: a unified operand stays unified.
    pub(super) fn succeed(&mut self, old: &Self, context: &Context) -> Result<()> {
        old.expect_no_array()?;
        for (new, old) in self.operands.iter_mut().zip(old.operands) {
            if old.kind == OperandKind::Unified {
                new.kind = old.kind;
                if new.memory == MemoryKind::Managed {
                    expect_concurrent_managed_access(context)?;
                }
            }
        }
        Ok(())
    }

    pub(super) fn expect_no_array(&self) -> Result<()> {
        if self.has_array() {
            let cause = format!("it is {self}, and arrays cannot be rebound; capture it again");
            return Err(Error::new(ErrorKind::UpdateRefused, cause));
        }
        Ok(())
    }
}

fn expect_concurrent_managed_access(context: &Context) -> Result<()> {
    context.enter(|driver| {
        let attribute = CUdevice_attribute::CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS;
        let (mut count, mut device, mut has_it) = (0, 0, 0);
        // SAFETY: `count` is a valid place.
        unsafe { driver.cuDeviceGetCount(&mut count) }?;
        for ordinal in 0..count {
            // SAFETY: both places are valid.
            unsafe {
                driver.cuDeviceGet(&mut device, ordinal)?;
                driver.cuDeviceGetAttribute(&mut has_it, attribute, device)?;
            }
            if has_it == 0 {
                let cause = format!(
                    "a unified operand cannot be managed memory, because device {ordinal} lacks \
                     concurrent managed access; use device or pinned memory"
                );
                return Err(Error::new(ErrorKind::ManagedMemory, cause));
            }
        }
        Ok(())
    })
}

impl fmt::Display for CopyAction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (bytes, [from, to]) = (self.bytes, self.operands);
        match self.layout() {
            Pitched { rows: 1, layers: 1, .. } => f.write_str("a copy")?,
            Pitched { rows, layers: 1, .. } => {
                write!(f, "a pitched copy of {rows} rows of {bytes} bytes")?;
            }
            Pitched { rows, layers, .. } => {
                write!(f, "a 3D copy of {layers} layers of {rows} rows of {bytes} bytes")?;
            }
        }
        write!(f, " from {} ({}) to {} ({})", from.memory, from.kind, to.memory, to.kind)?;
        self.kernel.map_or(Ok(()), |_| f.write_str(", run as a kernel"))
    }
}
