//! Files in the safetensors format as sources of copies. Their bytes are read straight into the
//! staging ring, at whatever offset they lie.
//!
//! ```no_run
//! use cuda_graph::{Context, transfer::safetensors::TensorFile};
//!
//! let context = Context::new(0)?;
//! let tensors = TensorFile::open("model.safetensors")?.load(&context)?;
//! let embeddings = tensors["embeddings"].clone().typed::<f32>()?.to_buffer()?;
//! # Ok::<(), cuda_graph::Error>(())
//! ```
#![allow(unsafe_code)]

use std::{
    collections::BTreeMap,
    ops::Range,
    path::Path,
    sync::{Arc, OnceLock},
};

use cuda_handles::{Error, ErrorKind, HostAccess, Result};
use safetensors::tensor::{Dtype, TensorInfo};
use serde_json::{Map, Value};

use super::Batch;
use crate::{
    device::context::Context,
    memory::{
        buffer::DeviceBuffer,
        view::{DeviceView, End, InFile, Store, View, view},
    },
    strided::{
        element::{Dynamic, ElementType, Item},
        host::{self, SourceFile},
        layout::Layout,
    },
};

/// The format's own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;
/// The most that a load fills before it knows that all the tensors have room.
const MAX_HEAD_BYTES: usize = 1 << 30;
const METADATA: &str = "__metadata__";

/// An open file whose header has been read and checked.
///
/// Its tensors have the bytes that the file had then, even if it is removed or another is renamed over it.
/// Once it has been written to or truncated, copies from it fail with [`ErrorKind::File`]. That is told
/// from its size and its times, which a write through a memory mapping may leave as they are.
#[derive(Clone, Debug)]
pub struct TensorFile {
    /// By name.
    tensors: Vec<Tensor>,
    metadata: BTreeMap<String, String>,
}

/// One tensor of a [`TensorFile`]. It keeps the file open.
#[derive(Clone, Debug)]
pub struct Tensor {
    name: String,
    info: TensorInfo,
    bytes: View<u8, InFile>,
}

fn malformed(cause: impl ToString) -> Error {
    Error::new(ErrorKind::File, cause.to_string())
}

/// The header, and where the data lies.
fn read_header(file: &SourceFile) -> Result<(Map<String, Value>, Range<usize>)> {
    let (len, mut prefix) = (file.len(), [0; 8]);
    let Some(room) = len.checked_sub(prefix.len() as u64) else {
        return Err(malformed(format!(
            "it has {len} bytes, and the header's length alone takes 8"
        )));
    };
    file.read_at(0, &mut prefix)?;
    let size = u64::from_le_bytes(prefix);
    if size > room.min(MAX_HEADER_BYTES) {
        return Err(malformed(format!(
            "its header would take {size} bytes, where {room} are left and the limit is {MAX_HEADER_BYTES}"
        )));
    }
    let mut text = vec![0; size as usize];
    file.read_at(prefix.len() as u64, &mut text)?;
    let header = serde_json::from_slice(&text)
        .map_err(|e| malformed(format!("its header is malformed: {e}")))?;
    Ok((header, prefix.len() + text.len()..usize::try_from(len).map_err(malformed)?))
}

/// Refuses tensors that do not fill `len` bytes exactly, one after another.
fn check_offsets(infos: &[(String, TensorInfo)], len: usize) -> Result<()> {
    let mut in_order: Vec<_> = infos.iter().collect();
    in_order.sort_by_key(|(_, info)| info.data_offsets);
    let mut next = 0;
    for (name, TensorInfo { dtype, shape, data_offsets: (start, end) }) in in_order {
        let bits = shape.iter().try_fold(dtype.bitsize(), |bits, &len| bits.checked_mul(len));
        let cause = match bits {
            None => format!("the size of {shape:?} elements of {dtype} overflows"),
            Some(bits) if bits % 8 != 0 || Some(bits / 8) != end.checked_sub(*start) => format!(
                "{shape:?} elements of {dtype} take {} bytes, and it has {start}..{end}",
                bits as f64 / 8.0
            ),
            _ if *start != next => {
                format!("it starts at byte {start}, and the one before ends at {next}")
            }
            _ if *end > len => {
                format!("it ends at byte {end}, and the file is truncated to {len} of data")
            }
            _ => {
                next = *end;
                continue;
            }
        };
        return Err(malformed(format!("for tensor `{name}`, {cause}")));
    }
    if next < len {
        return Err(malformed(format!("its tensors take {next} bytes, and it has {len} of data")));
    }
    Ok(())
}

