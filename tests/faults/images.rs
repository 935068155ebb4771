//! The simulator refuses the modules, launches and updates that the driver it poses as would.

use std::ptr;

use cuda_graph::{
    Change, Context, DeviceBuffer, DevicePtr, ErrorKind, Grid, Module, Replay, Result, Transfer,
    sys::{CUresult, Version},
    transfer::{convert, load_kernels},
};
use cuda_sim::{Options, Sim};
use cuda_suite::{Hopper, PTX, on_sim, refused};

fn posing(version: (u8, u8), compute_capability: (u8, u8)) -> Options {
    let mut options = Options::default();
    options.version = Version::new(version.0, version.1);
    options.compute_capability = compute_capability;
    options
}

fn open(options: Options) -> Context {
    Context::with_driver(Sim::with_options(options).unwrap().driver(), 0).unwrap()
}

fn code<T>(outcome: Result<T>) -> u32 {
    outcome.map_or_else(|error| error.code().expect("the driver was asked").0, |_| 0)
}

#[test]
fn ptx_must_suit_the_driver_and_the_gpu() {
    for (version, capability, ptx, expected) in [
        ((12, 4), (9, 0), ".version 8.4 .target sm_90a", 0),
        ((12, 4), (9, 0), ".version 8.5 .target sm_75", 222),
        ((12, 4), (9, 0), ".version 9.0 .target sm_75", 222),
        ((12, 8), (9, 0), ".version 8.7 .target sm_52, debug", 0),
        ((13, 0), (9, 0), "/* first */ .version 9.0 .target sm_75", 0),
        ((13, 0), (9, 0), ".version 9.1 .target sm_75", 222),
        ((13, 0), (8, 9), ".version 8.4 .target sm_90", 218),
        ((13, 0), (9, 0), ".version 8.4 .target sm_89 .func f { griddepcontrol.wait; }", 218),
        ((13, 0), (10, 0), ".version 8.4 .target sm_90a", 218),
        ((13, 0), (10, 3), ".version 8.8 .target sm_100f", 0),
        ((13, 0), (12, 0), ".version 8.8 .target sm_100f", 218),
        ((13, 0), (9, 0), ".version 8.4 .entry k(.param .b8 x[32764]) {}", 0),
        ((13, 0), (9, 0), ".version 8.4 .entry k(.param .b8 x[32765]) {}", 218),
        ((13, 0), (9, 0), ".version 8.0 .entry k(.param .b8 x[5000]) {}", 218),
        ((13, 0), (9, 0), ".version 8.4 .entry k(.param .b8 x[0]) {}", 218),
    ] {
        let loaded = Module::from_ptx(&open(posing(version, capability)), ptx);
        assert_eq!(code(loaded), expected, "{ptx} on {version:?}, {capability:?}");
    }
}

#[test]
fn machine_code_must_be_of_the_gpus_generation() {
    let cubin = &include_bytes!("../kernels/sample.sm_80.cubin")[..];
    let fatbin = &include_bytes!("../kernels/sample.lz4.fatbin")[..];
    for (capability, image, expected) in [
        ((8, 6), cubin, 0),
        ((7, 5), cubin, 209),
        ((9, 0), cubin, 209),
        ((8, 9), fatbin, 0),
        ((10, 0), fatbin, 209),
    ] {
        // SAFETY: it is as the compiler wrote it.
        let loaded = unsafe { Module::from_binary(&open(posing((13, 0), capability)), image) };
        assert_eq!(code(loaded), expected, "{capability:?}");
    }
}

/// The offsets are those in the cubins that ptxas 13.0 makes of it.
#[test]
fn an_aligned_parameter_lies_where_it_does_on_each_gpu() -> Result<()> {
    let ptx = ".version 8.4 .target sm_75
        .entry small(.param .align 128 .b8 map[128], .param .u32 z) {}
        .entry large(.param .align 128 .b8 map[128], .param .b8 x[20000]) {}";
    for (capability, expected) in [((8, 9), [32, 0]), ((9, 0), [112, 112]), ((12, 0), [0, 0])] {
        let module = Module::from_ptx(&open(posing((13, 0), capability)), ptx)?;
        for (name, offset) in ["small", "large"].into_iter().zip(expected) {
            let function = module.handle().function(name)?;
            let offsets = [0, 1].map(|index| function.params()[index].offset);
            assert_eq!(offsets, [offset, offset + 128], "{name} on {capability:?}");
        }
    }
    Ok(())
}

#[test]
fn a_raw_launch_must_keep_to_the_kernels_bounds() {
    on_sim(Options::default(), |t, sim| {
        sim.define_kernel("k", |_| {});
        for (directive, blocks, threads, expected) in [
            (".maxntid 128, 1, 1", 1, 128, 0),
            (".maxntid 16, 8", 1, 256, 1),
            (".reqntid 128", 1, 128, 0),
            (".reqntid 128", 1, 64, 1),
            (".explicitcluster", 1, 1, 912),
            (".reqnctapercluster 2", 4, 1, 0),
            (".reqnctapercluster 2", 3, 1, 912),
            (".reqnctapercluster 16", 16, 1, 912),
        ] {
            let ptx = format!(".version 8.4 .target sm_90 .entry k() {directive} {{}}");
            let kernel = Module::from_ptx(&t.context, &ptx)?.handle().function("k")?;
            let (raw, stream, none) =
                (kernel.as_raw(), t.stream.handle().as_raw(), ptr::null_mut());
            // SAFETY: the kernel does nothing, and outlives its launch.
            let launched = t.raw(|driver| unsafe {
                driver.cuLaunchKernel(raw, blocks, 1, 1, threads, 1, 1, 0, stream, none, none)
            });
            t.stream.synchronize()?;
            assert_eq!(code(launched), expected, "{directive}");
        }
        Ok(())
    });
}

