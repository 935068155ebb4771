//! Copies a walk whose source is a file. It is read, not mapped, since a file can change or shrink.
#![allow(unsafe_code)]

mod stamp;

use std::{
    fs::File,
    io,
    path::{Path, PathBuf},
    slice,
};

use cuda_handles::{Error, ErrorKind, Result};

use self::stamp::Stamp;
use super::{lines, stores::Stores};
use crate::strided::plan::{DESTINATION, SOURCE, Walk};

/// What must be picked over or converted is read in parts of this size, which stay in the cache.
const PART_BYTES: usize = 256 << 10;

/// Reading past a gap of this size costs as much as another call.
const GAP_BYTES: usize = 8 << 10;

/// A file whose reads give the bytes that it had when it was opened, or an error.
pub(crate) struct SourceFile {
    file: File,
    path: PathBuf,
    stamp: Stamp,
}

fn unreadable(error: io::Error) -> Error {
    Error::new(ErrorKind::File, error.to_string())
}

#[cfg_attr(not(feature = "safetensors"), expect(dead_code))]
impl SourceFile {
    pub(crate) fn open(path: &Path) -> Result<Self> {
        // Opening a pipe would wait for a writer.
        if !path.metadata().map_err(unreadable)?.is_file() {
            return Err(Error::new(ErrorKind::File, "it is not a regular file")
                .advising("save its contents to one, which can be read at any offset"));
        }
        let file = File::open(path).map_err(unreadable)?;
        let stamp = Stamp::settled(&file).map_err(unreadable)?;
        let opened = Self { file, path: std::path::absolute(path).map_err(unreadable)?, stamp };
        // Only its header is read for now.
        opened.allow_reading_ahead(false);
        Ok(opened)
    }

    pub(crate) fn len(&self) -> u64 {
        self.stamp.len()
    }

    pub(crate) fn read_at(&self, offset: u64, bytes: &mut [u8]) -> Result<()> {
        self.checked(read_exactly(&self.file, offset, bytes))
    }
}

impl SourceFile {
    /// Says whether the system may read more than it is asked for. Only Linux is told.
    #[cfg_attr(not(target_os = "linux"), expect(unused_variables))]
    pub(crate) fn allow_reading_ahead(&self, is_allowed: bool) {
        #[cfg(target_os = "linux")]
        {
            use std::os::fd::AsRawFd;
            let advice = if is_allowed { libc::POSIX_FADV_NORMAL } else { libc::POSIX_FADV_RANDOM };
            // SAFETY: the descriptor is open. The advice may be refused.
            unsafe { libc::posix_fadvise(self.file.as_raw_fd(), 0, 0, advice) };
        }
    }

    /// A write changes the stamp before the bytes, so a stamp that holds after a read vouches for it.
    fn checked(&self, read: Result<()>) -> Result<()> {
        let checked = match self.stamp.holds(&self.file, &self.path) {
            Ok(true) => read,
            Ok(false) => Err(changed("it has been changed since it was opened")),
            Err(error) => Err(unreadable(error)),
        };
        checked.map_err(|error| error.reporting(format_args!("read {}", self.path.display())))
    }
}

fn changed(cause: &str) -> Error {
    Error::new(ErrorKind::File, cause)
        .advising("open it again, and replace a file that is in use by renaming another over it")
}

fn read_exactly(file: &File, offset: u64, bytes: &mut [u8]) -> Result<()> {
    #[cfg(unix)]
    use std::os::unix::fs::FileExt;
    #[cfg(windows)]
    use std::os::windows::fs::FileExt;

    let mut done = 0;
    while done < bytes.len() {
        #[cfg(unix)]
        let read = file.read_at(&mut bytes[done..], offset + done as u64);
        #[cfg(windows)]
        let read = file.seek_read(&mut bytes[done..], offset + done as u64);
        let cause = match read {
            Ok(0) => changed("it has become shorter since it was opened"),
            Ok(len) => {
                done += len;
                continue;
            }
            Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
            Err(error) => unreadable(error),
        };
        return Err(cause.reporting(format_args!("read {} bytes at offset {offset}", bytes.len())));
    }
    Ok(())
}

/// # Safety
/// As for [`lines::copy`], of the destination.
pub(crate) unsafe fn read(source: &SourceFile, walk: &Walk, stores: Stores) -> Result<()> {
    let walk = walk.clone().in_order_of(SOURCE);
    // SAFETY: the caller's promise.
    source.checked(unsafe { read_through(&source.file, walk, stores, &mut Vec::new()) })
}

/// The walk is in the source's order.
///
/// # Safety
/// As for [`read`].
unsafe fn read_through(
    file: &File,
    mut walk: Walk,
    stores: Stores,
    part: &mut Vec<u8>,
) -> Result<()> {
    if walk.is_linear() {
        let to = lines::pointer(walk.starts[DESTINATION]);
        // SAFETY: the caller's promise, and the destination has no gaps.
        let bytes = unsafe { slice::from_raw_parts_mut(to, walk.bytes(DESTINATION)) };
        return read_exactly(file, walk.starts[SOURCE], bytes);
    }
    let span = walk.footprint(SOURCE, 0)?.span().len();
    if let Some(axis) = walk.dims.iter().position(|dim| dim.strides[SOURCE] > 0) {
        let (len, stride) = (walk.dims[axis].len, walk.dims[axis].strides[SOURCE] as usize);
        let gap = stride.saturating_sub(span - (len - 1) * stride);
        if span > PART_BYTES || gap > GAP_BYTES {
            return [(0, len / 2), (len / 2, len - len / 2)].into_iter().try_for_each(
                |(first, len)| {
                    let mut half = walk.clone();
                    half.narrow(axis, first, len);
                    // SAFETY: the caller's promise.
                    unsafe { read_through(file, half.in_order_of(SOURCE), stores, part) }
                },
            );
        }
    }
    part.resize(span.max(part.len()), 0);
    read_exactly(file, walk.starts[SOURCE], &mut part[..span])?;
    walk.starts[SOURCE] = part.as_ptr().expose_provenance() as u64;
    // SAFETY: the caller's promise, and the source's elements are now in `part`.
    unsafe { lines::copy(&walk.in_order_of(DESTINATION), stores) };
    Ok(())
}
