//! Graphs and replays as steps, replays in captures, and how a replay's launches own what they use.

use cuda_graph::{
    flow::{Label, Status},
    *,
};
use cuda_sim::Options;
use cuda_suite::{Probe, Rig, edges_of, folded, on_sim, refused, run, run_without_races};

/// Folds 1 into `state` in each of three passes, by way of a scratch buffer, and then 2 through a graph.
fn looping(t: &Rig, state: &DeviceBuffer<u32>, owner: Owner) -> Result<Replay> {
    let (graph, _) = t.graph_of(t.kernels.fold(state, 2).keep(owner))?;
    Replay::builder(&t.context).program(|p| {
        let (count, kernels) = (p.scratch_uninit::<u32>("count", 1), t.kernels.clone());
        p.add(move |v| Fill::new(&v.scratch(count)?, 3))?;
        p.do_while(count, |p| {
            p.run(t.kernels.fold(state, 1))?;
            p.add(move |v| Ok(kernels.count_down(&v.scratch(count)?)))
        })?;
        p.embed(&graph)
    })
}

#[test]
fn a_graph_is_a_step_with_the_accesses_of_its_nodes() {
    run_without_races(|t| {
        let (a, b) = (t.word(0)?, t.word(0)?);
        let ((mut graph, node), mut plan) =
            (t.graph_of(t.kernels.fold(&a, 1))?, Replay::builder(&t.context));
        plan.embed(&graph, &[]);
        let mut replay = plan.program(|p| p.run(t.kernels.fold(&b, 1)).and(p.embed(&graph)))?;
        graph.update_node(&node, t.kernels.fold(&a, 9))?;
        assert_eq!(
            Vec::from_iter(edges_of(&replay.to_dot()?).iter().map(|it| (it.0, it.1))),
            [(0, 3)]
        );
        replay.launch(&t.stream)?;
        assert_eq!(a.to_vec()?, [folded(0, [1, 1])]);

        graph.condition("again", 0)?;
        let mut plan = Replay::builder(&t.context);
        plan.embed(&graph, &[]);
        refused(plan.build(), ErrorKind::Unsupported, &["embed a graph", "has conditions"]);
        Ok(())
    });
}

#[test]
fn an_included_replay_brings_its_keys_scratch_buffers_and_labels() {
    run_without_races(|t| {
        let ([first, second, flag], mut plan) =
            ([0, 0, 1].map(|it| t.word(it).unwrap()), Replay::builder(&t.context));
        let (x, input, output) = (
            plan.parameter("x", first.clone()),
            plan.input::<u32>("in", 1),
            plan.output::<u32>("out", 1),
        );
        let (passing, kernels) = (plan.scratch_uninit::<u32>("passing", 1), t.kernels.clone());
        let upload = plan.add(move |v| Transfer::new(v.input(input)?, &v.scratch(passing)?), &[]);
        plan.add(move |v| Ok(kernels.mix(v.get(x)?, &v.scratch(passing)?, 10, 0)), &[upload]);
        let inner =
            plan.program(|p| p.add(move |v| Transfer::new(v.get(x)?, v.output(output)?)))?;
        let middle = Replay::builder(&t.context)
            .program(|p| p.checkpoint(Label(1), &flag, |p| p.include(&inner)))?;

        let mut outer = Replay::builder(&t.context).program(|p| {
            p.scratch::<u32>("own", 1);
            p.include(&inner).and(p.include(&middle))?;
            refused(
                p.include(&middle),
                ErrorKind::InvalidArgument,
                &["include a replay", "has that label"],
            );
            let twice = p.parallel(|all| all.branch(|p| p.include(&inner)));
            refused(twice, ErrorKind::InvalidArgument, &["would share its scratch"]);
            Ok(())
        })?;
        outer.rebind().swap(x, &second).apply()?;
        outer.write(input, &[7])?;
        let outputs = outer.launch_with_outputs(&t.stream)?.wait()?;
        assert_eq!((outputs.status()?, outputs.read(output)?[0]), (Status::Yielded(Label(1)), 7));
        t.stream.submit(Fill::new(&flag, 0)?)?;
        assert_eq!(outer.resume(Label(1), &t.stream)?.wait()?.read(output)?[0], 77);
        assert_eq!((first.to_vec()?, inner.get(x)?), (vec![0], &first));

        let mut other = inner.instance()?;
        other.rebind().swap(x, &second).apply()?;
        let both =
            Replay::builder(&t.context).program(|p| p.include(&inner).and(p.include(&other)));
        refused(
            both,
            ErrorKind::InvalidArgument,
            &["`x` is included already", "a replay for each"],
        );
        let elsewhere = Replay::builder(&Rig::foreign()?.context).program(|p| p.include(&inner));
        refused(elsewhere, ErrorKind::WrongContext, &["include a replay"]);
        Ok(())
    });
}

