//! How Linux is asked for bytes that are not in the page cache.
//!
//! Filling the cache slows a read by a tenth at best, so long reads go past it. But a model that is loaded again and again
//! should come to load from memory. So each leaves one page there, and a read that finds that page goes through the cache.
#![allow(unsafe_code)]

use std::{
    fs::File,
    io,
    os::{fd::AsRawFd, unix::fs::OpenOptionsExt},
};

/// Direct reads take offsets, lengths and addresses that are multiples of the disk's blocks, which are at most this.
const BLOCK: usize = 4096;

/// A shorter read is not worth asking about.
const LEAST_BYTES: usize = 128 << 10;

/// A longer one is a header, which needs no buffer of its size.
const MOST_BYTES: usize = 4 << 20;

/// The threads keep the disk busy with reads of their own. The system's guesses would fill the cache, and with what a
/// load of some tensors does not need.
pub(super) fn ask_for_no_read_ahead(file: &File) {
    // SAFETY: the descriptor is open. The advice may be refused.
    unsafe { libc::posix_fadvise(file.as_raw_fd(), 0, 0, libc::POSIX_FADV_RANDOM) };
}

/// If so, this has begun to read its page into the cache. A file system that cannot tell has nothing missing.
fn is_missing(file: &File, offset: u64) -> bool {
    let mut byte = 0u8;
    let place = libc::iovec { iov_base: (&raw mut byte).cast(), iov_len: 1 };
    // SAFETY: the descriptor is open, and the place has room for the byte.
    let read = unsafe { libc::preadv2(file.as_raw_fd(), &place, 1, offset as _, libc::RWF_NOWAIT) };
    read < 0 && io::Error::last_os_error().kind() == io::ErrorKind::WouldBlock
}

/// Reads `bytes` straight from the disk if they are many and not cached. Gives `None` where an ordinary read must do it,
/// which also tells of any failure.
pub(super) fn read_past_cache(file: &File, offset: u64, bytes: &mut [u8]) -> Option<()> {
    let middle = offset + bytes.len() as u64 / 2;
    if !(LEAST_BYTES..=MOST_BYTES).contains(&bytes.len()) || !is_missing(file, middle) {
        return None;
    }
    // This is the same file, whatever has become of its name. It is not kept, since a model can have a thousand.
    let path = format!("/proc/self/fd/{}", file.as_raw_fd());
    let direct = File::options().read(true).custom_flags(libc::O_DIRECT).open(path).ok()?;
    let skipped = offset as usize % BLOCK;
    let len = (skipped + bytes.len()).next_multiple_of(BLOCK);
    let mut room = Vec::<u8>::with_capacity(len + BLOCK);
    let start = room.as_mut_ptr().wrapping_add(room.as_ptr().addr().wrapping_neg() % BLOCK);
    // SAFETY: `len` bytes from `start` lie within the capacity, and only bytes that were read are copied.
    unsafe {
        let read =
            libc::pread(direct.as_raw_fd(), start.cast(), len, (offset - skipped as u64) as _);
        (usize::try_from(read).ok()? >= skipped + bytes.len())
            .then(|| start.add(skipped).copy_to_nonoverlapping(bytes.as_mut_ptr(), bytes.len()))
    }
}
