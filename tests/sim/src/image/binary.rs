//! Cubins, and the choice among the images of a fatbin.

use std::{cmp::Reverse, collections::BTreeMap, ffi::CStr, slice};

use cuda_sys::CUresult;

use super::{Bounds, Entry, Kernels, Rejection, architecture, read, volume};
use crate::Options;

const NO_BINARY: Rejection = (CUresult::CUDA_ERROR_NO_BINARY_FOR_GPU, String::new());

/// A place in a binary image, which says itself how long it is.
#[derive(Clone, Copy)]
struct Place(*const u8);

impl Place {
    fn at(self, offset: usize) -> Self {
        Self(self.0.wrapping_add(offset))
    }

    /// # Safety
    /// The image has `size` bytes here, for as long as the result is used.
    unsafe fn bytes<'a>(self, size: usize) -> &'a [u8] {
        // SAFETY: the caller's promise.
        unsafe { slice::from_raw_parts(self.0, size) }
    }

    /// # Safety
    /// The image has `size` bytes at `offset`.
    unsafe fn int(self, offset: usize, size: usize) -> usize {
        // SAFETY: the caller's promise.
        let bytes = unsafe { self.at(offset).bytes(size) };
        bytes.iter().rev().fold(0, |value, &byte| value << 8 | usize::from(byte))
    }
}

/// Machine code runs on the later GPUs of its generation too.
fn runs_on(built_for: usize, options: &Options) -> bool {
    let ours = architecture(options) as usize;
    built_for <= ours && built_for / 10 == ours / 10
}

/// # Safety
/// These `len` bytes are the attributes of a kernel.
unsafe fn entry(attributes: Place, len: usize, options: &Options) -> Entry {
    const SIZED_VALUE: usize = 0x04;
    const MAX_BLOCK: usize = 0x05;
    const REQUIRED_BLOCK: usize = 0x10;
    const PARAMETER: usize = 0x17;
    const REQUIRED_CLUSTER: usize = 0x3D;
    const NEEDS_CLUSTER: usize = 0x3E;
    const MAX_CLUSTER: usize = 0x3F;
    const LARGE_PARAMETER: usize = 0x45;
    let (mut params, mut bounds, mut next) = (BTreeMap::new(), Bounds::none(options), 0);
    while next < len {
        // SAFETY: the caller's promise, and each attribute has the fields of its kind.
        let int = |offset, size| unsafe { attributes.int(next + offset, size) };
        let shape = || [4, 8, 12].map(|offset| int(offset, 4) as u32);
        match int(1, 1) {
            id @ (PARAMETER | LARGE_PARAMETER) => {
                let size = if id == PARAMETER { int(12, 4) >> 18 } else { int(12, 2) };
                params.insert(int(8, 2), int(10, 2)..int(10, 2) + size);
            }
            MAX_BLOCK => bounds.max_threads = volume(shape()),
            REQUIRED_BLOCK => bounds.block = shape(),
            REQUIRED_CLUSTER => bounds.cluster = shape(),
            NEEDS_CLUSTER => bounds.needs_cluster = true,
            MAX_CLUSTER => bounds.max_cluster_blocks = int(4, 4) as u32,
            _ => {}
        }
        next += 4 + if int(0, 1) == SIZED_VALUE { int(2, 2) } else { 0 };
    }
    Entry { params: params.into_values().collect(), bounds, program: None }
}

/// Each kernel has a section `.nv.info.NAME` of attributes.
///
/// # Safety
/// It is a well-formed cubin.
pub(super) unsafe fn cubin(image: *const u8, options: &Options) -> Result<Kernels, Rejection> {
    let elf = Place(image);
    // SAFETY: all offsets come from the image.
    unsafe {
        // The newer of the two ABIs has the architecture one byte further up in the flags.
        if !runs_on(elf.int(0x30 + usize::from(elf.int(8, 1) >= 8), 1), options) {
            return Err(NO_BINARY);
        }
        let section = |index: usize| elf.at(elf.int(0x28, 8) + index * elf.int(0x3A, 2));
        let names = elf.at(section(elf.int(0x3E, 2)).int(24, 8));
        let kernel = |header: Place| {
            let name = CStr::from_ptr(names.at(header.int(0, 4)).0.cast()).to_string_lossy();
            let name = name.strip_prefix(".nv.info.")?.into();
            Some((name, entry(elf.at(header.int(24, 8)), header.int(32, 8), options)))
        };
        Ok((0..elf.int(0x3C, 2)).map(section).filter_map(kernel).collect())
    }
}

/// The image behind a header, with a terminator.
///
/// # Safety
/// It is the header of an image in a well-formed fatbin.
unsafe fn unpack(header: Place) -> Option<Vec<u8>> {
    const LZ4: usize = 0x2000;
    const ZSTD: usize = 0x8000;
    // SAFETY: all offsets come from the image.
    let mut image = unsafe {
        let (payload, flags) = (header.at(header.int(4, 4)), header.int(40, 8));
        let (compressed, mut image) = (payload.bytes(header.int(16, 4)), Vec::new());
        if flags & LZ4 != 0 {
            image = lz4_flex::block::decompress(compressed, header.int(56, 8)).ok()?;
        } else if flags & ZSTD != 0 {
            image.reserve(header.int(56, 8));
            ruzstd::decoding::FrameDecoder::new().decode_all_to_vec(compressed, &mut image).ok()?;
        } else {
            image.extend(payload.bytes(header.int(8, 8)));
        }
        image
    };
    image.push(0);
    Some(image)
}

/// Takes the newest machine code that the GPU runs, or else the newest PTX that is not for a later one.
///
/// # Safety
/// It is a well-formed fatbin.
pub(super) unsafe fn fatbin(image: *const u8, options: &Options) -> Result<Kernels, Rejection> {
    const PTX: usize = 1;
    const CUBIN: usize = 2;
    let (image, mut fitting) = (Place(image), Vec::new());
    // SAFETY: all offsets come from the image, and each payload is PTX or a well-formed cubin.
    unsafe {
        let (mut next, end) = (image.int(6, 2), image.int(6, 2) + image.int(8, 8));
        while next < end {
            let header = image.at(next);
            let (kind, built_for) = (header.int(0, 2), header.int(28, 4));
            if kind == CUBIN && runs_on(built_for, options)
                || kind == PTX && built_for <= architecture(options) as usize
            {
                fitting.push((Reverse((kind, built_for)), header));
            }
            next += header.int(4, 4) + header.int(8, 8);
        }
        fitting.sort_by_key(|&(rank, _)| rank);
        let load = |(_, header)| match unpack(header) {
            Some(image) => read(image.as_ptr(), options),
            None => Err((CUresult::CUDA_ERROR_INVALID_IMAGE, "cannot decompress an image".into())),
        };
        // PTX can be for one architecture alone, which leaves the next best.
        let mut outcomes = fitting.into_iter().map(load);
        let best = outcomes.next().unwrap_or(Err(NO_BINARY));
        best.or_else(|rejection| match rejection.0 {
            CUresult::CUDA_ERROR_INVALID_PTX => outcomes.find_map(Result::ok).ok_or(rejection),
            _ => Err(rejection),
        })
    }
}
