//! Loops that count, conditions that compare, caps, and the monitor.

use std::{cmp::Ordering, fmt::Debug};

use cuda_graph::{
    flow::{Label, Number, Predicate, Scalar, Sequence, Status},
    *,
};
use cuda_suite::{Outcome, Rig, eventually, folded, refused, run};

const CAP: Label = Label(7);

/// Logs the number of the innermost loop's pass.
pub fn log_pass(t: &Rig, p: &mut Sequence, log: &DeviceBuffer<u32>) -> Result<()> {
    let (kernels, log, pass) = (t.kernels.clone(), log.clone(), p.pass()?);
    p.add(move |v| Ok(kernels.append(&log, &v.scratch(pass)?)))
}

fn status(t: &Rig, replay: &mut Replay) -> Result<Status> {
    replay.launch_with_outputs(&t.stream)?.wait()?.status()
}

fn both_ways(test: impl Fn(&Rig, ReplayBuilder) -> Outcome) {
    for optimizes in [true, false] {
        run(|t| test(t, Replay::builder(&t.context).optimize(optimizes)));
    }
}

#[test]
fn a_repeat_makes_as_many_passes_as_its_parameter_says_and_numbers_them() {
    both_ways(|t, mut plan| {
        let (passes, log) = (plan.parameter("passes", 0u32), t.log()?);
        let mut replay = plan.program(|p| {
            p.run(Fill::new(&log, 0)?)?;
            p.repeat(passes, |p| log_pass(t, p, &log))
        })?;
        for count in (1..=11).chain([0, 1000]) {
            // SAFETY: the log has room for that many.
            let applied = unsafe { replay.rebind().set(passes, count) }.apply()?;
            assert!(matches!(applied, Applied::Patched(_)), "{applied}");
            replay.launch(&t.stream)?;
            assert_eq!(t.entries(&log)?, Vec::from_iter(0..count));
        }
        Ok(())
    });
}

#[test]
fn each_entry_of_a_loop_counts_from_zero_and_a_count_can_be_on_the_device() {
    both_ways(|t, plan| {
        let (log, left) = (t.log()?, t.word(0)?);
        let mut replay = plan.program(|p| {
            p.repeat(4, |p| {
                let outer = p.pass()?;
                p.repeat(outer, |p| log_pass(t, p, &log))?;
                p.run(Fill::new(&left, 2)?)?;
                p.do_while(&left, |p| {
                    p.run(t.kernels.count_down(&left))?;
                    p.if_then(Predicate::equal(outer, 3), |p| log_pass(t, p, &log))
                })
            })
        })?;
        (0..2).try_for_each(|_| replay.launch(&t.stream))?;
        assert_eq!(t.entries(&log)?, [0, 0, 1, 0, 1, 2, 0, 1].repeat(2));
        Ok(())
    });
}

fn compares_as_rust_does<T: Scalar + PartialOrd + Debug>(t: &Rig, values: &[T]) -> Outcome {
    type Compare<T> = fn(Number<T>, Number<T>) -> Predicate;
    type Holds = fn(Option<Ordering>) -> bool;
    let all: [(Compare<T>, Holds); 7] = [
        (|a, b| Predicate::less(a, b), |it| it.is_some_and(Ordering::is_lt)),
        (|a, b| Predicate::less_or_equal(a, b), |it| it.is_some_and(Ordering::is_le)),
        (|a, b| Predicate::greater(a, b), |it| it.is_some_and(Ordering::is_gt)),
        (|a, b| Predicate::greater_or_equal(a, b), |it| it.is_some_and(Ordering::is_ge)),
        (|a, b| Predicate::equal(a, b), |it| it.is_some_and(Ordering::is_eq)),
        (|a, b| Predicate::not_equal(a, b), |it| !it.is_some_and(Ordering::is_eq)),
        (|a, b| !Predicate::less(a, b), |it| !it.is_some_and(Ordering::is_lt)),
    ];
    let (on_device, mut plan) =
        (DeviceBuffer::from_slice(&t.context, values)?, Replay::builder(&t.context));
    let (first, results) =
        (on_device.slice(..1)?, DeviceBuffer::<u32>::zeroed(&t.context, 2 * all.len())?);
    let (left, right) = (plan.parameter("left", first.clone()), plan.parameter("right", first));
    let constant = plan.parameter("constant", values[0]);
    let mut replay = plan.program(|p| {
        let cases = all
            .iter()
            .flat_map(|it| [it.0(left.into(), right.into()), it.0(left.into(), constant.into())]);
        cases.enumerate().try_for_each(|(at, condition)| {
            let result = results.slice(at..=at)?;
            p.if_else(
                condition,
                |p| p.run(Fill::new(&result, 1)?),
                |p| p.run(Fill::new(&result, 0)?),
            )
        })
    })?;
    for (a, b) in (0..values.len()).flat_map(|a| (0..values.len()).map(move |b| (a, b))) {
        let rebind = replay
            .rebind()
            .swap(left, &on_device.slice(a..=a)?)
            .swap(right, &on_device.slice(b..=b)?);
        // SAFETY: the program has no kernel of ours.
        unsafe { rebind.set(constant, values[b]) }.apply()?;
        t.stream.submit(Fill::new(&results, 9)?)?;
        replay.launch(&t.stream)?;
        let expected =
            all.iter().flat_map(|it| [u32::from(it.1(values[a].partial_cmp(&values[b]))); 2]);
        assert_eq!(
            results.to_vec()?,
            Vec::from_iter(expected),
            "{:?} and {:?}",
            values[a],
            values[b]
        );
    }
    Ok(())
}

