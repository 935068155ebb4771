//! Solves Bratu's problem, −Δu = λ exp(u) on the unit square, by Newton's method with an inner PCG
//! loop, as one graph launch. The buffer for the Jacobian's triplets starts too small. So the program
//! yields before anything reads it, and the host grows it and resumes before the assembly.
//!
//! The steps are written in order, and their edges are inferred. All but the solution and the counters
//! is scratch memory.
//!
//! `cargo run --release --example solver`
#![allow(unsafe_code)]

mod common;

use std::{
    process::ExitCode,
    time::{Duration, Instant},
};

use common::Outcome;
use cuda_graph::{
    ConstPtr, Context, DeviceBuffer, DevicePtr, Fill, Grid, Launch, Module, Parameter, Replay,
    Result, Scratch, Stream, Struct, Values,
    flow::{Label, Status},
};

const SIDE: usize = 48;
const LEN: usize = SIDE * SIDE;
const LAMBDA: f64 = 6.0;
/// λh²
const LOAD: f64 = LAMBDA / ((SIDE + 1) * (SIDE + 1)) as f64;
const MAX_NEWTON_STEPS: usize = 20;

const ASSEMBLY: Label = Label(0);
const OVERFLOW: Label = Label(1);

/// The fields of `Words` in `bratu.cu`.
#[derive(Clone, Copy)]
enum Word {
    Triplets,
    IsFull,
    PcgGoesOn,
    NewtonGoesOn,
    NewtonSteps,
    PcgPasses,
}

/// A row and a column, and a value.
type Triplet = [u64; 2];
type Row = [u32; 2];
type Vector = DeviceBuffer<f64>;
type In<T = f64> = ConstPtr<T>;
type Out<T = f64> = DevicePtr<T>;
type Pcg = Struct<(Struct<[Out; 3]>, In, Out, Out<u32>)>;

/// Each kernel that sums runs as one such block.
const BLOCK: u32 = 512;

/// The solution, and what the host reads of the way there.
#[derive(Clone)]
struct Solver {
    module: Module,
    u: Vector,
    /// A sum of PCG's, and each Newton step's residual.
    scalars: Vector,
    words: DeviceBuffer<u32>,
}

impl Solver {
    fn new(context: &Context) -> Result<Self> {
        Ok(Self {
            module: Module::from_ptx(context, include_str!("bratu.ptx"))?,
            u: DeviceBuffer::zeroed(context, LEN)?,
            scalars: DeviceBuffer::zeroed(context, 1 + MAX_NEWTON_STEPS)?,
            words: DeviceBuffer::zeroed(context, 6)?,
        })
    }

    fn word(&self, word: Word) -> Result<DeviceBuffer<u32>> {
        self.words.slice(word as usize..=word as usize)
    }

    fn read(&self, word: Word) -> Result<u32> {
        Ok(self.words.to_vec()?[word as usize])
    }

    // In all of these, each vector and the rows have `LEN` elements.

    fn assemble(
        &self,
        [r, diagonal]: &[Vector; 2],
        rows: &DeviceBuffer<Row>,
        triplets: &DeviceBuffer<Triplet>,
    ) -> Result<Launch> {
        let kernel =
            self.module.kernel::<(In, Out, Out, Out<Row>, Out<Triplet>, u32, Out<u32>, u32, f64)>(
                "assemble",
            )?;
        let args = (
            &self.u,
            r,
            diagonal,
            rows,
            triplets,
            triplets.len() as u32,
            &self.words,
            SIDE as u32,
            LOAD,
        );
        // SAFETY: each vector has a place for each row, and no triplet is written past the room.
        Ok(unsafe { kernel.launch(Grid::covering(LEN, 256), args) })
    }

    /// # Safety
    /// It runs only after an assembly into `rows` and `triplets` that did not overflow.
    unsafe fn multiply(
        &self,
        [q, p]: &[Vector; 2],
        rows: &DeviceBuffer<Row>,
        triplets: &DeviceBuffer<Triplet>,
    ) -> Result<Launch> {
        let kernel = self.module.kernel::<(Out, In, In<Row>, In<Triplet>, u32)>("multiply")?;
        // SAFETY: the caller's promise, so the rows lie within the triplets.
        Ok(unsafe { kernel.launch(Grid::covering(LEN, 256), (q, p, rows, triplets, LEN as u32)) })
    }

