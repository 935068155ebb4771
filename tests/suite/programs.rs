//! What programs compute, and which graphs they become.

use cuda_graph::{
    flow::{Label, Sequence, Status},
    *,
};
use cuda_suite::{Outcome, Rig, folded, run};

const TOP: Label = Label(0);
const CHECK: Label = Label(1);

/// `A; do { resume_point(0); B; checkpoint(1, f) { C; do { D } while (i); E }; F } while (o); G`
struct Example<'a> {
    t: &'a Rig,
    log: DeviceBuffer<u32>,
    flag: DeviceBuffer<u32>,
    replay: Replay,
}

impl<'a> Example<'a> {
    /// The first run of the step `raiser` raises the flag.
    fn new(t: &'a Rig, raiser: char) -> Result<Self> {
        let (log, flag, inner, outer) = (t.log()?, t.word(0)?, t.word(0)?, t.word(0)?);
        let step = |p: &mut Sequence, name: char| {
            p.run(t.kernels.mark(
                (&log, name.into()),
                (&t.word(0)?, (name == raiser).into()),
                &flag,
            ))
        };
        let replay = Replay::builder(&t.context).program(|p| {
            step(p, 'A')?;
            p.run(Fill::new(&outer, 2)?)?;
            p.do_while(&outer, |p| {
                p.resume_point(TOP)?;
                step(p, 'B')?;
                p.checkpoint(CHECK, &flag, |p| {
                    step(p, 'C')?;
                    p.run(Fill::new(&inner, 2)?)?;
                    p.do_while(&inner, |p| {
                        step(p, 'D')?;
                        p.run(t.kernels.count_down(&inner))
                    })?;
                    step(p, 'E')
                })?;
                step(p, 'F')?;
                p.run(t.kernels.count_down(&outer))
            })?;
            step(p, 'G')
        })?;
        Ok(Self { t, log, flag, replay })
    }

    /// What one launch runs, and its status.
    fn trace(&mut self, from: Option<Label>) -> Result<(String, Status)> {
        let stream = &self.t.stream;
        stream.submit(Fill::new(&self.log, 0)?)?;
        let completion = match from {
            Some(label) => self.replay.resume(label, stream),
            None => self.replay.launch_with_outputs(stream),
        };
        let status = completion?.wait()?.status()?;
        Ok((self.t.entries(&self.log)?.into_iter().filter_map(char::from_u32).collect(), status))
    }
}

fn first_launch(raiser: char, trace: &str, status: Status) {
    run(|t| {
        assert_eq!(Example::new(t, raiser)?.trace(None)?, (trace.into(), status));
        Ok(())
    });
}

/// After each of the four yields.
fn resumed(label: Label, flag: u32, trace: &str, status: Status) {
    run(|t| {
        for raiser in 'B'..='E' {
            let mut example = Example::new(t, raiser)?;
            assert_eq!(example.trace(None)?.1, Status::Yielded(CHECK));
            t.stream.submit(Fill::new(&example.flag, flag)?)?;
            assert_eq!(example.trace(Some(label))?, (trace.into(), status));
        }
        Ok(())
    });
}

#[test]
fn with_no_flag_raised_all_passes_run() {
    first_launch('-', "ABCDDEFBCDDEFG", Status::Done);
}

#[test]
fn a_flag_raised_before_a_checkpoint_yields_at_its_entry() {
    first_launch('B', "AB", Status::Yielded(CHECK));
}

#[test]
fn a_flag_raised_before_a_loop_yields_at_its_entry() {
    first_launch('C', "ABC", Status::Yielded(CHECK));
}

#[test]
fn a_flag_raised_in_a_loop_yields_at_the_end_of_that_pass() {
    first_launch('D', "ABCD", Status::Yielded(CHECK));
}

#[test]
fn a_flag_raised_after_the_loop_yields_at_the_end_of_the_checkpoint() {
    first_launch('E', "ABCDDE", Status::Yielded(CHECK));
}

#[test]
fn resuming_a_checkpoint_finishes_the_pass_and_runs_later_ones_whole() {
    resumed(CHECK, 0, "CDDEFBCDDEFG", Status::Done);
}

#[test]
fn resuming_a_resume_point_runs_the_steps_before_the_checkpoint_again() {
    resumed(TOP, 0, "BCDDEFBCDDEFG", Status::Done);
}

