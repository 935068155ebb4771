//! A mapped file, as `memmap2` would give it.

use std::{
    fs::File,
    io,
    ops::{Deref, DerefMut},
    os::fd::AsRawFd,
    path::Path,
    ptr, slice,
};

/// All of a file that nothing changes meanwhile.
pub struct Mapping {
    start: *mut u8,
    len: usize,
    is_writable: bool,
}

// SAFETY: it owns its pages.
unsafe impl Send for Mapping {}

impl Mapping {
    /// Read-only and shared, as `memmap2` maps by default.
    pub fn shared(path: impl AsRef<Path>) -> Self {
        Self::new(path.as_ref(), libc::PROT_READ, libc::MAP_SHARED)
    }

    /// Read-only and private.
    pub fn private(path: impl AsRef<Path>) -> Self {
        Self::new(path.as_ref(), libc::PROT_READ, libc::MAP_PRIVATE)
    }

    /// Writable, and the writes do not reach the file.
    pub fn copy_on_write(path: impl AsRef<Path>) -> Self {
        Self::new(path.as_ref(), libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE)
    }

    fn new(path: &Path, access: i32, sharing: i32) -> Self {
        let file = File::open(path).unwrap();
        let len = file.metadata().unwrap().len() as usize;
        // SAFETY: the system chooses the address.
        let start =
            unsafe { libc::mmap(ptr::null_mut(), len, access, sharing, file.as_raw_fd(), 0) };
        assert_ne!(start, libc::MAP_FAILED, "{}", io::Error::last_os_error());
        Self { start: start.cast(), len, is_writable: access & libc::PROT_WRITE != 0 }
    }
}

impl Deref for Mapping {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the pages are mapped until the drop.
        unsafe { slice::from_raw_parts(self.start, self.len) }
    }
}

impl DerefMut for Mapping {
    fn deref_mut(&mut self) -> &mut [u8] {
        assert!(self.is_writable);
        // SAFETY: as above, and they can be written.
        unsafe { slice::from_raw_parts_mut(self.start, self.len) }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: nothing borrows the pages.
        unsafe { libc::munmap(self.start.cast(), self.len) };
    }
}
