//! Scratch buffers: what they hold, where they lie, and what is refused.

use cuda_graph::{
    flow::{Label, Length, Scratch, Sequence, Status, Word},
    *,
};
use cuda_sim::Options;
use cuda_suite::{Rig, eventually, mixed, on_sim, refused, run, run_without_races};

const INVALID: ErrorKind = ErrorKind::InvalidArgument;
const MIB: usize = 1 << 20;
/// In one MiB.
const WORDS: usize = MIB / 4;

/// Has the program's buffers share their memory, which small ones alone do not.
fn with_sharing(p: &mut Sequence) {
    p.scratch_uninit::<u8>("ballast", MIB);
}

/// Its last few words.
fn tail(buffer: DeviceBuffer<u32>) -> Result<DeviceBuffer<u32>> {
    buffer.slice(buffer.len().saturating_sub(8)..)
}

/// `x` goes through `count` temporaries of `len` words in turn.
fn relay(
    t: &Rig,
    p: &mut Sequence,
    x: &DeviceBuffer<u32>,
    count: usize,
    len: impl Into<Length> + Clone,
) -> Result<()> {
    let mut last = None;
    for _ in 0..count {
        let (next, kernels, x) =
            (p.scratch_uninit("next", len.clone()), t.kernels.clone(), x.clone());
        p.add(move |v| {
            let input = last.map_or(Ok(x.clone()), |last| tail(v.scratch(last)?))?;
            Ok(kernels.mix(&tail(v.scratch(next)?)?, &input, 0, 1))
        })?;
        last = Some(next);
    }
    let (kernels, x, last) = (t.kernels.clone(), x.clone(), last.unwrap());
    p.add(move |v| Ok(kernels.mix(&x, &tail(v.scratch(last)?)?, 0, 1)))
}

fn relayed(x: u32, count: usize, len: usize) -> u32 {
    let last = (0..count).fold(vec![x], |last, _| mixed(&vec![0; len.min(8)], &last, 0, 1));
    mixed(&[0], &last, 0, 1)[0]
}

/// Waits until the device holds this much, and a few words.
#[track_caller]
fn await_mib(t: &Rig, mib: usize) {
    eventually(&format!("the device holds {mib} MiB"), || t.device_bytes() / MIB == mib);
}

#[test]
fn buffers_that_are_never_live_together_share_their_memory() {
    run_without_races(|t| {
        let x = t.word(1)?;
        let small = Replay::builder(&t.context).program(|p| relay(t, p, &x, 3, 1))?;
        assert!(small.to_text().contains("4 B at 512 of the arena"));
        for (optimizes, mib) in [(true, 2), (false, 30)] {
            let (x, count) = (t.word(1)?, t.word(2)?);
            let mut replay = Replay::builder(&t.context).optimize(optimizes).program(|p| {
                relay(t, p, &x, 10, WORDS)?;
                p.do_while(&count, |p| {
                    relay(t, p, &x, 20, WORDS).and(p.run(t.kernels.count_down(&count)))
                })
            })?;
            await_mib(t, mib);
            replay.launch(&t.stream)?;
            assert_eq!(
                x.to_vec()?,
                [relayed(relayed(relayed(1, 10, WORDS), 20, WORDS), 20, WORDS)]
            );
        }
        Ok(())
    });
}

#[test]
fn sharing_adds_no_edge() {
    run_without_races(|t| {
        let (x, y) = (t.word(1)?, t.word(2)?);
        let mut replay = Replay::builder(&t.context)
            .program(|p| relay(t, p, &x, 3, WORDS).and(relay(t, p, &y, 3, WORDS)))?;
        assert_eq!(cuda_suite::edges_of(&replay.to_dot()?).len(), 2 * 3);
        await_mib(t, 4);
        replay.launch(&t.stream)?;
        assert_eq!([x.to_vec()?, y.to_vec()?], [1, 2].map(|x| [relayed(x, 3, WORDS)]));
        Ok(())
    });
}

