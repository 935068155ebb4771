//! Checkpoints that name their resume points, and the call that runs a program to its end.

use cuda_graph::{
    flow::{Label, Predicate, Sequence, Status, TestPoint},
    *,
};
use cuda_suite::{Rig, folded, refused, run};

use crate::loops::log_pass;

const AGAIN: Label = Label(0);
const FULL: Label = Label(1);

/// A step that logs `id`, and raises `flag` in its run of this number, counted from 1.
fn mark(
    t: &Rig,
    (log, id): (&DeviceBuffer<u32>, u32),
    run: u32,
    flag: &DeviceBuffer<u32>,
) -> Result<Launch> {
    Ok(t.kernels.mark((log, id), (&t.word(0)?, run), flag))
}

#[test]
fn a_resume_at_the_label_of_a_yield_repeats_the_step_that_raised_the_flag() {
    run(|t| {
        let (log, flag) = (t.log()?, t.word(0)?);
        let inner = Replay::builder(&t.context).program(|p| {
            p.run(mark(t, (&log, 1), 0, &flag)?)?;
            p.resume_point(AGAIN)?;
            p.run(mark(t, (&log, 2), 1, &flag)?)?;
            p.checkpoint_resuming_at(FULL, AGAIN, &flag, |p| p.run(mark(t, (&log, 3), 0, &flag)?))
        })?;
        let mut replay = Replay::builder(&t.context).program(|p| p.include(&inner))?;
        let Status::Yielded(label) = replay.launch_with_outputs(&t.stream)?.wait()?.status()?
        else {
            panic!()
        };
        t.stream.submit(Fill::new(&flag, 0)?)?;
        assert_eq!(replay.resume(label, &t.stream)?.wait()?.status()?, Status::Done);
        assert_eq!((label, t.entries(&log)?), (FULL, vec![1, 2, 2, 3]));
        Ok(())
    });
}

#[test]
fn a_resume_point_that_is_missing_or_is_a_checkpoint_is_refused() {
    run(|t| {
        let flag = t.word(0)?;
        for point in [AGAIN, FULL] {
            let built = Replay::builder(&t.context)
                .program(|p| p.checkpoint_resuming_at(FULL, point, &flag, |_| Ok(())));
            refused(
                built,
                ErrorKind::NotFound,
                &["checkpoint 1 resumes at label", "`resume_point`"],
            );
        }
        Ok(())
    });
}

#[test]
fn a_run_calls_its_handler_at_each_yield_with_the_test_point_and_clears_the_flag() {
    run(|t| {
        let (log, flag, left) = (t.log()?, t.word(0)?, t.word(0)?);
        let mut plan = Replay::builder(&t.context);
        let (output, theirs) = (plan.output::<u32>("entries", 1), log.slice(..1)?);
        let mut replay = plan.program(|p| {
            p.run(mark(t, (&log, 1), 1, &flag)?)?;
            p.checkpoint(FULL, &flag, |p| {
                p.run(Fill::new(&left, 1)?)?;
                p.while_loop(&left, |p| {
                    p.run(mark(t, (&log, 2), 1, &flag)?)?;
                    p.run(t.kernels.count_down(&left))
                })?;
                p.run(mark(t, (&log, 3), 1, &flag)?)?;
                p.add(move |v| Transfer::new(&theirs, v.output(output)?))
            })
        })?;
        let mut seen = Vec::new();
        let (status, outputs) = replay.run(&t.stream, |_, label, outputs| {
            seen.push((
                label,
                outputs.yielded_at()?.unwrap(),
                outputs.read(output)?[0],
                flag.to_vec()?[0],
            ));
            Ok(())
        })?;
        let expected = [(TestPoint::Entry, 0), (TestPoint::Within, 0), (TestPoint::End, 4)];
        assert_eq!(seen, expected.map(|(at, entries)| (FULL, at, entries, 1)));
        assert_eq!(
            (status, outputs.yielded_at()?, outputs.read(output)?[0]),
            (Status::Done, None, 6)
        );
        assert_eq!(t.entries(&log)?, [1, 2, 2, 3, 2, 3]);
        Ok(())
    });
}

