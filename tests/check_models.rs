//! The second half of `cargo xtask check-models`: loads each model of the file that `xtask/models.py` wrote on
//! the simulator, and compares it with what Python read.

use std::{env, fs};

use cuda_graph::transfer::{ElementType, MAX_RANK, copy, safetensors::TensorFile, view};
use cuda_sim::Options;
use cuda_suite::{Outcome, Rig, on_sim};
use serde_json::{Map, Value, from_value, json};

fn check(t: &Rig, path: &str, tensors: &Map<String, Value>, all_bytes: &[u8]) -> Outcome {
    let file = TensorFile::open(path)?;
    let loaded = file.load(&t.context)?;
    assert!(!tensors.is_empty() && loaded.len() == tensors.len(), "{path} has other tensors");
    for (name, expected) in tensors {
        let (tensor, arrived) = (file.tensor(name)?, &loaded[name]);
        assert_eq!(expected["type"], tensor.type_name(), "{name}");
        assert_eq!(expected["shape"], json!(tensor.shape()), "{name}");
        let (element, shape) = (arrived.element_type(), arrived.shape());
        match tensor.element_type().filter(|_| tensor.shape().len() <= MAX_RANK) {
            Some(own) => assert_eq!((element, shape), (own, tensor.shape()), "{name}"),
            None => assert_eq!(element, ElementType::U8, "{name}"),
        }
        let mut bytes = vec![0u8; arrived.len() * element.size()];
        copy(arrived, view(&mut bytes)?.reinterpret(element, shape)?, None)?;
        let [at, len]: [usize; 2] = from_value(json!([expected["at"], expected["len"]]))?;
        assert!(bytes == all_bytes[at..at + len], "`{name}` of {path} has other bytes");
    }
    let files = file.paths().len();
    println!(
        "{} tensors of {} bytes from {files} file(s) match: {path}",
        loaded.len(),
        all_bytes.len()
    );
    Ok(())
}

fn main() -> Outcome {
    let path = env::args_os().nth(1).ok_or("run this through `cargo xtask check-models`")?;
    let cases: Vec<Value> = serde_json::from_slice(&fs::read(path)?)?;
    assert!(!cases.is_empty());
    for mut case in cases {
        let paths: Vec<String> = from_value(case["paths"].take())?;
        let tensors = from_value(case["tensors"].take())?;
        let bytes = fs::read(from_value::<String>(case["bytes"].take())?)?;
        assert!(!paths.is_empty());
        for path in paths {
            on_sim(Options::default(), |t, _| check(t, &path, &tensors, &bytes));
        }
    }
    Ok(())
}
