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
            let earlier = replay.step(&t.stream)?;
            arm(sim);
            let resumed = replay.resume(Label(0), &t.stream);
            assert!(struck(sim) || resumed.is_ok());
            let before = state.to_vec()?[0];
            assert!(
                before == folded(0, [1, 2, 2]) || resumed.is_err() && before == folded(0, [1, 2])
            );
            for completion in
                [earlier, replay.resume(Label(0), &t.stream)?, replay.step(&t.stream)?]
            {
                assert_eq!(completion.wait()?.status()?, Status::Done);
            }
            assert_eq!(state.to_vec()?, [folded(before, [2, 1, 2])]);
            Ok(())
        })
    });
}

#[test]
fn a_label_is_instantiated_once_unless_parameters_are_set_twice_between_its_resumes() {
    on_sim(Options::default(), |t, sim| {
        let mut plan = Replay::builder(&t.context);
        let flag = plan.parameter("flag", t.word(0)?);
        let mut replay = plan.program(|p| p.checkpoint(Label(0), flag, |_| Ok(())))?;
        for (rebinds, instantiations) in [(0, 2), (0, 2), (1, 2), (1, 2), (2, 3)] {
            for _ in 0..rebinds {
                replay.rebind().swap(flag, &t.word(0)?).apply()?;
            }
            replay.launch(&t.stream)?;
            assert_eq!(replay.resume(Label(0), &t.stream)?.wait()?.status()?, Status::Done);
            assert_eq!(sim.calls("cuGraphInstantiateWithParams"), instantiations);
        }
        Ok(())
    });
}
