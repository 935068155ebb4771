//! Random blocks of a tensor library, against an interpreter.

use cuda_graph::{blocks::KernelKind, *};
use cuda_suite::{Calls, Library, Tensor, mixed, run_without_races, tensor};
use fastrand::Rng;

/// The first tensors outlive the block.
const LASTING: usize = 3;
const LEN: usize = 6;

/// A tensor, and the first word that is meant.
type Slice = (usize, usize);

#[derive(Clone, Copy, Debug)]
enum Call {
    /// Of this many words, mixed from a slice.
    New(usize, Slice, u32),
    Free(usize),
    Mix(Slice, Slice, u32),
    Fill(Slice, u32),
    Copy(Slice, Slice),
}

fn random_calls(rng: &mut Rng) -> Vec<Call> {
    let (mut lens, mut live, mut calls) =
        (vec![LEN; LASTING], Vec::from_iter(0..LASTING), Vec::new());
    for _ in 0..rng.usize(1..30) {
        let mut slice = || {
            let tensor = live[rng.usize(..live.len())];
            (tensor, rng.usize(..lens[tensor].min(LEN)))
        };
        let (to, from, seed) = (slice(), slice(), rng.u32(..));
        calls.push(match rng.usize(..9) {
            0..3 => {
                // Some end where the next allocation starts.
                let len = if rng.bool() { 128 } else { rng.usize(1..=LEN) };
                live.push(lens.len());
                lens.push(len);
                Call::New(len, from, seed)
            }
            3 | 4 if live.len() > LASTING => {
                Call::Free(live.swap_remove(rng.usize(LASTING..live.len())))
            }
            5 => Call::Fill(to, seed),
            6 if to.0 != from.0 => Call::Copy(to, from),
            _ => Call::Mix(to, from, seed),
        });
    }
    for (number, &tensor) in live[LASTING..].iter().enumerate() {
        calls.extend([Call::Mix((number % LASTING, 0), (tensor, 0), 0), Call::Free(tensor)]);
    }
    calls
}

fn interpret(calls: &[Call], tensors: &mut Vec<Vec<u32>>) {
    for &call in calls {
        let read = |(tensor, start): Slice| tensors[tensor][start..].to_vec();
        let ((tensor, start), words) = match call {
            Call::New(len, from, seed) => {
                tensors.push(mixed(&vec![0; len], &read(from), 0, seed));
                continue;
            }
            Call::Free(_) => continue,
            Call::Mix(to, from, seed) => (to, mixed(&read(to), &read(from), 3, seed)),
            Call::Fill(to, value) => (to, vec![value; read(to).len()]),
            Call::Copy(to, from) => (to, read(from)),
        };
        tensors[tensor][start..].iter_mut().zip(words).for_each(|(old, new)| *old = new);
    }
    tensors.truncate(LASTING);
}

fn make(calls: &[Call], library: &Calls<'_>, mut tensors: Vec<Tensor>) -> Result<()> {
    for &call in calls {
        let at = |(tensor, start): Slice| {
            (tensors[tensor].0 + 4 * start as u64, tensors[tensor].1 - start as u32)
        };
        match call {
            Call::New(len, from, seed) => {
                tensors.push(library.mixed(len as u32, at(from), seed)?)
            }
            Call::Free(tensor) => library.free(tensors[tensor])?,
            Call::Mix(to, from, seed) => library.mix(at(to), at(from), 3, seed)?,
            Call::Fill(to, value) => library.fill(at(to), value)?,
            Call::Copy(to, from) => library.copy(at(to), at(from))?,
        }
    }
    Ok(())
}

#[test]
fn random_blocks_give_the_interpreters_bits_in_loops_and_after_they_are_recorded_again() {
    run_without_races(|t| {
        let (library, count) = (Library::load(&t.context)?, t.word(0)?);
        let catalogs = [Library::ptx(), Library::catalog(KernelKind::Direct)];
        for seed in 0..60u64 {
            let mut rng = Rng::with_seed(seed);
            let mut expected =
                Vec::from_iter((0..LASTING).map(|_| Vec::from_iter((0..LEN).map(|_| rng.u32(..)))));
            let buffers = expected
                .iter()
                .map(|it| DeviceBuffer::from_slice(&t.context, it))
                .collect::<Result<Vec<_>>>()?;
            let mut plan = Replay::builder(&t.context).optimize(seed % 5 != 4);
            let seeds = [0, 1].map(|block| plan.parameter("seed", 2 * seed + block));
            // A comparison puts back only what is declared.
            let declared = if seed % 6 == 2 { LASTING } else { 1 };
            let mut replay = plan.program(|p| {
                p.run(Fill::new(&count, 2)?)?;
                p.while_loop(&count, |p| {
                    for seed in seeds {
                        let (library, buffers, catalog) = (
                            library.clone(),
                            buffers.clone(),
                            catalogs[usize::from(rng.u8(..4) == 0)].clone(),
                        );
                        p.capture("block", move |capture, v| {
                            let calls = random_calls(&mut Rng::with_seed(*v.get(seed)?));
                            // SAFETY: the buffers are kept, and `mix` writes only its first tensor.
                            unsafe {
                                library.record(capture, Some(&catalog), |library, work| {
                                    buffers[..declared].iter().for_each(|it| _ = work.writes(it));
                                    work.keep(std::sync::Arc::new(buffers.clone()));
                                    Ok(make(&calls, library, buffers.iter().map(tensor).collect())?)
                                })
                            }
                        })?;
                    }
                    p.run(t.kernels.count_down(&count))
                })
            })?;
            for round in 0..2 {
                // Probes between the nodes change nothing.
                match seed % 6 {
                    0 => _ = replay.profile(|replay| replay.launch(&t.stream))?,
                    1 => replay
                        .set_checking(debug::Checking::Faults)
                        .and_then(|()| replay.launch(&t.stream))?,
                    2 => {
                        assert_eq!(replay.compare_with_plain(&t.stream)?, None, "seed {seed}");
                        replay.launch(&t.stream)?;
                    }
                    _ => replay.launch(&t.stream)?,
                }
                for seed in [seeds; 2].concat() {
                    interpret(
                        &random_calls(&mut Rng::with_seed(*replay.get(seed)?)),
                        &mut expected,
                    );
                }
                let found = buffers.iter().map(DeviceBuffer::to_vec).collect::<Result<Vec<_>>>()?;
                assert_eq!(found, expected, "seed {seed}, round {round}:\n{}", replay.to_text());
                // SAFETY: any seed does.
                unsafe { replay.rebind().set(seeds[round], 1000 + seed) }.apply()?;
            }
        }
        Ok(())
    });
}
