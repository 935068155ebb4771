//! Replays: which way a change takes, and what a failed one leaves.

use std::{
    panic::{self, AssertUnwindSafe},
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
};

use cuda_graph::*;
use cuda_suite::{Hopper, folded, refused, run};

#[test]
fn a_change_patches_only_the_nodes_whose_work_it_changes() {
    run(|t| {
        let (mut plan, kernels, calls) =
            (Replay::builder(&t.context), t.kernels.clone(), Arc::new(AtomicUsize::new(0)));
        let (first, second) = (
            DeviceBuffer::from_slice(&t.context, &[1.0f32; 4])?,
            DeviceBuffer::from_slice(&t.context, &[1.0; 2])?,
        );
        let (x, factor) = (plan.parameter("x", first.clone()), plan.parameter("factor", 2.0f32));
        let (threads, count) =
            (plan.parameter("grid", Grid::new(1, 4)), plan.parameter("count", 4u32));
        let (scale, state, theirs) = (
            kernels.module.kernel::<(DevicePtr<f32>, f32, u32)>("scale")?,
            t.word(0)?,
            calls.clone(),
        );
        let step = plan.add(
            move |v| {
                let tail = v.get(x)?.slice(1..)?;
                // SAFETY: the kernel touches at most the elements of the slice.
                Ok(unsafe {
                    scale.launch(*v.get(threads)?, (&tail, *v.get(factor)?, tail.len() as u32))
                })
            },
            &[],
        );
        let counted = move |v: &Values| {
            theirs.fetch_add(1, SeqCst);
            Ok(kernels.fold(&state, v.get(count)? / 2))
        };
        plan.add(counted, &[step]);
        let mut replay = plan.build()?;
        replay.launch(&t.stream)?;

        // SAFETY: both launches are sound with any values.
        unsafe {
            assert!(matches!(
                replay.rebind().swap(x, &first).set(factor, 3.0).set(factor, 2.0).apply()?,
                Applied::Unchanged
            ));
            assert!(matches!(
                replay.rebind().set(factor, 5.0).set(threads, Grid::new(1, 1)).apply()?,
                Applied::Patched(1)
            ));
            replay.launch(&t.stream)?;
            assert_eq!(calls.load(SeqCst), 1);
            assert!(matches!(replay.rebind().set(count, 5).apply()?, Applied::Unchanged));
            refused(
                replay.rebind().swap(x, &second).apply(),
                ErrorKind::InvalidArgument,
                &["parameter `x` has 4 elements and the new buffer 2"],
            );
            assert!(matches!(
                replay.rebind().set(x, second.clone()).set(count, 6).set(factor, 0.0).apply()?,
                Applied::Patched(2)
            ));
            assert!(matches!(replay.rebind().set(factor, -0.0).apply()?, Applied::Patched(1)));
        }
        replay.launch(&t.stream)?;
        assert_eq!(
            (first.to_vec()?, second.to_vec()?[1].to_bits()),
            (vec![1.0, 10.0, 2.0, 2.0], (-0.0f32).to_bits())
        );
        assert_eq!((replay.get(count)?, replay.to_graph()?.nodes().len()), (&6, 2));
        Ok(())
    });
}

#[test]
fn a_step_follows_the_parameters_that_it_comes_to_ask_for() {
    run(|t| {
        let (mut plan, state) = (Replay::builder(&t.context), t.word(0)?);
        let (which, late, theirs) =
            (plan.parameter("which", 0u8), plan.parameter("late", 1u32), state.clone());
        plan.add(
            move |v| Fill::new(&theirs, if *v.get(which)? == 0 { 9 } else { *v.get(late)? }),
            &[],
        );
        let mut replay = plan.build()?;
        // SAFETY: there is no kernel.
        unsafe {
            assert!(matches!(replay.rebind().set(late, 2).apply()?, Applied::Unchanged));
            replay.rebind().set(which, 1).apply()?;
            replay.rebind().set(late, 3).apply()?;
        }
        replay.launch(&t.stream)?;
        assert_eq!(state.to_vec()?, [3]);
        Ok(())
    });
}

