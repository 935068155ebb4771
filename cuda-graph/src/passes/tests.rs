//! Programs in and out of each pass, as text. The suite checks what they compute.

use std::cell::RefCell;

use cuda_handles::AccessMode::{self, Read, Write};

use super::*;
use crate::program::{
    Access, Accesses, Cause, Checkpoint, Label, Loop, NodeId, Op, Program, Region, Resource,
    ScratchId, StepId, WordId, verify,
};

fn plain(word: usize) -> Loop {
    Loop { word: WordId(word), is_counted: false, can_stop: false }
}

#[derive(Default)]
struct Writer(RefCell<Program>);

impl Writer {
    fn node<const N: usize>(&self, op: Op, bodies: [&[NodeId]; N]) -> NodeId {
        self.0.borrow_mut().add(op, bodies.map(Region::from).into())
    }

    fn step(&self, number: usize) -> NodeId {
        self.node(Op::Step(StepId(number)), [])
    }

    fn do_while(&self, word: usize, body: &[NodeId]) -> NodeId {
        self.node(Op::DoWhile(plain(word)), [body])
    }

    fn checkpoint(&self, label: u32, body: &[NodeId]) -> NodeId {
        self.node(
            Op::Checkpoint(Checkpoint { label: Label(label), flag: WordId(9), resume_point: None }),
            [body],
        )
    }

    fn program(&self, root: &[NodeId]) -> Program {
        Program { root: root.into(), ..self.0.borrow().clone() }
    }

    fn lowered_for(&self, root: &[NodeId], has_switch: bool, may_be_stopped: bool) -> String {
        let program = self.program(root);
        let reports = program.to_string().contains("checkpoint");
        let lowered = lower(
            &program,
            &[],
            Target { has_switch, reports, may_be_stopped, ..Target::default() },
        );
        verify::lowered(&lowered).map(|()| lowered.to_line()).unwrap()
    }

    fn lowered(&self, root: &[NodeId]) -> String {
        self.lowered_for(root, true, false)
    }

    fn solver(&self) -> [NodeId; 2] {
        let inner = [self.step(2), self.do_while(1, &[self.step(3), self.step(4)])];
        [self.step(0), self.do_while(0, &[self.step(1), self.checkpoint(1, &inner), self.step(5)])]
    }
}

#[test]
fn a_checkpoint_around_a_loop_is_a_while_within_an_if() {
    let w = Writer::default();
    assert_eq!(
        w.lowered(&w.solver()),
        "s0 while c0 { s1 [test 1 c1=1] if c1 { s2 [test 1 c2=1] while c2 { s3 s4 [test 1 c2=w1] } } \
         [stopped? c3=1] if c3 { s5 } [stopped? c0=w0] } [stopped? report]"
    );
    assert_eq!(
        w.lowered(&[w.checkpoint(1, &[w.node(Op::While(plain(0)), [&[w.step(0)]])])]),
        "[test 1 c1=1 c0=w0] if c1 { while c0 { s0 [test 1 c0=w0] } } [stopped? report]"
    );
}

/// By condition, where step `n` has the cost `n`, and step 99 cannot stand behind a gate.
fn forms(w: &Writer, root: &[NodeId]) -> Vec<Form> {
    let target = Target { has_switch: true, reports: true, ..Target::default() };
    let program = lower(&w.program(root), &[], target);
    let cost = |node: NodeId| match program[node].op {
        Op::Step(StepId(number)) if number != 99 => Some(number as u64),
        _ => None,
    };
    gate(&program, &cost, None)
}

#[test]
fn short_branches_become_gates_and_short_innermost_loops_get_several_passes() {
    use {Form::*, Hindrance::*};
    let w = Writer::default();
    let if_then = |body: &[NodeId]| w.node(Op::IfElse(WordId(0)), [body, &[]]);
    assert_eq!(forms(&w, &w.solver()), [Node(Nested), Gate, Unrolled(2), Gate]);
    assert_eq!(forms(&w, &[if_then(&[w.step(8)]), if_then(&[w.step(9)])]), [Gate, Node(Long)]);
    let guards = [w.checkpoint(1, &[w.step(32)]), w.step(33)];
    assert_eq!(forms(&w, &guards), [Gate, Node(Long)]);
    let loops = [1, 3, 4, 6, 8].map(|cost| w.do_while(0, &[w.step(cost)]));
    assert_eq!(forms(&w, &loops), [Unrolled(4), Unrolled(4), Unrolled(3), Unrolled(2), Node(Long)]);
    let mixed = forms(&w, &[w.do_while(0, &[w.step(99), if_then(&[w.step(1)])])]);
    assert_eq!(mixed, [Node(Step(NodeId(0))), Gate]);
    let unstoppable = if_then(&[w.do_while(0, &[w.step(9)])]);
    assert_eq!(forms(&w, &[unstoppable]), [Node(Long), Node(SelfStarting)]);
}

