//! Models as they come: in shards, in folders, in a Hugging Face cache, incomplete, or in another format.

use std::{fs, path::Path};

use cuda_graph::{
    ErrorKind,
    transfer::safetensors::{Tensor, TensorFile},
};
use cuda_sim::Options;
use cuda_suite::{Outcome, Rig, TempFile, TempFolder, on_sim, refused, run, safetensors_bytes};
use serde_json::json;

const INDEX: &str = TempFolder::INDEX;
const FIRST: &str = "model-00001-of-00002.safetensors";
const SECOND: &str = "model-00002-of-00002.safetensors";

/// A file of tensors that each have one byte: the first of their name.
fn shard(names: &[&str]) -> Vec<u8> {
    let entries = names.iter().map(|name| (*name, "U8", &[1][..], &name.as_bytes()[..1]));
    safetensors_bytes(&Vec::from_iter(entries))
}

fn index(a: &str, b: &str, c: &str) -> String {
    format!("{:#}", json!({"metadata": {"total_size": 3}, "weight_map": {"a": a, "b": b, "c": c}}))
}

/// The tensors `a`, `b` and `c` in two shards.
fn model() -> TempFolder {
    let folder = TempFolder::empty();
    folder.write(FIRST, shard(&["c", "a"]));
    folder.write(SECOND, shard(&["b"]));
    folder.write(INDEX, index(FIRST, SECOND, FIRST));
    folder.write("config.json", "{}");
    folder
}

#[track_caller]
fn assert_loads(t: &Rig, path: impl AsRef<Path>, names: &[&str]) -> Outcome {
    let loaded = TensorFile::open(path)?.load(&t.context)?;
    assert_eq!(Vec::from_iter(loaded.keys()), names);
    for (name, tensor) in loaded {
        assert_eq!(tensor.typed::<u8>()?.to_buffer()?.to_vec()?, name.as_bytes()[..1]);
    }
    Ok(())
}

#[track_caller]
fn assert_refused(path: impl AsRef<Path>, phrases: &[&str]) {
    refused(TensorFile::open(path), ErrorKind::File, phrases);
}

#[test]
fn a_sharded_model_loads_from_its_folder_or_its_index_and_a_shard_alone() {
    run(|t| {
        let folder = model();
        assert_loads(t, &folder, &["a", "b", "c"])?;
        assert_loads(t, folder.join(INDEX), &["a", "b", "c"])?;
        assert_loads(t, folder.join(FIRST), &["a", "c"])?;
        let file = TensorFile::open(&folder)?;
        assert_eq!(file.paths(), [INDEX, FIRST, SECOND].map(|name| folder.join(name)));
        assert_eq!(file.metadata()["format"], "pt");
        Ok(())
    });
}

#[test]
fn an_index_may_come_from_windows_and_name_a_shard_in_any_way_that_stays_inside() {
    run(|t| {
        let folder = model();
        folder
            .write(INDEX, format!("\u{feff}{}", index(FIRST, SECOND, FIRST).replace('\n', "\r\n")));
        assert_loads(t, &folder, &["a", "b", "c"])?;
        folder.write("more weights/é.bin", shard(&["b"]));
        folder.write(INDEX, index(FIRST, "more weights/é.bin", &format!("./{FIRST}")));
        assert_loads(t, &folder, &["a", "b", "c"])
    });
}

#[test]
fn progress_counts_bytes_and_tensors_over_all_shards() {
    run(|t| {
        const LEN: usize = 3 << 20;
        let (names, data) = (Vec::from_iter((0..12).map(|n| format!("t{n}"))), vec![7; LEN]);
        let entries =
            Vec::from_iter(names.iter().map(|name| (&name[..], "U8", &[LEN][..], &data[..])));
        let folder = TempFolder::with_shards(&Vec::from_iter(entries.chunks(4)));
        let (file, mut reports) = (TensorFile::open(&folder)?, Vec::new());
        assert_eq!(file.load_with_progress(&t.context, |it| reports.push(it))?.len(), 12);
        assert!(reports.is_sorted_by(|a, b| a.bytes_done < b.bytes_done));
        for report in &reports {
            assert_eq!((report.bytes_total, report.tensors_total), (12 * LEN, 12));
            assert_eq!(report.tensors_done, report.bytes_done / LEN);
        }
        assert_eq!(reports.last().unwrap().bytes_done, 12 * LEN);

        reports.clear();
        let none = file.filter(|_| false).load_with_progress(&t.context, |it| reports.push(it))?;
        assert_eq!((none.len(), reports.len(), reports[0].tensors_total), (0, 1, 0));
        Ok(())
    });
}

