//! Views of buffers.

use bytemuck::Pod;
use cuda_handles::{DeviceMemory, Error, PinnedMemory, Result, sys::CUdeviceptr};

use super::{End, IntoView, Mapped, Store, View};
use crate::{
    base::error::invalid,
    device::context::Context,
    memory::buffer::{Allocate, Buffer, Memory, Storage},
    strided::{
        element::{Dynamic, ElementType, Item},
        layout::{Layout, byte_count},
    },
};

/// A view of a [`DeviceBuffer`](crate::DeviceBuffer).
pub type DeviceView<T> = View<T, DeviceMemory>;

/// A view of a [`PinnedBuffer`](crate::PinnedBuffer). The host reaches it through
/// [guards](View::read).
pub type PinnedView<T> = View<T, PinnedMemory>;

impl<T: Pod, M: Memory> IntoView for &Buffer<T, M> {
    type Element = T;
    type Place = M;

    #[inline]
    fn into_view(self) -> Result<View<T, M>> {
        let mapped = Mapped { memory: self.memory().to_any(), context: self.context().clone() };
        let layout = Layout::run(self.bytes(), size_of::<T>());
        Ok(View::of(End { store: Store::Mapped(mapped), layout, item: Item::of::<T>()? }))
    }
}

impl<M: Allocate> View<Dynamic, M> {
    /// New row-major elements whose bytes are zero, on the device or pinned.
    pub fn zeroed(context: &Context, element: ElementType, shape: &[usize]) -> Result<Self> {
        let bytes =
            byte_count(shape, element.size()).map_err(|e| e.reporting("allocate a view"))?;
        Buffer::<u8, M>::zeroed(context, bytes)?.into_view()?.reinterpret(element, shape)
    }
}

impl<T, M: Memory> View<T, M> {
    /// The device's address of the element whose indices are all 0. As with [`Buffer::address`], it keeps
    /// nothing alive, and the memory counts as [lent](Buffer#lent-memory) from here on.
    pub fn address(&self) -> CUdeviceptr {
        self.end.store.mapped().inspect(|mapped| mapped.memory.lend());
        self.start()
    }

    fn start(&self) -> CUdeviceptr {
        self.end.store.base() + self.end.layout.offset as u64
    }
}

impl<T: Pod, M: Memory> View<T, M> {
    /// The elements, which must be contiguous and aligned, as a buffer for a kernel to take.
    pub fn to_buffer(&self) -> Result<Buffer<T, M>> {
        let buffer = |bytes| {
            let Mapped { memory, context } = self.end.store.mapped()?;
            let is_aligned = self.start().is_multiple_of(align_of::<T>() as u64);
            Some(Buffer::of(M::from_any(memory).filter(|_| is_aligned)?, bytes, context))
        };
        let unaligned =
            || invalid(format!("{:#x} is not aligned for {}", self.start(), self.end.item));
        (self.end.layout.contiguous().and_then(|bytes| buffer(bytes).ok_or_else(unaligned)))
            .map_err(|error: Error| error.reporting("make a buffer of a view"))
    }
}
