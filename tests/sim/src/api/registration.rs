//! Pinning the caller's memory where it lies.

use std::{
    ffi::{c_uint, c_void},
    fs,
    ops::Range,
    path::Path,
};

use cuda_sys::*;

use super::{Out, memory::free};
use crate::{
    call::Call,
    memory::Place,
    objects::{Failure, INVALID_VALUE, Outcome},
};

const PAGE: u64 = 4096;
const HUGE_PAGE: u64 = 2 << 20;

/// One of the process's mappings.
struct Mapping {
    addresses: Range<u64>,
    is_writable: bool,
    is_private_file: bool,
    /// Only `smaps` tells.
    forbids_huge_pages: bool,
}

/// Those that meet `range`, from Linux's list of this name. Elsewhere there are none, and all memory counts as writable.
fn mappings(list: &str, range: &Range<u64>) -> Vec<Mapping> {
    let parse = |line: &str| {
        let mut fields = line.split_ascii_whitespace();
        let ((start, end), access) = (fields.next()?.split_once('-')?, fields.next()?);
        Some(Mapping {
            addresses: u64::from_str_radix(start, 16).ok()?..u64::from_str_radix(end, 16).ok()?,
            is_writable: access.contains('w'),
            is_private_file: access.contains('p') && fields.nth(2)? != "0",
            forbids_huge_pages: false,
        })
    };
    let (text, mut all) =
        (fs::read(Path::new("/proc/self").join(list)).unwrap_or_default(), Vec::<Mapping>::new());
    for line in String::from_utf8_lossy(&text).lines() {
        match (line.strip_prefix("VmFlags:"), all.last_mut()) {
            (Some(flags), Some(last)) => last.forbids_huge_pages = flags.contains(" nh"),
            _ => all.extend(parse(line)),
        }
    }
    all.retain(|it| it.addresses.start < range.end && range.start < it.addresses.end);
    all
}

/// Whether the real driver can hang when it pins `range` read-only.
fn can_hang(range: &Range<u64>) -> bool {
    let hangs = |it: &Mapping| it.is_private_file && !it.is_writable && !it.forbids_huge_pages;
    range.end - range.start >= HUGE_PAGE
        && Path::new("/sys/kernel/mm/transparent_hugepage").exists()
        && mappings("smaps", range).iter().any(hangs)
}

pub(crate) fn cuMemHostRegister(
    call: &mut Call<'_>,
    start: *mut c_void,
    len: usize,
    flags: c_uint,
) -> Outcome {
    let (device, address) = (call.device, start.expose_provenance() as u64);
    let range = address..address.checked_add(len as u64).ok_or(INVALID_VALUE)?;
    let is_read_only = flags & CU_MEMHOSTREGISTER_READ_ONLY != 0;
    let is_writable = mappings("maps", &range).iter().all(|it| it.is_writable);
    let heap = &mut call.state().heap;
    match heap.within(range.clone()).next() {
        Some(other) if other.is_registered() => {
            return Err(Failure::Code(CUresult::CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED));
        }
        Some(_) => return Err(INVALID_VALUE),
        None => {}
    }
    let pages = range.start / PAGE * PAGE..range.end.next_multiple_of(PAGE);
    let is_refused = match is_read_only {
        true => heap.within(pages).any(|it| it.is_registered() && !it.is_read_only),
        false => !is_writable,
    };
    if is_refused {
        return Err(INVALID_VALUE);
    }
    if is_read_only && can_hang(&range) {
        let misuse =
            "pinning a private, read-only mapping of a file can hang unless it forbids huge pages";
        return Err(Failure::Misuse(misuse.into()));
    }
    heap.register(start.cast(), device, len, is_read_only).ok_or(INVALID_VALUE)
}

pub(crate) fn cuMemHostUnregister(call: &mut Call<'_>, start: *mut c_void) -> Outcome {
    if call
        .state()
        .heap
        .at(start.addr() as u64, Place::Pinned)
        .is_some_and(|it| !it.is_registered())
    {
        return Err(Failure::Misuse("allocated memory is unregistered".into()));
    }
    free(call, start.addr() as u64, &[Place::Pinned])
}

pub(crate) fn cuMemHostGetDevicePointer(
    call: &mut Call<'_>,
    out: Out<CUdeviceptr>,
    start: *mut c_void,
    _flags: c_uint,
) -> Outcome {
    call.state().heap.at(start.addr() as u64, Place::Pinned).ok_or(INVALID_VALUE)?;
    out.set(start.addr() as u64)
}

/// Refuses the host's side of a copy if it starts in pinned memory and runs past its end.
pub(super) fn expect_one_kind(call: &mut Call<'_>, start: *const c_void, len: usize) -> Outcome {
    let (heap, address) = (&call.state().heap, start.addr() as u64);
    if heap.find(address, 1).is_ok() && heap.find(address, len).is_err() {
        Err(INVALID_VALUE)
    } else {
        Ok(())
    }
}