    /// Without `q` it starts PCG, and with that it makes a pass.
    fn pcg(&self, [du, r, p, diagonal]: &[Vector; 4], q: Option<&Vector>) -> Result<Launch> {
        let (state, grid, len) =
            (([du, r, p], diagonal, &self.scalars, &self.words), Grid::new(1, BLOCK), LEN as u32);
        // SAFETY: they are written for this grid, and the scalars have a place for each Newton step.
        Ok(unsafe {
            match q {
                None => self.module.kernel::<(Pcg, u32)>("start_pcg")?.launch(grid, (state, len)),
                Some(q) => self
                    .module
                    .kernel::<(Pcg, In, u32)>("advance_pcg")?
                    .launch(grid, (state, q, len)),
            }
        })
    }

    fn advance_newton(&self, du: &Vector) -> Result<Launch> {
        let kernel = self.module.kernel::<(Out, In, In, Out<u32>, u32, u32)>("advance_newton")?;
        let args = (&self.u, du, &self.scalars, &self.words, LEN as u32, MAX_NEWTON_STEPS as u32);
        // SAFETY: as in `pcg`.
        Ok(unsafe { kernel.launch(Grid::new(1, BLOCK), args) })
    }

    /// The parameter is the room for triplets.
    fn program(&self, room: usize) -> Result<(Replay, Parameter<usize>)> {
        fn all<const N: usize>(v: &Values, keys: [Scratch<f64>; N]) -> Result<[Vector; N]> {
            let vectors = keys.map(|key| v.scratch(key)).into_iter().collect::<Result<Vec<_>>>()?;
            Ok(std::array::from_fn(|index| vectors[index].clone()))
        }

        let mut plan = Replay::builder(self.words.context());
        let room = plan.parameter("room", room);
        let [assembler, starter, multiplier, advancer, finisher] = [(); 5].map(|()| self.clone());
        let replay = plan.program(|p| {
            p.run(Fill::new(&self.u, 0.0)?)?;
            p.run(Fill::new(&self.words, 0)?)?;
            p.do_while(&self.word(Word::NewtonGoesOn)?, |p| {
                p.resume_point(ASSEMBLY)?;
                let [r, diagonal] = ["r", "diagonal"].map(|name| p.scratch_uninit(name, LEN));
                let (rows, triplets) =
                    (p.scratch_uninit("rows", LEN), p.scratch_uninit("triplets", room));
                p.run(Fill::new(&self.word(Word::Triplets)?, 0)?)?;
                p.add(move |v| {
                    assembler.assemble(
                        &all(v, [r, diagonal])?,
                        &v.scratch(rows)?,
                        &v.scratch(triplets)?,
                    )
                })?;
                p.checkpoint(OVERFLOW, &self.word(Word::IsFull)?, |p| {
                    let [du, d] = ["du", "direction"].map(|name| p.scratch_uninit(name, LEN));
                    let pcg = [du, r, d, diagonal];
                    p.add(move |v| starter.pcg(&all(v, pcg)?, None))?;
                    p.while_loop(&self.word(Word::PcgGoesOn)?, |p| {
                        let q = p.scratch_uninit("q", LEN);
                        // SAFETY: the checkpoint yields after an overflow, and only the assembly is resumed.
                        p.add(move |v| unsafe {
                            multiplier.multiply(
                                &all(v, [q, d])?,
                                &v.scratch(rows)?,
                                &v.scratch(triplets)?,
                            )
                        })?;
                        p.add(move |v| advancer.pcg(&all(v, pcg)?, Some(&v.scratch(q)?)))
                    })?;
                    p.add(move |v| finisher.advance_newton(&v.scratch(du)?))
                })
            })
        })?;
        Ok((replay, room))
    }

