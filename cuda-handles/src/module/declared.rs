//! What an image declares of its kernels and variables, and the driver does not tell. A kernel can be missing.

use std::{collections::HashMap, ffi::CStr};

use super::{
    globals,
    image::{ELF_MAGIC, FATBIN_MAGIC, field},
};

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Declared {
    /// How many parameters it has. This is never too low.
    pub(super) params: usize,
    /// The one shape of block that it was compiled for.
    pub(super) block: Option<[u32; 3]>,
}

type Kernels = HashMap<Box<str>, Declared>;

pub(super) struct Declarations {
    pub(super) kernels: Kernels,
    /// Whether they may write variables of their own.
    pub(super) has_globals: bool,
}

impl Declarations {
    pub(super) fn unknown() -> Self {
        Self { kernels: Kernels::new(), has_globals: true }
    }
}

/// Those of a fatbin are unknown, since the driver chooses among its images, which are often compressed.
pub(super) fn of(image: &[u8]) -> Declarations {
    if image.starts_with(ELF_MAGIC) {
        let kernels = of_cubin(image).unwrap_or_default();
        Declarations { kernels, has_globals: globals::are_in_cubin(image) }
    } else if !image.starts_with(FATBIN_MAGIC)
        && let Ok(code) = str::from_utf8(image).map(code_of)
    {
        Declarations { kernels: of_ptx(&code), has_globals: globals::are_writable_in_ptx(&code) }
    } else {
        Declarations::unknown()
    }
}

/// The text without its comments and strings.
fn code_of(mut ptx: &str) -> String {
    let mut code = String::with_capacity(ptx.len());
    while let Some(at) = ptx.bytes().position(|byte| byte == b'/' || byte == b'"') {
        code.extend([&ptx[..at], " "]);
        let (skipped, end) = match &ptx.as_bytes()[at..] {
            [b'/', b'/', ..] => (2, "\n"),
            [b'/', b'*', ..] => (2, "*/"),
            [b'"', ..] => (1, "\""),
            _ => (1, ""),
        };
        ptx = ptx[at + skipped..].split_once(end).map_or("", |(_, rest)| rest);
    }
    code + ptx
}

/// Reads `.reqntid X[, Y[, Z]]`.
fn required_block(header: &str) -> Option<[u32; 3]> {
    let mut counts = header.split_once(".reqntid")?.1.split('.').next()?.split(',').map(str::trim);
    let mut next = || match counts.next() {
        Some(octal_or_hex) if octal_or_hex.starts_with('0') => None,
        count => count.map_or(Some(1), |count| count.parse().ok()),
    };
    Some([next()?, next()?, next()?])
}

fn of_ptx(code: &str) -> Kernels {
    let mut kernels = Kernels::new();
    for entry in code.split(".entry").skip(1) {
        let header = entry.split(['{', ';']).next().unwrap_or_default();
        let name = header.trim_start().split(|c: char| c == '(' || c.is_whitespace()).next();
        // A kernel can be declared before it is defined.
        let declared = kernels.entry(name.unwrap_or_default().into()).or_default();
        declared.params = header.matches(".param").count().max(declared.params);
        declared.block = required_block(header).or(declared.block);
    }
    kernels
}

/// Each kernel has a section `.nv.info.NAME` of attributes.
fn of_cubin(elf: &[u8]) -> Option<Kernels> {
    let (first, stride) = (field(elf, 0x28, 8)?, field(elf, 0x3A, 2)?);
    let header = |index: u64| elf.get(usize::try_from(first.checked_add(index * stride)?).ok()?..);
    let contents = |header| {
        let (offset, size) = (field(header, 24, 8)?, field(header, 32, 8)?);
        elf.get(offset as usize..)?.get(..size as usize)
    };
    let (names, mut kernels) = (contents(header(field(elf, 0x3E, 2)?)?)?, Kernels::new());
    for index in 0..field(elf, 0x3C, 2)? {
        let header = header(index)?;
        let name = CStr::from_bytes_until_nul(names.get(field(header, 0, 4)? as usize..)?).ok()?;
        if let Some(kernel) = name.to_str().ok().and_then(|name| name.strip_prefix(".nv.info.")) {
            kernels.insert(kernel.into(), of_attributes(contents(header)?)?);
        }
    }
    Some(kernels)
}

fn of_attributes(mut attributes: &[u8]) -> Option<Declared> {
    const SIZED_VALUE: u8 = 0x04;
    /// The second is for a kernel with more than 4 KiB of them.
    const PARAMETER: [u8; 2] = [0x17, 0x45];
    const PARAMETER_BYTES: u8 = 0x19;
    const REQUIRED_BLOCK: u8 = 0x10;
    let (mut declared, mut has_any) = (Declared::default(), false);
    while let [format, id, low, high, ref rest @ ..] = *attributes {
        declared.params += usize::from(PARAMETER.contains(&id));
        if id == REQUIRED_BLOCK {
            declared.block = Some(bytemuck::pod_read_unaligned(rest.get(..12)?));
        }
        has_any |= id == PARAMETER_BYTES;
        let size = if format == SIZED_VALUE { u16::from_le_bytes([low, high]) } else { 0 };
        attributes = rest.get(size.into()..)?;
    }
    // Otherwise a later compiler describes them in another way.
    (has_any == (declared.params > 0)).then_some(declared)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn comments_strings_and_bodies_declare_nothing() {
        let ptx = r#".version 8.4 .file 1 "a/*.entry b(" // .entry c(.param .u32 x)
            .entry two/**/(.param .u32 x, /* ) { */ // ;
                .param .align 8 .b8 y[4 / 2]) .maxntid 32 { .param .b32 callee; }
            .entry bare { } .entry empty() .reqntid 32, 2 .minnctapersm 1 { } .func f(.param .u32 z) { }"#;
        let expected = [("two", 2, None), ("bare", 0, None), ("empty", 0, Some([32, 2, 1]))];
        let expected =
            expected.map(|(name, params, block)| (name.into(), Declared { params, block }));
        assert_eq!(of(ptx.as_bytes()).kernels, expected.into());
    }
}
