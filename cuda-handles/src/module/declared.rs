//! What an image declares of its kernels and variables, and the driver does not tell. A kernel can be missing.

use std::{collections::HashMap, ffi::CStr};

use super::{
    TwinId,
    image::{ELF_MAGIC, field},
};
use crate::ptx::{GridWait, Outline};

#[derive(Debug, Default)]
pub(super) struct Declared {
    /// How many parameters it has. This is never too low.
    pub(super) params: usize,
    /// The one shape of block that it was compiled for.
    pub(super) block: Option<[u32; 3]>,
    pub(super) wait: GridWait,
    pub(super) twin: Option<TwinId>,
    /// Its PTX, for the questions that are seldom asked.
    pub(super) text: Option<Box<str>>,
}

/// How PTX was given to the driver.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Loaded {
    AsItIs(GridWait),
    WithWaits,
    /// And with waits.
    WithTwins,
}

type Kernels = HashMap<Box<str>, Declared>;

pub(super) struct Declarations {
    pub(super) kernels: Kernels,
    /// Whether they may write variables of their own.
    pub(super) has_globals: bool,
    /// That of a kernel that is missing.
    pub(super) wait: GridWait,
}

impl Declarations {
    pub(super) fn unknown(wait: GridWait) -> Self {
        Self { kernels: Kernels::new(), has_globals: true, wait }
    }

    /// Those of a fatbin are unknown, since the driver chooses among its images, which are often compressed.
    pub(super) fn of_binary(image: &[u8]) -> Self {
        const GLOBALS: &[u8] = b".nv.global";
        let unknown = Self::unknown(GridWait::MachineCode);
        if !image.starts_with(ELF_MAGIC) {
            return unknown;
        }
        let has_globals = image.windows(GLOBALS.len()).any(|name| name == GLOBALS);
        Self { kernels: of_cubin(image).unwrap_or_default(), has_globals, ..unknown }
    }

    pub(super) fn of_ptx(outline: &Outline<'_>, loaded: Loaded) -> Self {
        let left_alone = if let Loaded::AsItIs(why) = loaded { Some(why) } else { None };
        let kernels = outline.entries.iter().enumerate().map(|(index, entry)| {
            let (params, wait) = (entry.params.len(), entry.wait(left_alone));
            let has_twin = loaded == Loaded::WithTwins && entry.can_have_twin();
            let twin = u16::try_from(index).ok().filter(|_| has_twin).map(TwinId);
            let text = Some(entry.text.into());
            (entry.name.into(), Declared { params, block: entry.block, wait, twin, text })
        });
        let has_globals = outline.has_writable_globals();
        Self { kernels: kernels.collect(), has_globals, wait: GridWait::Unreadable }
    }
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
