//! Parameters, instances and streams between a yield and its resume.

use cuda_graph::{
    flow::{Label, Status, Word},
    *,
};
use cuda_suite::{Probe, Rig, folded, on_sim, refused, run};

const FULL: Label = Label(7);

fn status(completion: Result<Completion<Outputs>>) -> Result<Status> {
    completion?.wait()?.status()
}

/// Two passes. Each has a checkpoint that fills `x`, folds `value` into its last element, and has a
/// captured block fold 1 into that too.
struct Growing {
    replay: Replay,
    x: Parameter<AnyBuffer<u32>>,
    value: Parameter<u32>,
    flag: Parameter<DeviceBuffer<u32>>,
    count: Parameter<DeviceBuffer<u32>>,
}

impl Growing {
    /// The flag is raised.
    fn new(t: &Rig, budget: Budget) -> Result<Self> {
        let (mut plan, [k1, k2, k3]) =
            (Replay::builder(&t.context), [(); 3].map(|()| t.kernels.clone()));
        let (x, value) =
            (plan.parameter("x", AnyBuffer::from(t.word(0)?)), plan.parameter("value", 2u32));
        let (flag, count) =
            (plan.parameter("flag", t.word(1)?), plan.parameter("count", t.word(0)?));
        let last = move |v: &Values| v.get(x).and_then(|x| x.slice(x.len() - 1..));
        plan = plan.budget(budget);
        let replay = plan.program(|p| {
            p.add(move |v| Fill::new(v.get(count)?, 2))?;
            p.do_while(count, |p| {
                p.checkpoint(FULL, flag, |p| {
                    p.add(move |v| Transfer::new(v.get(count)?, &v.get(x)?.slice(..1)?))?;
                    p.add(move |v| Ok(k1.fold(&last(v)?, *v.get(value)?)))?;
                    p.capture("library", move |c, v| {
                        Ok(k2.foreign_fold(c, &last(v)?, 1).map(drop)?)
                    })
                })?;
                p.add(move |v| Ok(k3.count_down(v.get(count)?)))
            })
        })?;
        Ok(Self { replay, x, value, flag, count })
    }

    fn bind(&mut self, buffer: impl Into<AnyBuffer<u32>>) -> Result<Applied> {
        // SAFETY: the steps are sound with any length but 0.
        unsafe { self.replay.rebind().set(self.x, buffer.into()) }.apply()
    }

    fn set_flag(&self, t: &Rig, value: u32) -> Result<()> {
        t.stream.submit(Fill::new(self.replay.get(self.flag)?, value)?)
    }
}

#[test]
fn a_buffer_that_steps_and_a_captured_block_use_grows_between_each_yield_and_its_resume() {
    run(|t| {
        let mut program = Growing::new(t, Budget { owners: 0, bytes: 0 })?;
        for len in 2..6 {
            program.set_flag(t, 1)?;
            assert_eq!(
                status(program.replay.launch_with_outputs(&t.stream))?,
                Status::Yielded(FULL)
            );
            let grown = DeviceBuffer::<u32>::zeroed(&t.context, len * 100)?;
            program.bind(grown.clone())?;
            program.set_flag(t, 0)?;
            assert_eq!(status(program.replay.resume(FULL, &t.stream))?, Status::Done);
            let grown = grown.to_vec()?;
            assert_eq!((grown[0], grown[len * 100 - 1]), (1, folded(0, [2, 1, 2, 1])));
            // The flag, the count, the word that carries the status, and a gate for each condition of both graphs.
            let gates = if t.has_cuda(sys::Version::new(13, 0)) { 3 + 5 } else { 0 };
            t.await_device_bytes(len * 400 + 16 + 4 * gates);
        }
        Ok(())
    });
}

