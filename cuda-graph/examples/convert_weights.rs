//! Converts the float tensors of a safetensors file on their way to the device, and writes them to
//! another. Other tensors and the metadata pass through.
//!
//! `convert_weights IN OUT --dtype bf16|f16|f32|f8e4m3|f8e5m2 [--no-saturate]`

mod common;

use std::{
    env,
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

fn parse_arguments() -> Outcome<Job> {
    let (mut paths, mut target, mut overflow) = (Vec::new(), None, F8Overflow::Saturate);
    let mut arguments = env::args_os().skip(1);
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

fn run() -> Outcome {
    let job = parse_arguments()?;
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
    common::finish(run())
}
