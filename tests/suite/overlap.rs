//! Kernels that start beside the ones before them: which do, and that they still see those kernels' results.

use std::sync::Arc;

use cuda_graph::{flow::Sequence, sys::Version, *};
use cuda_suite::{
    Hopper, Outcome, PTX, Rig, assert_says, folded, refused, run, run_as_sm_75, run_without_races,
};

type Fold = Kernel<(DevicePtr<u32>, u32)>;

fn fold_on(kernel: &Fold, state: &DeviceBuffer<u32>, value: u32) -> Launch {
    // SAFETY: one thread touches the one element.
    unsafe { kernel.launch(Grid::new(1, 1), (state, value)) }
}

fn unchanged_fold(t: &Rig) -> Result<Fold> {
    Module::from_ptx_unchanged(&t.context, PTX)?.kernel("fold")
}

fn early_edges(replay: &Replay) -> usize {
    replay.to_dot().unwrap().matches("style=dashed").count()
}

fn chain_has(t: &Rig, optimizes: bool, edges: usize, line: &str) -> Outcome {
    let (mut plan, state) = (Replay::builder(&t.context).optimize(optimizes), t.word(0)?);
    let mut before = None;
    for launch in [1, 2].map(|value| t.kernels.fold(&state, value)) {
        before = Some(plan.add(move |_| Ok(launch.clone()), before.as_slice()));
    }
    let mut replay =
        plan.program(|p| (3..5).try_for_each(|it| p.run(t.kernels.fold(&state, it))))?;
    assert_eq!(early_edges(&replay), edges);
    assert_says(&replay, &[line]);
    replay.launch(&t.stream)?;
    assert_eq!(state.to_vec()?, [folded(0, 1..5)]);
    Ok(())
}

#[test]
fn given_and_inferred_edges_are_programmatic_unless_that_is_turned_off_or_the_gpu_is_older() {
    run(|t| chain_has(t, true, 3, "overlap: 3 of 3 edges programmatic"));
    run(|t| chain_has(t, false, 0, "turned off by `optimize(false)`"));
    run_as_sm_75(|t| chain_has(t, true, 0, "on a GPU before compute capability 9.0"));
}

#[test]
fn a_loops_edges_are_programmatic_from_cuda_13_on() {
    run(|t| {
        let (state, count) = (t.word(0)?, t.word(3)?);
        let pass = |p: &mut Sequence| {
            (1..3).try_for_each(|value| p.run(t.kernels.fold(&state, value)))?;
            p.run(t.kernels.count_down(&count).reads(&state))
        };
        let mut replay = Replay::builder(&t.context).program(|p| p.do_while(&count, pass))?;
        if t.has_cuda(Version::new(13, 0)) {
            // One pass comes before the loop's node, and four are in its body.
            assert_eq!(early_edges(&replay), 3 + (4 * 4 - 1));
        } else {
            assert_says(&replay, &["0 of 3 edges", "s1, s2: it is in a loop"]);
        }
        replay.launch(&t.stream)?;
        assert_eq!(state.to_vec()?, [folded(0, [1, 2, 1, 2, 1, 2])]);
        Ok(())
    });
}

#[test]
fn a_step_that_cannot_start_early_is_left_alone_and_the_replay_says_why() {
    run(|t| {
        let (state, many) = (t.word(0)?, DeviceBuffer::<f32>::zeroed(&t.context, 1 << 20)?);
        let scale = t.kernels.module.kernel::<(DevicePtr<f32>, f32, u32)>("scale")?;
        // SAFETY: it touches each element once.
        let large = || unsafe { scale.launch(Grid::covering(1 << 20, 256), (&many, 2.0, 1 << 20)) };
        let fold = |value| t.kernels.fold(&state, value);
        let steps: [Operation; 11] = [
            fold(0).into(),
            fold_on(&unchanged_fold(t)?, &state, 1).label("as it is").into(),
            fold(2).into(),
            Hopper::load_cubin(&t.context)?.fold_early(&state, 3)?.into(),
            fold(4).cooperative().into(),
            Operation::empty(),
            fold(5).into(),
            large().reads(&state).into(),
            large().into(),
            Hopper::load(&t.context)?.fold_early(&state, 6)?.reads(&many).into(),
            fold(7).keep(Arc::new(())).into(),
        ];
        let mut replay = t.program_of(steps)?;
        let lines = [
            "lower: 11 steps",
            "  s5: a barrier, because it is an empty node\n",
            "  s10: a barrier, because it keeps something",
            "overlap: 4 of 10 edges",
            "  s1 \"as it is\": its kernel was loaded unchanged\n",
            "  s3: its kernel is machine code",
            "  s4: it or the kernel before it is cooperative\n",
            "  s5: it does not run as a kernel\n",
            "  s6: it follows a node that does not run as a kernel\n",
            "  s7: its grid would fill the device",
        ];
        assert_says(&replay, &lines);
        replay.launch(&t.stream)?;
        assert_eq!(state.to_vec()?, [folded(0, 0..8)]);
        Ok(())
    });
}

