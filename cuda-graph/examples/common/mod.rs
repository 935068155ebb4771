//! What the examples share: a device to run on, and a way to end.

use std::{error::Error, process::ExitCode};

use cuda_graph::{Context, ErrorKind};

pub type Outcome<T = ()> = Result<T, Box<dyn Error>>;

/// The GPU if there is one, and else the simulator, which runs the same PTX.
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
    Ok(Context::with_driver(cuda_sim::Sim::new()?.driver(), 0)?)
}

/// Prints `ok`, or the error.
pub fn finish(outcome: Outcome) -> ExitCode {
    match outcome {
        Ok(()) => println!("ok"),
        Err(ref error) => eprintln!("error: {error}"),
    }
    if outcome.is_ok() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
