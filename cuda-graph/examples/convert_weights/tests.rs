use std::{fs, path::PathBuf, process};

use cuda_sim::Sim;
use serde_json::{Map, json};

use super::*;

/// A folder to work in, and a simulated device of 4 MiB.
struct Bench {
    folder: PathBuf,
    sim: Sim,
}

impl Bench {
    fn new(name: &str) -> Outcome<Self> {
        let folder = env::temp_dir().join(format!("convert-weights-{}-{name}", process::id()));
        fs::create_dir_all(folder.join("model"))?;
        let mut options = cuda_sim::Options::default();
        options.device_memory = 4 << 20;
        Ok(Self { folder, sim: Sim::with_options(options)? })
    }

    /// Each tensor is given as its name, type, shape and bytes.
    fn write(&self, name: &str, tensors: &[(&str, &str, &[usize], &[u8])]) -> Outcome {
        let (mut header, mut data) = (Map::new(), Vec::new());
        header.insert("__metadata__".into(), json!({"format": "pt"}));
        for &(name, dtype, shape, bytes) in tensors {
            let offsets = [data.len(), data.len() + bytes.len()];
            header.insert(
                name.into(),
                json!({"dtype": dtype, "shape": shape, "data_offsets": offsets}),
            );
            data.extend(bytes);
        }
        let header = serde_json::to_vec(&header)?;
        let bytes = [&(header.len() as u64).to_le_bytes(), &header[..], &data].concat();
        Ok(fs::write(self.folder.join(name), bytes)?)
    }

    fn convert(&self, paths: [&str; 2], options: &str) -> Outcome<String> {
        let paths = paths.into_iter().map(|name| self.folder.join(name).into());
        let options = Options::parse(paths.chain(options.split(' ').map(Into::into)))?;
        run(&Context::with_driver(self.sim.driver(), 0)?, &options)
    }

    /// The type and the bytes of a tensor in `out`.
    fn read(&self, name: &str) -> Outcome<(String, Vec<u8>)> {
        let file = TensorFile::open(self.folder.join("out"))?;
        let tensor = file.tensor(name)?;
        let mut bytes = vec![0; tensor.bytes().len()];
        copy(tensor.bytes(), &mut bytes, None)?;
        Ok((tensor.type_name(), bytes))
    }
}

impl Drop for Bench {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.folder);
    }
}

#[test]
fn floats_are_converted_and_the_rest_passes_through() -> Outcome {
    let bench = Bench::new("types")?;
    let tall = [1; cuda_graph::transfer::MAX_RANK + 1];
    bench.write(
        "in",
        &[
            ("packed", "F4", &[2], &[9]),
            ("future", "Q3", &[5], &[7, 8]),
            ("steps", "I16", &[], &[1, 2]),
            ("none", "F32", &[0, 3], &[]),
            ("tall", "BF16", &tall, &[0x80, 0x3f]),
        ],
    )?;
    assert_eq!(bench.convert(["in", "out"], "--dtype f16")?, "converted 2 of 5 tensors to f16");
    let [before, after] =
        ["in", "out"].map(|name| TensorFile::open(bench.folder.join(name)).unwrap());
    assert_eq!(after.metadata(), before.metadata());
    for (name, type_name, bytes) in [
        ("packed", "F4", &[9][..]),
        ("future", "Q3", &[7, 8]),
        ("steps", "I16", &[1, 2]),
        ("none", "F16", &[]),
        ("tall", "F16", &[0, 0x3c]),
    ] {
        assert_eq!(bench.read(name)?, (type_name.into(), bytes.into()));
        assert_eq!(after.tensor(name)?.shape(), before.tensor(name)?.shape());
    }
    Ok(())
}

#[test]
fn a_tensor_keeps_its_type_exactly_if_it_would_overflow_or_vanish() -> Outcome {
    let (bench, tiny) = (Bench::new("range")?, 2f32.powi(-10));
    for (target, values, cause) in [
        // Both 464 and 2⁻¹⁰ are ties, and round down.
        ("f8e4m3", &[-464.0, tiny.next_up(), f32::NAN][..], None),
        ("f8e4m3", &[1.0, -464f32.next_up()], Some("1 of its values overflow")),
        ("f8e4m3", &[f32::NEG_INFINITY], Some("1 of its values overflow")),
        ("f8e4m3", &[0.0, 0.0, -tiny, 1.0], Some("1 of its 2 nonzero values vanish")),
        ("f8e4m3", &[tiny, 1.0, 1.0], None),
        ("f8e4m3", &[0.0, -0.0], None),
        ("f8e5m2", &[f32::NEG_INFINITY, 57344.0], None),
        ("f16", &[65520f32.next_down(), f32::INFINITY], None),
        ("f16", &[65520.0], Some("1 of its values overflow")),
        ("f16", &[1e-12], Some("1 of its 1 nonzero values vanish")),
        ("bf16", &[f32::MIN], Some("1 of its values overflow")),
    ] {
        let bytes = bytemuck::cast_slice(values);
        bench.write("in", &[("t", "F32", &[values.len()], bytes)])?;
        let report = bench.convert(["in", "out"], &format!("--dtype {target}"))?;
        let listed = report.lines().find(|line| line.starts_with("kept"));
        let expected = cause.map(|cause| format!("kept `t` as f32: in {target}, {cause}"));
        assert_eq!(listed, expected.as_deref(), "{values:?}");
        assert_eq!(bench.read("t")? == ("F32".into(), bytes.into()), cause.is_some());
    }
    Ok(())
}