#[test]
fn a_model_that_does_not_fit_names_the_tensor_and_keeps_nothing() {
    let mut options = Options::default();
    options.device_memory = 8 << 20;
    on_sim(options, |t, _| {
        let data = vec![1; 5 << 20];
        let shards = ["a", "b"].map(|name| [(name, "U8", &[5 << 20][..], &data[..])]);
        let file = TensorFile::open(TempFolder::with_shards(&shards))?;
        refused(file.load(&t.context), ErrorKind::OutOfMemory, &["tensor `b`"]);
        assert_eq!(t.device_bytes(), 0);
        assert_eq!(file.split(1, 2, |_| Some(0))?.load(&t.context)?.len(), 2);
        Ok(())
    });
}

#[test]
fn a_folder_gives_its_usual_or_its_only_model() {
    let names_in = |files: &[(&str, Vec<u8>)]| {
        let folder = TempFolder::empty();
        files.iter().for_each(|(name, bytes)| folder.write(name, bytes));
        let file = TensorFile::open(&folder).unwrap();
        String::from_iter(file.tensors().iter().map(Tensor::name))
    };
    let one = |name| (name, shard(&["x"]));
    let other = |name| (name, shard(&["y"]));
    let sharded = |name, shard_name| {
        let index = index(shard_name, shard_name, shard_name);
        vec![(name, index.into_bytes()), (shard_name, shard(&["a", "b", "c"]))]
    };
    assert_eq!(
        names_in(&[one("adapter_model.safetensors"), other("._adapter_model.safetensors")]),
        "x"
    );
    assert_eq!(names_in(&[one("model-00001-of-00001.safetensors")]), "x");
    assert_eq!(names_in(&[one("best-of-5.safetensors")]), "x");
    let variants = [other("model.fp16.safetensors"), other("pytorch_model.bin")];
    assert_eq!(names_in(&[&variants[..], &[one("model.safetensors")]].concat()), "x");
    assert_eq!(
        names_in(&[sharded(INDEX, FIRST), vec![other("consolidated.safetensors")]].concat()),
        "abc"
    );
    assert_eq!(names_in(&sharded(INDEX, "model.safetensors")), "abc");
    assert_eq!(names_in(&sharded("unet.safetensors.index.fp16.json", "part.safetensors")), "abc");
}

#[test]
fn a_folder_with_no_model_or_several_says_what_it_has() {
    for (names, phrases) in [
        (&[][..], &["no .safetensors file", "download the model's weights"][..]),
        (&["config.json", "pytorch_model.bin"], &["pytorch_model.bin", "PyTorch", "`torch.load`"]),
        (&["llama.Q4_K_M.gguf"], &["GGUF"]),
        (
            &["a.safetensors", "b.safetensors"],
            &["2 models: a.safetensors, b.safetensors", "that you want"],
        ),
        (&["unet/a.safetensors", "vae/a.safetensors", "x/y"], &["in its folders unet, vae;"]),
        (&["models--a--b/snapshots/1/x"], &["in its folders models--a--b"]),
        (&[FIRST], &["shards and no index", FIRST, ".index.json too"]),
        (&[FIRST, SECOND, "head.safetensors"], &["shards and no index"]),
        (&["model.safetensors.part"], &["model.safetensors.part is from an unfinished download"]),
        (&[".cache/huggingface/download/x.incomplete"], &["x.incomplete", "finish the download"]),
    ] {
        let folder = TempFolder::empty();
        names.iter().for_each(|name| folder.write(name, shard(&["x"])));
        assert_refused(&folder, phrases);
    }
    // One of the two is left over from an earlier save, and nothing says which.
    let folder = model();
    folder.write("model.safetensors", shard(&["x"]));
    assert_refused(&folder, &["2 models: model.safetensors, model.safetensors.index.json"]);
    assert_refused("openai-community/gpt2", &["nothing is downloaded"]);
}

