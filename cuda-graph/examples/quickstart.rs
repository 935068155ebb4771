//! Streams a file through one graph, chunk by chunk, to count its bytes. The graph's nodes are
//! updated for each chunk while the launch for the chunk before is still in flight.
//!
//! `cargo run --release --example quickstart -- [FILE]`
#![allow(unsafe_code)]

mod common;

use std::{env, fs::File, io, io::Read, path::PathBuf, process::ExitCode};

use cuda_graph::{
    ConstPtr, DeviceBuffer, DevicePtr, Graph, Grid, Module, PinnedBuffer, Stream, Transfer,
};

const CHUNK: usize = 256 << 10;

fn run() -> common::Outcome {
    let path =
        env::args_os().nth(1).map_or_else(env::current_exe, |path| Ok(PathBuf::from(path)))?;
    let unreadable = |error| format!("cannot read {}: {error}", path.display());
    let mut file = File::open(&path).map_err(unreadable)?;

    let context = common::open_device()?;
    let stream = Stream::new(&context)?;
    let module = Module::from_ptx(&context, include_str!("histogram.ptx"))?;
    let histogram = module.kernel::<(ConstPtr<u8>, u32, DevicePtr<u64>)>("histogram")?;

    // The host fills one input while the device reads the other.
    let inputs = [PinnedBuffer::zeroed(&context, CHUNK)?, PinnedBuffer::zeroed(&context, CHUNK)?];
    let chunk = DeviceBuffer::<u8>::zeroed(&context, CHUNK)?;
    let bins = DeviceBuffer::<u64>::zeroed(&context, 256)?;
    // SAFETY: blocks have 256 threads, `bins` has 256 elements, and `len` is at most `CHUNK`.
    let count = |len| unsafe { histogram.launch(Grid::new(128, 256), (&chunk, len as u32, &bins)) };

    let mut graph = Graph::new(&context)?;
    let upload_node = graph.add(Transfer::new(&inputs[0], &chunk)?.label("upload"), &[])?;
    let count_node = graph.add(count(CHUNK).label("count"), &[&upload_node])?;
    let mut exec = graph.instantiate()?;

    let (mut expected, mut launches) = ([0u64; 256], 0);
    for input in inputs.iter().cycle() {
        // Waits for the last launch that read this input, and for no later one.
        let mut bytes = input.write()?;
        let len = fill(&mut file, &mut bytes).map_err(unreadable)?;
        if len == 0 {
            break;
        }
        bytes[..len].iter().for_each(|&byte| expected[usize::from(byte)] += 1);
        drop(bytes);

        exec.update_node(&upload_node, Transfer::new(&input.slice(..len)?, &chunk.slice(..len)?)?)?;
        exec.update_node(&count_node, count(len))?;
        exec.launch(&stream)?;
        launches += 1;
    }
    // The launches in flight own what they use.
    drop((exec, graph, upload_node, count_node, inputs, chunk, histogram, module));

    let counted = bins.to_vec()?;
    println!("{}: {launches} launches of one graph", path.display());
    println!("histogram total: {} bytes", counted.iter().sum::<u64>());
    if counted != expected {
        return Err("the histogram differs from the CPU's".into());
    }
    Ok(())
}

/// Reads until `buffer` is full or the file ends, and returns how many bytes that was.
fn fill(file: &mut File, mut buffer: &mut [u8]) -> io::Result<usize> {
    Ok(io::copy(&mut file.take(buffer.len() as u64), &mut buffer)? as usize)
}

fn main() -> ExitCode {
    common::finish(run())
}
