//! What an image declares of its kernels and variables, and the driver does not tell. A kernel can
//! be missing.

use std::{collections::HashMap, ffi::CStr, sync::OnceLock};

use super::{
    TwinId,
    image::{ELF_MAGIC, field},
    names::{self, Instances, Names},
};
use crate::{
    base::error::{Error, Result},
    ptx::{self, GridWait, Outline, ParamKind, Word},
};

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
    /// That of each parameter, if it has PTX.
    kinds: Box<[ParamKind]>,
    /// Once a signature with a `ConstPtr` has been checked.
    written: OnceLock<Vec<Word>>,
}

impl Declared {
    /// Whether it certainly has a store through the pointer in this word of its arguments.
    pub(super) fn writes_through(&self, word: Word) -> bool {
        let find = || self.text.as_deref().and_then(ptx::written_pointers).unwrap_or_default();
        self.written.get_or_init(find).binary_search(&word).is_ok()
    }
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
    /// Whether the image could be read, so that `kernels` is not empty for want of that.
    is_read: bool,
    instances: Instances,
    /// Once a kernel has been asked for by what is not its symbol.
    names: OnceLock<Names>,
}

impl Declarations {
    pub(super) fn unknown(wait: GridWait) -> Self {
        let (kernels, instances, names) = Default::default();
        Self { kernels, has_globals: true, wait, is_read: false, instances, names }
    }

    fn symbols(&self) -> impl Iterator<Item = &str> {
        self.kernels.keys().map(|symbol| &**symbol)
    }

    /// The symbol of the kernel that has this C++ name, or else `name` itself.
    pub(super) fn symbol<'a>(&'a self, name: &'a str) -> Result<&'a str> {
        if self.kernels.contains_key(name) {
            return Ok(name);
        }
        let names = self.names.get_or_init(|| Names::new(self.symbols(), &self.instances));
        Ok(names.find(name)?.unwrap_or(name))
    }

    /// The kind of each parameter of the kernel with this symbol, or nothing unless it has PTX.
    pub(super) fn param_kinds(&self, symbol: &str) -> &[ParamKind] {
        self.kernels.get(symbol).map_or(&[], |kernel| &kernel.kinds)
    }

    /// Adds what the module does have to the driver's error for a kernel that it lacks.
    pub(super) fn explain_miss(&self, error: Error, name: &str) -> Error {
        if !self.is_read {
            return error.advising(
                "the kernels of this image cannot be listed, so give the mangled name, or declare the kernel extern \"C\"",
            );
        }
        let error = match self.kernels.is_empty() {
            true => error.explained("the module has no kernels"),
            false => error
                .explained(format_args!("the module has {}", names::listed(self.symbols(), name))),
        };
        error.advising(
            "a template has only the instances that are asked for, with `Source::template(\"name<float>\")` or with \
            `template __global__ void name<float>(float *);` in its source",
        )
    }

    /// Those of a fatbin are unknown, since the driver chooses among its images, which are often
    /// compressed.
    pub(super) fn of_binary(image: &[u8]) -> Self {
        const GLOBALS: &[u8] = b".nv.global";
        let unknown = Self::unknown(GridWait::MachineCode);
        if !image.starts_with(ELF_MAGIC) {
            return unknown;
        }
        let has_globals = image.windows(GLOBALS.len()).any(|name| name == GLOBALS);
        let kernels = of_cubin(image);
        Self {
            is_read: kernels.is_some(),
            kernels: kernels.unwrap_or_default(),
            has_globals,
            ..unknown
        }
    }

    pub(super) fn of_ptx(outline: &Outline<'_>, loaded: Loaded) -> Self {
        let left_alone = if let Loaded::AsItIs(why) = loaded { Some(why) } else { None };
        let kernels = outline.entries.iter().enumerate().map(|(index, entry)| {
            let (params, wait) = (entry.params.len(), entry.wait(left_alone));
            let has_twin = loaded == Loaded::WithTwins && entry.can_have_twin();
            let twin = u16::try_from(index).ok().filter(|_| has_twin).map(TwinId);
            let (text, kinds) = (Some(entry.text.into()), entry.kinds.as_slice().into());
            let (block, written) = (entry.block, OnceLock::new());
            (entry.name.into(), Declared { params, block, wait, twin, text, kinds, written })
        });
        Self {
            kernels: kernels.collect(),
            has_globals: outline.has_writable_globals(),
            is_read: true,
            instances: names::instances_in(outline.text),
            ..Self::unknown(GridWait::Unreadable)
        }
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