#[test]
fn a_shard_that_is_missing_truncated_or_something_else_is_named() {
    let (folder, whole) = (model(), shard(&["b"]));
    for (bytes, cause) in [
        (&whole[..whole.len() - 1], "truncated to 0 of data; download or copy it again"),
        (&whole[..20], "truncated to 12 of the"),
        (b"", "it has 0 bytes"),
        (b"version https://git-lfs.github.com/spec/v1\n", "`git lfs pull`"),
        (index(FIRST, FIRST, FIRST).as_bytes(), "another index"),
    ] {
        folder.write(SECOND, bytes);
        assert_refused(&folder, &[SECOND, "shard 2 of 2", cause]);
    }
    fs::remove_file(folder.join(SECOND)).unwrap();
    assert_refused(&folder, &[&format!("lacks 1 of its 2 shards: {SECOND}; finish the download")]);
    fs::remove_file(folder.join(FIRST)).unwrap();
    assert_refused(folder.join(INDEX), &[&format!("lacks 2 of its 2 shards: {FIRST}, {SECOND}")]);
}

#[test]
fn an_index_that_disagrees_with_its_shards_is_refused() {
    for (first, second, cause) in [
        (&["a"][..], &["b"][..], format!("puts tensor `c` in {FIRST}, and no shard has it")),
        (&["c"], &["b"], format!("puts tensor `a` in {FIRST}, and no shard has it")),
        (&["a"], &["b", "c"], format!("puts tensor `c` in {FIRST}, and it is in {SECOND}")),
        (
            &["a", "c"],
            &["b", "bb"],
            format!("{SECOND} has tensor `bb`, which the index does not list"),
        ),
        (
            &["a", "c", "d"],
            &["b"],
            format!("{FIRST} has tensor `d`, which the index does not list"),
        ),
        (&["a", "c"], &["a", "b"], format!("tensor `a` is in two shards, {FIRST} and {SECOND}")),
    ] {
        let folder = model();
        folder.write(FIRST, shard(first));
        folder.write(SECOND, shard(second));
        assert_refused(&folder, &[&cause, "again together"]);
    }
}

#[test]
fn a_shard_outside_the_folder_is_refused_even_if_it_exists() {
    let folder = model();
    let absolute = folder.join(SECOND).display().to_string();
    for name in [&format!("../{SECOND}"), &format!("x/../../{SECOND}"), &absolute, "", "."] {
        folder.write(&format!("inner/{INDEX}"), json!({"weight_map": {"b": name}}).to_string());
        assert_refused(folder.join("inner"), &["not inside its folder", "beside the index"]);
    }
}

