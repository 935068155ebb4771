//! Converts the float tensors of a safetensors file on their way to the device, and writes them to
//! another. Other tensors and the metadata pass through.
//!
//! `convert_weights IN OUT --dtype bf16|f16|f32|f8e4m3|f8e5m2 [--no-saturate]`

mod common;

use std::{
    env,
    ffi::OsString,
    fs::{self, File},
    io::{self, IsTerminal, Write},
    path::{Path, PathBuf},
    process::{self, ExitCode},
    time::Instant,
};

use common::Outcome;
use cuda_graph::{
    Context,
    transfer::{
        Batch, DeviceView, Dynamic, ElementType, F8Overflow, convert, copy,
        safetensors::{Tensor, TensorFile},
        view,
    },
};
use serde_json::{Map, json};

const USAGE: &str =
    "usage: convert_weights IN OUT --dtype bf16|f16|f32|f8e4m3|f8e5m2 [--no-saturate]";

/// The types that can be asked for, as a file spells them.
const TARGETS: [(ElementType, &str); 5] = [
    (ElementType::BF16, "BF16"),
    (ElementType::F16, "F16"),
    (ElementType::F32, "F32"),
    (ElementType::F8E4M3, "F8_E4M3"),
    (ElementType::F8E5M2, "F8_E5M2"),
];

/// How much is downloaded and written at a time.
const PART_BYTES: usize = 64 << 20;

struct Job {
    input: PathBuf,
    output: PathBuf,
    target: (ElementType, &'static str),
    overflow: F8Overflow,
}

/// A tensor on the device, with its elements in one row.
struct Loaded<'a> {
    tensor: &'a Tensor,
    type_name: String,
    elements: DeviceView<Dynamic>,
}

impl Loaded<'_> {
    fn bytes(&self) -> usize {
        self.elements.len() * self.elements.element_type().size()
    }
}

fn parse(mut arguments: impl Iterator<Item = OsString>) -> Outcome<Job> {
    let (mut paths, mut target, mut overflow) = (Vec::new(), None, F8Overflow::Saturate);
    while let Some(argument) = arguments.next() {
        match argument.to_str() {
            Some("--no-saturate") => overflow = F8Overflow::NonFinite,
            Some("--dtype") => {
                let name = arguments.next().ok_or(USAGE)?;
                let known = TARGETS.into_iter().find(|(element, _)| name == *element.to_string());
                target = Some(known.ok_or(format!("there is no type {name:?}; {USAGE}"))?);
            }
            Some(flag) if flag.starts_with("--") => {
                Err(format!("there is no option {flag}; {USAGE}"))?
            }
            _ => paths.push(PathBuf::from(argument)),
        }
    }
    let [input, output] = paths.try_into().map_err(|_| USAGE)?;
    Ok(Job { input, output, target: target.ok_or(USAGE)?, overflow })
}

/// On anything but a terminal, only the full bar is drawn.
fn draw_bar(verb: &str, done: usize, total: usize) {
    const WIDTH: usize = 40;
    let filled = "#".repeat((done * WIDTH).checked_div(total).unwrap_or(WIDTH));
    let bar = format!(
        "{verb:<8}[{filled:<WIDTH$}] {:.1} of {:.1} MB",
        done as f64 / 1e6,
        total as f64 / 1e6
    );
    match (io::stderr().is_terminal(), done == total) {
        (true, is_full) => eprint!("\r{bar}{}", if is_full { "\n" } else { "" }),
        (false, true) => eprintln!("{bar}"),
        (false, false) => {}
    }
}

fn load<'a>(context: &Context, file: &'a TensorFile, job: &Job) -> Outcome<Vec<Loaded<'a>>> {
    let (mut batch, mut all) = (Batch::new(), Vec::new());
    for tensor in file.tensors() {
        let bytes = tensor.bytes();
        let (from, to, type_name) = match tensor.element_type().filter(|element| element.is_float())
        {
            Some(float) => (float, job.target.0, job.target.1.into()),
            None => (ElementType::U8, ElementType::U8, tensor.type_name()),
        };
        let row = [bytes.len() / from.size()];
        let elements = DeviceView::zeroed(context, to, &row)?;
        batch.add(convert(bytes.reinterpret(from, &row)?).overflow(job.overflow), &elements)?;
        all.push(Loaded { tensor, type_name, elements });
    }
    batch.run_with_progress(None, |progress| draw_bar("loading", progress.done, progress.total))?;
    Ok(all)
}

fn header(file: &TensorFile, all: &[Loaded]) -> String {
    let (mut entries, mut end) = (Map::new(), 0);
    if !file.metadata().is_empty() {
        entries.insert("__metadata__".into(), json!(file.metadata()));
    }
    for loaded in all {
        let offsets = [end, end + loaded.bytes()];
        let entry = json!({"dtype": loaded.type_name, "shape": loaded.tensor.shape(), "data_offsets": offsets});
        entries.insert(loaded.tensor.name().into(), entry);
        end = offsets[1];
    }
    let mut text = json!(entries).to_string();
    text.push_str(&" ".repeat(text.len().next_multiple_of(8) - text.len()));
    text
}

