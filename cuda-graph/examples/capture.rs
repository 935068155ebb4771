//! Captures a step that forks, and that has a copy by another library in it. Then it times the step
//! from inside the graph, rebinds that copy, and shows what an executable refuses.
//!
//! `cargo run --release --example capture`
#![allow(unsafe_code)]

mod common;

use std::process::ExitCode;

use common::Outcome;
use cuda_graph::{
    Change, ConstPtr, DeviceBuffer, DevicePtr, Event, Fill, Graph, Grid, Module, PinnedBuffer,
    Stream, Transfer,
};

const LEN: usize = 1 << 16;

fn run() -> Outcome {
    let context = common::open_device()?;
    let (stream, driver) = (Stream::new(&context)?, context.handle().driver());
    let module = Module::from_ptx(&context, include_str!("relax.ptx"))?;
    let relax = module.kernel::<(DevicePtr<f32>, ConstPtr<f32>, f32, u32)>("relax")?;
    let (start, end) = (Event::timed(&context)?, Event::timed(&context)?);
    let result = PinnedBuffer::<f32>::zeroed(&context, LEN)?;

    let (graph, copy) = Graph::capture(&context, |capture| {
        // The graph owns these, so they need not outlive the closure.
        let source = DeviceBuffer::from_slice(&context, &[8.0f32; LEN])?;
        let (x, target) =
            (DeviceBuffer::zeroed(&context, LEN)?, DeviceBuffer::zeroed(&context, LEN)?);

        capture.stream().record(&start)?;
        let side = capture.fork()?;
        side.submit(Fill::new(&x, 4.0)?.label("reset"))?;
        // SAFETY: the copy is between the two declared buffers, and as long as they are.
        let theirs = unsafe {
            capture.foreign(|work| {
                let raw = work.label("fetch").reads(&source).writes(&target).stream();
                Ok(driver.cuMemcpyAsync(target.address(), source.address(), 4 * LEN, raw)?)
            })
        }?;
        capture.join(&side)?;
        // SAFETY: both buffers have `LEN` elements.
        let halfway =
            unsafe { relax.launch(Grid::covering(LEN, 256), (&x, &target, 0.5, LEN as u32)) };
        capture.submit(halfway.label("relax"))?;
        capture.submit(Transfer::new(&x, &result)?.label("download"))?;
        capture.stream().record(&end)?;
        Ok(theirs[0].clone())
    })?;
    let mut graph = graph.label("step");
    print!("{}", graph.to_dot()?);

    let mut exec = graph.instantiate()?;
    let check = |exec: &cuda_graph::Executable, expected: f32| -> Outcome {
        exec.launch(&stream)?;
        end.wait()?;
        println!("x = {} after {:?}", result.read()?[0], end.elapsed_since(&start)?);
        let is_right = result.read()?.iter().all(|&x| x == expected);
        if is_right { Ok(()) } else { Err(format!("every element should be {expected}").into()) }
    };
    check(&exec, 6.0)?;

    let on_device = DeviceBuffer::from_slice(&context, &[2.0f32; LEN])?;
    exec.change_node(&copy, Change::new().source(&on_device))?;
    check(&exec, 3.0)?;

    let pinned = Change::new().source(&PinnedBuffer::from_slice(&context, &[0.0f32; LEN])?);
    let refusal = exec.change_node(&copy, pinned.clone()).err().ok_or("this should be refused")?;
    println!("{refusal}");
    graph.change_node(&copy, pinned)?;
    println!("{}", exec.update_or_rebuild(&graph)?);
    check(&exec, 2.0)
}

fn main() -> ExitCode {
    common::finish(run())
}