#[test]
fn a_replay_with_a_loop_joins_another_librarys_capture_which_then_holds_what_it_uses() {
    run(|t| {
        let ((probe, owner), state, copy) = (Probe::new(), t.word(9)?, t.word(0)?);
        let (replay, shared) = (looping(t, &state, owner)?, Stream::non_blocking(&t.context)?);
        let pinned = Fill::new(&PinnedBuffer::<u32>::zeroed(&t.context, 1)?, 1)?;
        let guarded = Replay::builder(&t.context).program(|p| p.run(&pinned))?;
        let (raw, mode) =
            (shared.handle().as_raw(), sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL);
        let (from, to, mut params) = (state.address(), copy.address(), Default::default());
        // SAFETY: the work fits the words, which outlive it. The graph and the executable are the test's.
        let exec = unsafe {
            t.raw(|driver| {
                driver
                    .cuStreamBeginCapture(raw, mode)
                    .and_then(|()| driver.cuMemsetD32Async(from, 0, 1, raw))
            })?;
            refused(
                guarded.capture_into(&shared),
                ErrorKind::Unsupported,
                &["pinned memory", "device buffers"],
            );
            replay.capture_into(&shared).and(replay.capture_into(&shared))?;
            t.raw(|driver| driver.cuMemcpyDtoDAsync(to, from, 4, raw))?;
            let graph = t.raw_handle(|driver, graph| driver.cuStreamEndCapture(raw, graph))?;
            let exec = t.raw_handle(|driver, exec| {
                driver.cuGraphInstantiateWithParams(exec, graph, &mut params)
            })?;
            t.raw(|driver| driver.cuGraphDestroy(graph))?;
            exec
        };
        refused(replay.capture_into(&shared), ErrorKind::InvalidArgument, &["not being captured"]);
        drop(replay);
        probe.assert_held();
        // SAFETY: as above.
        t.raw(|driver| unsafe {
            driver.cuGraphLaunch(exec, raw).and_then(|()| driver.cuGraphLaunch(exec, raw))
        })?;
        assert_eq!(copy.to_vec()?, [folded(0, [1, 1, 1, 2].repeat(2))]);
        // SAFETY: as above.
        t.raw(|driver| unsafe { driver.cuGraphExecDestroy(exec) })?;
        probe.assert_cleaned_up();
        Ok(())
    });
}

#[test]
fn a_replay_joins_a_capture_of_ours_unless_it_needs_its_own_launch() {
    run(|t| {
        let ((probe, owner), state, mut plan) =
            (Probe::new(), t.word(9)?, Replay::builder(&t.context));
        let replay = looping(t, &state, owner)?;
        let (graph, ()) = Graph::capture(&t.context, |capture| {
            capture.submit(Fill::new(&state, 0)?)?;
            replay.capture_into(capture.stream())?;
            Ok(capture.submit(t.kernels.fold(&state, 5)).map(drop)?)
        })?;
        let exec = graph.instantiate()?;
        drop((replay, graph));
        probe.assert_held();
        assert_eq!(t.after(&exec, &state)?, [folded(0, [1, 1, 1, 2, 5])]);
        drop(exec);
        probe.assert_cleaned_up();

        plan.output::<u32>("out", 1);
        refused(
            plan.build()?.capture_into(&t.stream),
            ErrorKind::Unsupported,
            &["inputs, outputs, checkpoints"],
        );
        Ok(())
    });
}

