//! The index of a sharded model, which says which shard has each tensor.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Component, Path, PathBuf},
};

use cuda_handles::Result;
use serde::Deserialize;

use super::{
    Tensor, bad_file,
    formats::{Foreign, unmarked},
    header::MAX_HEADER_BYTES,
};
use crate::strided::host::SourceFile;

const MISMATCHED: &str = "the index and the shards may be of different revisions, so download or \
                          save them again together, into an empty folder";

#[derive(Deserialize)]
struct Json {
    weight_map: Option<BTreeMap<String, String>>,
}

pub(super) struct Index {
    /// Relative to the index's folder, and in order.
    pub(super) shards: Vec<PathBuf>,
    /// Each tensor with the number of its shard, by name.
    tensors: Vec<(String, usize)>,
}

/// `name` as a path, unless it could lead out of the folder that it is joined to.
pub(super) fn inside(name: &str) -> Option<PathBuf> {
    let parts = Path::new(name).components().filter(|part| *part != Component::CurDir);
    let is_plain = parts.clone().all(|part| matches!(part, Component::Normal(_)));
    (is_plain && parts.clone().next().is_some()).then(|| parts.collect())
}

fn shard_path(name: &str) -> Result<PathBuf> {
    let Some(path) = inside(name) else {
        return Err(bad_file(format!(
            "it names the shard {name:?}, which is not inside its folder"
        ))
        .advising("put the shards beside the index, and name them without `..` or a root"));
    };
    Ok(path)
}

impl Index {
    pub(super) fn read(file: &SourceFile) -> Result<Self> {
        let no_index = |cause: String| {
            bad_file(cause).advising(
                "open the model's folder, its .safetensors file or its .safetensors.index.json, \
                 and download that again if it is what this should be",
            )
        };
        if file.len() > MAX_HEADER_BYTES {
            let cause =
                format!("it is JSON of over {MAX_HEADER_BYTES} bytes, too much for an index");
            return Err(no_index(cause));
        }
        let mut text = vec![0; file.len() as usize];
        file.read_at(0, &mut text)?;
        let Json { weight_map } = serde_json::from_slice(unmarked(&text)).map_err(|error| {
            let state = if error.is_eof() { "truncated" } else { "malformed" };
            no_index(format!("it is a {state} index: {error}"))
        })?;
        let map = weight_map.filter(|map| !map.is_empty()).ok_or_else(|| {
            no_index("it is JSON, but has no `weight_map` with tensors, as an index does".into())
        })?;

        let names = BTreeSet::from_iter(map.values().map(String::as_str));
        let paths = names.into_iter().map(|name| Ok((name.to_owned(), shard_path(name)?)));
        let paths = paths.collect::<Result<BTreeMap<_, _>>>()?;
        // Two spellings can name one shard.
        let shards = Vec::from_iter(BTreeSet::from_iter(paths.values().cloned()));
        let number = |(name, path)| (name, shards.partition_point(|other| *other < path));
        let numbers = BTreeMap::from_iter(paths.into_iter().map(number));
        let tensors = map.into_iter().map(|(name, shard)| (name, numbers[&shard])).collect();
        Ok(Self { shards, tensors })
    }

    /// Refuses the index of shards in another format, which need not have been downloaded for that.
    pub(super) fn expect_safetensors(&self) -> Result<()> {
        let foreign = self.shards.iter().find_map(|shard| Some((shard, Foreign::of_name(shard)?)));
        foreign.map_or(Ok(()), |(shard, Foreign { name, remedy })| {
            let cause =
                format!("it is the index of {name}, with shards such as {}", shard.display());
            Err(bad_file(cause).advising(remedy))
        })
    }

    /// Refuses tensors, which are sorted by name, unless they are those of the index, each in its shard.
    pub(super) fn check(&self, found: &[Tensor]) -> Result<()> {
        self.disagreement(found).map_or(Ok(()), |cause| Err(bad_file(cause).advising(MISMATCHED)))
    }

    fn disagreement(&self, found: &[Tensor]) -> Option<String> {
        let shard = |number: usize| self.shards[number].display();
        if let Some([a, b]) = found.windows(2).find(|two| two[0].name() == two[1].name()) {
            let (name, a, b) = (a.name(), shard(a.shard), shard(b.shard));
            return Some(format!("tensor `{name}` is in two shards, {a} and {b}"));
        }
        let unlisted = |tensor: &Tensor| {
            let (name, shard) = (tensor.name(), shard(tensor.shard));
            format!("{shard} has tensor `{name}`, which the index does not list")
        };
        let mut found = found.iter();
        for (name, number) in &self.tensors {
            let listed = || format!("the index puts tensor `{name}` in {}", shard(*number));
            match found.next() {
                Some(tensor) if tensor.name() < name.as_str() => return Some(unlisted(tensor)),
                Some(tensor) if tensor.name() == name && tensor.shard == *number => {}
                Some(tensor) if tensor.name() == name => {
                    return Some(format!("{}, and it is in {}", listed(), shard(tensor.shard)));
                }
                _ => return Some(format!("{}, and no shard has it", listed())),
            }
        }
        found.next().map(unlisted)
    }
}