#[test]
fn a_program_is_patched_updated_and_rebuilt_like_any_replay() {
    run(|t| {
        let mut program = Growing::new(t, Budget::default())?;
        assert_eq!(status(program.replay.resume(FULL, &t.stream))?, Status::Yielded(FULL));
        let (flag, pinned) = (program.flag, PinnedBuffer::<u32>::zeroed(&t.context, 2)?);
        assert!(matches!(
            program.replay.rebind().swap(flag, &t.word(0)?).apply()?,
            Applied::Patched(2)
        ));
        program.replay.allow_rebuilds(false);
        refused(program.bind(pinned.clone()), ErrorKind::UpdateRefused, &["rebuild"]);
        program.replay.allow_rebuilds(true);
        assert!(matches!(program.bind(pinned.clone())?, Applied::Rebuilt(_)));
        assert_eq!(status(program.replay.launch_with_outputs(&t.stream))?, Status::Done);
        // SAFETY: the kernel folds any value.
        unsafe { program.replay.rebind().set(program.value, 3) }.apply()?;
        assert_eq!(status(program.replay.resume(FULL, &t.stream))?, Status::Done);
        assert_eq!(*pinned.read()?, [0, folded(0, [2, 1, 2, 1, 3, 1])]);

        assert!(matches!(
            program.replay.rebind().swap(flag, &t.word(1)?).apply()?,
            Applied::Patched(2)
        ));
        assert_eq!(status(program.replay.launch_with_outputs(&t.stream))?, Status::Yielded(FULL));
        assert_eq!(status(program.replay.resume(FULL, &t.stream))?, Status::Yielded(FULL));
        Ok(())
    });
}

#[test]
fn the_graph_of_a_resume_holds_nothing_that_the_replay_has_let_go() {
    run(|t| {
        let (mut plan, (probe, owner)) = (Replay::builder(&t.context), Probe::new());
        let (is_kept, kept) = (
            plan.parameter("is kept", 1u32),
            std::sync::Arc::new(std::sync::Mutex::new(Some(owner))),
        );
        let (fold, shared) = (t.kernels.fold(&t.word(0)?, 1), kept.clone());
        let mut replay = plan.program(|p| {
            p.resume_point(FULL)?;
            p.capture("block", move |capture, v| {
                let owner = shared
                    .lock()
                    .unwrap()
                    .clone()
                    .filter(|_| v.get(is_kept).is_ok_and(|&k| k == 1));
                Ok(capture.stream().submit(owner.into_iter().fold(fold.clone(), Launch::keep))?)
            })
        })?;
        assert_eq!(status(replay.resume(FULL, &t.stream))?, Status::Done);
        kept.lock().unwrap().take();
        probe.assert_held();
        // SAFETY: the kernel does not depend on it.
        unsafe { replay.rebind().set(is_kept, 0) }.apply()?;
        probe.assert_cleaned_up();
        Ok(())
    });
}

#[test]
fn launches_and_resumes_follow_each_other_on_any_streams() {
    run(|t| {
        let (state, zero) = (t.word(0)?, t.word(0)?);
        let mut replay = Replay::builder(&t.context).program(|p| {
            p.run(t.kernels.fold(&state, 1))?;
            p.checkpoint(Label(2), &zero, |p| p.run(t.kernels.fold(&state, 2)))?;
            p.resume_point(Label(3))?;
            p.run(t.kernels.fold(&state, 3))
        })?;
        let streams: Vec<_> =
            (0..4).map(|_| Stream::non_blocking(&t.context)).collect::<Result<_>>()?;
        let (gate, mut completions) = (t.gate()?, vec![replay.launch_with_outputs(&t.stream)?]);
        for (stream, from) in streams.iter().zip([Some(3), Some(2), None, Some(3)]) {
            completions.push(match from {
                Some(label) => replay.resume(Label(label), stream)?,
                None => replay.launch_with_outputs(stream)?,
            });
        }
        for completion in &completions {
            assert!(!completion.is_done()?);
        }
        gate.open();
        for completion in completions {
            assert_eq!(status(Ok(completion))?, Status::Done);
        }
        assert_eq!(state.to_vec()?, [folded(0, [1, 2, 3, 3, 2, 3, 1, 2, 3, 3])]);
        Ok(())
    });
}

