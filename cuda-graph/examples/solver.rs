//! Solves Bratu's problem, −Δu = λ exp(u) on the unit square, by Newton's method with an inner PCG
//! loop, as one graph launch. The buffer for the Jacobian's triplets starts too small. So the program
//! yields before anything reads it, and the host grows it and resumes before the assembly.
//!
//! `cargo run --release --example solver -- [--profile [TRACE]]`
//!
//! With `--profile` it prints each step's time, and writes a trace for Perfetto, to `solver.json` by default.
#![allow(unsafe_code)]

mod common;

use std::{env, fs::File, process::ExitCode, time::Instant};

use common::Outcome;
use cuda_graph::{
    ConstPtr, DeviceBuffer, DevicePtr, ErrorKind, Fill, Grid, Module, Parameter, Replay, Result,
    Stream, Struct,
    flow::{Label, Predicate, Status},
};

const SIDE: u32 = 48;
const LEN: usize = (SIDE * SIDE) as usize;
/// λh², for λ = 6.
const LOAD: f64 = 6.0 / ((SIDE + 1) * (SIDE + 1)) as f64;
const MAX_NEWTON_STEPS: u32 = 20;

const ASSEMBLY: Label = Label(0);
const OVERFLOW: Label = Label(1);
const NEWTON: Label = Label(2);
const PCG: Label = Label(3);

type In<T = f64> = ConstPtr<T>;
type Out<T = f64> = DevicePtr<T>;
type Row = [u32; 2];
/// A row and a column, and a value.
type Triplet = [u64; 2];
type Assemble = (In, Out, Out, Out<Row>, Out<Triplet>, u32, Out<u32>, Out<u32>, u32, f64);
type Pcg = Struct<(Out, Out, Out, Out, In, u32)>;

/// It leaves the solution in `u`, and each Newton step's residual in `history`. The parameter is the room for triplets.
fn solver(
    module: &Module,
    u: &DeviceBuffer<f64>,
    history: &DeviceBuffer<f64>,
) -> Result<(Replay, Parameter<usize>)> {
    let assemble = module.kernel::<Assemble>("assemble")?;
    let multiply = module.kernel::<(Out, In, In<Row>, In<Triplet>, u32)>("multiply")?;
    let start_pcg = module.kernel::<(Pcg, In<u32>, Out)>("start_pcg")?;
    let advance_pcg = module.kernel::<(Pcg, In)>("advance_pcg")?;
    let advance_newton = module.kernel::<(Out, In, u32)>("advance_newton")?;

    let (context, len) = (u.context(), LEN as u32);
    let vector = || DeviceBuffer::<f64>::zeroed(context, LEN);
    let (du, r, d, q, diagonal) = (vector()?, vector()?, vector()?, vector()?, vector()?);
    let (norms, is_full) =
        (DeviceBuffer::<f64>::zeroed(context, 4)?, DeviceBuffer::<u32>::zeroed(context, 1)?);
    let (at_start, left, goal) = (norms.slice(0..1)?, norms.slice(1..2)?, norms.slice(2..3)?);
    // The kernels that sum run as one block.
    let (each_row, one_block) = (Grid::covering(LEN, 256), Grid::new(1, 512));

    let mut plan = Replay::builder(context);
    let room = plan.parameter("room", LEN);
    let replay = plan.program(|p| {
        p.run(Fill::new(u, 0.0)?)?;
        p.do_while(Predicate::greater(at_start, 1e-10).at_most(MAX_NEWTON_STEPS, NEWTON), |p| {
            p.resume_point(ASSEMBLY)?;
            let (step, taken) = (p.pass()?, p.scratch("taken", 1));
            let (rows, triplets) =
                (p.scratch_uninit("rows", LEN), p.scratch_uninit("triplets", room));
            let kept = ([u, &r, &diagonal].map(Clone::clone), is_full.clone());
            p.add(move |v| {
                let (([u, r, diagonal], is_full), triplets) = (&kept, &v.scratch(triplets)?);
                let (rows, taken, room) =
                    (&v.scratch(rows)?, &v.scratch(taken)?, triplets.len() as u32);
                let args = (u, r, diagonal, rows, triplets, room, taken, is_full, SIDE, LOAD);
                // SAFETY: each vector has a place for each row, and no triplet is written past the room.
                Ok(unsafe { assemble.launch(each_row, args) })
            })?;
            p.checkpoint_resuming_at(OVERFLOW, ASSEMBLY, &is_full, |p| {
                let kept = [&du, &r, &d, &norms, &diagonal, history].map(Clone::clone);
                p.add(move |v| {
                    let [du, r, d, norms, diagonal, history] = &kept;
                    let args = ((du, r, d, norms, diagonal, len), &v.scratch(step)?, history);
                    // SAFETY: it is written for this grid, and the history has a place for each Newton step.
                    Ok(unsafe { start_pcg.launch(one_block, args) })
                })?;
                p.while_loop(Predicate::greater(left, goal).at_most(5000, PCG), |p| {
                    let kept = (q.clone(), d.clone());
                    p.add(move |v| {
                        let args =
                            (&kept.0, &kept.1, &v.scratch(rows)?, &v.scratch(triplets)?, len);
                        // SAFETY: the rows lie within the triplets, since an overflow yields and resumes at the assembly.
                        Ok(unsafe { multiply.launch(each_row, args) })
                    })?;
                    // SAFETY: it is written for this grid.
                    p.run(unsafe {
                        advance_pcg.launch(one_block, ((&du, &r, &d, &norms, &diagonal, len), &q))
                    })
                })?;
                // SAFETY: both vectors have a place for each row.
                p.run(unsafe { advance_newton.launch(each_row, (u, &du, len)) })
            })
        })
    })?;
    Ok((replay, room))
}

