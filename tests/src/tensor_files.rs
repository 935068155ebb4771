//! Files in the safetensors format, written without the library or that format's crate.

use std::{
    env, fs,
    path::{Path, PathBuf},
    process,
    sync::atomic::{AtomicUsize, Ordering},
};

use serde_json::{Map, json};

/// It is removed when this is dropped.
pub struct TempFile(PathBuf);

impl TempFile {
    /// Holds these bytes.
    pub fn new(bytes: &[u8]) -> Self {
        static NEXT: AtomicUsize = AtomicUsize::new(0);
        let name = format!("cuda-suite-{}-{}", process::id(), NEXT.fetch_add(1, Ordering::Relaxed));
        let path = env::temp_dir().join(name);
        fs::write(&path, bytes).unwrap();
        Self(path)
    }

    /// Holds this header and data.
    pub fn with_header(header: &str, data: &[u8]) -> Self {
        Self::new(&[&(header.len() as u64).to_le_bytes(), header.as_bytes(), data].concat())
    }

    /// Holds tensors, each given as its name, type, shape and bytes. The first starts at an odd offset.
    pub fn with_tensors(tensors: &[(&str, &str, &[usize], &[u8])]) -> Self {
        let (mut header, mut data) = (Map::new(), Vec::new());
        header.insert("__metadata__".into(), json!({"format": "pt"}));
        for &(name, dtype, shape, bytes) in tensors {
            let offsets = [data.len(), data.len() + bytes.len()];
            header.insert(
                name.into(),
                json!({"dtype": dtype, "shape": shape, "data_offsets": offsets}),
            );
            data.extend_from_slice(bytes);
        }
        let header = serde_json::to_string(&header).unwrap();
        Self::with_header(&format!("{header:<0$}", header.len() | 1), &data)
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