#[test]
fn a_cluster_must_suit_the_gpu_and_the_kernel() {
    for (capability, directive) in [((8, 9), ""), ((9, 0), ".maxclusterrank 2")] {
        on_sim(posing((13, 0), capability), |t, sim| {
            sim.define_kernel("k", |_| {});
            let ptx = format!(".version 8.4 .entry k() {directive} {{}}");
            let kernel = Module::from_ptx(&t.context, &ptx)?.kernel::<()>("k")?;
            // SAFETY: the kernel does nothing.
            let launch = unsafe { kernel.launch(Grid::new(4, 1).with_cluster(4), ()) };
            refused(t.stream.submit(launch), ErrorKind::InvalidArgument, &["set another size"]);
            Ok(())
        });
    }
    let refusal = Hopper::load(&open(posing((13, 0), (8, 0)))).map(drop);
    refused(refusal, ErrorKind::InvalidModule, &["sm_90", "no newer than the GPU"]);
}

#[test]
fn only_a_later_driver_updates_a_fill_of_rows() {
    for (version, is_taken) in [((12, 4), false), ((12, 6), true)] {
        on_sim(posing(version, (9, 0)), |t, _| {
            let bytes = DeviceBuffer::<u8>::zeroed(&t.context, 8)?;
            // SAFETY: both rows are within the buffer, which outlives the graphs.
            let fill = |value| unsafe {
                t.foreign_graph(|d, f| {
                    d.cuMemsetD2D8Async(bytes.address(), 4, value, 1, 2, f.stream())
                })
            };
            let (graph, nodes) = fill(1)?;
            let mut exec = graph.instantiate()?;
            exec.update(&fill(1)?.0)?;
            for outcome in
                [exec.change_node(&nodes[0], Change::new().value(2u8)), exec.update(&fill(3)?.0)]
            {
                let expected = if is_taken { Ok(()) } else { Err(ErrorKind::UpdateRefused) };
                assert_eq!(outcome.map_err(|error| error.kind()), expected);
            }
            Ok(())
        });
    }
}

#[test]
fn a_kernel_of_machine_code_needs_its_body_only_when_it_runs() -> Result<()> {
    let sim = Sim::new()?;
    let context = Context::with_driver(sim.driver(), 0)?;
    // SAFETY: it is as the compiler wrote it.
    let module =
        unsafe { Module::from_binary(&context, include_bytes!("../kernels/sample.lz4.fatbin")) }?;
    let sample = module.kernel::<(DevicePtr<u32>, u32)>("sample")?;
    assert_eq!(sim.violations(), [""; 0]);
    // SAFETY: it has no body to run.
    let launch = unsafe { sample.launch(Grid::new(1, 1), (None::<&DeviceBuffer<u32>>, 0)) };
    assert!(cuda_graph::Stream::new(&context)?.submit(launch).is_err());
    assert!(sim.violations()[0].contains("`sample` has no body"));
    Ok(())
}

#[test]
fn kernels_that_did_not_load_with_the_context_are_reported_and_tried_again() -> Result<()> {
    const NO_COMPILER: CUresult = CUresult::CUDA_ERROR_JIT_COMPILER_NOT_FOUND;
    let sim = Sim::new()?;
    sim.fail_next("cuModuleLoadDataEx", NO_COMPILER);
    let context = Context::with_driver(sim.driver(), 0)?;
    sim.fail_next("cuModuleLoadDataEx", NO_COMPILER);
    refused(load_kernels(&context), ErrorKind::Unavailable, &["PTX compiler"]);
    load_kernels(&context)?;

    let loads = sim.calls("cuModuleLoadDataEx");
    let floats = DeviceBuffer::<f32>::zeroed(&context, 1)?;
    let _copy = Transfer::new(convert(&DeviceBuffer::<u8>::zeroed(&context, 1)?), &floats)?;
    assert_eq!(sim.calls("cuModuleLoadDataEx"), loads);
    Ok(())
}

#[test]
fn ptx_that_does_not_compile_with_its_waits_is_loaded_as_it_is() {
    on_sim(Options::default(), |t, sim| {
        // With its twins, and without them.
        (0..2).for_each(|_| sim.fail_next("cuModuleLoadDataEx", CUresult::CUDA_ERROR_INVALID_PTX));
        let fold = Module::from_ptx(&t.context, PTX)?.kernel::<(DevicePtr<u32>, u32)>("fold")?;
        let state = t.word(0)?;
        // SAFETY: one thread touches the one element.
        let step = || unsafe { fold.launch(Grid::new(1, 1), (&state, 1)) };
        let mut replay =
            Replay::builder(&t.context).program(|p| p.run(step()).and(p.run(step())))?;
        assert!(
            replay
                .explain()?
                .ends_with("s1: its kernel is of PTX that did not compile with a wait\n")
        );
        replay.launch(&t.stream)?;
        assert_eq!(state.to_vec()?, [4]);
        Ok(())
    });
}
