//! What a context keeps after its users are done with it: for reuse, or because giving it back
//! would wait for the device.
#![allow(unsafe_code)]

use std::{collections::BTreeMap, ffi::c_void, mem, sync::Mutex};

use cuda_sys::{CUevent_st, CUmod_st, Driver};

use crate::{error::Result, handle::Raw, sync::lock};

/// How much unused pinned memory an idle context keeps.
const IDLE_PINNED_BYTES: usize = 256 << 20;

/// An allocation of `cuMemHostAlloc`.
pub(crate) struct Block {
    pub(crate) start: Raw<c_void>,
    pub(crate) capacity: usize,
}

#[derive(Default)]
struct PutOff {
    /// Streams that have had work lately. With none, the context counts as idle.
    busy_streams: usize,
    modules: Vec<Raw<CUmod_st>>,
    /// By capacity. No list is empty.
    blocks: BTreeMap<usize, Vec<Block>>,
    block_bytes: usize,
}

impl PutOff {
    fn take_block(&mut self, capacity: usize) -> Option<Block> {
        let blocks = self.blocks.get_mut(&capacity)?;
        let block = blocks.pop();
        if blocks.is_empty() {
            self.blocks.remove(&capacity);
        }
        self.block_bytes -= capacity;
        block
    }

    fn take_largest_block(&mut self) -> Option<Block> {
        self.take_block(*self.blocks.last_key_value()?.0)
    }
}

/// Everything in here is unused by any queued work. Methods that take a driver need the context
/// to be current.
#[derive(Default)]
pub(crate) struct Spares {
    /// Keeps streams from becoming busy while pinned memory is freed. Behind a kernel that slipped
    /// in, that call would stall every thread's launches until the kernel ended.
    quiet: Mutex<()>,
    put_off: Mutex<PutOff>,
    events: Mutex<Vec<Raw<CUevent_st>>>,
}

impl Spares {
    pub(crate) fn keep_event(&self, event: Raw<CUevent_st>) {
        lock(&self.events).push(event);
    }

    pub(crate) fn take_event(&self) -> Option<Raw<CUevent_st>> {
        lock(&self.events).pop()
    }

    pub(crate) fn keep_module(&self, module: Raw<CUmod_st>) {
        lock(&self.put_off).modules.push(module);
    }

    pub(crate) fn keep_block(&self, block: Block) {
        let mut put_off = lock(&self.put_off);
        put_off.block_bytes += block.capacity;
        put_off.blocks.entry(block.capacity).or_default().push(block);
    }

    pub(crate) fn take_block(&self, capacity: usize) -> Option<Block> {
        lock(&self.put_off).take_block(capacity)
    }

    pub(crate) fn stream_became_busy(&self) {
        let _quiet = lock(&self.quiet);
        lock(&self.put_off).busy_streams += 1;
    }

    pub(crate) fn stream_fell_idle(&self) {
        lock(&self.put_off).busy_streams -= 1;
    }

    pub(super) fn has_release_due(&self) -> bool {
        let put_off = lock(&self.put_off);
        put_off.busy_streams == 0
            && (!put_off.modules.is_empty() || put_off.block_bytes > IDLE_PINNED_BYTES)
    }

    /// Releases, one at a time and only while no stream is busy, what an idle context does not keep.
    pub(super) fn release_while_idle(&self, driver: &Driver) -> Result<()> {
        loop {
            let (quiet, mut put_off) = (lock(&self.quiet), lock(&self.put_off));
            if put_off.busy_streams > 0 {
                return Ok(());
            } else if let Some(module) = put_off.modules.pop() {
                drop((put_off, quiet));
                // SAFETY: nothing uses a spare, and this one has left the list.
                unsafe { driver.cuModuleUnload(module.0) }?;
            } else if put_off.block_bytes > IDLE_PINNED_BYTES
                && let Some(block) = put_off.take_largest_block()
            {
                drop(put_off);
                // SAFETY: nothing uses a spare, and this one has left the list.
                unsafe { driver.cuMemFreeHost(block.start.0) }?;
            } else {
                return Ok(());
            }
        }
    }

    /// Releases everything, which may wait for the device. Goes on past an error, and returns it.
    pub(super) fn release_all(&self, driver: &Driver) -> Result<()> {
        let (modules, blocks) = {
            let mut put_off = lock(&self.put_off);
            put_off.block_bytes = 0;
            (mem::take(&mut put_off.modules), mem::take(&mut put_off.blocks))
        };
        let events = mem::take(&mut *lock(&self.events));
        let mut outcome = Ok(());
        // SAFETY: nothing uses a spare, and these have left their lists.
        unsafe {
            for module in modules {
                outcome = outcome.and(driver.cuModuleUnload(module.0));
            }
            for block in blocks.into_values().flatten() {
                outcome = outcome.and(driver.cuMemFreeHost(block.start.0));
            }
            for event in events {
                outcome = outcome.and(driver.cuEventDestroy(event.0));
            }
        }
        Ok(outcome?)
    }
}
