//! The check for floats that are not finite, and the comparison with the plain order. `process.rs` has the device faults.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use cuda_graph::{
    debug::Checking,
    flow::{Label, Status},
    half::{bf16, f16},
    *,
};
use cuda_suite::{Library, Outcome, Rig, folded, refused, run, run_from, tensor};

fn scale(t: &Rig, x: &DeviceBuffer<f32>, factor: f32) -> Result<Launch> {
    let kernel = t.kernels.module.kernel::<(DevicePtr<f32>, f32, u32)>("scale")?;
    // SAFETY: it touches that many elements.
    Ok(unsafe { kernel.launch(Grid::covering(x.len(), 64), (x, factor, x.len() as u32)) })
}

#[test]
fn the_first_step_that_overflows_is_named_with_its_passes_its_element_and_its_arguments() {
    run(|t| {
        let mut values = vec![0.0; 100];
        (values[3], values[71], values[90]) = (f32::NAN, 1.0, 1.0);
        let (x, flag, log) = (DeviceBuffer::from_slice(&t.context, &values)?, t.word(0)?, t.log()?);
        let mut replay = Replay::builder(&t.context).program(|p| {
            p.repeat(3, |p| {
                p.repeat(4, |p| {
                    p.run(t.kernels.mark((&log, 0), (&t.word(0)?, 6), &flag))?;
                    // The seventh makes it an infinity, in a launch that resumes at the sixth.
                    p.checkpoint(Label(0), &flag, |p| p.run(scale(t, &x, 1e6)?.label("grow")))
                })
            })?;
            p.run(scale(t, &x, f32::NAN)?.label("later"))
        })?;
        replay.set_checking(Checking::Floats)?;
        let error = replay.run(&t.stream, |_, _, _| Ok(())).unwrap_err();
        assert_eq!(error.label(), Some("grow"));
        let words = [
            "step 3 `grow`, in passes 1, 2 of",
            "an infinity to element 71 of 100 f32",
            "kernel `scale`",
            ", 1000000.0, 100)",
        ];
        refused::<()>(Err(error), ErrorKind::NotFinite, &words);
        assert!(x.to_vec()?.iter().all(|it| it.is_nan()));

        t.stream.submit(Fill::new(&x, 0.0)?)?;
        refused(
            replay.instance()?.launch(&t.stream),
            ErrorKind::NotFinite,
            &["`later`, wrote a NaN to element 0 "],
        );
        for checking in [Checking::Faults, Checking::Off] {
            t.stream.submit(Fill::new(&x, 0.0)?)?;
            replay.set_checking(checking)?;
            assert_eq!(replay.launch_with_outputs(&t.stream)?.wait()?.status()?, Status::Done);
        }
        Ok(())
    });
}

fn finds_in<T: Pod + Send + Sync>(t: &Rig, [largest, infinity, nan]: [T; 3]) -> Outcome {
    let (mut plan, x) = (Replay::builder(&t.context), DeviceBuffer::<T>::zeroed(&t.context, 70)?);
    let input = plan.input::<T>("input", 70);
    let mut replay = plan.program(|p| p.add(move |v| Transfer::new(v.input(input)?, &x)))?;
    replay.set_checking(Checking::Floats)?;
    for (value, what) in [(infinity, "an infinity"), (nan, "a NaN")] {
        let mut values = [largest; 70];
        replay.write(input, &values).and_then(|()| replay.launch(&t.stream))?;
        values[69] = value;
        replay.write(input, &values)?;
        refused(
            replay.launch(&t.stream),
            ErrorKind::NotFinite,
            &["step 0, wrote", what, "element 69 of 70"],
        );
    }
    Ok(())
}

#[test]
fn floats_of_each_size_are_checked_in_copies_and_blocks_and_integers_are_not() {
    run(|t| {
        finds_in(t, [f64::MAX, f64::NEG_INFINITY, f64::NAN])?;
        finds_in(t, [f32::MIN, f32::INFINITY, f32::NAN])?;
        finds_in(t, [f16::MAX, f16::INFINITY, f16::NAN])?;
        finds_in(t, [bf16::MAX, bf16::INFINITY, bf16::NAN])?;
        finds_in(t, [0x7B, 0x7C, 0x7F].map(transfer::F8E5M2))?;

        let x = DeviceBuffer::from_slice(&t.context, &[1.0])?;
        let block = [scale(t, &x, 2.0)?, scale(t, &x, f32::MAX)?];
        let mut replay = Replay::builder(&t.context).program(|p| {
            p.run(Fill::new(&t.word(0)?, u32::MAX)?)?;
            // Floats that are not aligned are passed over.
            let bytes = DeviceBuffer::<u8>::zeroed(&t.context, 5)?.slice(1..)?;
            let unaligned =
                transfer::view(&bytes)?.reinterpret(transfer::ElementType::F32, &[1])?;
            p.run(Transfer::new(transfer::view(&x)?.untyped()?, unaligned)?)?;
            p.capture("block", move |c, _| {
                Ok(block.iter().try_for_each(|it| c.stream().submit(it))?)
            })
        })?;
        replay.set_checking(Checking::Floats)?;
        refused(
            replay.launch(&t.stream),
            ErrorKind::NotFinite,
            &["node 1 of step 2 `block`, wrote an infinity"],
        );
        Ok(())
    });
}

