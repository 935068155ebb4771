//! Branches and passes that stand behind gates, in the place of conditional nodes. The random programs of
//! `program_model` and `edge_model` have them too.

use cuda_graph::{
    flow::{Label, Sequence, Status},
    sys::{CUresult, Version},
    *,
};
use cuda_suite::{
    Outcome, PTX, Rig, assert_says, folded, on_sim, refused, run, run_as_12_4, run_as_sm_75,
};

const FULL: Label = Label(1);

/// The results are the same on a driver that has no gates.
#[track_caller]
fn says(t: &Rig, replay: &Replay, lines: &[&str]) {
    let has_gates = t.has_cuda(Version::new(13, 0));
    assert_says(replay, if has_gates { lines } else { &["gate: none"] });
}

fn folds(t: &Rig, p: &mut Sequence, state: &DeviceBuffer<u32>, count: u32) -> Result<()> {
    (0..count).try_for_each(|value| p.run(t.kernels.fold(state, value)))
}

#[test]
fn a_loop_makes_exactly_its_passes_however_many_its_body_has() {
    run(|t| {
        for (kernels, passes) in [(1, 4), (3, 3), (6, 2), (7, 1)] {
            let (state, [first, second]) = (t.word(0)?, [t.word(0)?, t.word(0)?]);
            let pass = |p: &mut Sequence, count| {
                folds(t, p, &state, kernels).and(p.run(t.kernels.count_down(count)))
            };
            let mut replay = Replay::builder(&t.context).program(|p| {
                p.while_loop(&first, |p| pass(p, &first))?;
                p.do_while(&second, |p| pass(p, &second))
            })?;
            let is_unrolled = passes > 1 && t.has_cuda(Version::new(13, 0));
            let found = replay.to_text().matches(&format!("{passes} passes to a body")).count();
            assert_eq!(found, if is_unrolled { 2 } else { 0 });
            for count in 0..11 {
                for (word, value) in [(&state, 1), (&first, count), (&second, 11 - count)] {
                    t.stream.submit(Fill::new(word, value)?)?;
                }
                replay.launch(&t.stream)?;
                let all = [&state, &first, &second].map(|it| it.to_vec().unwrap()[0]);
                assert_eq!(all, [folded(1, (0..11).flat_map(|_| 0..kernels)), 0, 0], "{count}");
            }
        }
        Ok(())
    });
}

#[test]
fn a_yield_in_any_pass_of_a_body_stops_there_and_is_resumed_there() {
    const PASSES: u32 = 10;
    run(|t| {
        let [state, count, left, flag] = [0; 4].map(|value| t.word(value).unwrap());
        let mut replay = Replay::builder(&t.context).program(|p| {
            p.do_while(&count, |p| {
                p.run(t.kernels.count_down(&left))?;
                p.if_else(&left, |_| Ok(()), |p| p.run(Fill::new(&flag, 1)?))?;
                p.checkpoint(FULL, &flag, |p| {
                    p.run(t.kernels.fold(&state, 1)).and(p.run(t.kernels.count_down(&count)))
                })
            })?;
            p.run(t.kernels.fold(&state, 2))
        })?;
        says(t, &replay, &["gate: 3 gates in the place of conditional nodes, and 1 loop with"]);
        for last in 1..=PASSES {
            for (word, value) in [(&state, 0), (&count, PASSES), (&left, last)] {
                t.stream.submit(Fill::new(word, value)?)?;
            }
            let status = replay.launch_with_outputs(&t.stream)?.wait()?.status()?;
            let done = folded(0, (1..last).map(|_| 1));
            assert_eq!(
                (status, state.to_vec()?, left.to_vec()?),
                (Status::Yielded(FULL), vec![done], vec![0])
            );
            t.stream.submit(Fill::new(&flag, 0)?).and(t.stream.submit(Fill::new(&left, 99)?))?;
            assert_eq!(replay.resume(FULL, &t.stream)?.wait()?.status()?, Status::Done);
            assert_eq!(state.to_vec()?, [folded(0, (0..PASSES).map(|_| 1).chain([2]))]);
        }
        Ok(())
    });
}

