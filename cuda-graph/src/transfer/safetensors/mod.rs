//! Models in the safetensors format as sources of copies: one file, or many shards with an index. Their
//! bytes are read straight into the staging ring, at whatever offset they lie. `docs/models.md` has the rules.
//!
//! ```no_run
//! use cuda_graph::{Context, transfer::safetensors::TensorFile};
//!
//! let context = Context::new(0)?;
//! let tensors = TensorFile::open("model.safetensors")?.load(&context)?;
//! let embeddings = tensors["embeddings"].clone().typed::<f32>()?.to_buffer()?;
//! # Ok::<(), cuda_graph::Error>(())
//! ```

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
/// Its tensors have the bytes that their file had then, even if it is removed or another is renamed over it.
/// Once it has been written to or truncated, copies from it fail with [`ErrorKind::File`]. That is told
/// from its size and its times, which a write through a memory mapping may leave as they are.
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
    /// Opens a safetensors file, an index such as `model.safetensors.index.json`, or a model's folder. In a
    /// Hugging Face cache, that is a snapshot, or the `models--org--name` folder for its `main` revision.
    ///
    /// It reads only the headers, and keeps each shard open. If a file has just been written, this first waits
    /// until a further write would show in its times: 20 ms, or 2 s where those are whole seconds.
    ///
    /// ```no_run
    /// # use cuda_graph::transfer::safetensors::TensorFile;
    /// let model = TensorFile::open("hub/models--openai-community--gpt2")?;
    /// for tensor in model.tensors() {
    ///     println!("{}: {:?} of {}", tensor.name(), tensor.shape(), tensor.type_name());
    /// }
    /// # Ok::<(), cuda_graph::Error>(())
    /// ```
    ///
    /// # Errors
    /// [`ErrorKind::File`] if a file is missing, unreadable, truncated, malformed or of another format, if
    /// an index disagrees with its shards, or if a folder has no model or several.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        open::any(path).map_err(|error| error.reporting(format_args!("open {}", path.display())))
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

    /// The text that the headers have beside the tensors. Where shards differ, the first by name counts.
    pub fn metadata(&self) -> &BTreeMap<String, String> {
        &self.metadata
    }

    /// The files that were opened: the only one, or the index and then its shards.
    pub fn paths(&self) -> &[PathBuf] {
        &self.paths
    }
}
