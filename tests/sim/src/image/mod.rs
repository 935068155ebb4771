//! Reads what the driver checks of PTX, a cubin or a fatbin: which GPUs it is for, and its kernels'
//! names, parameters and launch bounds. Of the code it reads only whether a kernel has a `griddepcontrol.wait`.

mod binary;
mod ptx;

use std::{collections::BTreeMap, ffi::CStr, ops::Range, sync::Arc};

use cuda_sys::{CUresult, Version};

use crate::{Options, ptx::Program};

pub(crate) const MAX_THREADS: u32 = 1024;

/// The launches that a kernel allows. A shape is all zeros if it asks for none.
#[derive(Clone, Copy)]
pub(crate) struct Bounds {
    pub(crate) max_threads: u32,
    block: [u32; 3],
    /// Whether a block of one thread passes for the one that it asks for.
    takes_one_thread: bool,
    pub(crate) cluster: [u32; 3],
    max_cluster_blocks: u32,
    needs_cluster: bool,
    pub(crate) allows_large_clusters: bool,
    /// Whether it has a wait for the kernels before it, or its code cannot be read.
    pub(crate) may_start_early: bool,
}

impl Bounds {
    fn none(options: &Options) -> Self {
        Self {
            max_threads: MAX_THREADS,
            block: [0; 3],
            takes_one_thread: options.version >= Version::new(13, 0),
            cluster: [0; 3],
            max_cluster_blocks: if options.compute_capability >= (9, 0) { 16 } else { 0 },
            needs_cluster: false,
            allows_large_clusters: false,
            may_start_early: true,
        }
    }

    pub(crate) fn allow_block(&self, threads: [u32; 3]) -> bool {
        volume(threads) <= self.max_threads
            && ([[0; 3], threads].contains(&self.block)
                || self.takes_one_thread && threads == [1; 3])
    }

    pub(crate) fn allow_cluster(&self, blocks: [u32; 3], cluster: [u32; 3]) -> bool {
        let limit = if self.allows_large_clusters { 16 } else { 8 };
        (0..3).all(|axis| blocks[axis].checked_rem(cluster[axis]) == Some(0))
            && volume(cluster) <= self.max_cluster_blocks.min(limit)
            && [[0; 3], cluster].contains(&self.cluster)
    }

    pub(crate) fn lack_cluster(&self, given: [u32; 3]) -> bool {
        self.needs_cluster && [self.cluster, given] == [[0; 3]; 2]
    }
}

fn volume(shape: [u32; 3]) -> u32 {
    shape.into_iter().fold(1, u32::saturating_mul)
}

pub(crate) struct Entry {
    /// As ranges of its packed arguments.
    pub(crate) params: Vec<Range<usize>>,
    pub(crate) bounds: Bounds,
    /// Its module, unless that is machine code.
    pub(crate) program: Option<Arc<Program>>,
}

pub(crate) type Kernels = BTreeMap<String, Entry>;

/// The result code, and the JIT log.
pub(crate) type Rejection = (CUresult, String);

/// The compute capability as a target names it, such as 90.
fn architecture(options: &Options) -> u32 {
    let (major, minor) = options.compute_capability;
    u32::from(major) * 10 + u32::from(minor)
}

/// # Safety
/// `image` is a C string, or a well-formed cubin or fatbin.
pub(crate) unsafe fn read(image: *const u8, options: &Options) -> Result<Kernels, Rejection> {
    // SAFETY: the caller's promise. No magic number holds a NUL, so no comparison passes one.
    unsafe {
        let starts_with = |magic: [u8; 4]| (0..4).all(|index| *image.add(index) == magic[index]);
        if starts_with(*b"\x7fELF") {
            binary::cubin(image, options)
        } else if starts_with(0xBA55_ED50_u32.to_le_bytes()) {
            binary::fatbin(image, options)
        } else {
            ptx::read(&CStr::from_ptr(image.cast()).to_string_lossy(), options)
        }
    }
}
