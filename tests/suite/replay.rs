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
        assert_eq!((replay.get(count)?, replay.to_dot()?.matches("kernel").count()), (&6, 2));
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
            &[
                "node `feed`",
                "cannot become a copy from pinned memory",
                "`allow_rebuilds` has forbidden",
            ],
        );
        assert_eq!((replay.get(value)?, replay.get(source)?), (&0, &device));
        replay.launch(&t.stream)?;

        replay.allow_rebuilds(true);
        let Applied::Rebuilt(Reason::Refused(why)) = set(&mut replay)? else { panic!() };
        assert!(why.to_string().contains("cannot become a copy from pinned memory (H)"), "{why}");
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
            assert!(matches!(
                // SAFETY: the kernel is sound with any grid.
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
                &["describe step 1", "0..2 is out of bounds"],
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
fn only_superseded_owners_count_against_the_budget() {
    run(|t| {
        let (mut plan, kernels) = (Replay::builder(&t.context), t.kernels.clone());
        let buffer = |len| DeviceBuffer::<u32>::zeroed(&t.context, len).unwrap();
        let (state, value) = (plan.parameter("state", buffer(1000)), plan.parameter("value", 0u32));
        plan = plan.budget(Budget { owners: 3, bytes: 5000 });
        plan.add(move |v| Ok(kernels.fold(v.get(state)?, *v.get(value)?)), &[]);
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
        let held = first.launch_with_outputs(&t.stream)?;
        assert_eq!(*second.launch_with_outputs(&other)?.wait()?.read(output)?, [7]);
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
        plan = plan.slots(2).budget(Budget { owners: 0, bytes: 0 });
        plan.add(move |v| Transfer::new(v.input(input)?, v.output(output)?), &[]);
        let mut replay = plan.build()?;
        let kept = replay.launch_with_outputs(&t.stream)?.wait()?;
        for step in 1..50 {
            replay.write(input, &[9; 2])?;
            replay.write(input, &[step])?;
            replay.launch(&t.stream)?;
            assert_eq!(*replay.launch_with_outputs(&t.stream)?.wait()?.read(output)?, [step, 0]);
        }
        assert_eq!((&*kept.read(output)?, t.context.memory_in_use().pinned), (&[0, 0][..], 4 * 8));
        refused(
            replay.write(input, &[1; 3]),
            ErrorKind::InvalidArgument,
            &["write input `input`", "3 elements"],
        );
        let mut plan = Replay::builder(&t.context);
        plan = plan.slots(0);
        refused(plan.build(), ErrorKind::InvalidArgument, &["1 to 1024 slots"]);
        Ok(())
    });
}

#[test]
fn an_output_gives_back_the_slots_that_a_burst_needed() {
    run(|t| {
        let mut plan = Replay::builder(&t.context);
        let output = plan.output::<u32>("output", 1);
        plan = plan.slots(2).budget(Budget { owners: 0, bytes: 0 });
        plan.add(move |v| Fill::new(v.output(output)?, 1), &[]);
        let mut replay = plan.build()?;
        let burst = (0..20)
            .map(|_| replay.launch_with_outputs(&t.stream)?.wait())
            .collect::<Result<Vec<_>>>()?;
        assert_eq!(t.context.memory_in_use().pinned, 80);
        drop(burst);
        replay.launch(&t.stream)?;
        cuda_suite::eventually("two slots are left", || t.context.memory_in_use().pinned == 8);
        Ok(())
    });
}

#[test]
fn a_parameter_reaches_a_field_of_a_struct_a_callback_and_a_priority() {
    type View = Struct<(ConstPtr<f32>, u16)>;
    type Job = Struct<(u8, Struct<[View; 2]>, DevicePtr<f32>, u32)>;
    run(|t| {
        let structs = t.kernels.module.kernel::<(u8, Job, i16, [f32; 2], f64)>("structs")?;
        let (mut plan, seen) = (Replay::builder(&t.context), Arc::new(AtomicUsize::new(0)));
        let (out, ones) = (
            DeviceBuffer::<f32>::zeroed(&t.context, 6)?,
            DeviceBuffer::from_slice(&t.context, &[1.0f32; 3])?,
        );
        let (x, level, (to, theirs)) = (
            plan.parameter("x", ones.slice(..1)?),
            plan.parameter("level", 0u8),
            (out.clone(), seen.clone()),
        );
        let describe = move |v: &Values| {
            let view = (v.get(x)?, v.get(x)?.len() as u16);
            // SAFETY: each view is as long as it says, and `out` has six elements.
            let launch = unsafe {
                structs.launch(Grid::new(1, 1), (0, (0, [view; 2], &to, 0), 0, [1.0, 0.0], 0.0))
            };
            Ok(launch.priority(Priority(*v.get(level)?)))
        };
        plan = plan.options(InstantiateOptions::new().ignore_priorities());
        let sum = plan.add(describe, &[]);
        let note = move |v: &Values| {
            let (seen, len) = (theirs.clone(), v.get(x)?.len());
            Ok(HostCall::new(move |_| {
                seen.store(len, SeqCst);
                Ok(())
            }))
        };
        plan.add(note, &[sum]);
        let mut replay = plan.build()?;
        // SAFETY: see the launch.
        let applied = unsafe { replay.rebind().set(x, ones).set(level, 1) }.apply()?;
        replay.launch(&t.stream)?;
        assert_eq!(
            (applied.to_string(), out.to_vec()?[0], seen.load(SeqCst)),
            ("patched 2 nodes".into(), 6.0, 3)
        );
        Ok(())
    });
}

#[test]
fn a_step_can_fail_with_an_error_of_the_programs_own() {
    run(|t| {
        let (mut plan, word) = (Replay::builder(&t.context), t.word(0)?);
        let value = plan.parameter("value", u64::MAX);
        plan.add(
            move |v| Fill::new(&word, u32::try_from(*v.get(value)?).map_err(Error::other)?),
            &[],
        );
        let error = refused(plan.build(), ErrorKind::Other, &["step 0", "out of range"]);
        let source = std::error::Error::source(&error);
        assert!(source.is_some_and(|source| source.is::<std::num::TryFromIntError>()));
        Ok(())
    });
}