#[test]
fn instances_of_a_program_yield_and_resume_apart() {
    run(|t| {
        let Growing { replay: mut first, x, flag, count, .. } = Growing::new(t, Budget::default())?;
        let (mut second, beside, own) =
            (first.instance()?, Stream::non_blocking(&t.context)?, t.word(0)?);
        second
            .rebind()
            .swap(x, &own.clone().into())
            .swap(flag, &t.word(0)?)
            .swap(count, &t.word(0)?)
            .apply()?;
        let gate = t.gate()?;
        let yielded = first.launch_with_outputs(&t.stream);
        assert_eq!(status(second.resume(FULL, &beside))?, Status::Done);
        gate.open();
        assert_eq!(status(yielded)?, Status::Yielded(FULL));
        assert_eq!(own.to_vec()?, [folded(0, [2, 1])]);
        Ok(())
    });
}

#[test]
fn outputs_from_before_a_yield_come_with_the_resume_whether_or_not_they_are_still_held() {
    run(|t| {
        let (mut plan, flag, beside) =
            (Replay::builder(&t.context), t.word(1)?, Stream::non_blocking(&t.context)?);
        let (out, state) = (plan.output::<u32>("out", 2), t.word(0)?);
        let (kernels, from) = (t.kernels.clone(), state.clone());
        let mut replay = plan.program(|p| {
            p.run(t.kernels.fold(&state, 1))?;
            p.add(move |v| Transfer::new(&from, &v.output(out)?.slice(..1)?))?;
            p.checkpoint(FULL, &flag, |_| Ok(()))?;
            p.resume_point(Label(0))?;
            p.add(move |v| Ok(kernels.fold(&v.output(out)?.slice(1..)?, 2)))
        })?;
        drop(replay.launch_with_outputs(&t.stream)?);
        assert_eq!(*replay.resume(Label(0), &beside)?.wait()?.read(out)?, [1, 2]);

        let gate = t.gate()?;
        let (yielded, resumed) =
            (replay.launch_with_outputs(&t.stream)?, replay.resume(Label(0), &beside)?);
        gate.open();
        let (yielded, resumed) = (yielded.wait()?, resumed.wait()?);
        assert_eq!((yielded.status()?, &*yielded.read(out)?), (Status::Yielded(FULL), &[4, 2][..]));
        assert_eq!((resumed.status()?, &*resumed.read(out)?), (Status::Done, &[4, 8][..]));
        Ok(())
    });
}

/// Each resume has the outputs of the one before held, and so moves to other slots. `patches` counts node updates, where
/// the driver can.
fn resume_and_then_launch(t: &Rig, patches: impl Fn() -> Option<usize>) -> cuda_suite::Outcome {
    let (mut plan, flag, [a, b]) =
        (Replay::builder(&t.context), t.word(0)?, [t.word(1)?, t.word(2)?]);
    let (x, out) = (plan.parameter("x", a.clone()), plan.output::<u32>("out", 1));
    let (state, kernels) = (t.word(0)?, t.kernels.clone());
    let mut replay = plan.program(|p| {
        let to = state.clone();
        p.add(move |v| Transfer::new(v.get(x)?, &to))?;
        p.checkpoint(FULL, &flag, |p| p.run(kernels.fold(&state, 3)))?;
        p.add(move |v| Transfer::new(&state, v.output(out)?))
    })?;
    let mut held = vec![replay.launch_with_outputs(&t.stream)?.wait()?];
    held.push(replay.resume(FULL, &t.stream)?.wait()?);

    // Only the graph that is launched gets the slots of the output and of the status.
    let before = patches();
    held.push(replay.resume(FULL, &t.stream)?.wait()?);
    assert_eq!(patches(), before.map(|count| count + 2));
    assert!(matches!(replay.rebind().swap(x, &a).apply()?, Applied::Unchanged));
    held.push(replay.resume(FULL, &t.stream)?.wait()?);
    assert!(matches!(replay.rebind().swap(x, &b).apply()?, Applied::Patched(1)));

    // The launch takes the slots of this resume as they are.
    drop(replay.resume(FULL, &t.stream)?.wait()?);
    held.push(replay.launch_with_outputs(&t.stream)?.wait()?);
    for (outputs, (first, folds)) in held.iter().zip([(1, 1), (1, 2), (1, 3), (1, 4), (2, 1)]) {
        assert_eq!(outputs.status()?, Status::Done);
        assert_eq!(*outputs.read(out)?, [folded(first, vec![3; folds])]);
    }
    Ok(())
}