impl TensorFile {
    /// Reads the header, which can take up to 100 MB. If the file has just been written, this first waits
    /// until a further write would show in its times: 20 ms, or 2 s where those are whole seconds.
    ///
    /// # Errors
    /// [`ErrorKind::File`] if the file cannot be read, or is truncated or malformed.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        Self::read(path).map_err(|error| error.reporting(format_args!("open {}", path.display())))
    }

    fn read(path: &Path) -> Result<Self> {
        let file = Arc::new(SourceFile::open(path)?);
        let (mut header, data) = read_header(&file)?;
        let entry =
            |name: &str, error| malformed(format!("its entry `{name}` is malformed: {error}"));
        let metadata =
            serde_json::from_value::<Option<_>>(header.remove(METADATA).unwrap_or_default())
                .map_err(|error| entry(METADATA, error))?;
        let info = |(name, value): (String, _)| match serde_json::from_value(value) {
            Ok(info) => Ok((name, info)),
            Err(error) => Err(entry(&name, error)),
        };
        let mut infos = header.into_iter().map(info).collect::<Result<Vec<_>>>()?;
        check_offsets(&infos, data.len())?;
        infos.sort_unstable_by(|a, b| a.0.cmp(&b.0));

        let tensor = |(name, info): (String, TensorInfo)| {
            let layout =
                Layout::run(data.start + info.data_offsets.0..data.start + info.data_offsets.1, 1);
            let (store, item) = (Store::File(file.clone()), Item::Number(ElementType::U8));
            Tensor { name, info, bytes: View::of(End { store, layout, item }) }
        };
        Ok(Self {
            tensors: infos.into_iter().map(tensor).collect(),
            metadata: metadata.unwrap_or_default(),
        })
    }

    /// All its tensors, by name.
    pub fn tensors(&self) -> &[Tensor] {
        &self.tensors
    }

    /// The tensor of this name.
    pub fn tensor(&self, name: &str) -> Result<&Tensor> {
        let index = self.tensors.binary_search_by(|tensor| tensor.name().cmp(name));
        index.map(|index| &self.tensors[index]).map_err(|_| {
            Error::new(
                ErrorKind::NotFound,
                format!("it is none of the file's {}", self.tensors.len()),
            )
            .reporting(format_args!("find tensor `{name}`"))
        })
    }

    /// The text that the header has beside the tensors.
    pub fn metadata(&self) -> &BTreeMap<String, String> {
        &self.metadata
    }

    /// Loads every tensor into new device memory, with its type and shape. To convert them, to load parts
    /// or to see the progress, put their [views](Tensor::view) in a [`Batch`].
    pub fn load(&self, context: &Context) -> Result<BTreeMap<String, DeviceView<Dynamic>>> {
        // This waits for nothing. It refuses a thread that may not wait, which the helper below would not notice.
        (HostAccess::default().wait(context.handle()))
            .map_err(|error| error.reporting("load a file's tensors"))?;
        let sources = self.tensors.iter().map(Tensor::view).collect::<Result<Vec<_>>>()?;
        let mut in_order: Vec<_> = self.tensors.iter().zip(sources).collect();
        in_order.sort_by_key(|(tensor, _)| tensor.info.data_offsets);
        // New memory takes a tenth as long to map as to fill. So a helper fills up to a quarter meanwhile.
        let end = |(tensor, _): &(&Tensor, _)| tensor.info.data_offsets.1;
        let limit = (in_order.last().map_or(0, end) / 4).min(MAX_HEAD_BYTES);
        let (head, tail) = in_order.split_at(in_order.partition_point(|it| end(it) < limit));
        // SAFETY: each part is filled below, and dropped unless both succeed.
        let reserve = |part| unsafe { Part::reserve(context, part) };
        let (head, outcome) = (reserve(head)?, OnceLock::new());
        let fill_head = || outcome.get_or_init(|| head.fill()).clone();
        let load_tail = || reserve(tail).and_then(|tail| tail.fill().map(|()| tail));
        let tail = host::share(2, &|| drop(fill_head()), load_tail)?;
        fill_head()?;
        let names = in_order.iter().map(|(tensor, _)| tensor.name.clone());
        Ok(names.zip(head.destinations.into_iter().chain(tail.destinations)).collect())
    }
}

