//! Optimized programs: building, rebinding, resuming, nesting and looking inside.

use cuda_graph::{
    flow::{Label, Predicate, Sequence, Status},
    *,
};
use cuda_suite::Rig;

use super::{Subject, Words, sweep};

const AGAIN: Label = Label(0);
const FULL: Label = Label(1);
const CAP: Label = Label(2);

/// A program that has yielded. It has a scratch buffer that a resume needs, one in the arena, two branches, a short
/// loop and a gate.
struct Yielded {
    replay: Replay,
    flag: DeviceBuffer<u32>,
    /// A rebind to the state needs a new edge.
    target: Parameter<DeviceBuffer<u32>>,
    len: Parameter<usize>,
    /// Such a kernel cannot stand behind a gate.
    is_cooperative: Parameter<u32>,
    is_skipped: Parameter<u32>,
    output: Output<u32>,
}

impl Yielded {
    fn stop(&mut self, t: &Rig) -> Result<()> {
        t.stream.submit(Fill::new(&self.flag, 1)?)?;
        assert_eq!(self.replay.restart(&t.stream)?.wait()?.status()?, Status::Yielded(FULL));
        t.stream.submit(Fill::new(&self.flag, 0)?)
    }

    fn set<V: Value>(&mut self, parameter: Parameter<V>, value: V) -> Result<Applied> {
        // SAFETY: each kernel touches the first element, or is told the length.
        unsafe { self.replay.rebind().set(parameter, value) }.apply()
    }
}

impl Subject for Yielded {
    fn new(t: &Rig, w: &Words) -> Result<Self> {
        let (mut plan, flag) = (Replay::builder(&t.context), t.word(0)?);
        let (target, len) = (plan.parameter("target", w.other.clone()), plan.parameter("len", 2));
        let [is_cooperative, is_skipped] =
            ["cooperative", "skipped"].map(|it| plan.parameter(it, 0));
        let output = plan.output("output", 1);
        let [first, second, third, fourth] = [(); 4].map(|()| t.kernels.clone());
        let [input, folded, result] = [&w.other, &w.state, &w.state].map(Clone::clone);
        let replay = plan.program(|p| {
            let kept = p.scratch("kept", len);
            p.add(move |v| Ok(first.mix(&v.scratch(kept)?, &input, 1, 1)))?;
            p.resume_point(AGAIN)?;
            p.checkpoint_resuming_at(FULL, AGAIN, &flag, |p| {
                p.repeat(3, |p| {
                    p.add(move |v| {
                        v.skip_if(*v.get(is_skipped)? == 1);
                        let fold = second.fold(&folded, 2);
                        Ok(if *v.get(is_cooperative)? == 1 { fold.cooperative() } else { fold })
                    })
                })?;
                let row = p.scratch_uninit("row", len);
                p.run(t.kernels.fold(&w.state, 3))?;
                p.add(move |v| Ok(third.mix(&v.scratch(row)?, &v.scratch(kept)?, 0, 4)))?;
                p.add(move |v| Ok(fourth.mix(v.get(target)?, &v.scratch(row)?, 3, 5)))
            })?;
            p.add(move |v| Transfer::new(&result, v.output(output)?))
        })?;
        let mut new = Self { replay, flag, target, len, is_cooperative, is_skipped, output };
        new.stop(t).map(|()| new)
    }

    /// What a resume computes.
    fn observe(&mut self, t: &Rig, w: &Words) -> Result<String> {
        let (status, outputs) = self.replay.run_from(FULL, &t.stream, |_, _, _| unreachable!())?;
        let seen = format!("{status} {:?} {:?}", outputs.read(self.output)?[0], w.take(t)?);
        self.stop(t).map(|()| seen)
    }
}

#[test]
fn rebinding_a_program() {
    sweep! { on_wrapper: t, w, s: Yielded, Nothing:
        s.set(s.is_skipped, 1);
        s.set(s.is_cooperative, 1).map(|it| assert!(matches!(it, Applied::Rebuilt(_))));
        s.set(s.target, w.state.clone()).map(|it| assert!(matches!(it, Applied::Rebuilt(Reason::NewEdges))));
        s.replay.explain();
    }
}