#[test]
fn a_buffer_is_zero_where_it_is_declared_and_lasts_through_inner_loops() {
    run_without_races(|t| {
        let (log, count, other, mut plan) =
            (t.log()?, t.word(0)?, t.word(0)?, Replay::builder(&t.context));
        let outer = plan.scratch::<u32>("outer", 1);
        let mut replay = plan.program(|p| {
            with_sharing(p);
            p.run(Fill::new(&count, 3)?)?;
            p.do_while(&count, |p| {
                let inner = p.scratch::<u32>("inner", 1);
                for scratch in [inner, outer] {
                    let (adds, logs, log) = (t.kernels.clone(), t.kernels.clone(), log.clone());
                    p.add(move |v| Ok(adds.fold(&v.scratch(scratch)?, 1)))?;
                    p.add(move |v| Ok(logs.append(&log, &v.scratch(scratch)?)))?;
                }
                // These could take the place of both.
                p.run(Operation::empty()).and(relay(t, p, &other, 3, 1))?;
                p.run(t.kernels.count_down(&count))
            })
        })?;
        replay.launch(&t.stream).and(replay.launch(&t.stream))?;
        assert_eq!(t.entries(&log)?, [1, 1, 1, 4, 1, 13].repeat(2));
        Ok(())
    });
}

#[test]
fn a_read_of_what_no_step_has_surely_written_is_refused() {
    run(|t| {
        let (x, word) = (DeviceBuffer::<u32>::zeroed(&t.context, 4)?, t.word(1)?);
        let fill = |p: &mut Sequence, key, range: std::ops::Range<usize>| {
            p.add(move |v| Fill::new(&v.scratch::<u32>(key)?.slice(range.clone())?, 7))
        };
        let read_after = |write: &dyn Fn(&mut Sequence, Scratch<u32>) -> Result<()>| {
            Replay::builder(&t.context).program(|p| {
                let (key, x) = (p.scratch_uninit("sums", 4), x.clone());
                write(p, key).and(p.add(move |v| Transfer::new(&v.scratch(key)?, &x)))
            })
        };
        let unwritten = [
            read_after(&|_, _| Ok(())),
            read_after(&|p, key| fill(p, key, 0..3)),
            read_after(&|p, key| p.if_then(&word, |p| fill(p, key, 0..4))),
            read_after(&|p, key| {
                let (from, every_third) = (x.slice(..2)?, |it| transfer::view(&it)?.step(0, 3));
                p.add(move |v| Transfer::new(&from, every_third(v.scratch(key)?)?))
            }),
            read_after(&|p, key| {
                p.add(move |v| {
                    Fill::rows(&v.scratch(key)?, 7, Rows { count: 2, width: 1, stride: 3 })
                })
            }),
            read_after(&|p, key| {
                let to = x.clone();
                p.parallel(|all| {
                    all.branch(|p| fill(p, key, 0..4))?;
                    all.branch(|p| p.add(move |v| Transfer::new(&v.scratch(key)?, &to)))
                })
            }),
            read_after(&|p, key| p.while_loop(&word, |p| fill(p, key, 0..4))),
            read_after(&|p, key| p.if_else(&word, |p| fill(p, key, 0..4), |p| fill(p, key, 1..4))),
            read_after(&|p, key| {
                p.if_then(Word::derived(move |v| v.scratch(key)?.slice(..1)), |p| {
                    fill(p, key, 0..4)
                })
            }),
        ];
        for built in unwritten {
            let error = refused(
                built,
                INVALID,
                &["scratch `sums` that no step has surely written", "zeroes it"],
            );
            assert_eq!(error.label(), Some("sums"));
        }
        let mut both = read_after(&|p, key| {
            let nothing = x.slice(..0)?;
            p.add(move |v| Transfer::new(&v.scratch(key)?.slice(1..1)?, &nothing))?;
            fill(p, key, 2..4).and(p.if_else(&word, |p| fill(p, key, 0..2), |p| fill(p, key, 0..3)))
        })?;
        both.launch(&t.stream)?;
        assert_eq!(x.to_vec()?, [7; 4]);
        let square = |it| transfer::view(&it)?.reshape(&[2, 2]);
        let from = square(DeviceBuffer::from_slice(&t.context, &[1, 2, 3, 4])?)?;
        let mut transposed = read_after(&|p, key| {
            let from = from.clone();
            p.add(move |v| Transfer::new(&from, square(v.scratch(key)?)?.permute(&[1, 0])?))
        })?;
        transposed.launch(&t.stream)?;
        assert_eq!(x.to_vec()?, [1, 3, 2, 4]);
        Ok(())
    });
}