#[test]
fn nothing_behind_a_closed_gate_runs_or_yields() {
    type Body = fn(&mut Sequence, [&DeviceBuffer<u32>; 3]) -> Result<()>;
    // Each but the last changes the first word from 5 to 9. The others hold 0 and 9.
    let bodies: [Body; 6] = [
        |p, [x, ..]| p.run(Fill::new(x, 9)?),
        |p, [x, _, nine]| p.run(Operation::empty()).and(p.run(Transfer::new(nine, x)?)),
        |p, [x, zero, _]| p.if_else(zero, |_| Ok(()), |p| p.run(Fill::new(x, 9)?)),
        |p, [x, zero, _]| p.switch(zero, |all| all.branch(|p| p.run(Fill::new(x, 9)?))),
        |p, [x, _, nine]| p.parallel(|all| all.branch(|p| p.run(Transfer::new(nine, x)?))),
        |p, [x, ..]| p.checkpoint(FULL, x, |_| Ok(())),
    ];
    run(|t| {
        for (index, body) in bodies.into_iter().enumerate() {
            let [x, zero, nine, word] = [5, 0, 9, 0].map(|value| t.word(value).unwrap());
            let mut replay = Replay::builder(&t.context)
                .program(|p| p.if_then(&word, |p| body(p, [&x, &zero, &nine])))?;
            let text = replay.to_text();
            let outermost = text.lines().find(|line| line.contains(": if ")).unwrap();
            assert_eq!(outermost.contains("a gate"), t.has_cuda(Version::new(13, 0)), "{text}");
            let taken = if index == 5 { (Status::Yielded(FULL), 5) } else { (Status::Done, 9) };
            for (value, expected) in [(0, (Status::Done, 5)), (2, taken)] {
                t.stream.submit(Fill::new(&word, value)?)?;
                let status = replay.launch_with_outputs(&t.stream)?.wait()?.status()?;
                assert_eq!((status, x.to_vec()?[0]), expected, "{text}");
            }
        }
        Ok(())
    });
}

#[test]
fn a_step_that_clears_its_branchs_condition_does_not_close_the_gate() {
    run(|t| {
        let (state, word) = (t.word(1)?, t.word(1)?);
        let mut replay = Replay::builder(&t.context).program(|p| {
            let then = |p: &mut Sequence| {
                p.run(Fill::new(&word, 0)?).and(p.run(t.kernels.fold(&state, 1).reads(&word)))
            };
            p.if_else(&word, then, |p| p.run(t.kernels.fold(&state, 2)))
        })?;
        says(t, &replay, &["gate: 2 gates"]);
        (0..2).try_for_each(|_| replay.launch(&t.stream))?;
        assert_eq!(state.to_vec()?, [folded(1, [1, 2])]);
        Ok(())
    });
}

#[test]
fn work_that_cannot_stand_behind_a_gate_keeps_its_node_and_the_replay_says_why() {
    run(|t| {
        let [state, one, zero] = [0, 1, 0].map(|value| t.word(value).unwrap());
        let (pinned, many) =
            (PinnedBuffer::zeroed(&t.context, 1)?, DeviceBuffer::zeroed(&t.context, 1 << 20)?);
        let plain =
            Module::from_ptx_unchanged(&t.context, PTX)?.kernel::<(DevicePtr<u32>, u32)>("fold")?;
        let scale = t.kernels.module.kernel::<(DevicePtr<f32>, f32, u32)>("scale")?;
        // SAFETY: each touches the elements that it is given, each of them once.
        let steps: [Operation; 4] = unsafe {
            [
                plain.launch(Grid::new(1, 1), (&state, 7)).label("plain").into(),
                t.kernels.fold(&state, 8).cooperative().into(),
                Transfer::new(&state, &pinned)?.into(),
                scale.launch(Grid::covering(1 << 20, 256), (&many, 2.0, 1 << 20)).into(),
            ]
        };
        let mut replay = Replay::builder(&t.context).program(|p| {
            steps.iter().try_for_each(|step| p.if_then(&one, |p| p.run(step.clone())))?;
            p.if_then(&zero, |p| p.do_while(&zero, |p| folds(t, p, &state, 8)))?;
            p.do_while(&zero, |p| p.switch(&zero, |all| all.branch(|p| folds(t, p, &state, 1))))
        })?;
        let lines = [
            "gate: 0 gates in the place of conditional nodes, and 0 loops",
            "  if c0: s0 \"plain\" keeps the node, since its kernel has no twin\n",
            "  if c1: s1 keeps the node, since it is cooperative\n",
            "  if c2: s2 keeps the node, since it does not run as a kernel\n",
            "  if c3, while c4: its body has too many kernels, or too large ones\n",
            "  if c5: it holds a `do_while` that no helper starts\n",
            "  while c6: its body holds a conditional node\n",
            ": a switch keeps its node\n",
        ];
        says(t, &replay, &lines);
        replay.launch(&t.stream)?;
        assert_eq!(state.to_vec()?, [folded(0, [7, 8, 0])]);
        Ok(())
    });
}

