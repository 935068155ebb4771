//! What the examples share: a device to run on, and a way to end.

use std::{error::Error, process::ExitCode};

use cuda_graph::{Context, ErrorKind};

pub type Outcome<T = ()> = Result<T, Box<dyn Error>>;

/// The GPU if there is one, and else the simulator, with the kernels written again in Rust.
pub fn open_device() -> Outcome<Context> {
    match Context::new(0) {
        Err(error) if error.kind() == ErrorKind::Unavailable => {
            println!("running on the simulator, as there is no GPU: {error}");
        }
        context => {
            let context = context?;
            println!("running on the GPU: {}", context.device_name()?);
            return Ok(context);
        }
    }
    let sim = cuda_sim::Sim::new()?;
    sim.define_kernel("histogram", |call| {
        let mut bins = call.read::<u64>(call.arg(2), 256);
        for byte in call.read::<u8>(call.arg(0), call.arg::<u32>(1) as usize) {
            bins[usize::from(byte)] += 1;
        }
        call.write(call.arg(2), &bins);
    });
    sim.define_kernel("relax", |call| {
        let (rate, len) = (call.arg::<f32>(2), call.arg::<u32>(3) as usize);
        let pairs =
            call.read::<f32>(call.arg(0), len).into_iter().zip(call.read::<f32>(call.arg(1), len));
        call.write(
            call.arg(0),
            &Vec::from_iter(pairs.map(|(x, target)| rate.mul_add(target - x, x))),
        );
    });
    Ok(Context::with_driver(sim.driver(), 0)?)
}

/// Prints `ok`, or the error.
pub fn finish(outcome: Outcome) -> ExitCode {
    match outcome {
        Ok(()) => println!("ok"),
        Err(ref error) => eprintln!("error: {error}"),
    }
    if outcome.is_ok() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