#[test]
fn a_rebind_that_skips_the_only_write_is_refused() {
    run(|t| {
        let (x, mut plan) = (t.word(0)?, Replay::builder(&t.context));
        let (skips, key, to) =
            (plan.parameter("skips", 0u8), plan.scratch_uninit::<u32>("sums", 1), x.clone());
        let fill = plan.add(
            move |v| {
                Fill::new(&v.scratch(key)?, 7)
                    .inspect(|_| v.skip_if(v.get(skips).is_ok_and(|it| *it > 0)))
            },
            &[],
        );
        plan.add(move |v| Transfer::new(&v.scratch(key)?, &to), &[fill]);
        let mut replay = plan.build()?;
        // SAFETY: there is no kernel.
        refused(
            unsafe { replay.rebind().set(skips, 1) }.apply(),
            INVALID,
            &["step 1 reads", "`sums`"],
        );
        replay.launch(&t.stream)?;
        assert_eq!(x.to_vec()?, [7]);
        Ok(())
    });
}

#[test]
fn a_buffer_outside_its_body_or_of_no_possible_length_is_refused() {
    run(|t| {
        let (word, plan) = (t.word(1)?, || Replay::builder(&t.context));
        let escaped = plan().program(|p| {
            let mut key = None;
            p.if_then(&word, |p| {
                key = Some(p.scratch::<u32>("inner", 1));
                Ok(())
            })?;
            p.add(move |v| Fill::new(&v.scratch(key.unwrap())?, 1))
        });
        refused(escaped, INVALID, &["step 1 uses scratch `inner` outside the body", "declare it"]);
        let of_len = |len: Length| plan().program(|p| Ok(_ = p.scratch::<u32>("long", len)));
        refused(of_len(usize::MAX.into()), INVALID, &["scratch `long`", "overflows"]);
        refused(of_len((1 << 45).into()), ErrorKind::OutOfMemory, &["scratch `long`"]);
        let circular = plan().program(|p| {
            let first = p.scratch::<u32>("first", 1);
            Ok(_ =
                p.scratch::<u32>("second", Length::derived(move |v| Ok(v.scratch(first)?.len()))))
        });
        refused(
            circular,
            INVALID,
            &["length of scratch `second`", "cannot depend on a scratch buffer"],
        );
        Ok(())
    });
}

#[test]
fn a_length_follows_its_parameter_by_patches() {
    run_without_races(|t| {
        let (x, mut plan) = (t.word(1)?, Replay::builder(&t.context));
        let len = plan.parameter("len", 0usize);
        let (mut replay, mut expected) = (plan.program(|p| relay(t, p, &x, 4, len))?, 1);
        for words in [64, 1, 65, WORDS, 0, WORDS + 1, 7] {
            // SAFETY: each kernel is told the lengths of its buffers.
            let applied = unsafe { replay.rebind().set(len, words) }.apply()?;
            assert!(matches!(applied, Applied::Patched(5)));
            replay.launch(&t.stream)?;
            expected = relayed(expected, 4, words);
        }
        // SAFETY: as above.
        refused(
            unsafe { replay.rebind().set(len, 1 << 45) }.apply(),
            ErrorKind::OutOfMemory,
            &["`len`"],
        );
        replay.launch(&t.stream)?;
        assert_eq!(x.to_vec()?, [relayed(expected, 4, 7)]);
        Ok(())
    });
}

#[test]
fn a_step_that_comes_to_ask_for_another_buffer_has_all_placed_again() {
    run_without_races(|t| {
        let (x, other, mut plan) = (t.word(0)?, t.word(0)?, Replay::builder(&t.context));
        let takes_first = plan.parameter("takes_first", 0u8);
        let mut replay = plan.program(|p| {
            let ([first, second], to) =
                (["first", "second"].map(|name| p.scratch_uninit::<u32>(name, 1)), x.clone());
            with_sharing(p);
            p.add(move |v| Fill::new(&v.scratch(first)?, 1))?;
            p.run(Operation::empty())
                .and(relay(t, p, &other, 2, 1))
                .and(p.run(Operation::empty()))?;
            p.add(move |v| Fill::new(&v.scratch(second)?, 2))?;
            p.add(move |v| {
                Transfer::new(
                    &v.scratch(if *v.get(takes_first)? > 0 { first } else { second })?,
                    &to,
                )
            })
        })?;
        for (takes, expected) in [(0, 2), (1, 1), (0, 2)] {
            // SAFETY: no kernel depends on it.
            unsafe { replay.rebind().set(takes_first, takes) }.apply()?;
            replay.launch(&t.stream)?;
            assert_eq!(x.to_vec()?, [expected]);
        }
        Ok(())
    });
}