#[test]
fn what_the_driver_refuses_is_rebuilt_behind_the_launches_in_flight_unless_that_is_forbidden() {
    run(|t| {
        let (mut plan, kernels, (word, log)) =
            (Replay::builder(&t.context), t.kernels.clone(), (t.word(0)?, t.log()?));
        let (device, pinned) = (
            AnyBuffer::from(t.word(1)?),
            AnyBuffer::from(PinnedBuffer::from_slice(&t.context, &[2])?),
        );
        let (value, source) =
            (plan.parameter("value", 0u32), plan.parameter("source", device.clone()));
        let (sum, (to, theirs), folder) =
            (t.word(0)?, (word.clone(), log.clone()), kernels.clone());
        let total = sum.clone();
        // It is patched before the copy is refused.
        let first = plan.add(move |v| Ok(folder.fold(&total, *v.get(value)?)), &[]);
        let copy =
            plan.add(move |v| Ok(Transfer::new(v.get(source)?, &to)?.label("feed")), &[first]);
        plan.add(move |_| Ok(kernels.append(&theirs, &word)), &[copy]);
        let (mut replay, other, gate) = (plan.build()?, Stream::new(&t.context)?, t.gate()?);

        replay.allow_rebuilds(false);
        // SAFETY: the kernel folds any value.
        let set = |replay: &mut Replay| unsafe {
            replay.rebind().set(value, 7).swap(source, &pinned).apply()
        };
        refused(
            set(&mut replay),
            ErrorKind::UpdateRefused,
            &["node `feed`", "is now pinned memory", "forbidden to rebuild"],
        );
        assert_eq!((replay.get(value)?, replay.get(source)?), (&0, &device));
        replay.launch(&t.stream)?;

        replay.allow_rebuilds(true);
        let Applied::Rebuilt(Reason::Refused(why)) = set(&mut replay)? else { panic!() };
        assert!(
            why.to_string()
                .contains("its source was device pool memory (D) and is now pinned memory (H)"),
            "{why}"
        );
        replay.launch(&other)?;
        assert!(!other.completion()?.is_done()?);
        let again = AnyBuffer::from(PinnedBuffer::from_slice(&t.context, &[3])?);
        assert!(matches!(replay.rebind().swap(source, &again).apply()?, Applied::Patched(1)));
        replay.launch(&t.stream)?;
        gate.open();
        assert_eq!((t.entries(&log)?, sum.to_vec()?), (vec![1, 2, 3], vec![folded(0, [0, 7, 7])]));
        Ok(())
    });
}

#[test]
fn a_cluster_size_and_even_the_type_of_a_step_just_change() {
    run(|t| {
        let (mut plan, hopper, out) =
            (Replay::builder(&t.context), Hopper::load(&t.context)?, t.word(0)?);
        let (grid, theirs) = (plan.parameter("grid", Grid::new(8, 1).with_cluster(2)), out.clone());
        let describe = move |v: &Values| match *v.get(grid)? {
            grid if grid.cluster().is_some() => {
                hopper.report("cluster_size", grid, &theirs).map(Operation::from)
            }
            _ => Fill::new(&theirs, 0).map(Operation::from),
        };
        plan.add(describe, &[]);
        let mut replay = plan.build()?;
        for (new, size) in [(Grid::new(8, 1).with_cluster(4), 4), (Grid::new(1, 1), 0)] {
            // SAFETY: the kernel is sound with any grid.
            assert!(matches!(
                unsafe { replay.rebind().set(grid, new) }.apply()?,
                Applied::Rebuilt(_)
            ));
            replay.launch(&t.stream)?;
            assert_eq!(out.to_vec()?, [size]);
        }
        Ok(())
    });
}

