//! The nodes that programs lower to. The suite checks what those compute.

use super::*;
use crate::{
    flow::tree::{self, Statement::*, StepId},
    replay::Label,
};

fn step(number: usize) -> Statement {
    Step(StepId(number))
}

fn checkpoint(label: u32, body: Tree) -> Statement {
    Statement::Checkpoint(tree::Checkpoint { label: Label(label), flag: WordId(9) }, body)
}

fn lowered(tree: &[Statement]) -> String {
    let reports = format!("{tree:?}").contains("Checkpoint");
    lower(tree, Target { has_switch: true, reports, may_be_stopped: false }).to_string()
}

fn solver() -> Tree {
    let inner = vec![step(2), DoWhile(WordId(1), vec![step(3), step(4)])];
    vec![step(0), DoWhile(WordId(0), vec![step(1), checkpoint(1, inner), step(5)])]
}

#[test]
fn a_checkpoint_around_a_loop_is_a_while_within_an_if() {
    assert_eq!(
        lowered(&solver()),
        "s0 while c0 { s1 [test 1 c1=1] if c1 { s2 [test 1 c2=1] while c2 { s3 s4 [test 1 c2=w1] } } \
         [stopped? c3=1] if c3 { s5 } [stopped? c0=w0] } [stopped? report]"
    );
    assert_eq!(
        lowered(&[checkpoint(1, vec![While(WordId(0), vec![step(0)])])]),
        "[test 1 c1=1 c0=w0] if c1 { while c0 { s0 [test 1 c0=w0] } } [stopped? report]"
    );
}

#[test]
fn without_checkpoints_there_is_one_helper_for_each_reading_of_a_condition() {
    assert_eq!(lowered(&[step(0), ResumePoint(Label(0)), step(1)]), "s0 s1");
    assert_eq!(lowered(&[DoWhile(WordId(0), vec![step(0)])]), "while c0 { s0 [c0=w0] }");
    assert_eq!(
        lowered(&[DoWhile(WordId(0), vec![step(0), DoWhile(WordId(1), vec![step(1)])])]),
        "while c0 { s0 while c1 { s1 [c1=w1] } [c0=w0 c1=1] }"
    );
    assert_eq!(
        lowered(&[IfElse(WordId(0), [vec![step(0)], vec![step(1)]]), step(2)]),
        "[c0=w0 c1=(w0==0)] if c0 { s0 } if c1 { s1 } s2"
    );
}

#[test]
fn adjacent_tests_share_a_helper_and_a_run_of_steps_a_guard() {
    let nested = checkpoint(1, vec![checkpoint(2, vec![step(1), step(2)])]);
    assert_eq!(
        lowered(&[step(0), nested, checkpoint(3, vec![step(3)])]),
        "s0 [test 1 test 2 c0=1] if c0 { s1 s2 } [stopped? test 1 test 2 test 3 c1=1] if c1 { s3 } \
         [stopped? test 3 report]"
    );
}

#[test]
fn loops_in_parallel_branches_test_nothing() {
    let branches = vec![vec![DoWhile(WordId(0), vec![step(0)])], vec![], vec![step(1)]];
    assert_eq!(
        lowered(&[checkpoint(1, vec![Parallel(branches)])]),
        "[test 1 c1=1] if c1 { (while c0 { s0 [c0=w0] } | s1) } [stopped? test 1 report]"
    );
}

#[test]
fn a_switch_becomes_ifs_where_the_driver_has_none() {
    let tree = [Switch(WordId(0), vec![vec![step(0)], vec![], vec![step(1)]])];
    assert_eq!(lowered(&tree), "[c0=w0] switch c0 { s0 |  | s1 }");
    assert_eq!(
        lower(&tree, Target { has_switch: false, reports: false, may_be_stopped: false })
            .to_string(),
        "[c0=(w0==0) c1=(w0==2)] if c0 { s0 } if c1 { s1 }"
    );
}

#[test]
fn branches_with_nothing_in_them_leave_nothing() {
    let empty =
        [IfElse(WordId(0), [vec![], vec![]]), Switch(WordId(0), vec![vec![]]), Parallel(vec![])];
    assert_eq!(lowered(&empty), "");
}

#[test]
fn the_rest_of_a_pass_comes_before_the_loop() {
    let rest = tree::rest(&solver(), Label(1)).unwrap();
    let Some(DoWhile(word, pass)) = solver().pop() else { unreachable!() };
    assert_eq!(rest, [pass[1].clone(), step(5), While(word, pass)]);
    assert_eq!(tree::rest(&solver(), Label(2)), None);
}

#[test]
fn a_launch_that_can_start_stopped_has_no_step_outside_a_guard_or_a_loop() {
    let tree = [step(0), DoWhile(WordId(0), vec![step(1), checkpoint(1, vec![])])];
    assert_eq!(
        lower(&tree, Target { has_switch: true, reports: true, may_be_stopped: true }).to_string(),
        "[stopped? c0=1] if c0 { s0 } [stopped? c1=1] while c1 { s1 [test 1 c1=w0] } [stopped? report]"
    );
}