    /// The same steps, with the host reading each condition. Returns how long they took.
    fn drive_from_host(&self, stream: &Stream, room: usize) -> Outcome<Duration> {
        let context = stream.context();
        let vector = || Vector::zeroed(context, LEN);
        let (pcg, q) = ([vector()?, vector()?, vector()?, vector()?], vector()?);
        let ([du, r, d, diagonal], rows, triplets) = (
            pcg.clone(),
            DeviceBuffer::zeroed(context, LEN)?,
            DeviceBuffer::zeroed(context, room)?,
        );
        let (assemble, advance_newton) =
            (self.assemble(&[r, diagonal], &rows, &triplets)?, self.advance_newton(&du)?);
        let (start_pcg, advance_pcg) = (self.pcg(&pcg, None)?, self.pcg(&pcg, Some(&q))?);
        // SAFETY: it is not submitted after an overflow.
        let (multiply, start) =
            (unsafe { self.multiply(&[q, d], &rows, &triplets) }?, Instant::now());
        stream.submit(Fill::new(&self.u, 0.0)?)?;
        stream.submit(Fill::new(&self.words, 0)?)?;
        loop {
            stream.submit(Fill::new(&self.word(Word::Triplets)?, 0)?)?;
            stream.submit(&assemble)?;
            if self.read(Word::IsFull)? != 0 {
                return Err("the triplets overflowed".into());
            }
            stream.submit(&start_pcg)?;
            while self.read(Word::PcgGoesOn)? != 0 {
                stream.submit(&multiply)?;
                stream.submit(&advance_pcg)?;
            }
            stream.submit(&advance_newton)?;
            if self.read(Word::NewtonGoesOn)? == 0 {
                return Ok(start.elapsed());
            }
        }
    }
}

/// By another method: nonlinear Gauss-Seidel with over-relaxation, on a grid that has its border.
fn solve_on_cpu() -> Vec<f64> {
    let width = SIDE + 2;
    let places = Vec::from_iter((0..LEN).map(|i| (i / SIDE + 1) * width + i % SIDE + 1));
    let mut u = vec![0.0f64; width * width];
    for &i in places.iter().cycle().take(600 * LEN) {
        let (around, source) =
            (u[i - 1] + u[i + 1] + u[i - width] + u[i + width], LOAD * u[i].exp());
        u[i] += 1.92 * (around + source - 4.0 * u[i]) / (4.0 - source);
    }
    places.into_iter().map(|i| u[i]).collect()
}

fn run() -> Outcome {
    let context = common::open_device()?;
    let (stream, solver) = (Stream::new(&context)?, Solver::new(&context)?);

    let (mut replay, parameter) = solver.program(LEN)?;
    let (mut launch, mut yields) = (replay.launch_with_outputs(&stream)?, 0);
    while let Status::Yielded(label) = launch.wait()?.status()? {
        let (room, needed) = (*replay.get(parameter)?, solver.read(Word::Triplets)?);
        // SAFETY: the assembly is told the room, and is what runs next.
        let applied = unsafe { replay.rebind().set(parameter, 2 * room) }.apply()?;
        println!(
            "yielded at {label}: {needed} triplets and room for {room}; doubled it, {applied}"
        );
        stream.submit(Fill::new(&solver.word(Word::IsFull)?, 0)?)?;
        (launch, yields) = (replay.resume(ASSEMBLY, &stream)?, yields + 1);
    }
    let (solution, steps) = (solver.u.to_vec()?, solver.read(Word::NewtonSteps)? as usize);
    for (step, residual) in solver.scalars.to_vec()?[1..=steps].iter().enumerate() {
        println!("Newton step {step}: residual {residual:.3e}");
    }

    let (mut roomy, _) = solver.program(5 * LEN)?;
    let (mut on_device, mut from_host) = (Duration::MAX, Duration::MAX);
    for _ in 0..2 {
        let start = Instant::now();
        let status = roomy.launch_with_outputs(&stream)?.wait()?.status()?;
        on_device = on_device.min(start.elapsed());
        if yields == 0 || status != Status::Done || solver.u.to_vec()? != solution {
            return Err("the result differs from that of a run that never overflowed".into());
        }
        from_host = from_host.min(solver.drive_from_host(&stream, 5 * LEN)?);
        if solver.u.to_vec()? != solution {
            return Err("the result differs from that of the host-driven run".into());
        }
    }
    println!("after {yields} yields, the same bits as a run that never overflowed");
    let passes = solver.read(Word::PcgPasses)?;
    println!(
        "{passes} PCG passes: {on_device:.2?} as one launch, {from_host:.2?} driven by the host"
    );

    let errors = Vec::from_iter(solution.iter().zip(solve_on_cpu()).map(|(a, b)| (a - b).abs()));
    let largest = |values: &[f64]| values.iter().copied().fold(0.0, f64::max);
    println!("the peak is {:.6}, within {:.1e} of the CPU's", largest(&solution), largest(&errors));
    if errors.iter().all(|&error| error < 1e-9) { Ok(()) } else { Err("the CPU disagrees".into()) }
}

fn main() -> ExitCode {
    common::finish(run())
}
