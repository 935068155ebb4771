//! The file that is written.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io,
    path::{Path, PathBuf},
    process,
};

use serde_json::{Map, json};

use crate::{common::Outcome, plan::Plan};

/// The format's own limit, which the headers of many shards together can pass.
const MAX_HEADER_BYTES: usize = 100_000_000;

/// All that comes before the tensors' bytes.
pub fn header(metadata: &BTreeMap<String, String>, plan: &Plan) -> Outcome<Vec<u8>> {
    let (mut entries, mut end) = (Map::new(), 0);
    if !metadata.is_empty() {
        entries.insert("__metadata__".into(), json!(metadata));
    }
    for step in &plan.steps {
        let offsets = [end, end + step.bytes()];
        let entry =
            json!({"dtype": step.type_name, "shape": step.tensor.shape(), "data_offsets": offsets});
        entries.insert(step.tensor.name().into(), entry);
        end = offsets[1];
    }
    let mut text = serde_json::to_vec(&entries)?;
    text.resize(text.len().next_multiple_of(8), b' ');
    if text.len() > MAX_HEADER_BYTES {
        Err("the model has too many tensors for one file; convert each shard by itself")?;
    }
    Ok([&(text.len() as u64).to_le_bytes(), &text[..]].concat())
}

/// Refuses to replace an input, under any of its names, or anything but a file.
fn expect_replaceable(path: &Path, inputs: &[PathBuf]) -> Outcome {
    let Ok(real) = fs::canonicalize(path) else { return Ok(()) };
    if inputs.iter().any(|input| fs::canonicalize(input).is_ok_and(|input| input == real)) {
        Err("it is part of the input; give the output another name")?;
    }
    if !real.is_file() {
        Err("it is not a regular file; give the path of a file, such as out.safetensors")?;
    }
    Ok(())
}

/// Removes the file when it is dropped, unless that has been renamed.
struct Partial(PathBuf);

impl Drop for Partial {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.0);
    }
}

/// The output takes its name only once it is whole.
pub fn replace<T>(
    path: &Path,
    inputs: &[PathBuf],
    write: impl FnOnce(&mut File) -> Outcome<T>,
) -> Outcome<T> {
    let attempt = || {
        expect_replaceable(path, inputs)?;
        let mut name = path.as_os_str().to_owned();
        name.push(format!(".{}.partial", process::id()));
        let mut file = File::create_new(&name).map_err(|error| match error.kind() {
            io::ErrorKind::NotFound => "its folder does not exist; make that first".into(),
            _ => error.to_string(),
        })?;
        let partial = Partial(name.into());
        let value = write(&mut file)?;
        file.sync_all()?;
        fs::rename(&partial.0, path)?;
        Outcome::Ok(value)
    };
    attempt().map_err(|error| format!("cannot write {}: {error}", path.display()).into())
}