#[test]
fn a_failed_or_panicking_set_leaves_the_previous_values_working() {
    run(|t| {
        let (mut plan, state, far) =
            (Replay::builder(&t.context), t.word(0)?, cuda_suite::Rig::foreign()?.word(0)?);
        let (value, target) = (plan.parameter("value", 1u32), plan.parameter("target", t.word(0)?));
        let (kernels, theirs) = (t.kernels.clone(), state.clone());
        let first = plan.add(move |v| Ok(kernels.fold(&theirs, *v.get(value)?)), &[]);
        let describe = move |v: &Values| match *v.get(value)? {
            2 => panic::resume_unwind(Box::new(())),
            value => Fill::new(&v.get(target)?.slice(..1 + value as usize / 100)?, value),
        };
        plan.add(describe, &[first]);
        let mut replay = plan.build()?;
        // SAFETY: the kernel folds any value.
        unsafe {
            refused(
                replay.rebind().set(value, 100).apply(),
                ErrorKind::InvalidArgument,
                &["describe step 1", "slice 0..2"],
            );
            assert!(
                panic::catch_unwind(AssertUnwindSafe(|| replay.rebind().set(value, 2).apply()))
                    .is_err()
            );
            refused(
                replay.rebind().set(value, 3).swap(target, &far).apply(),
                ErrorKind::WrongContext,
                &[],
            );
        }
        replay.launch(&t.stream)?;
        assert_eq!(
            (state.to_vec()?, replay.get(target)?.to_vec()?, replay.get(value)?),
            (vec![1], vec![1], &1)
        );
        Ok(())
    });
}

#[test]
fn a_captured_block_is_recorded_again_only_when_its_parameters_change() {
    run(|t| {
        let (mut plan, out, records) =
            (Replay::builder(&t.context), t.word(0)?, Arc::new(AtomicUsize::new(0)));
        let (source, passes) =
            (plan.parameter("source", AnyBuffer::from(t.word(1)?)), plan.parameter("passes", 1u32));
        let last = plan.parameter("last", 0u32);
        let (kernels, to, counter, context) =
            (t.kernels.clone(), out.clone(), records.clone(), t.context.clone());
        let record = move |capture: &Capture, v: &Values| {
            counter.fetch_add(1, SeqCst);
            let (from, driver) = (v.get(source)?, context.handle().driver());
            // SAFETY: both buffers are declared, and have one word.
            unsafe {
                capture.foreign(|w| {
                    Ok(driver.cuMemcpyAsync(
                        to.address(),
                        from.address(),
                        4,
                        w.reads(from).writes(&to).stream(),
                    )?)
                })
            }?;
            Ok((0..*v.get(passes)?)
                .try_for_each(|_| kernels.foreign_fold(capture, &to, 0).map(drop))?)
        };
        let (block, kernels, to) =
            (plan.capture("library", record, &[]), t.kernels.clone(), out.clone());
        plan.add(move |v| Ok(kernels.fold(&to, *v.get(last)?)), &[block]);
        let mut replay = plan.build()?;
        let check = |replay: &mut Replay, value: u32, count: usize| {
            replay.launch(&t.stream).unwrap();
            assert_eq!((out.to_vec().unwrap()[0], records.load(SeqCst)), (value, count));
        };
        check(&mut replay, 9, 1);
        // SAFETY: the work is sound with any values.
        unsafe {
            replay.rebind().set(last, 1).apply()?;
            check(&mut replay, 10, 1);
            assert!(matches!(
                replay.rebind().swap(source, &t.word(2)?.into()).apply()?,
                Applied::Patched(1)
            ));
            check(&mut replay, 19, 2);
            t.await_device_bytes(8);
            let pinned = PinnedBuffer::from_slice(&t.context, &[3])?.into();
            assert!(matches!(replay.rebind().swap(source, &pinned).apply()?, Applied::Rebuilt(_)));
            check(&mut replay, 28, 3);
            assert!(matches!(replay.rebind().set(passes, 2).apply()?, Applied::Rebuilt(_)));
            check(&mut replay, 82, 4);
        }
        Ok(())
    });
}