#[test]
fn a_program_that_declares_all_agrees_with_its_plain_order_and_keeps_its_state() {
    run(|t| {
        let (words, mut plan) =
            (DeviceBuffer::from_slice(&t.context, &[1, 2, 3, 4, 5])?, Replay::builder(&t.context));
        let (left, right, pinned) =
            (words.slice(..2)?, words.slice(2..)?, PinnedBuffer::from_slice(&t.context, &[7])?);
        let (output, theirs) = (plan.output::<u32>("output", 5), words.clone());
        let in_block = t.kernels.mix(&right, &words, 3, 2);
        let mut replay = plan.program(|p| {
            p.repeat(3, |p| {
                p.run(t.kernels.mix(&left, &left, 3, 1))?;
                p.capture("block", move |c, _| Ok(c.stream().submit(&in_block)?))?;
                p.parallel(|all| {
                    [&left, &right]
                        .into_iter()
                        .try_for_each(|it| all.branch(|p| p.run(t.kernels.fold(it, 1))))
                })?;
                p.run(t.kernels.fold(&pinned, 1))
            })?;
            p.add(move |v| Transfer::new(&theirs, v.output(output)?))
        })?;
        let held = replay.launch_with_outputs(&t.stream)?.wait()?;
        let (before, guard) = (words.to_vec()?, held.read(output)?);
        assert_eq!(replay.compare_with_plain(&t.stream)?, None);
        assert_eq!((&words.to_vec()?[..], &guard[..]), (&before[..], &before[..]));
        assert_eq!(*pinned.read()?, [folded(7, [1; 3])]);

        let _guard = pinned.read()?;
        refused(replay.compare_with_plain(&t.stream), ErrorKind::Guarded, &["plain order"]);
        assert_eq!(words.to_vec()?, before);
        Ok(())
    });
}

#[test]
fn the_step_that_reads_what_it_has_not_declared_is_the_first_to_differ() {
    run(|t| {
        let (count, seen, copy) = (t.word(100)?, t.word(0)?, t.word(0)?);
        let table = DeviceBuffer::from_slice(&t.context, &[count.address()])?;
        let slow = t.kernels.module.kernel::<(DevicePtr<u32>,)>("count_down_slowly")?;
        let follow = t.kernels.module.kernel::<(ConstPtr<u64>, DevicePtr<u32>)>("follow")?;
        // SAFETY: one thread touches the first elements. The second reads `count` without saying so, which is the fault to be found.
        let (slow, follow) = unsafe {
            (
                slow.launch(Grid::new(1, 1), (&count,)),
                follow.launch(Grid::new(1, 1), (&table, &seen)),
            )
        };
        let program = |follow: Launch| {
            Replay::builder(&t.context).program(|p| {
                // The simulator runs each of these in a random order, which can be the plain one.
                (0..16).try_for_each(|_| {
                    p.repeat(2, |p| {
                        p.run(&slow)?;
                        p.run(follow.clone().label("peek"))?;
                        p.run(Transfer::new(&seen, &copy)?)
                    })
                })
            })
        };
        let difference = program(follow.clone())?.compare_with_plain(&t.stream)?.unwrap();
        assert_eq!(
            (difference.step % 4, &*difference.name, difference.is_steady),
            (2, "peek: follow", true)
        );
        assert!(difference.to_string().contains("has not declared"));
        assert_eq!(program(follow.reads(&count))?.compare_with_plain(&t.stream)?, None);
        assert_eq!(count.to_vec()?, [100]);
        Ok(())
    });
}

#[test]
fn a_step_that_differs_in_plain_order_too_is_not_blamed_on_the_optimizer() {
    run(|t| {
        let (hidden, seen) = (t.word(0)?, t.word(0)?);
        let fold = t.kernels.module.kernel::<(u64, u32)>("fold")?;
        // SAFETY: one thread touches a word that the launch keeps.
        let fold =
            unsafe { fold.launch(Grid::new(1, 1), (hidden.address(), 1)) }.keep(hidden.owner());
        let mut replay = t.program_of([fold.into(), Transfer::new(&hidden, &seen)?.into()])?;
        let difference = replay.compare_with_plain(&t.stream)?.unwrap();
        assert_eq!(
            (difference.step, &*difference.name, difference.is_steady),
            (1, "a copy", false)
        );
        Ok(())
    });
}