#[test]
fn without_checkpoints_there_is_one_helper_for_each_reading_of_a_condition() {
    let w = Writer::default();
    assert_eq!(w.lowered(&[w.step(0), w.node(Op::ResumePoint(Label(0)), []), w.step(1)]), "s0 s1");
    assert_eq!(w.lowered(&[w.do_while(0, &[w.step(0)])]), "while c0 { s0 [c0=w0] }");
    assert_eq!(
        w.lowered(&[w.do_while(0, &[w.step(0), w.do_while(1, &[w.step(1)])])]),
        "while c0 { s0 while c1 { s1 [c1=w1] } [c0=w0 c1=1] }"
    );
    assert_eq!(
        w.lowered(&[w.node(Op::IfElse(WordId(0)), [&[w.step(0)], &[w.step(1)]]), w.step(2)]),
        "[c0=w0 c1=(w0==0)] if c0 { s0 } if c1 { s1 } s2"
    );
}

#[test]
fn adjacent_tests_share_a_helper_and_a_run_of_steps_a_guard() {
    let w = Writer::default();
    let nested = w.checkpoint(1, &[w.checkpoint(2, &[w.step(1), w.step(2)])]);
    assert_eq!(
        w.lowered(&[w.step(0), nested, w.checkpoint(3, &[w.step(3)])]),
        "s0 [test 1 test 2 c0=1] if c0 { s1 s2 } [stopped? test 1 test 2 test 3 c1=1] if c1 { s3 } \
         [stopped? test 3 report]"
    );
}

#[test]
fn loops_in_parallel_branches_test_nothing() {
    let w = Writer::default();
    let branches = w.node(Op::Parallel, [&[w.do_while(0, &[w.step(0)])], &[], &[w.step(1)]]);
    assert_eq!(
        w.lowered(&[w.checkpoint(1, &[branches])]),
        "[test 1 c0=1] if c0 { while c1 { s0 [c1=w0] } s1 } [stopped? test 1 report]"
    );
}

#[test]
fn a_parallel_part_with_a_loop_becomes_a_sequence_and_one_without_stays_whole() {
    let w = Writer::default();
    let wide = |first| {
        let inner = w.node(Op::Parallel, [&[w.step(2)], &[w.step(3)]]);
        w.node(Op::Parallel, [&[first], &[], &[w.step(1)], &[inner], &[w.step(4)], &[w.step(5)]])
    };
    assert_eq!(
        w.lowered(&[wide(w.do_while(0, &[w.step(0)])), wide(w.step(0))]),
        "while c0 { s0 [c0=w0] } s1 parallel { s2 | s3 } s4 s5 \
         parallel { s0 | s1 | parallel { s2 | s3 } | s4 | s5 }"
    );
}

#[test]
fn what_follows_a_loop_with_a_cap_can_be_skipped() {
    let w = Writer::default();
    let capped = Op::DoWhile(Loop { is_counted: true, can_stop: true, ..plain(0) });
    assert_eq!(
        w.lowered(&[w.node(capped, [&[w.step(0)]]), w.step(1)]),
        "[c0=1] while c0 { s0 [c0=w0] } [stopped? c1=1] if c1 { s1 }"
    );
}

#[test]
fn every_loop_asks_whether_it_is_cancelled_also_in_a_parallel_branch() {
    let w = Writer::default();
    let branches = w.node(Op::Parallel, [&[w.do_while(0, &[w.step(1)])], &[w.step(2)]]);
    let target = Target { reports: true, can_be_cancelled: true, ..Target::default() };
    assert_eq!(
        lower(&w.program(&[w.step(0), branches, w.step(3)]), &[], target).to_line(),
        "s0 [cancelled? c0=1] while c0 { s1 [cancelled? c0=w0] } [stopped? c1=1] if c1 { s2 } \
         [stopped? c2=1] if c2 { s3 } [stopped? report]"
    );
}

#[test]
fn a_switch_becomes_ifs_where_the_driver_has_none() {
    let w = Writer::default();
    let switch = [w.node(Op::Switch(WordId(0)), [&[w.step(0)], &[], &[w.step(1)]])];
    assert_eq!(w.lowered(&switch), "[c0=w0] switch c0 { s0 | | s1 }");
    assert_eq!(
        w.lowered_for(&switch, false, false),
        "[c0=(w0==0) c1=(w0==2)] if c0 { s0 } if c1 { s1 }"
    );
}

#[test]
fn branches_with_nothing_in_them_leave_nothing() {
    let w = Writer::default();
    let declaration = w.node(Op::Declare(ScratchId(0)), []);
    let empty = w.node(Op::IfElse(WordId(0)), [&[], &[declaration]]);
    assert_eq!(
        w.lowered(&[w.node(Op::Switch(WordId(0)), [&[]]), w.node(Op::Parallel, [&[empty]])]),
        ""
    );
}

#[test]
fn the_rest_of_a_pass_comes_before_the_loop() {
    let w = Writer::default();
    let (solver, checkpoint) =
        (w.program(&w.solver()), "checkpoint 1 w9 { s2 do_while w1 { s3 s4 } }");
    let expected = format!("{checkpoint} s5 continue w0 {{ s1 {checkpoint} s5 }}");
    assert_eq!(rest(&solver, Label(1)).unwrap().to_line(), expected);
    assert_eq!(rest(&solver, Label(2)), None);
}