#[test]
fn a_pass_that_yields_runs_again_with_its_own_number_wherever_the_checkpoint_is() {
    for (is_outside, optimizes) in [(false, false), (false, true), (true, false), (true, true)] {
        for raised_in in 1..=6 {
            run(|t| {
                let (log, flag, unused) = (t.log()?, t.word(0)?, t.log()?);
                let pass = |p: &mut Sequence| {
                    p.resume_point(AGAIN)?;
                    log_pass(t, p, &log)?;
                    p.run(mark(t, (&unused, 0), raised_in, &flag)?)?;
                    if is_outside {
                        Ok(())
                    } else {
                        p.checkpoint_resuming_at(FULL, AGAIN, &flag, |_| Ok(()))
                    }
                };
                let mut replay =
                    Replay::builder(&t.context).optimize(optimizes).program(
                        |p| match is_outside {
                            true => {
                                p.checkpoint_resuming_at(FULL, AGAIN, &flag, |p| p.repeat(6, pass))
                            }
                            false => p.repeat(6, pass),
                        },
                    )?;
                assert_eq!(replay.run(&t.stream, |_, _, _| Ok(()))?.0, Status::Done);
                assert_eq!(
                    t.entries(&log)?,
                    Vec::from_iter((0..raised_in).chain(raised_in - 1..6))
                );
                Ok(())
            });
        }
    }
}

#[test]
fn a_run_clears_a_flag_in_a_scratch_buffer_that_its_handler_has_moved() {
    run(|t| {
        let (mut plan, state) = (Replay::builder(&t.context), t.word(0)?);
        let len = plan.parameter("len", 1usize);
        let mut replay = plan.program(|p| {
            let words = p.scratch::<u32>("words", len);
            p.add(move |v| Fill::new(&v.scratch(words)?, 1))?;
            let flag = flow::Word::derived(move |v| v.scratch(words)?.slice(..1));
            p.checkpoint(FULL, flag, |p| p.run(t.kernels.fold(&state, 1)))
        })?;
        let mut yields = 0;
        let (status, _) = replay.run(&t.stream, |replay, _, _| {
            yields += 1;
            assert_eq!(yields, 1);
            // SAFETY: no kernel uses the buffer.
            unsafe { replay.rebind().set(len, 100_000) }.apply().map(drop)
        })?;
        assert_eq!((status, state.to_vec()?), (Status::Done, vec![1]));
        Ok(())
    });
}

#[test]
fn a_run_ends_at_a_cap_at_a_cancel_and_at_an_error_of_its_handler_and_can_go_on() {
    run(|t| {
        let (flag, always, state) = (t.word(0)?, t.word(1)?, t.word(0)?);
        let mut replay = Replay::builder(&t.context).monitored().program(|p| {
            p.run(Fill::new(&flag, 1)?)?;
            p.checkpoint(FULL, &flag, |_| Ok(()))?;
            p.while_loop(Predicate::from(&always).at_most(2, AGAIN), |p| {
                p.run(t.kernels.fold(&state, 1))
            })
        })?;
        let failed = replay.run(&t.stream, |_, _, _| Err(Error::other("no more room")));
        refused(failed, ErrorKind::Other, &["no more room"]);
        assert_eq!((flag.to_vec()?, state.to_vec()?), (vec![1], vec![0]));

        let never = |_: &mut Replay, _, _: &Outputs| panic!("it has started over");
        assert_eq!(replay.run_from(FULL, &t.stream, never)?.0, Status::Capped(AGAIN));
        assert_eq!(replay.run_from(AGAIN, &t.stream, never)?.0, Status::Done);
        refused(
            replay.run_from(Label(9), &t.stream, never),
            ErrorKind::NotFound,
            &["no such label"],
        );
        let cancelled =
            replay.run(&t.stream, |replay, _, _| replay.monitor().map(|it| it.cancel()))?;
        assert_eq!((cancelled.0, state.to_vec()?), (Status::Cancelled, vec![folded(0, [1, 1])]));
        Ok(())
    });
}