#[test]
fn resuming_a_checkpoint_whose_flag_is_still_raised_runs_nothing() {
    resumed(CHECK, 1, "", Status::Yielded(CHECK));
}

/// The labels of the bodies around each kernel of this name.
fn paths_to(replay: &Replay, kernel: &str) -> Result<Vec<String>> {
    let (dot, mut path, mut paths) = (replay.to_dot()?, Vec::new(), Vec::new());
    for line in dot.lines().map(str::trim) {
        match line.strip_prefix("label=\"") {
            Some(label) => path.push(label.trim_end_matches("\";")),
            None if line == "}" => _ = path.pop(),
            None if line.contains(&format!("kernel {kernel}")) => paths.push(path.join(" > ")),
            None => {}
        }
    }
    Ok(paths)
}

/// `launches` counts the driver's graph launches, where it can.
fn checkpoint_around_a_loop(
    t: &Rig,
    optimizes: bool,
    launches: impl Fn() -> Option<usize>,
) -> Outcome {
    let affine = t.kernels.module.kernel::<(DevicePtr<f64>, f64, f64, u32)>("affine")?;
    let (x, count, flag) = (DeviceBuffer::<f64>::zeroed(&t.context, 64)?, t.word(0)?, t.word(0)?);
    let start = DeviceBuffer::from_slice(&t.context, &Vec::from_iter((0..64).map(f64::from)))?;
    // SAFETY: the kernel touches 64 elements.
    let apply =
        |factor, offset| unsafe { affine.launch(Grid::new(1, 64), (&x, factor, offset, 64)) };
    let mut replay = Replay::builder(&t.context).optimize(optimizes).program(|p| {
        p.run(Transfer::new(&start, &x)?)?;
        p.checkpoint(CHECK, &flag, |p| {
            p.run(apply(1.0, 1.0))?;
            p.run(Fill::new(&count, 3)?)?;
            p.do_while(&count, |p| {
                p.run(apply(1.001, 0.0))?;
                p.run(t.kernels.count_down(&count))
            })
        })
    })?;
    let (paths, dot) = (paths_to(&replay, "affine")?, replay.to_dot()?);
    if optimizes && t.has_cuda(sys::Version::new(13, 0)) {
        assert_eq!(paths, [&[""; 2][..], &["do_while/body"; 4]].concat());
        assert_eq!(dot.matches("behind gate c1\\nkernel affine").count(), 4);
    } else {
        assert_eq!(paths, ["checkpoint 1/then", "checkpoint 1/then > do_while/body"]);
        assert!(dot.contains("checkpoint 1\\nif\""), "{dot}");
    }
    assert!(dot.contains("do_while\\nwhile\""), "{dot}");
    for launch in 1..=2 {
        assert_eq!(replay.launch_with_outputs(&t.stream)?.wait()?.status()?, Status::Done);
        assert_eq!(
            x.to_vec()?,
            Vec::from_iter((1..=64).map(|i| f64::from(i) * 1.001 * 1.001 * 1.001))
        );
        assert_eq!(launches().unwrap_or(launch), launch);
    }
    Ok(())
}

#[test]
fn a_checkpoint_around_a_loop_is_a_while_behind_a_gate_or_within_an_if_and_right_at_each_launch() {
    for optimizes in [true, false] {
        run(|t| checkpoint_around_a_loop(t, optimizes, || None));
    }
}

#[test]
fn a_checkpoint_around_a_loop_is_one_graph_launch() {
    cuda_suite::on_sim(Default::default(), |t, sim| {
        checkpoint_around_a_loop(t, true, || Some(sim.calls("cuGraphLaunch")))?;
        assert_eq!(sim.calls("cuLaunchKernel"), 0);
        Ok(())
    });
}

