//! Models in the safetensors format as sources of copies: one file, or many shards with an index.
//!
//! A [`TensorFile`] opens a model as it was downloaded, and loads all its shards to the device as one
//! pipeline. Each [`Tensor`] can also be the source of any [`copy`](super::copy) or
//! [`Batch`](super::Batch).

/// Hidden lines for an example: a `context`, and at `path` a small model whose elements count from 0.
macro_rules! example_model {
    () => {
        r##"# use cuda_graph::{Context, transfer::safetensors::TensorFile};
# let context = Context::with_driver(cuda_sim::Sim::new()?.driver(), 0)?;
# let header = r#"{"embedding":{"dtype":"F32","shape":[4,2],"data_offsets":[0,32]},
#     "layers.0.up_proj":{"dtype":"F32","shape":[4,2],"data_offsets":[32,64]},
#     "layers.0.down_proj":{"dtype":"F32","shape":[2,4],"data_offsets":[64,96]}}"#;
# let data = Vec::from_iter((0..24u8).flat_map(|n| f32::from(n).to_le_bytes()));
# let path = &std::env::temp_dir().join(format!("example-{}.safetensors", std::process::id()));
# std::fs::write(path, [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &data].concat())?;
# scopeguard::defer!(drop(std::fs::remove_file(path)));"##
    };
}

mod dtype;
mod folder;
mod formats;
mod header;
mod index;
mod load;
mod open;
mod select;
mod tensor;

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use cuda_handles::{Error, ErrorKind, Result};

pub use self::{load::LoadProgress, tensor::Tensor};

/// The tensors of an open file, or of all the shards of a model, whose headers have been read and checked.
///
/// ```
#[doc = example_model!()]
/// let model = TensorFile::open(path)?;
/// let weights = model.load(&context)?;
/// let embedding = weights["embedding"].clone().typed::<f32>()?.to_buffer()?;
/// assert_eq!(embedding.to_vec()?[..3], [0.0, 1.0, 2.0]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
///
/// [`filter`](Self::filter), [`split`](Self::split) and [`slice`](Self::slice) each give a smaller
/// `TensorFile`, whose [`load`](Self::load) reads only what is left.
///
/// # Files that change
///
/// A file is read into the [staging ring](super#the-staging-ring) and is not mapped, so one that
/// shrinks gives an error and no signal.
///
/// Its tensors keep the bytes that it had when it was opened, even if it is removed or another is
/// renamed over it. Once it has been written to or truncated, copies from it fail with
/// [`ErrorKind::File`]. That is told from its size and its times, which a write through a memory
/// mapping may leave as they are.
#[derive(Clone, Debug)]
pub struct TensorFile {
    /// By name, and no two have the same.
    tensors: Vec<Tensor>,
    metadata: BTreeMap<String, String>,
    paths: Vec<PathBuf>,
}

fn bad_file(cause: impl ToString) -> Error {
    Error::new(ErrorKind::File, cause.to_string())
}

impl TensorFile {
    /// Opens a model, and reads and checks every header. It reads no tensor.
    ///
    /// The library downloads nothing. Fetch a model with a tool such as `hf download`, and give this one
    /// of these paths:
    ///
    /// | Path | What it opens |
    /// |---|---|
    /// | a safetensors file | that file, even if it is one shard of several |
    /// | an index, such as `model.safetensors.index.json` | the shards that it names, which must be in its folder or below |
    /// | a folder, such as a snapshot in a Hugging Face cache | its `model.safetensors` or `model.safetensors.index.json`, or else its only index or safetensors file |
    /// | a cache's `models--org--name` folder | the snapshot that `refs/main` names, or the only one if there is no such file |
    ///
    /// ```
    #[doc = example_model!()]
    /// for tensor in TensorFile::open(path)?.tensors() {
    ///     println!("{}: {:?} of {}", tensor.name(), tensor.shape(), tensor.type_name());
    /// }
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// If a file has just been written, this first waits until a further write would show in its times.
    /// That takes up to 20 ms, or 2 s where the file system keeps whole seconds.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::File`], with the cause and what to do, in these cases:
    ///
    /// - A file is missing, unreadable, truncated or malformed, a link leads nowhere, or a download is
    ///   unfinished.
    /// - The index lists a tensor that its shard lacks, a shard has one that the index lacks, or two
    ///   shards have the same one.
    /// - A folder has no model, several models, or shards without their index. One with both of the
    ///   usual names has two models, unless the index names the file.
    /// - The file is a Git LFS pointer, a PyTorch checkpoint or the index of one, a GGUF, NumPy, ONNX or
    ///   HDF5 file, an archive, or a server's error page. That is told from its first bytes.
    ///
    /// # Limits
    ///
    /// Each shard stays open for as long as any of its tensors is held. A thousand shards fit the usual
    /// limit of 1,024 descriptors if the program has few others open. For more, raise it with `ulimit -n`.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        open::any(path).map_err(|error| error.reporting(format_args!("open {}", path.display())))
    }

    /// All its tensors, sorted by name.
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

    /// The text that the headers have beside the tensors. Where shards give one key different values,
    /// that of the first shard by name counts.
    pub fn metadata(&self) -> &BTreeMap<String, String> {
        &self.metadata
    }

    /// The files that were opened: the only one, or the index and then its shards.
    pub fn paths(&self) -> &[PathBuf] {
        &self.paths
    }
}