#[test]
fn a_replay_names_the_arguments_that_need_not_count_as_written() {
    run(|t| {
        let append = t.kernels.module.kernel::<(DevicePtr<u32>, DevicePtr<u32>)>("append")?;
        let (log, value) = (t.log()?, t.word(1)?);
        // SAFETY: it is never launched.
        let loose = Operation::from(unsafe { append.launch(Grid::new(1, 1), (&log, &value)) });
        let steps = [t.kernels.append(&log, &value).into()].into_iter().chain(vec![loose; 10]);
        let text = t.program_of(steps)?.explain()?;
        let line = "  s1, s2, s3, s4, s5, s6, s7, s8, and 2 more: kernel `append` never writes through parameter 1,";
        assert!(text.contains(line) && !text.contains("parameter 0"), "{text}");
        Ok(())
    });
}

#[test]
fn a_programmatic_edge_into_a_kernel_that_is_not_known_to_wait_is_refused_by_every_way() {
    run(|t| {
        let (state, phrases) = (t.word(0)?, ["known to wait", "loaded unchanged", "assume_waits"]);
        let plain = fold_on(&unchanged_fold(t)?, &state, 9);
        let (mut graph, first) = t.graph_of(t.kernels.fold(&state, 1))?;
        let (second, last) = (graph.add(t.kernels.fold(&state, 2), &[])?, graph.add(&plain, &[])?);
        graph.add_edge(&first, &second, EdgeKind::Programmatic)?;
        for kind in [EdgeKind::Programmatic, EdgeKind::Started] {
            refused(graph.add_edge(&second, &last, kind), ErrorKind::InvalidArgument, &phrases);
        }
        graph.add_edge(&second, &last, EdgeKind::Completion)?;

        let (mut exec, kernel) = (graph.instantiate()?, unchanged_fold(t)?);
        // SAFETY: both kernels are `fold`.
        let change = || unsafe { Change::new().kernel(&kernel) };
        let outcomes = [
            graph.update_node(&second, &plain),
            graph.change_node(&second, change()),
            exec.update_node(&second, &plain),
            exec.change_node(&second, change()),
        ];
        outcomes.into_iter().for_each(|it| drop(refused(it, ErrorKind::UpdateRefused, &phrases)));
        assert_eq!(t.after(&exec, &state)?, [folded(0, [1, 2, 9])]);
        Ok(())
    });
}

#[test]
fn machine_code_starts_early_once_its_wait_is_vouched_for() {
    run(|t| {
        let (state, kernel) = (t.word(0)?, Hopper::load_cubin(&t.context)?.fold_early_kernel()?);
        let (mut graph, first) = t.graph_of(t.kernels.fold(&state, 1))?;
        let second = graph.add(fold_on(&kernel, &state, 2), &[])?;
        let edge = graph.add_edge(&first, &second, EdgeKind::Programmatic);
        refused(edge, ErrorKind::InvalidArgument, &["machine code"]);

        // SAFETY: it waits before its one load.
        let vouched = fold_on(&unsafe { kernel.assume_waits() }, &state, 2);
        graph.update_node(&second, &vouched)?;
        graph.add_edge(&first, &second, EdgeKind::Programmatic)?;
        let mut replay = t.program_of([t.kernels.fold(&state, 1).into(), vouched.into()])?;
        assert_eq!(early_edges(&replay), 1);
        replay.launch(&t.stream)?;
        assert_eq!(t.after(&graph.instantiate()?, &state)?, [folded(0, [1, 2, 1, 2])]);
        Ok(())
    });
}

