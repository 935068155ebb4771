//! Files in the safetensors format, written without the library or that format's crate.

use std::{
    env, fs,
    path::{Path, PathBuf},
    process,
    sync::atomic::{AtomicUsize, Ordering},
};

use serde_json::{Map, json};

/// A tensor's name, type, shape and bytes.
pub type TensorEntry<'a> = (&'a str, &'a str, &'a [usize], &'a [u8]);

fn unused_path() -> PathBuf {
    static NEXT: AtomicUsize = AtomicUsize::new(0);
    let name = format!("cuda-suite-{}-{}", process::id(), NEXT.fetch_add(1, Ordering::Relaxed));
    env::temp_dir().join(name)
}

fn framed(header: &str, data: &[u8]) -> Vec<u8> {
    [&(header.len() as u64).to_le_bytes(), header.as_bytes(), data].concat()
}

/// The bytes of a file that has these tensors. The first starts at an odd offset.
pub fn safetensors_bytes(tensors: &[TensorEntry<'_>]) -> Vec<u8> {
    let (mut header, mut data) = (Map::new(), Vec::new());
    header.insert("__metadata__".into(), json!({"format": "pt"}));
    for &(name, dtype, shape, bytes) in tensors {
        let offsets = [data.len(), data.len() + bytes.len()];
        header
            .insert(name.into(), json!({"dtype": dtype, "shape": shape, "data_offsets": offsets}));
        data.extend_from_slice(bytes);
    }
    let mut header = serde_json::to_string(&header).unwrap();
    if header.len().is_multiple_of(2) {
        header.push(' ');
    }
    framed(&header, &data)
}

/// It is removed when this is dropped.
pub struct TempFile(PathBuf);

impl TempFile {
    /// Holds these bytes.
    pub fn new(bytes: &[u8]) -> Self {
        let path = unused_path();
        fs::write(&path, bytes).unwrap();
        Self(path)
    }

    /// Holds this header and data.
    pub fn with_header(header: &str, data: &[u8]) -> Self {
        Self::new(&framed(header, data))
    }

    /// Holds these tensors. The first starts at an odd offset.
    pub fn with_tensors(tensors: &[TensorEntry<'_>]) -> Self {
        Self::new(&safetensors_bytes(tensors))
    }
}

impl AsRef<Path> for TempFile {
    fn as_ref(&self) -> &Path {
        &self.0
    }
}

impl Drop for TempFile {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.0);
    }
}

/// It is removed with all that is in it when this is dropped.
pub struct TempFolder(PathBuf);

impl TempFolder {
    /// What `transformers` calls an index.
    pub const INDEX: &str = "model.safetensors.index.json";

    /// Holds nothing.
    pub fn empty() -> Self {
        let path = unused_path();
        fs::create_dir(&path).unwrap();
        Self(path)
    }

    /// Holds a model with these shards and their index, named as `transformers` names them.
    pub fn with_shards<'a, S: AsRef<[TensorEntry<'a>]>>(shards: &[S]) -> Self {
        let (folder, mut map) = (Self::empty(), Map::new());
        for (number, tensors) in shards.iter().enumerate() {
            let name = format!("model-{:05}-of-{:05}.safetensors", number + 1, shards.len());
            folder.write(&name, safetensors_bytes(tensors.as_ref()));
            map.extend(tensors.as_ref().iter().map(|tensor| (tensor.0.into(), json!(name))));
        }
        folder.write(Self::INDEX, format!("{:#}", json!({"metadata": {}, "weight_map": map})));
        folder
    }

    /// The path of something in it.
    pub fn join(&self, name: impl AsRef<Path>) -> PathBuf {
        self.0.join(name)
    }

    /// Writes a file, and makes the folders on the way to it.
    pub fn write(&self, name: &str, bytes: impl AsRef<[u8]>) {
        let path = self.join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, bytes).unwrap();
    }
}

impl AsRef<Path> for TempFolder {
    fn as_ref(&self) -> &Path {
        &self.0
    }
}

impl Drop for TempFolder {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.0);
    }
}