#[test]
fn numbers_of_each_type_compare_as_in_rust_with_a_parameter_and_with_each_other() {
    run(|t| {
        compares_as_rust_does(t, &[0, 1, u32::MAX])?;
        compares_as_rust_does(t, &[0, -1, i32::MAX, i32::MIN])?;
        compares_as_rust_does(t, &[0, 1 << 32, u64::MAX])?;
        compares_as_rust_does(t, &[0, -1, 1 << 32, i64::MIN])?;
        compares_as_rust_does(t, &[0.0, -0.0, -1.5, 1e-44, f32::INFINITY, f32::NAN])?;
        compares_as_rust_does(t, &[0.0, -1.0, -1.0 - f64::EPSILON, f64::NEG_INFINITY, f64::NAN])
    });
}

#[test]
fn a_loop_runs_while_a_residual_is_above_a_tolerance_and_stops_the_launch_at_its_cap() {
    for is_do_while in [false, true] {
        both_ways(|t, mut plan| {
            let (residual, log, after) =
                (DeviceBuffer::<f32>::zeroed(&t.context, 1)?, t.log()?, t.word(0)?);
            let (tolerance, cap) =
                (plan.parameter("tolerance", 0.1f32), plan.parameter("cap", 0u32));
            let scale = t.kernels.module.kernel::<(DevicePtr<f32>, f32, u32)>("scale")?;
            let mut replay = plan.program(|p| {
                [&log, &after].into_iter().try_for_each(|it| p.run(Fill::new(it, 0)?))?;
                p.run(Fill::new(&residual, 1.0)?)?;
                let is_far = Predicate::greater(&residual, tolerance).at_most(cap, CAP);
                let body = |p: &mut Sequence| {
                    // SAFETY: it touches the one element.
                    p.run(unsafe { scale.launch(Grid::new(1, 1), (&residual, 0.5, 1)) })?;
                    log_pass(t, p, &log)
                };
                if is_do_while { p.do_while(is_far, body) } else { p.while_loop(is_far, body) }?;
                p.run(t.kernels.fold(&after, 1))
            })?;
            for (goal, needed) in [(0.1, 4), (0.01, 7), (2.0, u32::from(is_do_while))] {
                for most in 0..9 {
                    // SAFETY: the log has room for that many.
                    unsafe { replay.rebind().set(tolerance, goal).set(cap, most) }.apply()?;
                    let expected = if most < needed { Status::Capped(CAP) } else { Status::Done };
                    assert_eq!(status(t, &mut replay)?, expected);
                    assert_eq!(after.to_vec()?, [u32::from(most >= needed)]);
                    if most < needed {
                        assert_eq!(replay.resume(CAP, &t.stream)?.wait()?.status()?, Status::Done);
                    }
                    let passes = Vec::from_iter(0..needed.min(most));
                    assert_eq!((t.entries(&log)?, after.to_vec()?), (passes, vec![1]));
                }
            }
            Ok(())
        });
    }
}

#[test]
fn an_inner_cap_stops_the_outer_loop_and_the_launches_behind_it() {
    both_ways(|t, plan| {
        let (always, state) = (t.word(1)?, t.word(0)?);
        let mut replay = plan.program(|p| {
            p.repeat(3, |p| {
                p.while_loop(Predicate::from(&always).at_most(2, CAP), |p| {
                    p.run(t.kernels.fold(&state, 1))
                })?;
                p.run(t.kernels.fold(&state, 2))
            })
        })?;
        let gate = t.gate()?;
        (0..3).try_for_each(|_| replay.launch(&t.stream))?;
        gate.open();
        refused(
            t.stream.synchronize(),
            ErrorKind::Yielded,
            &["reached the cap of the loop with label 7"],
        );
        assert_eq!(state.to_vec()?, [folded(0, [1, 1])]);
        let resumes = [(); 3].map(|()| replay.resume(CAP, &t.stream)?.wait()?.status());
        assert_eq!(
            resumes.map(Result::unwrap),
            [Status::Capped(CAP), Status::Capped(CAP), Status::Done]
        );
        assert_eq!(state.to_vec()?, [folded(0, [1, 1, 2].repeat(3))]);
        Ok(())
    });
}