#[test]
fn a_launch_that_can_start_stopped_has_no_step_outside_a_guard_or_a_loop() {
    let w = Writer::default();
    assert_eq!(
        w.lowered_for(&[w.step(0), w.do_while(0, &[w.step(1), w.checkpoint(1, &[])])], true, true),
        "[stopped? c0=1] if c0 { s0 } [stopped? c1=1] while c1 { s1 [test 1 c1=w0] } [stopped? report]"
    );
}

#[test]
fn a_test_and_the_end_of_a_pass_wait_for_all_before_them_and_another_setter_does_not() {
    let w = Writer::default();
    let barriers = |root: &[NodeId]| {
        let lowered = lower(&w.program(root), &[], Target::default());
        let helpers = lowered
            .nodes
            .into_iter()
            .filter_map(|node| if let Op::Helper(it) = node.op { Some(it) } else { None });
        Vec::from_iter(helpers.map(|helper| helper.is_barrier))
    };
    assert_eq!(barriers(&[w.checkpoint(1, &[w.do_while(0, &[w.step(0)])])]), [true, true]);
    assert_eq!(barriers(&[w.node(Op::While(plain(0)), [&[w.step(0)]])]), [false, true]);
}

fn chain(steps: usize) -> Program {
    let w = Writer::default();
    w.program(&Vec::from_iter((0..steps).map(|number| w.step(number))))
}

fn of_scratch(all: &[(usize, AccessMode)]) -> Accesses {
    Accesses::new(
        all.iter()
            .map(|&(it, mode)| Access::whole(Resource::Scratch(ScratchId(it)), mode))
            .collect(),
        false,
    )
}

#[test]
fn a_diamond_gets_its_four_edges_and_shares_only_what_they_order() {
    let accesses = [
        &[(0, Write)][..],
        &[(0, Read), (1, Write)],
        &[(0, Read), (2, Write)],
        &[(0, Read), (1, Read), (2, Read), (3, Write)],
        &[(3, Read), (4, Write)],
    ]
    .map(of_scratch);
    let accesses = |node: NodeId| &accesses[node.0];
    let (program, schedule) = order(chain(5), accesses, true);
    assert_eq!(
        program.to_line(),
        "0: s0 1: s1 after 0 2: s2 after 0 3: s3 after 1, 2 4: s4 after 3"
    );
    let buffers = [256, 1, 256, 256, 700].map(|bytes| (bytes, Lifetime::default()));
    let placement = place(&program, &schedule, accesses, &buffers, true);
    assert_eq!(placement.ranges, [0..256, 256..512, 512..768, 768..1024, 0..768].map(Some));
    assert_eq!(place(&program, &schedule, accesses, &buffers, false).bytes, 1792);

    let crowded = [0..256, 256..512, 256..512, 768..1024, 0..768].map(Some);
    assert!(
        verify::placed(&program, accesses, &crowded).unwrap_err().starts_with("t2 and t1 share")
    );
}

#[test]
fn the_longest_branch_goes_into_the_graph_first() {
    let accesses = [
        &[(0, Write)][..],
        &[(0, Read), (1, Write)],
        &[(0, Read), (2, Write)],
        &[(2, Write)],
        &[(1, Read), (2, Read), (3, Write)],
    ]
    .map(of_scratch);
    let (program, _) = order(chain(5), |node| &accesses[node.0], true);
    assert_eq!(*program.longest_first(&program.root), [0, 2, 1, 3, 4].map(NodeId));
}

#[test]
fn each_edge_is_needed_and_the_quick_check_of_a_change_agrees_with_the_verifier() {
    let mut rng = fastrand::Rng::with_seed(1);
    let mut random = || {
        let access = |_| {
            let (start, mode) = (rng.u64(..60), if rng.bool() { Read } else { Write });
            Access {
                resource: Resource::Memory,
                start,
                end: start + rng.u64(1..9),
                mode,
                is_nominal: false,
            }
        };
        Accesses::new((0..2).map(access).collect(), rng.u8(..40) == 0)
    };
    for round in 0..300 {
        let mut all = Vec::from_iter((0..24).map(|_| random()));
        let (program, schedule) = order(chain(all.len()), |node| &all[node.0], true);
        verify::ordered(&program, |node| &all[node.0]).unwrap();
        for (node, index) in
            program.ids().flat_map(|id| (0..program[id].after.len()).map(move |it| (id, it)))
        {
            let (mut cut, edge) = (program.clone(), program[node].after[index]);
            cut[node].after.remove(index);
            let is_missed = verify::ordered(&cut, |node| &all[node.0]).is_err();
            assert!(is_missed || edge.cause == Cause::Width, "{edge:?} to {node:?} in\n{program}");
        }
        assert_eq!(order(program.clone(), |node| &all[node.0], true).0, program);

        let changed = NodeId(round % all.len());
        all[changed.0] = random();
        let holds = verify::ordered(&program, |node| &all[node.0]).is_ok();
        assert_eq!(schedule.allows(&program, [changed].into_iter(), |node| &all[node.0]), holds);
        verify::ordered(&order(program, |node| &all[node.0], true).0, |node| &all[node.0]).unwrap();
    }
}
