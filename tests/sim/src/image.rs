//! Reads the kernels' names and parameters from PTX, a cubin or a fatbin. The code is not read.

use std::{collections::BTreeMap, ffi::CStr, ops::Range, slice};

use cuda_sys::CUresult;

pub(crate) struct Entry {
    /// As ranges of its packed arguments.
    pub(crate) params: Vec<Range<usize>>,
    /// Zeros for none. It is read only from PTX.
    pub(crate) required_cluster: [u32; 3],
}

pub(crate) type Kernels = BTreeMap<String, Entry>;

/// The result code, and the JIT log.
pub(crate) type Rejection = (CUresult, String);

/// A binary image, which says itself how long it is.
#[derive(Clone, Copy)]
struct Image(*const u8);

impl Image {
    fn at(self, offset: usize) -> Self {
        Self(self.0.wrapping_add(offset))
    }

    /// # Safety
    /// The image has `size` bytes at `offset`.
    unsafe fn int(self, offset: usize, size: usize) -> usize {
        // SAFETY: the caller's promise.
        let bytes = unsafe { slice::from_raw_parts(self.at(offset).0, size) };
        bytes.iter().rev().fold(0, |value, &byte| value << 8 | usize::from(byte))
    }

    /// # Safety
    /// A C string starts here.
    unsafe fn text(self) -> String {
        // SAFETY: the caller's promise.
        unsafe { CStr::from_ptr(self.0.cast()) }.to_string_lossy().into_owned()
    }
}

/// # Safety
/// `image` is a C string, or a well-formed cubin or fatbin.
pub(crate) unsafe fn read(image: *const u8) -> Result<Kernels, Rejection> {
    let image = Image(image);
    // SAFETY: the caller's promise. No magic number holds a NUL, so no comparison passes one.
    unsafe {
        let starts_with =
            |magic: [u8; 4]| (0..4).all(|index| image.int(index, 1) == usize::from(magic[index]));
        if starts_with(*b"\x7fELF") {
            cubin(image)
        } else if starts_with(0xBA55_ED50_u32.to_le_bytes()) {
            fatbin(image)
        } else {
            ptx(&image.text())
        }
    }
}

/// Reads `.param [.align N] .TYPE NAME[[COUNT]]` as an alignment and a size.
fn ptx_param(text: &str) -> Option<(usize, usize)> {
    let words: Vec<_> = text.split_whitespace().collect();
    let bits = |word: &&str| word.strip_prefix('.')?.get(1..)?.parse::<usize>().ok();
    let size = words.iter().find_map(bits)? / 8;
    let align = match words[..] {
        [".param", ".align", align, ..] => align.parse().ok()?,
        [".param", ..] => size,
        _ => return None,
    };
    let count = match words.last()?.split_once('[') {
        Some((_, count)) => count.strip_suffix(']')?.parse().ok()?,
        None => 1,
    };
    Some((align, size.checked_mul(count)?)).filter(|_| align > 0)
}

/// Reads `.reqnctapercluster X[, Y[, Z]]` before an entry's body.
fn ptx_cluster(entry: &str) -> [u32; 3] {
    let header = entry.split('{').next().unwrap_or_default();
    let Some((_, rest)) = header.split_once(".reqnctapercluster") else { return [0; 3] };
    let mut sizes = rest.split([',', '.']).map_while(|size| size.trim().parse().ok());
    [(); 3].map(|()| sizes.next().unwrap_or(1))
}

fn ptx(text: &str) -> Result<Kernels, Rejection> {
    let invalid = |log: String| (CUresult::CUDA_ERROR_INVALID_PTX, log);
    let lines = text.lines().map(|line| line.split_once("//").map_or(line, |(code, _)| code));
    let code = lines.collect::<Vec<_>>().join("\n");
    if !code.trim_start().starts_with(".version") {
        return Err(invalid("missing .version directive at the start".into()));
    }
    let mut kernels = Kernels::new();
    for entry in code.split(".entry").skip(1) {
        let header =
            entry.split_once('(').and_then(|(name, rest)| Some((name, rest.split_once(')')?.0)));
        let (name, params) = header.ok_or_else(|| invalid("an .entry has no parameters".into()))?;
        let (mut ranges, mut end) = (Vec::new(), 0usize);
        for param in params.split(',').map(str::trim).filter(|param| !param.is_empty()) {
            let (align, size) =
                ptx_param(param).ok_or_else(|| invalid(format!("parsing error near '{param}'")))?;
            let start = end.next_multiple_of(align);
            end = start + size;
            ranges.push(start..end);
        }
        kernels.insert(
            name.trim().into(),
            Entry { params: ranges, required_cluster: ptx_cluster(entry) },
        );
    }
    Ok(kernels)
}

/// Each kernel has a section `.nv.info.NAME` of attributes, one of them for each parameter.
///
/// # Safety
/// It is a well-formed cubin.
unsafe fn cubin(elf: Image) -> Result<Kernels, Rejection> {
    const SIZED_VALUE: usize = 0x04;
    const PARAMETER: usize = 0x17;
    // SAFETY: all offsets come from the image.
    unsafe {
        // The newer of the two ABIs has the architecture one byte further up in the flags.
        if elf.int(0x30 + usize::from(elf.int(8, 1) >= 8), 1) != 90 {
            return Err((CUresult::CUDA_ERROR_NO_BINARY_FOR_GPU, String::new()));
        }
        let section = |index: usize| elf.at(elf.int(0x28, 8) + index * elf.int(0x3A, 2));
        let names = elf.at(section(elf.int(0x3E, 2)).int(24, 8));
        let mut kernels = Kernels::new();
        for header in (0..elf.int(0x3C, 2)).map(section) {
            let name = names.at(header.int(0, 4)).text();
            let Some(kernel) = name.strip_prefix(".nv.info.") else { continue };
            let (mut params, mut next) = (BTreeMap::new(), 0);
            while next < header.int(32, 8) {
                let attribute = elf.at(header.int(24, 8) + next);
                if attribute.int(1, 1) == PARAMETER {
                    let (offset, size) = (attribute.int(10, 2), attribute.int(12, 4) >> 18);
                    params.insert(attribute.int(8, 2), offset..offset + size);
                }
                next +=
                    4 + if attribute.int(0, 1) == SIZED_VALUE { attribute.int(2, 2) } else { 0 };
            }
            let params = params.into_values().collect();
            kernels.insert(kernel.into(), Entry { params, required_cluster: [0; 3] });
        }
        Ok(kernels)
    }
}

/// Takes the first uncompressed entry that loads.
///
/// # Safety
/// It is a well-formed fatbin.
unsafe fn fatbin(image: Image) -> Result<Kernels, Rejection> {
    // SAFETY: all offsets come from the image, and an entry that is not compressed is an image.
    unsafe {
        let (mut next, end) = (image.int(6, 2), image.int(6, 2) + image.int(8, 8));
        while next < end {
            let (header, size) = (image.int(next + 4, 4), image.int(next + 8, 8));
            let is_compressed = image.int(next + 16, 4) != 0;
            if !is_compressed && let Ok(kernels) = read(image.at(next + header).0) {
                return Ok(kernels);
            }
            next += header + size;
        }
    }
    Err((CUresult::CUDA_ERROR_NO_BINARY_FOR_GPU, "the simulator reads no compressed entry".into()))
}
