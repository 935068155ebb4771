//! The log on the device to which probes append.

use cuda_handles::Result;

use super::kernels::Entry;
use crate::{device::context::Context, memory::buffer::DeviceBuffer};

/// They take 24 MiB. Later ones are dropped.
pub(crate) const LOG_ENTRIES: usize = 1 << 20;

pub(super) struct Log {
    len: DeviceBuffer<u64>,
    entries: DeviceBuffer<Entry>,
}

impl Log {
    pub(super) fn new(context: &Context) -> Result<Self> {
        let entries = DeviceBuffer::zeroed(context, LOG_ENTRIES)?;
        Ok(Self { len: DeviceBuffer::zeroed(context, 1)?, entries })
    }

    pub(super) fn argument(&self) -> (&DeviceBuffer<u64>, &DeviceBuffer<Entry>, u64) {
        (&self.len, &self.entries, LOG_ENTRIES as u64)
    }

    /// Its entries, and whether those are all. The caller has waited for the launches, since reads
    /// do not know of probes.
    pub(super) fn read(&self) -> Result<(Vec<Entry>, bool)> {
        let len = self.len.to_vec()?[0];
        let kept = len.min(LOG_ENTRIES as u64);
        Ok((self.entries.slice(..kept as usize)?.to_vec()?, kept == len))
    }
}