#[test]
fn a_stream_takes_hundreds_of_a_replays_launches_and_holds_what_they_use() {
    run(|t| {
        let ((probe, owner), state) = (Probe::new(), t.word(0)?);
        let (graph, _) = t.graph_of(t.kernels.fold(&state, 2).keep(owner))?;
        let mut replay = Replay::builder(&t.context)
            .program(|p| p.run(t.kernels.fold(&state, 1)).and(p.embed(&graph)))?;
        let gate = t.gate()?;
        let launched = (0..400)
            .map(|_| replay.try_launch(&t.stream).map(usize::from))
            .sum::<Result<usize>>()?;
        assert_eq!(launched, 340);
        drop((replay, graph));
        probe.assert_held();
        gate.open();
        assert_eq!(state.to_vec()?, [folded(0, [1, 2].repeat(340))]);
        probe.assert_cleaned_up();
        Ok(())
    });
}

#[test]
fn a_try_leaves_room_for_the_copy_that_moves_an_output_which_is_held() {
    run(|t| {
        let (state, taken, mut plan) = (t.word(7)?, t.word(1)?, Replay::builder(&t.context));
        let (output, from) = (plan.output::<u32>("out", 1), state.clone());
        let mut replay = plan.program(|p| {
            p.if_then(&taken, |p| p.add(move |v| Transfer::new(&from, v.output(output)?)))
        })?;
        let hold = |replay: &mut Replay| replay.launch_with_outputs(&t.stream)?.wait();
        // The slots and the copy's kernel are made while nothing is held up.
        drop([hold(&mut replay)?, hold(&mut replay)?]);
        let (held, gate) = (hold(&mut replay)?, t.gate()?);
        // That leaves the three entries of a launch.
        (0..1017).try_for_each(|_| t.stream.submit(t.kernels.fold(&state, 0)))?;
        assert!(t.stream.has_room()? && !replay.try_launch(&t.stream)?);
        gate.open();
        t.stream.synchronize()?;
        assert!(replay.try_launch(&t.stream)?);
        assert_eq!(*held.read(output)?, [7]);
        Ok(())
    });
}

#[test]
fn a_replay_makes_no_user_object_and_keeps_the_graphs_of_100_labels() {
    on_sim(Options::default(), |t, sim| {
        let (state, flag, mut plan) = (t.word(0)?, t.word(0)?, Replay::builder(&t.context));
        let (output, from) = (plan.output::<u32>("out", 1), state.clone());
        let mut replay = plan.program(|p| {
            for label in 0..100 {
                p.resume_point(Label(label))?;
                (0..10).try_for_each(|_| p.run(t.kernels.fold(&state, 1)))?;
            }
            p.checkpoint(Label(100), &flag, |p| {
                p.add(move |v| Transfer::new(&from, v.output(output)?))
            })
        })?;
        let mut held = Vec::new();
        for label in (0..100).chain(0..100) {
            held.push(replay.resume(Label(label), &t.stream)?.wait()?);
        }
        assert_eq!(held[199].read(output)?[0], folded(0, vec![1; 2 * 10 * 5050]));
        assert_eq!(sim.calls("cuUserObjectCreate"), 0);
        assert_eq!(sim.calls("cuGraphInstantiateWithParams"), 101);
        Ok(())
    });
}

#[test]
fn a_replay_that_never_ran_holds_what_it_names_until_the_driver_has_let_go() {
    run(|t| {
        for _ in 0..20 {
            let ((probe, owner), own) = (Probe::new(), Rig::new(&t.context)?);
            let replay = looping(&own, &own.word(0)?, owner)?;
            drop((own, replay));
            probe.assert_cleaned_up();
        }
        Ok(())
    });
}