#[test]
fn steps_beside_each_other_that_add_to_one_word_are_no_difference() {
    run(|t| {
        let module = Module::compile(
            &t.context,
            "__global__ void add(unsigned *x, unsigned v) { atomicAdd(x, v); }",
        )?;
        let (add, sum) = (module.kernel::<(DevicePtr<u32>, u32)>("add")?, t.word(0)?);
        // SAFETY: one thread touches the one element.
        let adds = Vec::from_iter(
            (1..9).map(|value| unsafe { add.launch(Grid::new(1, 1), (&sum, value)) }),
        );
        let mut plan = Replay::builder(&t.context);
        for add in adds.clone() {
            plan.add(move |_| Ok(add.clone()), &[]);
        }
        let mut replay = plan.program(|p| {
            p.parallel(|all| adds.iter().try_for_each(|add| all.branch(|p| p.run(add))))
        })?;
        assert_eq!((replay.compare_with_plain(&t.stream)?, sum.to_vec()?), (None, vec![0]));
        Ok(())
    });
}

#[test]
fn a_comparison_leaves_a_yield_as_seen_or_as_unseen_as_it_was() {
    run(|t| {
        let flag = t.word(1)?;
        let mut replay =
            Replay::builder(&t.context).program(|p| p.checkpoint(Label(0), &flag, |_| Ok(())))?;
        let outputs = replay.launch_with_outputs(&t.stream)?.wait()?;
        t.stream.submit(Fill::new(&flag, 0)?)?;
        assert_eq!(replay.compare_with_plain(&t.stream)?, None);
        refused(replay.launch(&t.stream), ErrorKind::Yielded, &[]);
        assert_eq!(outputs.status()?, Status::Yielded(Label(0)));
        assert_eq!(replay.compare_with_plain(&t.stream)?, None);
        assert_eq!(replay.launch_with_outputs(&t.stream)?.wait()?.status()?, Status::Done);
        Ok(())
    });
}

#[test]
fn a_comparison_puts_back_what_a_library_declares_and_leaves_its_other_memory_alone() {
    run(|t| {
        let (library, state) = (Library::load(&t.context)?, t.word(5)?);
        let (theirs, host) = (state.clone(), std::sync::Arc::new(AtomicU32::new(0)));
        // SAFETY: the buffer is declared, the host's word is kept, and `mix` writes only its first tensor.
        let record = move |capture: &Capture, _: &Values| unsafe {
            library.record(capture, Some(&Library::ptx()), |calls, work| {
                work.writes(&theirs).keep(host.clone()).trust_pageable();
                calls.mix(tensor(&theirs), (0, 0), 3, 1)?;
                Ok(calls.copy((host.as_ptr().expose_provenance() as u64, 1), tensor(&theirs))?)
            })
        };
        let mut replay = Replay::builder(&t.context).program(|p| p.capture("block", record))?;
        assert_eq!((replay.compare_with_plain(&t.stream)?, state.to_vec()?), (None, vec![5]));
        Ok(())
    });
}

#[test]
fn a_comparison_never_writes_the_gaps_of_pinned_memory_that_the_host_may_be_using() {
    run(|t| {
        let pinned = PinnedBuffer::from_slice(&t.context, &[1u32, 2, 3, 4])?;
        let device = DeviceBuffer::from_slice(&t.context, &[7u32, 8])?;
        let column = transfer::view(&pinned)?.reshape(&[2, 2])?.index(1, 0)?;
        let replay_of = |copy: Transfer| Replay::builder(&t.context).program(|p| p.run(copy));
        let gap = pinned.slice(1..2)?;
        let _guard = gap.write()?;

        let mut download = replay_of(Transfer::new(&device, &column)?)?;
        download.launch(&t.stream)?;
        refused(download.compare_with_plain(&t.stream), ErrorKind::Unsupported, &["with gaps"]);

        let mut upload = replay_of(Transfer::new(&column, &device)?)?;
        assert_eq!(upload.compare_with_plain(&t.stream)?, None);
        Ok(())
    });
}

#[test]
fn a_comparison_is_refused_for_a_block_whose_writes_are_not_known() {
    run_from(sys::Version::new(12, 9), |t| {
        let (library, state) = (Library::load(&t.context)?, t.word(0)?);
        let (fold, seed) = (t.kernels.fold(&state, 1), AtomicU32::new(0));
        let record = move |capture: &Capture, _: &Values| {
            capture.stream().submit(&fold)?;
            // SAFETY: the tensor is the work's own. Its seed differs each time, so the block is not imported.
            unsafe {
                library.record(capture, Some(&Library::ptx()), |calls, _| {
                    Ok(calls.free(calls.mixed(1, (0, 0), seed.fetch_add(1, Relaxed))?)?)
                })
            }
        };
        let mut replay = Replay::builder(&t.context).program(|p| p.capture("block", record))?;
        refused(
            replay.compare_with_plain(&t.stream),
            ErrorKind::Unsupported,
            &["block `block`", "not imported"],
        );
        assert_eq!(state.to_vec()?, [0]);
        Ok(())
    });
}
