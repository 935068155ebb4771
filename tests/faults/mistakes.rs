//! What the simulator reports of kernels that go wrong.

use std::time::Duration;

use cuda_graph::{handles::DeviceMemory, *};
use cuda_sim::{Options, Sim};
use cuda_suite::{Rig, refused, simulator};

const PTX: &str = include_str!("../kernels/mistakes.ptx");
const ILLEGAL: &str = "ILLEGAL_ADDRESS";
const ONE: (u32, u32) = (1, 1);

fn rig(options: Options) -> Result<(Sim, Rig)> {
    let sim = simulator(options);
    let rig = Rig::new(&Context::with_driver(sim.driver(), 0)?)?;
    Ok((sim, rig))
}

fn launch(
    t: &Rig,
    (name, (blocks, threads)): (&str, (u32, u32)),
    data: &DeviceBuffer<u32>,
    at: i32,
) -> Result<Launch> {
    let kernel = Module::from_ptx(&t.context, PTX)?.kernel::<(DevicePtr<u32>, i32)>(name)?;
    // SAFETY: the simulator stops the kernel before any wrong access.
    Ok(unsafe { kernel.launch(Grid::new(blocks, threads).with_shared_bytes(10), (data, at)) })
}

/// Asserts that the device has faulted with this code, and that the one violation has these phrases.
#[track_caller]
fn assert_reported((sim, t): &(Sim, Rig), code: &str, phrases: &[&str]) {
    refused(t.stream.synchronize(), ErrorKind::DeviceFault, &[code]);
    let violations = sim.violations();
    assert!(
        violations.len() == 1 && phrases.iter().all(|it| violations[0].contains(it)),
        "{violations:#?}"
    );
}

/// Runs a kernel over the words 1, 0, 0, first with an index that is right and then with one that is wrong.
#[track_caller]
fn reports(
    kernel: (&str, (u32, u32)),
    [right, wrong]: [i32; 2],
    code: &str,
    phrases: &[&str],
) -> Result<()> {
    let both @ (_, t) = &rig(Options::default())?;
    let data = DeviceBuffer::from_slice(&t.context, &[1, 0, 0])?;
    t.stream.submit(launch(t, kernel, &data, right)?)?;
    t.stream.synchronize()?;
    t.stream.submit(launch(t, kernel, &data, wrong)?)?;
    assert_reported(both, code, &[phrases, &[&format!("kernel `{}`", kernel.0)]].concat());
    Ok(())
}

#[test]
fn an_access_just_outside_a_buffer_names_its_thread_its_bytes_and_its_statement() -> Result<()> {
    let kernel = ("write_global", (3, 40));
    let place = "thread (39, 0, 0) of block (2, 0, 0) is at `st.global.u32 [";
    reports(
        kernel,
        [2, 3],
        ILLEGAL,
        &["writes 4 bytes at 0x", "offset 12 of a buffer of 12 bytes", place],
    )?;
    reports(kernel, [0, -1], ILLEGAL, &["offset -4 of a buffer of 12 bytes"])?;
    reports(kernel, [0, i32::MAX], ILLEGAL, &["in no buffer"])?;
    reports(("read_pair", ONE), [0, 2], ILLEGAL, &["reads 8 bytes", "offset 8 of a buffer of 12"])?;
    reports(("count", ONE), [2, 3], ILLEGAL, &["atomically updates 4 bytes", "offset 12"])
}

#[test]
fn shared_local_and_constant_memory_have_exact_bounds() -> Result<()> {
    reports(
        ("read_shared", (1, 8)),
        [7, 8],
        ILLEGAL,
        &["offset 32 of shared variable", "first` of 32"],
    )?;
    reports(("read_shared", (1, 8)), [0, -1], ILLEGAL, &["offset -4 of shared variable"])?;
    reports(
        ("write_dynamic", ONE),
        [1, 2],
        ILLEGAL,
        &["offset 8 of dynamic shared memory of 10 bytes"],
    )?;
    reports(("read_local", ONE), [7, 8], ILLEGAL, &["offset 32 of local memory of 32 bytes"])?;
    reports(("read_constant", ONE), [3, 4], ILLEGAL, &["reads 4 bytes", "offset 16"])
}

#[test]
fn a_misaligned_access_is_reported() -> Result<()> {
    reports(("read_pair", ONE), [0, 1], "MISALIGNED_ADDRESS", &["misaligned", "reads 8 bytes"])
}

#[test]
fn freed_memory_is_found_behind_a_pointer_in_a_buffer() -> Result<()> {
    let both @ (_, t) = &rig(Options::default())?;
    let memory = DeviceMemory::zeroed(t.context.handle(), 4)?;
    let pointer = DeviceBuffer::from_slice(&t.context, bytemuck::cast_slice(&[memory.address()]))?;
    let write = launch(t, ("write_through", ONE), &pointer, 0)?;
    t.stream.submit(&write)?;
    t.stream.synchronize()?;
    drop(memory);
    t.context.trim()?;
    t.stream.submit(&write)?;
    assert_reported(both, ILLEGAL, &["uses freed memory: it writes 4 bytes"]);
    Ok(())
}

