//! Finds the model in a folder, which may be part of a Hugging Face cache.

use std::{
    collections::BTreeSet,
    fs, io,
    path::{Path, PathBuf},
};

use cuda_handles::{Error, Result};

use super::{
    bad_file,
    formats::Foreign,
    index::inside,
    open::{self, Opened, UNFINISHED},
};

/// What `transformers` calls a model's weights, beside which a folder may have variants of them.
const USUAL_NAMES: [&str; 2] = ["model.safetensors", "model.safetensors.index.json"];

/// The path of the one index or file that has the folder's model.
pub(super) fn find_model(folder: &Path) -> Result<PathBuf> {
    let snapshots = folder.join("snapshots");
    let is_cache =
        snapshots.is_dir() && ["refs", "blobs"].iter().any(|it| folder.join(it).is_dir());
    if !is_cache {
        return Ok(folder.join(choose(folder)?));
    }
    let revision = revision(folder)?;
    let snapshot = snapshots.join(&revision);
    let reading = |e: Error| e.reporting(format_args!("read snapshot {}", revision.display()));
    Ok(snapshot.join(choose(&snapshot).map_err(reading)?))
}

/// The snapshot that `refs/main` names. A download of a given commit leaves no such file.
fn revision(cache: &Path) -> Result<PathBuf> {
    let (main, snapshots) = (cache.join("refs/main"), cache.join("snapshots"));
    if main.is_file() {
        let text = fs::read_to_string(main).map_err(|e| bad_file(e).reporting("read refs/main"))?;
        return inside(text.trim()).filter(|name| snapshots.join(name).is_dir()).ok_or_else(|| {
            let cause = format!("refs/main names {:?}, which is not in `snapshots`", text.trim());
            bad_file(cause).advising(UNFINISHED)
        });
    }
    match &names_in(&snapshots).map_err(bad_file)?[..] {
        [] => Err(noting_downloads(cache, bad_file("it has no snapshot")).advising(UNFINISHED)),
        [only] => Ok(only.into()),
        all => Err(bad_file(format!("it has no refs/main, and the snapshots {}", listed(all)))
            .advising("open the folder of the one that you want")),
    }
}

/// In order, and without hidden files, such as the `._model.safetensors` that macOS leaves.
fn names_in(folder: &Path) -> io::Result<Vec<PathBuf>> {
    let names = fs::read_dir(folder)?.map(|entry| Ok(PathBuf::from(entry?.file_name())));
    let mut names = names.collect::<io::Result<Vec<_>>>()?;
    names.retain(|name| !name.to_string_lossy().starts_with('.'));
    names.sort_unstable();
    Ok(names)
}

fn has_tensors(name: &Path) -> bool {
    name.extension().is_some_and(|extension| extension == "safetensors")
}

/// A variant's index is named as in `model.safetensors.index.fp16.json`.
fn is_index(name: &Path) -> bool {
    let name = name.to_string_lossy();
    name.contains(".safetensors.") && name.contains(".index.") && name.ends_with(".json")
}

/// Whether it is named as one of several shards, as in `model-00001-of-00004.safetensors`.
fn is_shard(name: &Path) -> bool {
    name.to_string_lossy().rsplit_once("-of-").is_some_and(|(before, after)| {
        let count = after.split('.').next().and_then(|count| count.parse::<usize>().ok());
        before.ends_with(|last: char| last.is_ascii_digit()) && count.is_some_and(|count| count > 1)
    })
}