/// By another method: nonlinear Gauss-Seidel with over-relaxation, on a grid that has its border.
fn solve_on_cpu() -> Vec<f64> {
    let (side, width) = (SIDE as usize, SIDE as usize + 2);
    let places = Vec::from_iter((0..LEN).map(|i| (i / side + 1) * width + i % side + 1));
    let mut u = vec![0.0f64; width * width];
    for &i in places.iter().cycle().take(600 * LEN) {
        let (around, source) =
            (u[i - 1] + u[i + 1] + u[i - width] + u[i + width], LOAD * u[i].exp());
        u[i] += 1.92 * (around + source - 4.0 * u[i]) / (4.0 - source);
    }
    places.into_iter().map(|i| u[i]).collect()
}

fn run() -> Outcome {
    let trace = match &Vec::from_iter(env::args().skip(1))[..] {
        [] => None,
        [flag] if flag == "--profile" => Some("solver.json".into()),
        [flag, path] if flag == "--profile" => Some(path.clone()),
        _ => return Err("usage: solver [--profile [TRACE]]".into()),
    };
    let context = common::open_device()?;
    let module = match Module::compile(&context, include_str!("bratu.cu")) {
        Err(error) if error.kind() == ErrorKind::Unavailable => {
            println!("there is no NVRTC, so the kernels come from the PTX beside their source");
            Module::from_ptx(&context, include_str!("bratu.ptx"))
        }
        compiled => compiled,
    }?;
    let (stream, u) = (Stream::new(&context)?, DeviceBuffer::zeroed(&context, LEN)?);
    let history = DeviceBuffer::zeroed(&context, MAX_NEWTON_STEPS as usize)?;
    let (mut replay, room) = solver(&module, &u, &history)?;

    let (status, _) = replay.run(&stream, |replay, label, _| {
        let doubled = 2 * replay.get(room)?;
        // SAFETY: the assembly is told the room, and is what runs next.
        let applied = unsafe { replay.rebind().set(room, doubled) }.apply()?;
        println!("yielded at {label}, and made room for {doubled} triplets: {applied}");
        Ok(())
    })?;
    if status != Status::Done {
        return Err(format!("the solver {status}").into());
    }
    for (step, residual) in history.to_vec()?.iter().take_while(|&&it| it > 0.0).enumerate() {
        println!("Newton step {step}: residual {residual:.3e}");
    }

    let (solution, start) = (u.to_vec()?, Instant::now());
    replay.launch(&stream)?;
    if u.to_vec()? != solution {
        return Err("the result differs from that of a run that never overflowed".into());
    }
    println!("a run that never overflows gives the same bits, in {:.2?}", start.elapsed());
    if let Some(path) = trace {
        let (profile, ()) = replay.profile(|replay| replay.launch(&stream))?;
        let written = File::create(&path).and_then(|file| profile.write_trace(file));
        written.map_err(|error| format!("cannot write {path}: {error}"))?;
        println!("{profile}\nthe trace is in {path}");
    }

    let errors = Vec::from_iter(solution.iter().zip(solve_on_cpu()).map(|(a, b)| (a - b).abs()));
    let largest = |values: &[f64]| values.iter().copied().fold(0.0, f64::max);
    println!("the peak is {:.6}, within {:.1e} of the CPU's", largest(&solution), largest(&errors));
    if errors.iter().all(|&error| error < 1e-9) { Ok(()) } else { Err("the CPU disagrees".into()) }
}

fn main() -> ExitCode {
    common::finish(run())
}