#[test]
fn another_librarys_kernel_behind_its_own_programmatic_edge_can_be_changed_and_takes_no_further_one()
 {
    run(|t| {
        let (state, other) = (t.word(0)?, t.word(0)?);
        let fold = |state: &DeviceBuffer<u32>, value| t.kernels.fold(state, value);
        let (mut theirs, first) = t.graph_of(fold(&state, 1))?;
        let second = theirs.add(fold(&state, 2), &[])?;
        theirs.add_edge(&first, &second, EdgeKind::Programmatic)?;
        // SAFETY: the graph holds all that its nodes use, and is the owner.
        let mut graph = unsafe {
            Graph::from_raw(&t.context, theirs.as_raw()?, Custody::Borrowed(theirs), |uses| {
                uses.writes(&state);
            })
        }?;
        // SAFETY: it is a word for `fold`.
        let change = unsafe { Change::new().arg::<DevicePtr<u32>>(0, &other) };
        let (theirs, ours) = (graph.nodes().remove(1), graph.add(fold(&t.word(0)?, 3), &[])?);
        graph.change_node(&theirs, change)?;
        let further = graph.add_edge(&ours, &theirs, EdgeKind::Programmatic);
        refused(further, ErrorKind::InvalidArgument, &["another library's"]);
        let mut exec = graph.instantiate()?;
        exec.update(&graph)?;
        assert_eq!((t.after(&exec, &state)?, other.to_vec()?), (vec![1], vec![2]));
        Ok(())
    });
}

#[test]
fn a_rebind_to_a_kernel_that_does_not_wait_first_takes_the_programmatic_edge_away() {
    // A wait behind a branch is enough only for an edge that is made by hand.
    let (wait, load) =
        ("bra NEXT; NEXT: griddepcontrol.wait;", "ld.param.u64 \t%rd1, [fold_param_0];");
    let own = PTX.replace("sm_75", "sm_90").replace(load, &format!("{wait} {load}"));
    run(|t| {
        let own = Module::from_ptx(&t.context, &own)?;
        for (other, why) in
            [(unchanged_fold(t)?, "unchanged"), (own.kernel("fold")?, "a wait of its own")]
        {
            let (mut plan, state) = (Replay::builder(&t.context), t.word(0)?);
            let (kernels, word) = ([t.kernels.fold.clone(), other], state.clone());
            let choice = plan.parameter("choice", 0usize);
            let mut replay = plan.program(|p| {
                p.run(t.kernels.fold(&state, 1))?;
                p.add(move |v| Ok(fold_on(&kernels[*v.get(choice)?], &word, 2)))
            })?;
            // SAFETY: both kernels are `fold`.
            let choose = |replay: &mut Replay| unsafe { replay.rebind().set(choice, 1).apply() };
            replay.allow_rebuilds(false);
            refused(
                choose(&mut replay),
                ErrorKind::UpdateRefused,
                &["its new kernel", why, "forbidden"],
            );
            assert_eq!(early_edges(&replay), 1);
            replay.launch(&t.stream)?;

            replay.allow_rebuilds(true);
            assert!(matches!(choose(&mut replay)?, Applied::Rebuilt(_)));
            assert_says(&replay, &["0 of 1 edge "]);
            replay.launch(&t.stream)?;
            assert_eq!(state.to_vec()?, [folded(0, [1, 2, 1, 2])]);
        }
        Ok(())
    });
}

#[test]
fn short_copies_and_fills_break_no_chain_and_take_any_size_and_alignment_by_a_patch() {
    const LEN: usize = 200_000;
    run_without_races(|t| {
        let mut rng = fastrand::Rng::with_seed(1);
        let mut bytes = Vec::from_iter((0..3 * LEN).map(|_| rng.u8(..)));
        let (all, mut plan) =
            (DeviceBuffer::from_slice(&t.context, &bytes)?, Replay::builder(&t.context));
        // Where the fill, the source and the destination start, and their length.
        let shape = plan.parameter("shape", [0usize, 0, 2 * LEN, 4]);
        let part = move |all: &DeviceBuffer<u8>, v: &Values, which: usize| {
            let shape = v.get(shape)?;
            all.slice(shape[which]..shape[which] + shape[3])
        };
        let mut replay = plan.program(|p| {
            let (a, b) = (all.clone(), all.clone());
            p.add(move |v| Transfer::new(&part(&a, v, 1)?, &part(&a, v, 2)?))?;
            p.add(move |v| Fill::new(&part(&b, v, 0)?, 0xA5))?;
            p.run(t.kernels.fold(&t.word(0)?, 1).reads(&all))
        })?;
        assert_says(&replay, &["2 of 2 edges", "2 kernels in the place of copies and fills"]);
        replay.allow_rebuilds(false);
        for len in [0, 1, 15, 16, 17, 35, 4099, LEN - 16] {
            for [fill, from, to] in [[0, 0, 0], [16, 4, 8], [1, 3, 16], [4, 16, 2]] {
                // SAFETY: the test's own kernel does not depend on it.
                unsafe { replay.rebind().set(shape, [fill, from, 2 * LEN + to, len]).apply() }?;
                t.stream.submit(Transfer::new(&all.slice(LEN..2 * LEN)?, &all.slice(..LEN)?)?)?;
                replay.launch(&t.stream)?;
                bytes.copy_within(LEN..2 * LEN, 0);
                bytes.copy_within(from..from + len, 2 * LEN + to);
                bytes[fill..fill + len].fill(0xA5);
                assert!(all.to_vec()? == bytes, "{len} bytes at {fill}, {from} and {to}");
            }
        }
        assert_eq!(early_edges(&replay), 2);
        let long =
            t.program_of([Fill::new(&all, 0)?.into(), t.kernels.fold(&t.word(0)?, 1).into()])?;
        let alone = t.program_of([Fill::new(&t.word(0)?, 0)?.into()])?;
        [long, alone].iter().for_each(|it| assert_says(it, &["0 kernels in the place of"]));
        Ok(())
    });
}