#[test]
fn a_buffer_keeps_its_contents_across_a_yield_a_longer_length_and_another_replays_launch() {
    run_without_races(|t| {
        let ([flag, count, other], log) = ([1, 2, 0].map(|it| t.word(it).unwrap()), t.log()?);
        let build = || {
            let mut plan = Replay::builder(&t.context);
            let len = plan.parameter("len", 1usize);
            let replay = plan.program(|p| {
                let (sum, kernels, logs, log) = (
                    p.scratch::<u32>("sum", len),
                    t.kernels.clone(),
                    t.kernels.clone(),
                    log.clone(),
                );
                p.do_while(&count, |p| {
                    p.add(move |v| Ok(kernels.fold(&v.scratch(sum)?, 1)))?;
                    p.add(move |v| Ok(logs.append(&log, &v.scratch(sum)?)))?;
                    p.checkpoint(Label(0), &flag, |p| relay(t, p, &other, 3, 1))?;
                    p.run(t.kernels.count_down(&count))
                })
            })?;
            Ok((replay, len))
        };
        let mut cache = ReplayCache::new(CacheBudget { replays: 2, bytes: usize::MAX });
        for key in ["ours", "theirs"] {
            let status = cache
                .get_or_build(&key, build)?
                .0
                .launch_with_outputs(&t.stream)?
                .wait()?
                .status()?;
            assert_eq!(status, Status::Yielded(Label(0)));
        }
        let (replay, &len) = cache.get_or_build(&"ours", build)?;
        for words in [1000, 100_000] {
            // SAFETY: the kernels touch the first element.
            unsafe { replay.rebind().set(len, words) }.apply()?;
        }
        t.stream.submit(Fill::new(&flag, 0)?)?;
        assert_eq!(replay.resume(Label(0), &t.stream)?.wait()?.status()?, Status::Done);
        assert_eq!(t.entries(&log)?, [1, 1, 4]);
        Ok(())
    });
}

#[test]
fn the_replays_of_a_cache_share_one_arena_and_take_turns_in_it() {
    run_without_races(|t| {
        let (words, side) =
            ([1, 2, 3, 4].map(|it| t.word(it).unwrap()), Stream::non_blocking(&t.context)?);
        let mut cache = ReplayCache::new(CacheBudget { replays: 3, bytes: usize::MAX });
        let mut launch = |key: usize, mib: usize, stream: &Stream| {
            let build = || {
                Replay::builder(&t.context)
                    .program(|p| relay(t, p, &words[key], 4, mib * WORDS / 2))
            };
            cache.get_or_build(&key, || Ok((build()?, ())))?.0.launch(stream)
        };
        launch(0, 8, &t.stream).and(launch(1, 64, &t.stream)).and(launch(2, 4, &t.stream))?;
        await_mib(t, 64);

        refused(launch(0, 8, &Rig::foreign()?.stream), ErrorKind::WrongContext, &[]);
        let gate = t.gate()?;
        launch(0, 8, &t.stream).and(launch(2, 4, &side))?;
        gate.open_during(|| side.synchronize())?;
        let twice = |x, mib: usize| relayed(relayed(x, 4, mib * WORDS / 2), 4, mib * WORDS / 2);
        assert_eq!([words[0].to_vec()?, words[2].to_vec()?], [[twice(1, 8)], [twice(3, 4)]]);

        // The largest makes room, and the arena shrinks.
        launch(3, 2, &t.stream)?;
        await_mib(t, 8);
        let executables = 3 * (256 + 5 * 8);
        assert_eq!(cache.used().bytes >> 10, (8 << 10) + executables);
        cache.clear();
        await_mib(t, 0);
        Ok(())
    });
}

#[test]
fn a_replay_that_has_outgrown_the_arena_shares_one_again_when_it_is_next_asked_for() {
    run(|t| {
        let (x, mut cache) =
            (t.word(1)?, ReplayCache::new(CacheBudget { replays: 3, bytes: usize::MAX }));
        let build = || {
            let mut plan = Replay::builder(&t.context);
            let len = plan.parameter("len", WORDS);
            Ok((plan.program(|p| relay(t, p, &x, 4, len))?, len))
        };
        for key in [0, 1, 2, 0, 1, 2] {
            let (replay, &len) = cache.get_or_build(&key, build)?;
            // SAFETY: each kernel is told the lengths of its buffers.
            unsafe { replay.rebind().set(len, 4 * WORDS) }.apply()?;
        }
        cache.get_or_build(&0, build)?.0.launch(&t.stream)?;
        assert_eq!(x.to_vec()?, [relayed(1, 4, WORDS)]);
        await_mib(t, 8);
        Ok(())
    });
}

