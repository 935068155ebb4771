//! Short runs of the stress program.

use cuda_graph::sys::Version;
use cuda_suite::{Length, Mix, stress, test_driver, wants_gpu};

#[test]
fn eight_threads_that_do_everything_at_random_in_a_busy_context_get_no_wrong_value() {
    let run = stress(Mix::Everything, Length::Operations(8_000), 1, |_, _| Ok(()));
    let (operations, programs) = (&run.operations, &run.programs);
    for name in ["program: launch", "program with blocks: launch", "program with blocks: rebind"] {
        assert!(operations.of(name) > 0, "no {name:?} in:\n{operations}");
    }
    let always = [
        "blocks imported",
        "programs with programmatic edges",
        "rebinds that patched",
        "rebinds that rebuilt",
        "cache hits",
        "cache evictions",
    ];
    for name in always {
        assert!(programs.of(name) > 0, "no {name} in:\n{programs}");
    }
    assert_eq!(programs.of("blocks not imported"), 0);
    assert_eq!(programs.of("programs with branches side by side"), programs.of("programs built"));
    for name in ["programs with a gate", "programs with several passes to a body"] {
        let has_gates = test_driver().version() >= Version::new(13, 0);
        assert_eq!(programs.of(name) > 0, has_gates, "{name} in:\n{programs}");
    }
}

/// This is the one that runs under memcheck.
#[test]
fn eight_threads_that_do_all_but_loops_get_no_wrong_value() {
    let programs = stress(Mix::WithoutLoops, Length::Operations(8_000), 2, |_, _| Ok(())).programs;
    assert!(programs.of("blocks imported") > 0, "{programs}");
    assert_eq!(programs.of("programs with a gate"), 0);
}

/// A shape of loop that the driver cannot run faults once in about 10,000 of these operations.
#[test]
fn eight_threads_that_launch_replays_with_loops_fault_no_device() {
    let operations = if wants_gpu() { 80_000 } else { 2_000 };
    stress(Mix::Replays, Length::Operations(operations), 1, |_, _| Ok(()));
}