#[test]
fn a_fill_that_runs_as_a_kernel_repeats_elements_of_each_size() {
    fn check<T: Pod + PartialEq + std::fmt::Debug + Send + Sync>(t: &Rig, value: T) -> Outcome {
        let buffer = DeviceBuffer::<T>::zeroed(&t.context, 40)?;
        let steps =
            [Fill::new(&buffer.slice(..37)?, value)?.into(), t.kernels.fold(&t.word(0)?, 1).into()];
        t.program_of(steps)?.launch(&t.stream)?;
        assert_eq!(buffer.to_vec()?, [vec![value; 37], vec![T::zeroed(); 3]].concat());
        Ok(())
    }
    run(|t| check(t, 0x8102u16).and(check(t, 0x8102_0304u32)).and(check(t, u64::MAX / 7)));
}

#[test]
fn ptx_with_a_byte_order_mark_and_other_line_ends_gets_its_waits() {
    run(|t| {
        let module =
            Module::from_ptx(&t.context, &format!("\u{feff}{}", PTX.replace('\n', "\r\n")))?;
        let (fold, state) = (module.kernel("fold")?, t.word(0)?);
        let mut replay = t.program_of([1, 2].map(|value| fold_on(&fold, &state, value).into()))?;
        assert_eq!(early_edges(&replay), 1);
        replay.launch(&t.stream)?;
        assert_eq!(state.to_vec()?, [folded(0, [1, 2])]);
        Ok(())
    });
}

#[test]
fn a_replays_copies_join_a_capture_as_copies() {
    run(|t| {
        let (state, other) = (t.word(0)?, t.word(0)?);
        let copy = Transfer::new(&state, &other)?;
        let [first, second] = [1, 2].map(|value| t.kernels.fold(&state, value).into());
        let replay = t.program_of([first, second, copy.clone().into()])?;
        let (mut graph, ()) =
            Graph::capture(&t.context, |it| Ok(replay.capture_into(it.stream())?))?;
        let kinds = Vec::from_iter(graph.edges().iter().map(|edge| edge.kind));
        assert_eq!(kinds, [EdgeKind::Programmatic, EdgeKind::Completion]);
        graph.update_node(&graph.nodes()[2], copy)?;
        assert_eq!(t.after(&graph.instantiate()?, &other)?, [folded(0, [1, 2])]);
        Ok(())
    });
}

#[test]
fn a_disabled_kernel_between_programmatic_edges_keeps_the_others_in_order() {
    run(|t| {
        let state = t.word(0)?;
        // It sleeps before it writes.
        let (mut graph, first) = t.graph_of(t.kernels.mix(&state, &state, 0, 3))?;
        let [middle, last] = [1, 2].map(|it| graph.add(t.kernels.fold(&state, it), &[]).unwrap());
        graph.add_edge(&first, &middle, EdgeKind::Started)?;
        graph.add_edge(&middle, &last, EdgeKind::Programmatic)?;
        let mut exec = graph.instantiate()?;
        exec.set_enabled(&middle, false)?;
        assert_eq!(t.after(&exec, &state)?, [folded(93, [2])]);
        Ok(())
    });
}