#[test]
fn a_move_to_the_shared_arena_for_which_there_is_no_memory_is_put_off_and_not_given_up() {
    let mut options = Options::default();
    options.device_memory = 512 * MIB;
    on_sim(options, |t, sim| {
        let (x, mut cache) =
            (t.word(1)?, ReplayCache::new(CacheBudget { replays: 3, bytes: usize::MAX }));
        let build = || {
            let mut plan = Replay::builder(&t.context);
            let len = plan.parameter("len", WORDS);
            Ok((plan.program(|p| relay(t, p, &x, 2, len))?, len))
        };
        [0, 1].iter().try_for_each(|key| cache.get_or_build(key, build).map(drop))?;
        for key in [0, 1] {
            let (replay, &len) = cache.get_or_build(&key, build)?;
            // SAFETY: each kernel is told the lengths of its buffers.
            unsafe { replay.rebind().set(len, 50 * WORDS) }.apply()?;
        }
        let held = || t.context.handle().trim().map(|()| t.device_bytes() / MIB);
        let (apart, hog) = (held()?, DeviceBuffer::<u8>::zeroed(&t.context, 250 * MIB)?);
        let mut failures = |key| cache.get_or_build(&key, build).map(|_| sim.failed_calls().len());
        let first = failures(0)?;
        assert!(first > 0);
        assert_eq!([failures(0)?, failures(0)?], [first; 2]);
        drop(hog);
        (0..256).try_for_each(|_| failures(0).map(drop))?;
        assert!(apart >= 200);
        assert_eq!(held()?, 100);
        Ok(())
    });
}

#[test]
fn an_instance_has_an_arena_of_its_own() {
    run(|t| {
        let x = t.word(1)?;
        let replay = Replay::builder(&t.context).program(|p| relay(t, p, &x, 2, WORDS))?;
        let mut instance = replay.instance()?;
        await_mib(t, 4);
        drop(replay);
        instance.launch(&t.stream)?;
        assert_eq!(x.to_vec()?, [relayed(1, 2, WORDS)]);
        Ok(())
    });
}

#[test]
fn a_resume_is_refused_if_it_needs_a_buffer_that_the_launch_before_did_not_keep() {
    run(|t| {
        let (x, mut plan) = (t.word(0)?, Replay::builder(&t.context));
        let is_used = plan.parameter("is_used", 0u8);
        let mut replay = plan.program(|p| {
            let (key, to, other) = (p.scratch_uninit::<u32>("late", 1), x.clone(), t.word(1)?);
            p.add(move |v| Fill::new(&v.scratch(key)?, 7)).and(p.resume_point(Label(0)))?;
            p.add(move |v| {
                Transfer::new(
                    &if *v.get(is_used)? > 0 { v.scratch(key)? } else { other.clone() },
                    &to,
                )
            })
        })?;
        replay.launch(&t.stream)?;
        // SAFETY: there is no kernel.
        unsafe { replay.rebind().set(is_used, 1) }.apply()?;
        refused(replay.resume(Label(0), &t.stream), INVALID, &["`late` was not kept", "`restart`"]);
        replay.launch(&t.stream).and(t.stream.submit(Fill::new(&x, 0)?))?;
        replay.resume(Label(0), &t.stream)?.wait()?;
        assert_eq!(x.to_vec()?, [7]);
        Ok(())
    });
}

#[test]
fn buffers_of_growing_lengths_need_no_more_than_their_arena_to_be_placed() {
    // They have 2 GiB in all, and the device half of that.
    on_sim(Options::default(), |t, _| {
        let replay = Replay::builder(&t.context).program(|p| {
            (1..=64).try_for_each(|mib| {
                let key = p.scratch_uninit::<u8>("large", mib << 20);
                p.add(move |v| Fill::new(&v.scratch(key)?, 1)).and(p.run(Operation::empty()))
            })
        })?;
        await_mib(t, 64);
        drop(replay);
        Ok(())
    });
}
