//! Converts the float tensors of a model on their way to the device, and writes them to one safetensors
//! file. It works part by part, so the model need fit neither on the device nor in the host's memory.
//!
//! `convert_weights IN OUT --dtype bf16|f16|f32|f8e4m3|f8e5m2 [--saturate | --no-saturate]`

#[path = "../common/mod.rs"]
mod common;
mod options;
mod output;
mod plan;
mod progress;
mod range;
#[cfg(test)]
mod tests;

use std::{env, fs::File, io::Write, process::ExitCode};

use common::Outcome;
use cuda_graph::{
    Context, DeviceBuffer,
    transfer::{F8Overflow, convert, copy, safetensors::TensorFile, view},
};
use options::{HELP, Options};
use plan::Plan;
use progress::Bar;

/// The most that is converted and written at a time.
const PART_BYTES: usize = 32 << 20;

fn write_tensors(context: &Context, plan: &Plan, overflow: F8Overflow, file: &mut File) -> Outcome {
    let part_bytes = PART_BYTES.min(context.handle().total_memory() / 4);
    let (on_device, mut part) =
        (DeviceBuffer::<u8>::zeroed(context, part_bytes)?, vec![0; part_bytes]);
    let mut bar = Bar::new("writing", plan.steps.iter().map(|step| step.bytes()).sum());
    for step in &plan.steps {
        for elements in step.parts(part_bytes / step.to.size()) {
            let elements = elements?;
            let shape = [elements.len()];
            let bytes = &mut part[..elements.len() * step.to.size()];
            let on_host = view(&mut *bytes)?.reinterpret(step.to, &shape)?;
            if step.is_converted() {
                let converted = view(&on_device)?.slice(0, ..shape[0] * step.to.size())?;
                let converted = converted.reinterpret(step.to, &shape)?;
                copy(convert(elements).overflow(overflow), &converted, None)?;
                copy(converted, on_host, None)?;
            } else {
                copy(elements, on_host, None)?;
            }
            file.write_all(bytes)?;
            bar.advance(bytes.len())?;
        }
    }
    Ok(())
}

/// Returns what to tell the user.
fn run(context: &Context, options: &Options) -> Outcome<String> {
    let model = TensorFile::open(&options.input)?;
    output::replace(&options.output, model.paths(), |file| {
        let plan = Plan::new(&model, options)?;
        file.write_all(&output::header(model.metadata(), &plan)?)?;
        // Tensors that fit have no overflow, and `NonFinite` keeps their infinities.
        write_tensors(context, &plan, options.forced.unwrap_or(F8Overflow::NonFinite), file)?;
        Ok(plan.report)
    })
}

fn main() -> ExitCode {
    if env::args_os().skip(1).any(|argument| argument == "--help" || argument == "-h") {
        println!("{HELP}");
        return ExitCode::SUCCESS;
    }
    progress::catch_interrupts();
    common::finish(Options::parse(env::args_os().skip(1)).and_then(|options| {
        run(&common::open_device()?, &options).map(|report| println!("{report}"))
    }))
}