#[test]
fn resuming_a_program() {
    sweep! { on_wrapper: t, w, s: Yielded, AllOrNothing:
        s.replay.restart(&t.stream)?.wait()?.yielded_at();
    }
    // The scratch buffer that the resume needs moves first.
    sweep! { on_wrapper: t, w, s: Yielded, Part:
        s.set(s.len, 100).and_then(|_| s.replay.run_from(FULL, &t.stream, |_, _, _| unreachable!()));
    }
}

fn launch(
    t: &Rig,
    plan: ReplayBuilder,
    write: impl FnOnce(&mut Sequence) -> Result<()>,
) -> Result<Status> {
    plan.program(write)?.launch_with_outputs(&t.stream)?.wait()?.status()
}

#[test]
fn building_programs() {
    let plan = |t: &Rig| Replay::builder(&t.context);
    let fold = |t: &Rig, w: &Words, p: &mut Sequence, value| p.run(t.kernels.fold(&w.state, value));
    sweep! { on_wrapper: t, w, s: (), AllOrNothing:
        launch(t, plan(t), |p| p.if_else(&w.other, |p| fold(t, w, p, 1), |p| fold(t, w, p, 2)));
        launch(t, plan(t).optimize(false), |p| p.repeat(2, |p| fold(t, w, p, 1)));
        launch(t, plan(t), |p| p.switch(&w.state, |all| all.branch(|p| fold(t, w, p, 1))));
        launch(t, plan(t).monitored(), |p| {
            p.while_loop(Predicate::less(&w.state, &w.other).at_most(2, CAP), |p| fold(t, w, p, 1))
        })
        .map(|status| assert_eq!(status, Status::Capped(CAP)));
        launch(t, plan(t), |p| {
            p.embed(&t.graph_of(t.kernels.fold(&w.state, 1))?.0)?;
            // SAFETY: no thread runs.
            p.run(unsafe { t.kernels.fold.launch(Grid::new(0, 1), (&w.state, 2)) })?;
            p.parallel(|all| all.branch(|p| p.run(Transfer::new(&w.state, &w.other)?)))
        });
    }
}

/// A short loop, whose count is a scratch buffer. Only one without a checkpoint can be part of a capture.
struct Looping<const HAS_CHECKPOINT: bool>(Replay);

impl<const HAS_CHECKPOINT: bool> Subject for Looping<HAS_CHECKPOINT> {
    fn new(t: &Rig, w: &Words) -> Result<Self> {
        let (zero, fold) = (t.word(0)?, |p: &mut Sequence| p.run(t.kernels.fold(&w.state, 1)));
        let pass = |p: &mut Sequence| {
            if HAS_CHECKPOINT { p.checkpoint(FULL, &zero, fold) } else { fold(p) }
        };
        Replay::builder(&t.context).program(|p| p.repeat(3, pass)).map(Self)
    }

    fn observe(&mut self, t: &Rig, w: &Words) -> Result<String> {
        self.0.launch(&t.stream)?;
        Ok(format!("{:?}", w.take(t)?))
    }
}

#[test]
fn nesting_a_program() {
    sweep! { on_wrapper: t, w, s: Looping<false>, Nothing:
        Replay::builder(&t.context).program(|p| p.include(&s.0))?.launch(&t.stream);
        Graph::capture(&t.context, |it| Ok(s.0.capture_into(it.stream())?))?.0.instantiate()?.launch(&t.stream);
    }
}

#[test]
fn running_a_program_through_a_yield() {
    sweep! { on_wrapper: t, w, s: (), Part:
        Replay::builder(&t.context)
            .program(|p| p.checkpoint(FULL, &w.other, |p| p.run(t.kernels.fold(&w.state, 1))))?
            .run(&t.stream, |_, _, outputs| outputs.yielded_at().map(|at| w.note(at)));
    }
}

#[test]
fn profiling_checking_and_comparing() {
    sweep! { on_wrapper: t, w, s: Looping<true>, AllOrNothing:
        s.0.profile(|it| it.run(&t.stream, |_, _, _| Ok(()))).map(|(profile, _)| {
            assert_eq!((profile.launches(), profile.steps().last().unwrap().runs), (1, 3));
        });
        s.0.set_checking(debug::Checking::Floats).and_then(|()| s.0.launch(&t.stream));
    }
    // The failure can be that of putting the memory back.
    sweep! { on_wrapper: t, w, s: Looping<true>, Part:
        s.0.compare_with_plain(&t.stream).map(|difference| assert_eq!(difference, None));
    }
}