#[test]
fn a_program_without_checkpoints_has_only_the_helper_that_sets_its_condition() {
    run(|t| {
        let (state, count) = (t.word(0)?, DeviceBuffer::from_slice(&t.context, &[-1i32])?);
        let mut replay = Replay::builder(&t.context).optimize(false).program(|p| {
            p.do_while(&count, |p| {
                p.run(t.kernels.fold(&state, 1))?;
                p.if_then(&state.slice(..1)?, |_| Ok(()))?;
                p.run(Fill::new(&count, 0)?)
            })
        })?;
        assert_eq!(paths_to(&replay, "cuda_graph_")?, ["do_while/body"]);
        assert_eq!(t.context.memory_in_use().pinned, 0);
        assert_eq!(replay.launch_with_outputs(&t.stream)?.wait()?.status()?, Status::Done);
        assert_eq!(state.to_vec()?, [1]);
        Ok(())
    });
}

#[test]
fn restarting_does_not_wait_and_each_launch_has_its_own_status() {
    run(|t| {
        let (flag, state, mut plan) = (t.word(0)?, t.word(0)?, Replay::builder(&t.context));
        let (raise, out) = (plan.input::<u32>("raise", 1), plan.output::<u32>("state", 1));
        let (to, from, last) = (flag.clone(), state.clone(), Label(u32::MAX));
        let mut replay = plan.program(|p| {
            p.add(move |v| Transfer::new(v.input(raise)?, &to))?;
            p.checkpoint(last, &flag, |p| p.run(t.kernels.fold(&state, 1)))?;
            p.add(move |v| Transfer::new(&from, v.output(out)?))
        })?;
        let (gate, mut launches) = (t.gate()?, Vec::new());
        for value in [0, 7, 0, 1, 0] {
            replay.write(raise, &[value])?;
            launches.push((value, replay.restart(&t.stream)?));
        }
        assert!(!launches[0].1.is_done()?);
        drop(replay);
        gate.open();
        let mut expected = 0;
        for (value, completion) in launches {
            let outputs = completion.wait()?;
            assert_eq!(
                outputs.status()?,
                if value == 0 { Status::Done } else { Status::Yielded(last) }
            );
            if value == 0 {
                expected = folded(expected, [1]);
                assert_eq!(*outputs.read(out)?, [expected]);
            }
        }
        Ok(())
    });
}

#[test]
fn a_callback_runs_before_the_first_checkpoint_and_after_a_plain_loop() {
    run(|t| {
        let (calls, zero) = (std::sync::Arc::new(std::sync::Mutex::new(0)), t.word(0)?);
        let counter = calls.clone();
        let mut replay = Replay::builder(&t.context).program(|p| {
            p.do_while(&zero, |p| p.run(Operation::empty()))?;
            p.run(HostCall::new(move |_| {
                *counter.lock().unwrap() += 1;
                Ok(())
            }))?;
            p.checkpoint(CHECK, &zero, |_| Ok(()))
        })?;
        assert_eq!(replay.launch_with_outputs(&t.stream)?.wait()?.status()?, Status::Done);
        assert_eq!(replay.resume(CHECK, &t.stream)?.wait()?.status()?, Status::Done);
        assert_eq!(*calls.lock().unwrap(), 1);
        Ok(())
    });
}

#[test]
fn of_many_raised_flags_the_outermost_yields_at_the_deepest_nesting() {
    fn nest(
        p: &mut Sequence,
        flags: &[DeviceBuffer<u32>],
        work: &[Operation],
        depth: usize,
    ) -> Result<()> {
        let Some(flag) = flags.get(depth) else {
            return work.iter().try_for_each(|operation| p.run(operation));
        };
        p.checkpoint(Label(depth as u32), flag, |p| {
            p.do_while(&flags[0], |p| nest(p, flags, work, depth + 1))
        })
    }
    run(|t| {
        let flags: Vec<_> = (0..32).map(|_| t.word(0)).collect::<Result<_>>()?;
        let work = [31, 20, 9].map(|index| t.kernels.fold(&flags[index], 1).into());
        let mut replay = Replay::builder(&t.context).program(|p| nest(p, &flags, &work, 0))?;
        assert_eq!(
            replay.launch_with_outputs(&t.stream)?.wait()?.status()?,
            Status::Yielded(Label(9))
        );
        t.stream.submit(Fill::new(&flags[9], 0)?)?;
        assert_eq!(
            replay.resume(Label(31), &t.stream)?.wait()?.status()?,
            Status::Yielded(Label(20))
        );
        assert_eq!(flags[31].to_vec()?, [1]);
        Ok(())
    });
}