fn write(mut output: File, header: &str, all: &[Loaded]) -> Outcome {
    output.write_all(&(header.len() as u64).to_le_bytes())?;
    output.write_all(header.as_bytes())?;
    let (mut part, mut done, total) =
        (vec![0u8; PART_BYTES], 0, all.iter().map(Loaded::bytes).sum());
    for Loaded { elements, .. } in all {
        let element = elements.element_type();
        for first in (0..elements.len()).step_by(PART_BYTES / element.size()) {
            let len = (elements.len() - first).min(PART_BYTES / element.size());
            let bytes = &mut part[..len * element.size()];
            copy(
                view(elements)?.slice(0, first..first + len)?,
                view(&mut *bytes)?.reinterpret(element, &[len])?,
                None,
            )?;
            output.write_all(bytes)?;
            done += bytes.len();
            draw_bar("writing", done, total);
        }
    }
    Ok(output.sync_all()?)
}

/// The output takes its name only once it is whole.
fn replace(path: &Path, write: impl FnOnce(File) -> Outcome) -> Outcome {
    let mut partial = path.as_os_str().to_owned();
    partial.push(format!(".{}.partial", process::id()));
    let outcome = File::create_new(&partial).map_err(Into::into).and_then(|file| {
        let written = write(file).and_then(|()| Ok(fs::rename(&partial, path)?));
        written.inspect_err(|_| drop(fs::remove_file(&partial)))
    });
    outcome.map_err(|error| format!("cannot write {}: {error}", path.display()).into())
}

fn run(job: Job) -> Outcome {
    let (file, context) = (TensorFile::open(&job.input)?, common::open_device()?);
    let start = Instant::now();
    let mut all = load(&context, &file, &job)?;
    println!("loaded {} tensors in {:.1?}", all.len(), start.elapsed());
    // The widest elements go first, so that each tensor is aligned for readers that map the file.
    all.sort_by_key(|loaded| {
        let len = loaded.tensor.shape().iter().product::<usize>();
        std::cmp::Reverse(loaded.bytes().checked_div(len))
    });
    replace(&job.output, |output| write(output, &header(&file, &all), &all))
}

fn main() -> ExitCode {
    common::finish(parse(env::args_os().skip(1)).and_then(run))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn floats_are_converted_the_rest_passes_through_and_a_failure_leaves_nothing() -> Outcome {
        let folder = env::temp_dir().join(format!("convert-weights-{}", process::id()));
        fs::create_dir_all(folder.join("taken"))?;
        let header = json!({
            "__metadata__": {"format": "pt"},
            "packed": {"dtype": "F4", "shape": [2], "data_offsets": [0, 1]},
            "steps": {"dtype": "I16", "shape": [], "data_offsets": [1, 3]},
            "weight": {"dtype": "BF16", "shape": [2, 1], "data_offsets": [3, 7]},
        })
        .to_string();
        // The weights are 1 and 1,024.
        let data = [9, 1, 2, 0x80, 0x3f, 0x80, 0x44];
        let input = [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &data].concat();
        fs::write(folder.join("in"), &input)?;
        fs::write(folder.join("short"), &input[..input.len() - 1])?;
        let convert = |paths: [&str; 2], options: &str| {
            let paths = paths.into_iter().map(|name| folder.join(name).into());
            parse(paths.chain(options.split(' ').map(Into::into))).and_then(run)
        };

        for (options, weights) in
            [("--dtype f8e4m3", [0x38, 0x7e]), ("--no-saturate --dtype f8e4m3", [0x38, 0x7f])]
        {
            convert(["in", "out"], options)?;
            let file = TensorFile::open(folder.join("out"))?;
            assert_eq!(file.metadata()["format"], "pt");
            let expected =
                [("F4", &[2][..], &[9][..]), ("I16", &[], &[1, 2]), ("F8_E4M3", &[2, 1], &weights)];
            assert_eq!(file.tensors().len(), expected.len());
            for (tensor, expected) in file.tensors().iter().zip(expected) {
                let mut bytes = vec![0; tensor.bytes().len()];
                copy(tensor.bytes(), &mut bytes, None)?;
                assert_eq!((&tensor.type_name()[..], tensor.shape(), &bytes[..]), expected);
            }
        }
        for (paths, options, cause) in [
            (["short", "new"], "--dtype f16", "truncated"),
            (["in", "new"], "--dtype i8", "no type"),
            (["in", "taken"], "--dtype f16", "cannot write"),
        ] {
            assert!(convert(paths, options).unwrap_err().to_string().contains(cause));
            assert_eq!(fs::read_dir(&folder)?.count(), 4);
        }
        Ok(fs::remove_dir_all(folder)?)
    }
}
