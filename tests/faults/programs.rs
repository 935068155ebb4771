//! Each driver call fails in turn while conditional nodes are added, and programs built and resumed.

use cuda_graph::{
    flow::{Label, Status},
    *,
};
use cuda_sim::Options;
use cuda_suite::{Rig, folded, on_sim};

use crate::fail_each_call;

/// It folds 1, and in a checkpoint within a loop of one pass 2.
fn program(t: &Rig, state: &DeviceBuffer<u32>) -> Result<Replay> {
    let zero = t.word(0)?;
    Replay::builder(&t.context).program(|p| {
        p.run(t.kernels.fold(state, 1))?;
        p.do_while(&zero, |p| p.checkpoint(Label(0), &zero, |p| p.run(t.kernels.fold(state, 2))))
    })
}

#[test]
fn a_conditional_node_that_fails_leaves_its_condition_free() {
    on_sim(Options::default(), |t, sim| {
        fail_each_call(|arm, struck| {
            let (mut graph, state) = (Graph::new(&t.context)?, t.word(0)?);
            arm(sim);
            let yes = graph.condition("yes", 1);
            let added = yes.clone().and_then(|yes| graph.add_if(&yes, &[]));
            assert!(struck(sim) || added.is_ok());
            let yes = yes.or_else(|_| graph.condition("yes", 1))?;
            let (_, body) = added.or_else(|_| graph.add_if(&yes, &[]))?;
            graph.add(t.kernels.fold(&state, 1), &[&body])?;
            assert_eq!(
                (graph.nodes().len(), t.after(&graph.instantiate()?, &state)?),
                (1, vec![1])
            );
            Ok(())
        })
    });
}

#[test]
fn a_program_that_fails_to_build_leaks_nothing() {
    on_sim(Options::default(), |t, sim| {
        fail_each_call(|arm, struck| {
            let state = t.word(0)?;
            arm(sim);
            let built = program(t, &state);
            assert!(struck(sim) || built.is_ok());
            built.or_else(|_| program(t, &state))?.launch(&t.stream)?;
            assert_eq!(state.to_vec()?, [folded(0, [1, 2])]);
            Ok(())
        })
    });
}

#[test]
fn a_resume_that_fails_runs_whole_or_not_at_all_and_can_be_repeated() {
    on_sim(Options::default(), |t, sim| {
        fail_each_call(|arm, struck| {
            let state = t.word(0)?;
            let mut replay = program(t, &state)?;
            let earlier = replay.launch_with_outputs(&t.stream)?;
            arm(sim);
            let resumed = replay.resume(Label(0), &t.stream);
            assert!(struck(sim) || resumed.is_ok());
            let before = state.to_vec()?[0];
            assert!(
                before == folded(0, [1, 2, 2]) || resumed.is_err() && before == folded(0, [1, 2])
            );
            for completion in [
                earlier,
                replay.resume(Label(0), &t.stream)?,
                replay.launch_with_outputs(&t.stream)?,
            ] {
                assert_eq!(completion.wait()?.status()?, Status::Done);
            }
            assert_eq!(state.to_vec()?, [folded(before, [2, 1, 2])]);
            Ok(())
        })
    });
}

#[test]
fn a_prepared_label_is_only_patched_however_parameters_and_slots_move() {
    on_sim(Options::default(), |t, sim| {
        let (mut plan, flag) = (Replay::builder(&t.context), t.word(0)?);
        let (value, raise) = (plan.parameter("value", 0u32), plan.input::<u32>("raise", 1));
        let (kernels, state, to) = (t.kernels.clone(), t.word(0)?, flag.clone());
        plan = plan.budget(Budget { owners: 0, bytes: 0 });
        let mut replay = plan.program(|p| {
            p.checkpoint(Label(0), &flag, |p| {
                p.add(move |v| Transfer::new(v.input(raise)?, &to))?;
                p.add(move |v| Ok(kernels.fold(&state, *v.get(value)?)))
            })
        })?;
        replay.prepare_resume(Label(0))?;
        let calls = || (sim.calls("cuGraphInstantiateWithParams"), sim.calls("cuGraphExecUpdate"));
        // Each executable begins with an update.
        assert_eq!(calls(), (2, 2));
        let mut held = Vec::new();
        for number in 1..30 {
            // SAFETY: the kernel folds any value.
            unsafe { replay.rebind().set(value, number) }.apply()?;
            replay.write(raise, &[0])?;
            let launch = match number % 3 {
                0 => replay.resume(Label(0), &t.stream),
                _ => replay.launch_with_outputs(&t.stream),
            };
            held.push(launch?.wait()?);
        }
        assert_eq!(calls(), (2, 2));
        Ok(())
    });
}