/// `early_edges` is how many of the helpers that follow a slow kernel start beside it. An unrolled loop has five.
fn helpers_see_what_a_slow_kernel_writes_last(t: &Rig, early_edges: usize) -> Outcome {
    let slow = t.kernels.module.kernel::<(DevicePtr<u32>,)>("count_down_slowly")?;
    let (state, count, flag) = (t.word(0)?, t.word(3)?, t.word(1)?);
    // SAFETY: one thread touches the one element.
    let count_down = |word| unsafe { slow.launch(Grid::new(1, 1), (word,)) };
    let mut replay = Replay::builder(&t.context).program(|p| {
        p.do_while(&count, |p| {
            p.run(t.kernels.fold(&state, 1).reads(&count)).and(p.run(count_down(&count)))
        })?;
        p.run(count_down(&flag).reads(&count))?;
        p.checkpoint(CHECK, &flag, |_| Ok(()))
    })?;
    assert_eq!(replay.to_dot()?.matches("label=\"started").count(), early_edges);
    assert_eq!(replay.launch_with_outputs(&t.stream)?.wait()?.status()?, Status::Done);
    assert_eq!(state.to_vec()?, [folded(0, [1; 3])]);
    Ok(())
}

#[test]
fn a_helper_starts_beside_its_kernel_where_it_can_and_waits_for_the_result() {
    let early_edges = |t: &Rig| if t.has_cuda(sys::Version::new(13, 0)) { 6 } else { 1 };
    run(|t| helpers_see_what_a_slow_kernel_writes_last(t, early_edges(t)));
    cuda_suite::run_as_sm_75(|t| helpers_see_what_a_slow_kernel_writes_last(t, 0));
    cuda_suite::run_as_12_4(|t| helpers_see_what_a_slow_kernel_writes_last(t, 1));
}

#[test]
fn the_kernel_before_a_helper_can_become_any_other_step() {
    run(|t| {
        let (mut plan, state, zero) = (Replay::builder(&t.context), t.word(0)?, t.word(0)?);
        let (choice, narrow) =
            (plan.parameter("choice", 0usize), DeviceBuffer::from_slice(&t.context, &[7u8])?);
        let steps: [Operation; 4] = [
            t.kernels.fold(&state, 1).into(),
            Transfer::new(transfer::convert(&narrow), &state)?.into(),
            t.kernels.fold(&state, 2).cooperative().into(),
            Fill::new(&state, 4)?.into(),
        ];
        plan = plan.budget(Budget { owners: 0, bytes: 0 });
        let mut replay = plan.program(|p| {
            p.do_while(&zero, |p| p.add(move |v| Ok(steps[*v.get(choice)?].clone())))
        })?;
        for (step, is_rebuilt, value) in
            [(1, false, 7), (0, false, 22), (2, true, 68), (3, true, 4)]
        {
            // SAFETY: each step is sound.
            let applied = unsafe { replay.rebind().set(choice, step) }.apply()?;
            replay.launch(&t.stream)?;
            assert_eq!(
                (matches!(applied, Applied::Rebuilt(_)), state.to_vec()?[0]),
                (is_rebuilt, value)
            );
        }
        Ok(())
    });
}

#[test]
fn an_output_whose_step_is_skipped_is_as_the_launch_before_left_it() {
    run(|t| {
        let (mut plan, is_due, state) = (Replay::builder(&t.context), t.word(0)?, t.word(0)?);
        let (out, from) = (plan.output::<u32>("out", 1), state.clone());
        let mut replay = plan.program(|p| {
            p.if_then(&is_due, |p| p.add(move |v| Transfer::new(&from, v.output(out)?)))
        })?;
        let (mut rng, mut held, mut last) = (fastrand::Rng::with_seed(1), Vec::new(), 0);
        for value in 1..100 {
            let is_taken = rng.bool();
            last = if is_taken { value } else { last };
            t.stream.submit(Fill::new(&is_due, u32::from(is_taken))?)?;
            t.stream.submit(Fill::new(&state, value)?)?;
            held.push((replay.launch_with_outputs(&t.stream)?, last));
            while !held.is_empty() && rng.bool() {
                let (launch, expected) = held.swap_remove(rng.usize(..held.len()));
                assert_eq!(*launch.wait()?.read(out)?, [expected]);
            }
        }
        Ok(())
    });
}