#[test]
fn an_older_gpu_or_driver_and_a_capture_have_conditional_nodes() {
    let taken = |t: &Rig, state: &DeviceBuffer<u32>| {
        Replay::builder(&t.context).program(|p| p.if_then(state, |p| folds(t, p, state, 2)))
    };
    let has_node = |t: &Rig| -> Outcome {
        let state = t.word(1)?;
        let mut replay = taken(t, &state)?;
        assert_says(&replay, &["gate: none, without compute capability 9.0 and CUDA 13.0"]);
        replay.launch(&t.stream)?;
        assert_eq!(state.to_vec()?, [folded(1, 0..2)]);
        Ok(())
    };
    run_as_sm_75(has_node);
    run_as_12_4(has_node);
    run(|t| {
        let state = t.word(1)?;
        let replay = taken(t, &state)?;
        let (graph, ()) = Graph::capture(&t.context, |it| Ok(replay.capture_into(it.stream())?))?;
        assert!(graph.to_dot()?.contains("if/then") && !graph.to_dot()?.contains("gate c"));
        assert_eq!(t.after(&graph.instantiate()?, &state)?, [folded(1, 0..2)]);
        Ok(())
    });
}

/// A loop of six passes, which folds a value into a word with the kernel and the shared memory that are chosen.
struct Rebound {
    replay: Replay,
    state: DeviceBuffer<u32>,
    choice: Parameter<[u32; 4]>,
}

#[derive(Clone, Copy, Default)]
struct Choice {
    value: u32,
    has_no_twin: bool,
    shared_bytes: u32,
    is_skipped: bool,
}

impl Rebound {
    fn new(t: &Rig) -> Result<Self> {
        let (mut plan, state, count) = (Replay::builder(&t.context), t.word(0)?, t.word(0)?);
        let plain = Module::from_ptx_unchanged(&t.context, PTX)?.kernel("fold")?;
        let (kernels, word) = ([t.kernels.fold.clone(), plain], state.clone());
        let choice = plan.parameter("choice", [0; 4]);
        let replay = plan.program(|p| {
            p.run(Fill::new(&state, 1)?).and(p.run(Fill::new(&count, 6)?))?;
            p.while_loop(&count, |p| {
                p.add(move |v| {
                    let [value, has_no_twin, shared_bytes, is_skipped] = *v.get(choice)?;
                    v.skip_if(is_skipped != 0);
                    let grid = Grid::new(1, 1).with_shared_bytes(shared_bytes);
                    // SAFETY: one thread touches the one element.
                    Ok(unsafe { kernels[has_no_twin as usize].launch(grid, (&word, value)) })
                })?;
                p.run(t.kernels.count_down(&count))
            })
        })?;
        Ok(Self { replay, state, choice })
    }

    fn choose(&mut self, choice: Choice) -> Result<Applied> {
        let Choice { value, has_no_twin, shared_bytes, is_skipped } = choice;
        let choice = [value, has_no_twin.into(), shared_bytes, is_skipped.into()];
        // SAFETY: every choice is sound.
        unsafe { self.replay.rebind().set(self.choice, choice) }.apply()
    }

    fn result(&mut self, t: &Rig) -> Result<u32> {
        self.replay.launch(&t.stream)?;
        Ok(self.state.to_vec()?[0])
    }
}

#[test]
fn a_rebind_patches_each_pass_and_one_to_a_kernel_without_a_twin_is_a_rebuild() {
    run(|t| {
        let (mut it, usual) = (Rebound::new(t)?, Choice::default());
        it.replay.allow_rebuilds(false);
        for (choice, expected) in [
            (Choice { value: 2, ..usual }, folded(1, [2; 6])),
            (Choice { is_skipped: true, ..usual }, 1),
            (Choice { value: 3, shared_bytes: 60 << 10, ..usual }, folded(1, [3; 6])),
        ] {
            assert!(matches!(it.choose(choice)?, Applied::Patched(1)));
            assert_eq!(it.result(t)?, expected);
        }
        let other = Choice { value: 4, has_no_twin: true, ..usual };
        if t.has_cuda(Version::new(13, 0)) {
            refused(
                it.choose(other),
                ErrorKind::UpdateRefused,
                &["behind a gate", "no twin", "forbidden"],
            );
            assert_eq!(it.result(t)?, folded(1, [3; 6]));
        }
        it.replay.allow_rebuilds(true);
        it.choose(other)?;
        says(t, &it.replay, &["while c0: s2 keeps the node, since its kernel has no twin"]);
        assert_eq!(it.result(t)?, folded(1, [4; 6]));
        Ok(())
    });
}