#[test]
fn a_tensor_that_does_not_fit_is_converted_and_listed_if_that_is_asked_for() -> Outcome {
    let bench = Bench::new("forced")?;
    bench.write("in", &[("t", "F32", &[2], bytemuck::cast_slice(&[1.0f32, 1024.0]))])?;
    for (option, bytes) in [("--saturate", [0x38, 0x7e]), ("--no-saturate", [0x38, 0x7f])] {
        let report = bench.convert(["in", "out"], &format!("{option} --dtype f8e4m3"))?;
        assert!(report.starts_with("converted `t`, though 1 of its values overflow"), "{report}");
        assert_eq!(bench.read("t")?, ("F8_E4M3".into(), bytes.into()));
    }
    bench.write("in", &[("t", "F32", &[1], &f32::NEG_INFINITY.to_le_bytes())])?;
    let report = bench.convert(["in", "out"], "--saturate --dtype f8e5m2")?;
    assert!(report.starts_with("converted `t`, though 1 of its values overflow"), "{report}");
    assert_eq!(bench.read("t")?, ("F8_E5M2".into(), vec![0xfb]));
    Ok(())
}

#[test]
fn a_sharded_model_whose_tensors_are_each_larger_than_the_device_is_converted() -> Outcome {
    let bench = Bench::new("large")?;
    let halves = Vec::from_iter((0..(5 << 18) + 3).map(|n| 0x3000 + (n % 4099) as u16));
    let shape = [halves.len()];
    for name in ["a", "b"] {
        let tensor = (name, "BF16", &shape[..], bytemuck::cast_slice(&halves));
        bench.write(&format!("model/{name}.safetensors"), &[tensor])?;
    }
    let index = json!({"weight_map": {"a": "a.safetensors", "b": "b.safetensors"}});
    fs::write(bench.folder.join("model/model.safetensors.index.json"), index.to_string())?;
    bench.convert(["model", "out"], "--dtype f32")?;
    let words = Vec::from_iter(halves.iter().map(|&half| u32::from(half) << 16));
    for name in ["a", "b"] {
        assert!(bench.read(name)? == ("F32".into(), bytemuck::cast_slice(&words).into()));
    }
    Ok(())
}

#[test]
fn a_run_that_fails_changes_no_file_and_leaves_none() -> Outcome {
    let bench = Bench::new("failures")?;
    bench.write("model/model.safetensors", &[("t", "F32", &[1], &[0; 4])])?;
    let input = fs::read(bench.folder.join("model/model.safetensors"))?;
    fs::write(bench.folder.join("short"), &input[..input.len() - 1])?;
    fs::write(bench.folder.join("out"), "earlier")?;
    let assert_fails = |paths, options, cause| {
        let error = bench.convert(paths, options).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
        assert_eq!(
            ["", "model"].map(|it| fs::read_dir(bench.folder.join(it)).unwrap().count()),
            [3, 1]
        );
        assert_eq!(fs::read(bench.folder.join("out")).unwrap(), b"earlier");
        assert_eq!(fs::read(bench.folder.join("model/model.safetensors")).unwrap(), input);
    };
    assert_fails(["short", "out"], "--dtype f16", "truncated");
    assert_fails(["model", "out"], "--dtype i8", "no type");
    assert_fails(["model", "out"], "--saturate", "give the new type");
    assert_fails(["model", "out"], "--dtype f16 --saturate --no-saturate", "not both");
    assert_fails(["model", "model"], "--dtype f16", "not a regular file");
    assert_fails(["model", "none/out"], "--dtype f16", "folder does not exist");
    assert_fails(["model", "model/../model/model.safetensors"], "--dtype f16", "part of the input");

    let halfway = output::replace(&bench.folder.join("out"), &[], |file| {
        file.write_all(b"half")?;
        Outcome::<()>::Err("the disk is full".into())
    });
    assert!(halfway.unwrap_err().to_string().ends_with("out: the disk is full"));
    assert_eq!(fs::read_dir(&bench.folder)?.count(), 3);
    assert_eq!(fs::read(bench.folder.join("out"))?, b"earlier");
    Ok(())
}
