//! How much memory the process and the device have in use.

use std::{error::Error, fs};

use crate::Rig;

/// The process's resident memory in KiB, on Linux.
pub fn resident_kib() -> Result<usize, Box<dyn Error>> {
    let status = fs::read_to_string("/proc/self/status")?;
    let resident = status.split_once("VmRSS:").and_then(|(_, rest)| rest.split_whitespace().next());
    Ok(resident.ok_or("no resident size")?.parse()?)
}

impl Rig {
    /// The bytes that are used on a real device, by any process.
    pub fn device_used(&self) -> Result<usize, Box<dyn Error>> {
        let (mut free, mut total) = (0, 0);
        // SAFETY: both places are valid.
        self.raw(|driver| unsafe { driver.cuMemGetInfo(&mut free, &mut total) })?;
        Ok(total - free)
    }

    /// The process's resident memory and all that is used on a real device, in MiB.
    pub fn memory_mib(&self) -> Result<[usize; 2], Box<dyn Error>> {
        Ok([resident_kib()? >> 10, self.device_used()? >> 20])
    }
}