#[test]
fn a_file_of_another_format_is_named_with_what_to_do() {
    let zip = |name: &str| [b"PK\x03\x04\0\0\x08\x08", &[0; 22][..], name.as_bytes()].concat();
    let pickles = index("pytorch_model-1.bin", "pytorch_model-2.bin", "pytorch_model-2.bin");
    for (bytes, phrases) in [
        (
            &b"version https://git-lfs.github.com/spec/v1\r\noid sha256:0\r\n"[..],
            ["Git LFS pointer", "`git lfs pull`"],
        ),
        (&zip("archive/data.pkl"), ["a PyTorch checkpoint", "`torch.load`"]),
        (b"\x80\x02\x8a\x0al\xfc\x9cF\xf9 j\xa8P\x19.", ["a PyTorch checkpoint", "save_file"]),
        (pickles.as_bytes(), ["index of a PyTorch checkpoint", "pytorch_model-1.bin"]),
        (b"GGUF\x03\0\0\0\x23\x01\0\0\0\0\0\0", ["a GGUF file", "that it was made from"]),
        (b"\x93NUMPY\x01\0v\0{'descr': '<f4'", ["a NumPy file", "`numpy.load`"]),
        (&zip("arr_0.npy"), ["a NumPy file", "`numpy.load`"]),
        (&zip("model/config.json"), ["archive", "unpack"]),
        (b"\x1f\x8b\x08\0\0\0\0\0\0\x03", ["archive", "unpack"]),
        (b"\x08\x07\x12\x07pytorch\x1a\x052.0.1", ["an ONNX model", "initializers"]),
        (b"\x89HDF\r\n\x1a\n\0\0", ["an HDF5 file", "`h5py`"]),
        (b"\n<!DOCTYPE html>\n<html>", ["HTML", "download that again"]),
        (b"Entry not found", ["plain text", "error message"]),
        (br#"{"error": "Invalid credentials"}"#, ["no `weight_map`", "open the model's folder"]),
        (br#"{"weight_map": {"a": "mod"#, ["a truncated index", "download that again"]),
        (br#"{"weight_map": {"a": 1}}"#, ["a malformed index", "expected a string"]),
        (b"\xff\xfe{\0\r\0\n\0 \0", ["UTF-16", "UTF-8"]),
        (&[0; 4096], ["zeros", "has not finished"]),
    ] {
        assert_refused(TempFile::new(bytes), &phrases);
    }
}

#[test]
fn a_header_whose_length_looks_like_another_formats_signature_is_read() {
    for signature in [[0x80, 2, 0x20], [8, 7, 0x12], [0x1f, 0x8b, 8], [b'{', 0, 0], [b'<', 0, 0]] {
        let len = u32::from_le_bytes([signature[0], signature[1], signature[2], 0]) as usize;
        let file = TempFile::with_header(&format!("{{}}{}", " ".repeat(len - 2)), &[]);
        assert!(TensorFile::open(&file).unwrap().tensors().is_empty());
    }
}

#[test]
fn a_file_with_a_damaged_byte_is_refused_or_loads() {
    run(|t| {
        let whole =
            safetensors_bytes(&[("a", "F4", &[2, 2], &[1, 2]), ("b", "F16", &[1], &[3, 4])]);
        let (folder, mut rng) = (TempFolder::empty(), fastrand::Rng::with_seed(1));
        for at in 0..whole.len() {
            let mut bytes = whole.clone();
            bytes[at] = if rng.bool() { rng.u8(..) } else { rng.u8(b'0'..=b'9') };
            folder.write(&at.to_string(), bytes);
        }
        for at in 0..whole.len() {
            match TensorFile::open(folder.join(at.to_string())) {
                Ok(file) => assert_eq!(file.load(&t.context)?.len(), 2),
                Err(error) => assert_eq!(error.kind(), ErrorKind::File),
            }
        }
        Ok(())
    });
}

/// [`model`] as the snapshot `abc` of a cache, whose blobs are named 0 to 2.
#[cfg(unix)]
fn cache() -> TempFolder {
    let (cache, model) = (TempFolder::empty(), model());
    cache.write("refs/main", "abc");
    fs::create_dir_all(cache.join("snapshots/abc")).unwrap();
    for (blob, name) in [INDEX, FIRST, SECOND].into_iter().enumerate() {
        cache.write(&format!("blobs/{blob}"), fs::read(model.join(name)).unwrap());
        let link = cache.join("snapshots/abc").join(name);
        std::os::unix::fs::symlink(format!("../../blobs/{blob}"), link).unwrap();
    }
    cache
}

#[test]
#[cfg(unix)]
fn a_model_loads_through_the_links_of_a_cache() {
    run(|t| {
        let cache = cache();
        cache.write("snapshots/aaa/model.safetensors", shard(&["old"]));
        for path in ["", "snapshots/abc", &format!("snapshots/abc/{INDEX}")] {
            assert_loads(t, cache.join(path), &["a", "b", "c"])?;
        }
        assert_loads(t, cache.join("blobs/2"), &["b"])?;
        cache.write("refs/main", "aaa\n");
        assert_loads(t, &cache, &["old"])?;

        fs::remove_file(cache.join("refs/main"))?;
        assert_refused(&cache, &["no refs/main, and the snapshots aaa, abc", "that you want"]);
        fs::remove_dir_all(cache.join("snapshots/aaa"))?;
        assert_loads(t, &cache, &["a", "b", "c"])
    });
}

#[test]
#[cfg(unix)]
fn a_cache_that_is_incomplete_says_what_it_lacks() {
    let cache = cache();
    assert_refused(
        cache.join("blobs/0"),
        &["lacks 2 of its 2 shards", "by its link in `snapshots`"],
    );
    fs::rename(cache.join("blobs/2"), cache.join("blobs/2.incomplete")).unwrap();
    assert_refused(&cache, &[SECOND, "a link to ../../blobs/2, which does not exist", "download"]);
    fs::remove_file(cache.join("snapshots/abc").join(SECOND)).unwrap();
    assert_refused(
        &cache,
        &[SECOND, "2.incomplete is from an unfinished download", "`hf download`"],
    );
    fs::remove_file(cache.join("blobs/0")).unwrap();
    assert_refused(&cache, &[INDEX, "a link to ../../blobs/0"]);
    for revision in ["def", "..", ""] {
        cache.write("refs/main", revision);
        assert_refused(&cache, &[&format!("refs/main names {revision:?}, which is not in")]);
    }
}
