//! Transfers of what host memory holds when they are described.
#![allow(unsafe_code)]

use cuda_handles::{AccessMode, Result};

use super::{pipeline, task::Task};
use crate::{
    base::error::invalid,
    memory::{
        buffer::{Memory, PinnedBuffer},
        view::{End, IntoView, Pair, Source},
    },
    op::{CopyUse, Transfer},
    strided::{layout::Layout, plan::Site},
};

/// # Safety
/// The pair's borrowed memory is valid.
pub(super) unsafe fn snapshot(pair: &Pair) -> Result<Transfer> {
    let [from, to] = pair.ends.clone();
    let Some(context) = pair.context().filter(|_| from.store.site() != Site::Device) else {
        return Err(invalid("a snapshot is of host memory, and the source is on the device"));
    };
    let (bytes, item) = (to.layout.len() * to.layout.size, to.item);
    let layout = Layout::dense(0..bytes, to.layout.size, &to.layout.shape)?;
    let store = PinnedBuffer::<u8>::zeroed(context, bytes)?.into_view()?.end.store;

    // As ordinary memory it takes no reservation, which a capturing thread would be refused.
    let on_host = End { store: store.as_host(), layout: layout.clone(), item };
    let _reservation = from.reserve(AccessMode::Read)?;
    let packing = Pair::new([from, on_host], pair.overflow)?;
    if !packing.is_empty() {
        // SAFETY: the caller's promise, and nobody else has the new memory.
        unsafe { pipeline::run(&[Task::new(&packing, None, 1)], None) }?;
    }
    Transfer::of(&Pair::new([End { store, layout, item }, to], None)?, CopyUse::Any)
}

impl Transfer {
    /// Copies what `source` holds now, each time the transfer runs. The source is on the host or in a
    /// file, and the transfer keeps its elements, converted already, in pinned memory of its own.
    pub fn snapshot<S, D>(source: S, destination: D) -> Result<Self>
    where
        S: Source,
        D: IntoView<Element = S::Element, Place: Memory>,
    {
        // SAFETY: the operands are borrowed until this returns.
        let transfer = Pair::of(source, destination).and_then(|pair| unsafe { snapshot(&pair) });
        transfer.map_err(|error| error.reporting("describe a transfer"))
    }
}
