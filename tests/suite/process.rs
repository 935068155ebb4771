//! The end of a process, a fork, a device fault and a cleanup thread that is held up: the scenarios of `teardown.rs`.

use std::{env, process::Command};

#[track_caller]
fn ends_quietly(scenario: &str) {
    ends_quietly_checking(scenario, "off");
}

#[track_caller]
fn ends_quietly_checking(scenario: &str, checking: &str) {
    let built = env!("CARGO_BIN_EXE_teardown").into();
    let program = env::var_os("CUDA_SUITE_TEARDOWN").unwrap_or(built);
    let output =
        Command::new(program).arg(scenario).env("CUDA_GRAPH_CHECK", checking).output().unwrap();
    let printed = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert_eq!((output.status.code(), &*printed), (Some(0), ""));
}

#[test]
fn a_process_exits_with_graphs_in_statics_and_cleanup_pending() {
    ends_quietly("exit");
}

#[test]
fn a_process_exits_without_unwinding_while_launches_run_and_other_threads_have_replays() {
    ends_quietly("abrupt");
}

#[test]
fn a_later_exit_handler_can_wait_for_a_stream_that_has_a_copy_queued() {
    ends_quietly("copy");
}

#[test]
fn after_a_trap_each_wait_reports_it_and_each_drop_returns() {
    ends_quietly("fault");
}

#[test]
fn in_the_checking_mode_a_trap_names_its_step_and_its_pass() {
    ends_quietly_checking("trap", "faults");
}

#[test]
fn in_the_checking_mode_an_illegal_address_names_the_kernels_arguments() {
    ends_quietly_checking("address", "floats");
}

#[test]
fn an_unknown_checking_mode_is_refused() {
    ends_quietly_checking("misspelt", "yes");
}

#[test]
fn an_allocation_and_an_instantiation_wait_for_cleanup_that_is_seconds_behind() {
    ends_quietly("slow");
}

#[test]
fn an_allocation_fails_and_does_not_hang_if_its_thread_blocks_an_owners_drop() {
    ends_quietly("blocked");
}

#[test]
fn an_allocation_takes_back_leftovers_while_cleanup_is_blocked() {
    ends_quietly("leftovers");
}

#[test]
#[cfg(unix)]
fn a_forked_child_gets_errors_and_can_drop_everything() {
    ends_quietly("fork");
}
