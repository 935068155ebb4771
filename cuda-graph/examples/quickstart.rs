//! Streams a file through one program, chunk by chunk, to count its bytes. The host reads the next
//! chunks while the launches for those before are still in flight.
//!
//! `cargo run --release --example quickstart -- [FILE]`
#![allow(unsafe_code)]

mod common;

use std::{env, fs::File, io::Read, path::PathBuf, process::ExitCode};

use cuda_graph::{ConstPtr, DeviceBuffer, DevicePtr, Grid, Module, Replay, Stream, Transfer};

const CHUNK: usize = 256 << 10;

fn run() -> common::Outcome {
    let path =
        env::args_os().nth(1).map_or_else(env::current_exe, |path| Ok(PathBuf::from(path)))?;
    let unreadable = |error| format!("cannot read {}: {error}", path.display());
    let file = File::open(&path).map_err(unreadable)?;

    let context = common::open_device()?;
    let stream = Stream::new(&context)?;
    let module = Module::from_ptx(&context, include_str!("histogram.ptx"))?;
    let histogram = module.kernel::<(ConstPtr<u8>, u32, DevicePtr<u64>)>("histogram")?;
    let bins = DeviceBuffer::<u64>::zeroed(&context, 256)?;

    // The steps name no edges. The count follows the upload because it reads what that writes.
    let mut plan = Replay::builder(&context);
    let (bytes, len) = (plan.input::<u8>("bytes", CHUNK), plan.parameter("len", CHUNK as u32));
    let mut replay = plan.program(|p| {
        let (chunk, bins) = (p.scratch_uninit::<u8>("chunk", CHUNK), bins.clone());
        p.add(move |v| Ok(Transfer::new(v.input(bytes)?, &v.scratch(chunk)?)?.label("upload")))?;
        p.add(move |v| {
            let args = (&v.scratch(chunk)?, *v.get(len)?, &bins);
            // SAFETY: blocks have 256 threads, `bins` has 256 elements, and `len` is at most `CHUNK`.
            Ok(unsafe { histogram.launch(Grid::new(128, 256), args) }.label("count"))
        })
    })?;
    print!("{}", replay.to_text());

    let (mut expected, mut launches, mut chunk) = ([0u64; 256], 0, Vec::new());
    while (&file).take(CHUNK as u64).read_to_end(&mut chunk).map_err(unreadable)? > 0 {
        // SAFETY: no more than `CHUNK` bytes were read.
        unsafe { replay.rebind().set(len, chunk.len() as u32) }.apply()?;
        replay.write(bytes, &chunk)?;
        replay.launch(&stream)?;
        launches += 1;
        chunk.drain(..).for_each(|byte| expected[usize::from(byte)] += 1);
    }
    // The launches in flight own what they use, and the read waits for them.
    drop((replay, module));
    let counted = bins.to_vec()?;

    println!("{}: {launches} launches of one graph", path.display());
    println!("histogram total: {} bytes", counted.iter().sum::<u64>());
    if counted != expected {
        return Err("the histogram differs from the CPU's".into());
    }
    Ok(())
}

fn main() -> ExitCode {
    common::finish(run())
}