#[test]
fn only_superseded_owners_count_against_the_budget() {
    run(|t| {
        let (mut plan, kernels) = (Replay::builder(&t.context), t.kernels.clone());
        let buffer = |len| DeviceBuffer::<u32>::zeroed(&t.context, len).unwrap();
        let (state, value) = (plan.parameter("state", buffer(1000)), plan.parameter("value", 0u32));
        plan.budget(Budget { owners: 3, bytes: 5000 })
            .add(move |v| Ok(kernels.fold(v.get(state)?, *v.get(value)?)), &[]);
        let mut replay = plan.build()?;
        let mut ways = String::new();
        for len in [2000, 0, 0, 1, 1, 1, 1, 1] {
            // SAFETY: the kernel folds any value into the first word.
            let rebind = unsafe {
                if len == 0 {
                    replay.rebind().set(value, ways.len() as u32)
                } else {
                    replay.rebind().set(state, buffer(len))
                }
            };
            ways.push(match rebind.apply()? {
                Applied::Patched(1) => 'p',
                Applied::Updated(Reason::OverBudget) => 'U',
                other => panic!("{other}"),
            });
        }
        assert_eq!((&*ways, replay.superseded()), ("pppUpppU", Budget { owners: 0, bytes: 0 }));
        t.await_device_bytes(4);
        Ok(())
    });
}

#[test]
fn instances_overlap_and_have_their_own_values_and_outputs() {
    run(|t| {
        let (mut plan, kernels) = (Replay::builder(&t.context), t.kernels.clone());
        let (state, output) =
            (plan.parameter("state", t.word(1)?), plan.output::<u32>("output", 1));
        let step = plan.add(move |v| Ok(kernels.fold(v.get(state)?, 1)), &[]);
        plan.add(move |v| Transfer::new(v.get(state)?, v.output(output)?), &[step]);
        let mut first = plan.build()?;
        let mut second = first.instance()?;
        assert_eq!(first.get(state)?, second.get(state)?);
        second.rebind().swap(state, &t.word(2)?).apply()?;

        let (other, gate) = (Stream::non_blocking(&t.context)?, t.gate()?);
        let held = first.step(&t.stream)?;
        assert_eq!(*second.step(&other)?.wait()?.read(output)?, [7]);
        assert!(!held.is_done()?);
        drop((first, second));
        gate.open();
        assert_eq!(*held.wait()?.read(output)?, [4]);
        Ok(())
    });
}

#[test]
fn slots_are_used_again_and_never_while_their_results_are_held() {
    run(|t| {
        let mut plan = Replay::builder(&t.context);
        let (input, output) = (plan.input::<u32>("input", 2), plan.output::<u32>("output", 2));
        plan.input_slots(2).budget(Budget { owners: 0, bytes: 0 });
        plan.add(move |v| Transfer::new(v.input(input)?, v.output(output)?), &[]);
        let mut replay = plan.build()?;
        let kept = replay.step(&t.stream)?.wait()?;
        for step in 1..50 {
            replay.write(input, &[step, 0])?;
            replay.launch(&t.stream)?;
            assert_eq!(*replay.step(&t.stream)?.wait()?.read(output)?, [step, 0]);
        }
        assert_eq!((&*kept.read(output)?, t.context.memory_in_use().pinned), (&[0, 0][..], 4 * 8));
        refused(
            replay.write(input, &[1]),
            ErrorKind::InvalidArgument,
            &["write input `input`", "1 elements"],
        );
        let mut plan = Replay::builder(&t.context);
        plan.input_slots(0);
        refused(plan.build(), ErrorKind::InvalidArgument, &["1 to 1024 slots"]);
        Ok(())
    });
}