#[test]
fn threads_that_can_never_meet_are_reported() -> Result<()> {
    let never = "a barrier that can never complete: the 64 threads";
    reports(("part_ways", (1, 64)), [32, 16], "LAUNCH_TIMEOUT", &[never, "bar.warp.sync"])?;
    reports(("await_threads", (1, 64)), [64, 96], "LAUNCH_TIMEOUT", &[never, "bar.sync 1"])?;
    reports(
        ("shuffle", (1, 4)),
        [15, 7],
        "ILLEGAL_INSTRUCTION",
        &["mask 0x7 lacks", "thread (3, 0, 0)"],
    )
}

#[test]
fn a_kernel_that_never_ends_times_out() -> Result<()> {
    let mut options = Options::default();
    options.kernel_timeout = Duration::from_millis(50);
    let both @ (_, t) = &rig(options)?;
    t.stream.submit(launch(t, ("await_flag", (4, 64)), &t.word(0)?, 0)?)?;
    assert_reported(both, "LAUNCH_TIMEOUT", &["has not ended after 50ms", "kernel_timeout"]);
    Ok(())
}

#[test]
fn a_failed_assertion_and_endless_recursion_are_reported_and_a_trap_only_faults() -> Result<()> {
    reports(("check", ONE), [2, 3], "ASSERT", &["fails the assertion `at < 3` of mistakes.cu:"])?;
    reports(("recurse", ONE), [10, -1], ILLEGAL, &["overflows its stack"])?;
    let (sim, t) = &rig(Options::default())?;
    t.stream.submit(launch(t, ("check", ONE), &t.word(0)?, -1)?)?;
    refused(t.stream.synchronize(), ErrorKind::DeviceFault, &["LAUNCH_FAILED"]);
    assert_eq!(sim.violations(), [""; 0]);
    Ok(())
}

#[test]
fn what_cannot_be_simulated_is_named_when_a_thread_comes_to_it() -> Result<()> {
    reports(
        ("allocate", ONE),
        [0, 8],
        "ILLEGAL_INSTRUCTION",
        &["cannot run", "malloc", "`define_kernel`"],
    )
}

#[test]
fn a_report_has_the_line_of_the_source_if_the_ptx_has() -> Result<()> {
    let both @ (_, t) = &rig(Options::default())?;
    let ptx = ".version 8.4 .target sm_75 .entry k() {\n.loc 1 12 5\nst.global.u32 [0], 1; }\n.file 1 \"k.cu\"";
    let kernel = Module::from_ptx(&t.context, ptx)?.kernel::<()>("k")?;
    // SAFETY: the simulator stops the kernel before its access.
    t.stream.submit(unsafe { kernel.launch(Grid::new(1, 1), ()) })?;
    assert_reported(both, ILLEGAL, &["at 0x0,", "`st.global.u32 [0], 1` of k.cu:12"]);
    Ok(())
}

#[test]
fn an_outline_has_no_body_even_once_the_library_has_put_a_wait_in_it() -> Result<()> {
    for ptx in [".version 8.4 .entry k() {}", ".version 8.4 .target sm_90 .entry k() {}"] {
        let (sim, t) = &rig(Options::default())?;
        let kernel = Module::from_ptx(&t.context, ptx)?.kernel::<()>("k")?;
        // SAFETY: it has no body to run.
        assert!(t.stream.submit(unsafe { kernel.launch(Grid::new(1, 1), ()) }).is_err());
        assert!(sim.violations()[0].contains("`k` has no body"));
    }
    Ok(())
}

#[test]
fn a_compiled_kernel_that_writes_element_3_of_3_is_reported() -> Result<()> {
    let both @ (_, t) = &rig(Options::default())?;
    let scale = t.kernels.module.kernel::<(DevicePtr<f32>, f32, u32)>("scale")?;
    let x = DeviceBuffer::from_slice(&t.context, &[1.0; 3])?;
    // SAFETY: the simulator has guard bytes where a fourth element would be.
    t.stream.submit(unsafe { scale.launch(Grid::new(1, 4), (&x, 0.0, 4)) })?;
    assert_reported(
        both,
        ILLEGAL,
        &["kernel `scale` goes out of bounds", "offset 12 of a buffer of 12"],
    );
    Ok(())
}

#[test]
fn the_accesses_of_a_kernel_race_byte_by_byte_and_atomics_only_with_other_accesses() -> Result<()> {
    for (steps, race) in [
        ([("write_global", 1), ("write_global", 2)], None),
        ([("count", 1), ("count", 1)], None),
        (
            [("write_global", 1), ("write_global", 1)],
            Some("writes and kernel `write_global` writes 4 bytes"),
        ),
        (
            [("count", 1), ("write_global", 1)],
            Some("`count` atomically updates and kernel `write_global` writes"),
        ),
        (
            [("count", 1), ("read_pair", 0)],
            Some("atomically updates and kernel `read_pair` reads 4 bytes"),
        ),
    ] {
        let (sim, t) = &rig(Options::default())?;
        let (mut graph, data) = (Graph::new(&t.context)?, DeviceBuffer::zeroed(&t.context, 3)?);
        for (name, at) in steps {
            graph.add(launch(t, (name, ONE), &data, at)?, &[])?;
        }
        t.after(&graph.instantiate()?, &data)?;
        let races = sim.races();
        assert_eq!(races.len(), race.iter().len(), "{races:?}");
        assert!(race.is_none_or(|race| races[0].contains(race)), "{races:?}");
    }
    Ok(())
}
