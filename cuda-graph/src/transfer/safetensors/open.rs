//! Opens a path, whatever it is, and the shards that it leads to.

use std::{
    fs, io,
    path::{Path, PathBuf},
    sync::{
        Arc, OnceLock,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use cuda_handles::{Error, Result};

use super::{
    Tensor, TensorFile, bad_file, folder,
    formats::{Format, HEAD_BYTES},
    header::Header,
    index::Index,
};
use crate::strided::host::{self, SourceFile};

pub(super) const UNFINISHED: &str = "finish the download, as with `hf download`, or start it again";

/// An open file whose format is known.
pub(super) enum Opened {
    Tensors(TensorFile),
    Index(Index),
}

/// Opens a folder, an index or a file of tensors.
pub(super) fn any(path: &Path) -> Result<TensorFile> {
    if !path.is_dir() {
        return model(path);
    }
    let found = folder::find_model(path)?;
    let name = found.strip_prefix(path).unwrap_or(&found).display();
    model(&found).map_err(|error| error.reporting(format_args!("read {name}")))
}

fn model(path: &Path) -> Result<TensorFile> {
    match file(path, 0)? {
        Opened::Tensors(tensors) => Ok(tensors),
        Opened::Index(index) => sharded(path, &index),
    }
}

/// If it has tensors, they are of the shard with this number.
pub(super) fn file(path: &Path, shard: usize) -> Result<Opened> {
    let file = Arc::new(SourceFile::open(path).map_err(|error| explain(path, error))?);
    let mut head = [0; HEAD_BYTES];
    let head = &mut head[..file.len().min(HEAD_BYTES as u64) as usize];
    file.read_at(0, head)?;
    match Format::of(head) {
        Format::Foreign(foreign) => Err(foreign.refusal()),
        Format::Json => Index::read(&file).map(Opened::Index),
        Format::Safetensors => {
            let (Header { entries, metadata }, data) = Header::read(&file, head)?;
            let tensor = |(name, entry)| Tensor::new(name, entry, &file, data, shard);
            let tensors = entries.into_iter().map(tensor).collect();
            Ok(Opened::Tensors(TensorFile { tensors, metadata, paths: vec![path.into()] }))
        }
    }
}

/// Says more of why a file did not open than the system does.
fn explain(path: &Path, error: Error) -> Error {
    /// `EMFILE`, on every Unix.
    const TOO_MANY_OPEN_FILES: i32 = 24;
    let too_many = io::Error::from_raw_os_error(TOO_MANY_OPEN_FILES).to_string();
    if cfg!(unix) && error.to_string().contains(&too_many) {
        return error.advising("each shard stays open, so raise the limit, as with `ulimit -n`");
    }
    match (path.try_exists(), fs::read_link(path)) {
        (Ok(false), Ok(target)) => {
            bad_file(format!("it is a link to {}, which does not exist", target.display()))
                .advising("download the model again, and copy a cache with its `blobs` folder")
        }
        (Ok(false), Err(_)) => error.advising(
            "give the path of a model's folder, index or file on this machine, as nothing is downloaded",
        ),
        _ => error,
    }
}

fn sharded(path: &Path, index: &Index) -> Result<TensorFile> {
    // Links are not resolved: in a cache, the shards have their names only beside the link to the index.
    let folder = path.parent().unwrap_or(Path::new(""));
    let paths = Vec::from_iter(index.shards.iter().map(|shard| folder.join(shard)));
    let shards = open_all(&paths);

    let mut all = TensorFile { tensors: Vec::new(), metadata: [].into(), paths: vec![path.into()] };
    for (number, shard) in shards.enumerate() {
        let shard = shard.or_else(|error| {
            index.expect_safetensors()?;
            expect_present(folder, index)?;
            let (name, count) = (index.shards[number].display(), paths.len());
            Err(error.reporting(format_args!("read {name}, shard {} of {count}", number + 1)))
        })?;
        all.tensors.extend(shard.tensors);
        all.paths.extend(shard.paths);
        for (key, value) in shard.metadata {
            all.metadata.entry(key).or_insert(value);
        }
    }
    all.tensors.sort_by(|a, b| a.name().cmp(b.name()));
    index.check(&all.tensors).map(|()| all)
}

/// On several threads, since each header that is not cached is a wait for the disk or the network.
fn open_all(paths: &[PathBuf]) -> impl Iterator<Item = Result<TensorFile>> {
    let (shards, next) =
        (Vec::from_iter(paths.iter().map(|_| OnceLock::new())), AtomicUsize::new(0));
    let open = |path, number| match file(path, number)? {
        Opened::Tensors(tensors) => Ok(tensors),
        Opened::Index(_) => Err(bad_file("it is another index, not a safetensors file")
            .advising("make the index name the files that have the tensors")),
    };
    let work = || {
        while let number = next.fetch_add(1, Relaxed)
            && let Some(path) = paths.get(number)
        {
            shards[number].get_or_init(|| open(path, number));
        }
    };
    host::share(paths.len(), &work, work);
    shards.into_iter().filter_map(OnceLock::into_inner)
}

/// Names the missing shards together, so that they can be fetched together.
fn expect_present(folder: &Path, index: &Index) -> Result<()> {
    let is_missing = |shard: &&PathBuf| {
        fs::symlink_metadata(folder.join(shard)).is_err_and(|e| e.kind() == io::ErrorKind::NotFound)
    };
    let missing = Vec::from_iter(index.shards.iter().filter(is_missing));
    if missing.is_empty() {
        return Ok(());
    }
    let (count, all, names) = (missing.len(), index.shards.len(), folder::listed(&missing));
    let error = bad_file(format!("its folder lacks {count} of its {all} shards: {names}"));
    Err(if folder.ends_with("blobs") {
        error.advising("open the index by its link in `snapshots`, without resolving that")
    } else {
        folder::noting_downloads(folder, error).advising(UNFINISHED)
    })
}