#[test]
fn kernels_with_and_without_a_twin_that_take_turns_cost_one_rebuild() {
    run(|t| {
        let (mut plan, state, words) =
            (Replay::builder(&t.context), t.word(0)?, [t.word(0)?, t.word(1)?]);
        let plain = Module::from_ptx_unchanged(&t.context, PTX)?.kernel("fold")?;
        let (turn, kernels) = (plan.parameter("turn", 0usize), [t.kernels.fold.clone(), plain]);
        let mut replay = plan.program(|p| {
            words.iter().enumerate().try_for_each(|(index, word)| {
                let (kernels, state) = (kernels.clone(), state.clone());
                p.if_then(word, |p| {
                    p.add(move |v| {
                        let kernel = &kernels[(v.get(turn)? + index) % 2];
                        // SAFETY: one thread touches the one element.
                        Ok(unsafe { kernel.launch(Grid::new(1, 1), (&state, 1)) })
                    })
                })
            })
        })?;
        for value in 1..6 {
            // SAFETY: both kernels are `fold`.
            unsafe { replay.rebind().set(turn, value) }.apply()?;
            replay.allow_rebuilds(false);
            replay.launch(&t.stream)?;
        }
        assert_eq!(state.to_vec()?, [folded(0, [1; 5])]);
        Ok(())
    });
}

#[test]
fn a_grid_that_grows_large_leaves_its_gate_unless_rebuilds_are_forbidden() {
    const LARGE: u32 = 1 << 14;
    run(|t| {
        let scale = t.kernels.module.kernel::<(DevicePtr<f32>, f32, u32)>("scale")?;
        let (mut plan, x) = (
            Replay::builder(&t.context),
            DeviceBuffer::from_slice(&t.context, &[1.0; LARGE as usize])?,
        );
        let (blocks, all) = (plan.parameter("blocks", 0u32), x.clone());
        let mut replay = plan.program(|p| {
            p.if_then(&t.word(1)?, |p| {
                p.add(move |v| {
                    // SAFETY: each block has an element of its own.
                    Ok(unsafe { scale.launch(Grid::new(*v.get(blocks)?, 1), (&all, 2.0, LARGE)) })
                })
            })
        })?;
        for (count, may_rebuild, gates) in
            [(1000, true, 1), (LARGE, false, 1), (LARGE - 1, true, 0), (1, true, 0)]
        {
            replay.allow_rebuilds(may_rebuild);
            // SAFETY: as above.
            unsafe { replay.rebind().set(blocks, count) }.apply()?;
            says(t, &replay, &[&format!("gate: {gates} gate")]);
            replay.launch(&t.stream)?;
        }
        let x = x.to_vec()?;
        assert_eq!([0, 1, 1000, LARGE as usize - 1].map(|at| x[at]), [16.0, 8.0, 4.0, 2.0]);
        Ok(())
    });
}

#[test]
fn a_rebind_that_fails_after_some_passes_leaves_them_all_as_they_were() {
    on_sim(Default::default(), |t, sim| {
        let mut refusals = 0;
        for call in 0.. {
            let mut it = Rebound::new(t)?;
            sim.fail_after(call, CUresult::CUDA_ERROR_UNKNOWN);
            let outcome = it.choose(Choice { value: 2, ..Choice::default() });
            if sim.cancel_failures() > 0 {
                break;
            }
            assert_eq!(it.result(t)?, folded(1, [if outcome.is_ok() { 2 } else { 0 }; 6]));
            refusals += usize::from(outcome.is_err());
        }
        assert!(refusals >= 5, "only {refusals} rebinds have failed");
        Ok(())
    });
}

#[test]
fn a_module_with_no_room_for_a_gate_among_some_parameters_still_gets_its_waits() {
    run(|t| {
        // Parameters can take four bytes more.
        let full = format!("{PTX}.visible .entry full(.param .align 8 .b8 all[32760]) {{ ret; }}");
        let fold = Module::from_ptx(&t.context, &full)?.kernel::<(DevicePtr<u32>, u32)>("fold")?;
        let state = t.word(1)?;
        // SAFETY: one thread touches the one element.
        let fold = |value| unsafe { fold.launch(Grid::new(1, 1), (&state, value)) };
        let mut replay = Replay::builder(&t.context)
            .program(|p| p.run(fold(1)).and(p.if_then(&state, |p| p.run(fold(2)))))?;
        says(t, &replay, &["no twin", "overlap: 1 of 2 edges"]);
        replay.launch(&t.stream)?;
        assert_eq!(state.to_vec()?, [folded(1, [1, 2])]);
        Ok(())
    });
}