#[test]
fn a_loop_is_included_with_its_count_and_its_cap_and_a_repeat_can_be_captured() {
    run(|t| {
        let (log, always) = (t.log()?, t.word(1)?);
        let repeat =
            Replay::builder(&t.context).program(|p| p.repeat(2, |p| log_pass(t, p, &log)))?;
        let endless = Predicate::from(&always).at_most(3, CAP);
        let capped = Replay::builder(&t.context)
            .program(|p| p.while_loop(endless, |p| log_pass(t, p, &log)))?;
        let mut outer = Replay::builder(&t.context).monitored().program(|p| {
            p.repeat(2, |p| p.include(&repeat))?;
            p.include(&capped)
        })?;
        assert_eq!(status(t, &mut outer)?, Status::Capped(CAP));
        assert_eq!(outer.monitor()?.passes(), [2, 2, 3]);

        let (graph, ()) = Graph::capture(&t.context, |c| Ok(repeat.capture_into(c.stream())?))?;
        graph.instantiate()?.launch(&t.stream)?;
        assert_eq!(t.entries(&log)?, [0, 1, 0, 1, 0, 1, 2, 0, 1]);
        Ok(())
    });
}

#[test]
fn the_host_watches_a_running_loop_and_cancels_it_also_in_a_parallel_branch() {
    /// Far more than it makes before it is cancelled, and few enough to end if it is not.
    const MOST: u32 = 3_000_000;
    for is_in_parallel in [false, true] {
        both_ways(|t, mut plan| {
            let (state, after, passes) = (t.word(0)?, t.word(0)?, plan.parameter("passes", MOST));
            let mut replay = plan.monitored().program(|p| {
                p.repeat(3, |_| Ok(()))?;
                let long =
                    |p: &mut Sequence| p.repeat(passes, |p| p.run(t.kernels.fold(&state, 1)));
                if is_in_parallel { p.parallel(|all| all.branch(long)) } else { long(p) }?;
                p.run(t.kernels.fold(&after, 1))
            })?;
            let (monitor, launch) = (replay.monitor()?, replay.launch_with_outputs(&t.stream)?);
            let behind = replay.launch_with_outputs(&t.stream)?;
            eventually("the loop has made some passes", || monitor.passes()[1] > 10);
            monitor.cancel();
            assert_eq!(launch.wait()?.status()?, Status::Cancelled);
            refused(behind.wait()?.status(), ErrorKind::Yielded, &["ran nothing", "cancelled"]);
            let [3, counted @ ..MOST] = monitor.passes()[..] else {
                panic!("{:?}", monitor.passes())
            };
            // The pass at whose end it stopped is not counted.
            assert_eq!(state.to_vec()?, [folded(0, vec![1; counted as usize + 1])]);

            assert_eq!(status(t, &mut replay)?, Status::Cancelled);
            assert_eq!(after.to_vec()?, [0]);
            monitor.reset();
            // SAFETY: no kernel depends on it.
            unsafe { replay.rebind().set(passes, 5) }.apply()?;
            let mut other = replay.instance()?;
            other.monitor()?.cancel();
            assert_eq!(
                (status(t, &mut replay)?, status(t, &mut other)?),
                (Status::Done, Status::Cancelled)
            );
            assert_eq!((monitor.passes(), after.to_vec()?), (vec![3, 5], vec![1]));
            Ok(())
        });
    }
}

#[test]
fn what_a_loop_cannot_have_is_refused_and_leaves_the_program_as_it_was() {
    run(|t| {
        let (word, log, pair) = (t.word(1)?, t.log()?, DeviceBuffer::<f64>::zeroed(&t.context, 2)?);
        let (capped, nothing) =
            (|| Predicate::from(&word).at_most(1, CAP), |_: &mut Sequence| Ok(()));
        let mut replay = Replay::builder(&t.context).program(|p| {
            let invalid = |result, words| refused::<()>(result, ErrorKind::InvalidArgument, words);
            invalid(p.pass().map(drop), &["no loop"]);
            invalid(p.if_then(capped(), nothing), &["only a loop", "at_most"]);
            invalid(p.while_loop(Predicate::less(&pair, 1.0), nothing), &["one element, not 2"]);
            invalid(
                p.parallel(|all| all.branch(|p| p.while_loop(capped(), nothing))),
                &["label 7", "parallel"],
            );
            p.resume_point(CAP)?;
            invalid(p.while_loop(capped(), |p| log_pass(t, p, &log)), &["label 7", "already"]);
            p.while_loop(&word, |p| {
                invalid(
                    p.if_then(&word, |p| log_pass(t, p, &log).and(p.resume_point(CAP))),
                    &["already"],
                );
                log_pass(t, p, &log)?;
                p.run(t.kernels.count_down(&word))
            })
        })?;
        refused(replay.monitor(), ErrorKind::InvalidArgument, &["`monitored`"]);
        assert_eq!((status(t, &mut replay)?, t.entries(&log)?), (Status::Done, vec![0]));
        Ok(())
    });
}