/// Tensors that load as one batch.
struct Part<'a> {
    sources: &'a [(&'a Tensor, View<Dynamic, InFile>)],
    destinations: Vec<DeviceView<Dynamic>>,
}

impl<'a> Part<'a> {
    /// # Safety
    /// Nothing reads the destinations unless [`fill`](Self::fill) has succeeded.
    unsafe fn reserve(
        context: &Context,
        sources: &'a [(&'a Tensor, View<Dynamic, InFile>)],
    ) -> Result<Self> {
        let allocate = |(tensor, source): &(&Tensor, View<Dynamic, InFile>)| {
            // SAFETY: the caller's promise, and `fill` writes all of it.
            let bytes = unsafe { DeviceBuffer::<u8>::uninit(context, tensor.bytes.len()) }?;
            view(&bytes)?.reinterpret(source.element_type(), source.shape())
        };
        Ok(Self { sources, destinations: sources.iter().map(allocate).collect::<Result<_>>()? })
    }

    fn fill(&self) -> Result<()> {
        let (mut batch, mut pairs) = (Batch::new(), self.sources.iter().zip(&self.destinations));
        pairs.try_for_each(|((_, source), destination)| batch.add(source, destination))?;
        batch.run(None)
    }
}

impl Tensor {
    /// Its name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The length of each axis.
    pub fn shape(&self) -> &[usize] {
        &self.info.shape
    }

    /// Its type as the file spells it, such as `BF16`.
    pub fn type_name(&self) -> String {
        self.info.dtype.to_string()
    }

    /// Its type, unless that is none of the 15.
    pub fn element_type(&self) -> Option<ElementType> {
        macro_rules! same {
            ($($name:ident)*) => {
                match self.info.dtype {
                    $(Dtype::$name => Some(ElementType::$name),)*
                    Dtype::BOOL => Some(ElementType::Bool),
                    Dtype::F8_E4M3 => Some(ElementType::F8E4M3),
                    Dtype::F8_E5M2 => Some(ElementType::F8E5M2),
                    _ => None,
                }
            };
        }
        same!(I8 I16 I32 I64 U8 U16 U32 U64 F16 BF16 F32 F64)
    }

    /// Its elements, to copy in whole or in part.
    ///
    /// # Errors
    /// If it has no [`element_type`](Self::element_type), or too many axes.
    pub fn view(&self) -> Result<View<Dynamic, InFile>> {
        let unsupported = || {
            let (name, bits) = (self.info.dtype, self.info.dtype.bitsize());
            let cause = format!("its type {name}, of {bits} bits, is none of the 15 element types");
            Error::new(ErrorKind::Unsupported, cause).advising("copy its bytes")
        };
        (self.element_type().ok_or_else(unsupported))
            .and_then(|element| self.bytes().reinterpret(element, self.shape()))
            .map_err(|error| error.reporting(format_args!("view tensor `{}`", self.name)))
    }

    /// Its bytes, whatever its type.
    pub fn bytes(&self) -> View<u8, InFile> {
        self.bytes.clone()
    }
}