fn choose(folder: &Path) -> Result<PathBuf> {
    let names = names_in(folder).map_err(bad_file)?;
    let is_model = |name: &&PathBuf| is_index(name) || (has_tensors(name) && !is_shard(name));
    let mut models = Vec::from_iter(names.iter().filter(is_model));
    let is_usual = |name: &&PathBuf| USUAL_NAMES.iter().any(|usual| name.as_os_str() == *usual);
    if models.iter().any(is_usual) {
        models.retain(is_usual);
    } else if !models.iter().any(|name| is_index(name)) {
        // A lone file beside shards is more likely an adapter or a head than the model.
        expect_no_shards(folder, &names)?;
    }
    if models.len() > 1 {
        let shards = shards_of(folder, &models)?;
        models.retain(|name| is_index(name) || !shards.contains(*name));
    }
    match models[..] {
        [] => Err(no_model(folder, &names)),
        [only] => Ok(only.clone()),
        _ => Err(bad_file(format!("it has {} models: {}", models.len(), listed(&models)))
            .advising("open the file or the index that you want")),
    }
}

/// All that the indexes among `models` name.
fn shards_of(folder: &Path, models: &[&PathBuf]) -> Result<BTreeSet<PathBuf>> {
    let mut shards = BTreeSet::new();
    for name in models.iter().filter(|name| is_index(name)) {
        let reading = |error: Error| error.reporting(format_args!("read {}", name.display()));
        if let Opened::Index(index) = open::file(&folder.join(name), 0).map_err(reading)? {
            shards.extend(index.shards);
        }
    }
    Ok(shards)
}

fn expect_no_shards(folder: &Path, names: &[PathBuf]) -> Result<()> {
    let shards = Vec::from_iter(names.iter().filter(|name| has_tensors(name) && is_shard(name)));
    if shards.is_empty() {
        return Ok(());
    }
    let error = bad_file(format!("it has shards and no index of them: {}", listed(&shards)));
    Err(noting_downloads(folder, error).advising(
        "download the model's .safetensors.index.json too, or open one shard by its path",
    ))
}

/// Says what the folder has instead.
fn no_model(folder: &Path, names: &[PathBuf]) -> Error {
    const CAUSE: &str = "it has no .safetensors file and no index of any";
    let holds_model = |name: &&PathBuf| {
        let is_sign = |name: &PathBuf| has_tensors(name) || name.as_os_str() == "snapshots";
        names_in(&folder.join(name)).is_ok_and(|names| names.iter().any(is_sign))
    };
    let inner = Vec::from_iter(names.iter().filter(holds_model));
    let error = if !inner.is_empty() {
        bad_file(format!("{CAUSE}, but there are models in its folders {}", listed(&inner)))
            .advising("open the one that you want")
    } else if let Some((name, foreign)) =
        names.iter().find_map(|it| Some((it, Foreign::of_name(it)?)))
    {
        bad_file(format!("{CAUSE}, and {} is named as {}", name.display(), foreign.name))
            .advising(foreign.remedy)
    } else {
        bad_file(CAUSE).advising("download the model's weights into it, or open another folder")
    };
    noting_downloads(folder, error)
}

/// Adds to `error` that a download into `folder` is under way or was broken off, if one has left its file.
pub(super) fn noting_downloads(folder: &Path, error: Error) -> Error {
    const ENDINGS: [&str; 4] = ["incomplete", "part", "crdownload", "aria2"];
    // The Hub's client keeps those in the cache's `blobs`, or in a hidden folder if it uses no cache.
    let places = [".", "blobs", "../../blobs", ".cache/huggingface/download"];
    let names = places.iter().flat_map(|place| names_in(&folder.join(place))).flatten();
    let is_partial =
        |name: &PathBuf| name.extension().is_some_and(|it| ENDINGS.iter().any(|e| it == *e));
    match names.into_iter().find(is_partial) {
        Some(name) => error
            .explained(format_args!("{} is from an unfinished download", name.display()))
            .advising(UNFINISHED),
        None => error,
    }
}

/// The first few names, for a message.
pub(super) fn listed(names: &[impl AsRef<Path>]) -> String {
    const SHOWN: usize = 5;
    let first = names.iter().take(SHOWN).map(|name| name.as_ref().to_string_lossy());
    let first = Vec::from_iter(first).join(", ");
    if names.len() > SHOWN { format!("{first} and {} more", names.len() - SHOWN) } else { first }
}