#[test]
fn the_graphs_of_labels_that_were_used_longest_ago_go_once_there_are_many_and_large() {
    on_sim(Options::default(), |t, sim| {
        let mut replay = Replay::builder(&t.context).program(|p| {
            (0..130).try_for_each(|label| p.resume_point(Label(label)))?;
            (0..520).try_for_each(|_| p.run(Operation::empty()))?;
            (200..400).try_for_each(|label| p.resume_point(Label(label)))
        })?;
        let mut instantiations_for = |labels: std::ops::Range<u32>| -> Result<usize> {
            let before = sim.calls("cuGraphInstantiateWithParams");
            labels.into_iter().try_for_each(|label| replay.prepare_resume(Label(label)))?;
            Ok(sim.calls("cuGraphInstantiateWithParams") - before)
        };
        let counts = [200..400, 200..400, 0..130, 2..130, 1..2].map(&mut instantiations_for);
        assert_eq!(counts.map(Result::unwrap), [200, 0, 130, 0, 1]);
        Ok(())
    });
}

#[test]
fn a_launch_behind_an_unfinished_one_that_fails_runs_whole_or_not_at_all() {
    on_sim(Options::default(), |t, sim| {
        fail_each_call(|arm, struck| {
            let state = t.word(0)?;
            let (mut replay, gate) = (program(t, &state)?, t.gate()?);
            let earlier = replay.launch_with_outputs(&t.stream)?;
            arm(sim);
            let launched = replay.launch(&t.stream);
            assert!(struck(sim) || launched.is_ok());
            let later = replay.launch_with_outputs(&t.stream)?;
            gate.open();
            assert_eq!([earlier.wait()?.status()?, later.wait()?.status()?], [Status::Done; 2]);
            let launches = 2 + usize::from(launched.is_ok());
            assert_eq!(state.to_vec()?, [folded(0, [1, 2].repeat(launches))]);
            Ok(())
        })
    });
}

#[test]
fn a_rebind_that_places_and_orders_anew_survives_the_failure_of_each_call() {
    on_sim(Options::default(), |t, sim| {
        fail_each_call(|arm, struck| {
            let ([a, b], mut plan) = ([t.word(1)?, t.word(2)?], Replay::builder(&t.context));
            let (x, len) = (plan.parameter("x", b.clone()), plan.parameter("len", 1usize));
            let mut replay = plan.program(|p| {
                let (key, first, second) =
                    (p.scratch::<u32>("key", len), t.kernels.clone(), t.kernels.clone());
                p.add(move |v| Ok(first.fold(&v.scratch(key)?, 5)))?;
                p.resume_point(Label(0))?;
                p.run(t.kernels.fold(&a, 1))?;
                p.add(move |v| Ok(second.mix(v.get(x)?, &v.scratch(key)?, 10, 0)))
            })?;
            replay.launch(&t.stream).and(replay.prepare_resume(Label(0)))?;
            // SAFETY: each kernel touches the first element, or is told the length.
            let rebind =
                |replay: &mut Replay| unsafe { replay.rebind().swap(x, &a).set(len, 2) }.apply();
            arm(sim);
            let outcome = rebind(&mut replay);
            assert!(struck(sim) || matches!(outcome, Ok(Applied::Rebuilt(Reason::NewEdges))));
            let mut expected = folded(1, [1, 1]);
            if outcome.is_err() {
                replay.resume(Label(0), &t.stream)?.wait()?;
                assert_eq!((a.to_vec()?, b.to_vec()?), (vec![expected], vec![255]));
                expected = folded(expected, [1]);
                rebind(&mut replay)?;
            }
            replay.resume(Label(0), &t.stream)?.wait()?;
            assert_eq!(a.to_vec()?, [10 * expected + 5 * 31]);
            Ok(())
        })
    });
}