#[test]
fn a_resume_patches_only_its_own_graph_and_the_next_launch_still_gets_the_new_slots() {
    run(|t| resume_and_then_launch(t, || None));
    on_sim(Default::default(), |t, sim| {
        let calls = ["cuGraphExecNodeSetParams", "cuGraphExecKernelNodeSetParams"];
        resume_and_then_launch(t, || Some(calls.iter().map(|call| sim.calls(call)).sum()))
    });
}

#[test]
fn a_resume_runs_no_steps_closure_so_a_block_keeps_its_workspace() {
    run(|t| {
        let (log, count, flag) = (t.log()?, t.word(3)?, t.word(0)?);
        let (kernels, to) = (t.kernels.clone(), log.clone());
        let mut replay = Replay::builder(&t.context).program(|p| {
            p.do_while(&count, |p| {
                p.checkpoint(FULL, &flag, |p| {
                    p.capture("library", move |capture, _| {
                        let workspace = DeviceBuffer::zeroed(to.context(), 1)?;
                        capture.stream().submit(kernels.fold(&workspace, 1))?;
                        Ok(capture.stream().submit(kernels.append(&to, &workspace))?)
                    })
                })?;
                p.run(t.kernels.count_down(&count))?;
                p.run(t.kernels.mark((&t.word(0)?, 0), (&t.word(0)?, 1), &flag))
            })
        })?;
        assert_eq!(status(replay.launch_with_outputs(&t.stream))?, Status::Yielded(FULL));
        t.stream.submit(Fill::new(&flag, 0)?)?;
        assert_eq!(status(replay.resume(FULL, &t.stream))?, Status::Done);
        assert_eq!(t.entries(&log)?, [1, 4, 13]);
        Ok(())
    });
}

#[test]
fn conditions_and_flags_follow_the_parameter_that_they_are_derived_from() {
    run(|t| {
        let (mut plan, state, kernels) =
            (Replay::builder(&t.context), t.word(0)?, t.kernels.clone());
        let words = plan.parameter("words", DeviceBuffer::from_slice(&t.context, &[9u32, 1])?);
        let word = move |index| Word::derived(move |v| v.get(words)?.slice(index..=index));
        let mut replay = plan.program(|p| {
            p.checkpoint(FULL, word(1), |p| {
                p.while_loop(word(0), |p| {
                    p.run(t.kernels.fold(&state, 1))?;
                    p.add(move |v| Ok(kernels.count_down(v.get(words)?)))
                })
            })
        })?;
        assert_eq!(status(replay.resume(FULL, &t.stream))?, Status::Yielded(FULL));
        replay.rebind().swap(words, &DeviceBuffer::from_slice(&t.context, &[2, 0])?).apply()?;
        assert_eq!(status(replay.resume(FULL, &t.stream))?, Status::Done);
        assert_eq!(state.to_vec()?, [folded(0, [1; 2])]);
        Ok(())
    });
}

#[test]
fn a_resume_on_a_capturing_stream_or_one_of_another_context_is_refused() {
    run(|t| {
        let mut replay = Growing::new(t, Budget::default())?.replay;
        replay.prepare_resume(FULL)?;
        refused(replay.resume(FULL, &Rig::foreign()?.stream), ErrorKind::WrongContext, &["stream"]);
        let captured =
            Graph::capture(&t.context, |c| Ok(replay.resume(FULL, c.stream()).map(drop)?));
        refused(captured, ErrorKind::Capturing, &["label 7"]);
        assert_eq!(status(replay.resume(FULL, &t.stream))?, Status::Yielded(FULL));
        Ok(())
    });
}
