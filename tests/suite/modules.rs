//! Loading modules in each format.

use cuda_graph::{DevicePtr, ErrorKind, Grid, Module, Replay, sys::CUdevice_attribute};
use cuda_suite::{Outcome, Rig, refused, run};

const PTX: &str = include_str!("../kernels/sample.ptx");
const FATBIN: &[u8] = include_bytes!("../kernels/sample.fatbin");
/// By the major version of the compute capability that each is for.
const CUBINS: [(i32, &[u8]); 3] = [
    (7, include_bytes!("../kernels/sample.sm_75.cubin")),
    (8, include_bytes!("../kernels/sample.sm_80.cubin")),
    (9, include_bytes!("../kernels/sample.sm_90.cubin")),
];

fn load(t: &Rig, image: &[u8]) -> cuda_graph::Result<Module> {
    // SAFETY: the images are the compiler's, at most cut short.
    unsafe { Module::from_binary(&t.context, image) }
}

/// Runs the module's kernel after every handle to it is gone.
fn check(t: &Rig, module: Module) -> Outcome {
    let (sample, out) = (module.kernel::<(DevicePtr<u32>, u32)>("sample")?, t.word(0)?);
    // SAFETY: one thread writes one word.
    let (exec, _) = t.exec_of(unsafe { sample.launch(Grid::new(1, 1), (&out, 77)) })?;
    drop((module, sample));
    t.context.trim()?;
    exec.launch(&t.stream)?;
    assert_eq!(out.to_vec()?, [77]);
    Ok(())
}

#[test]
fn ptx_loads_with_or_without_a_terminator() {
    run(|t| {
        check(t, Module::from_ptx(&t.context, PTX)?)?;
        check(t, Module::from_ptx(&t.context, &format!("{PTX}\0"))?)
    });
}

#[test]
fn a_fatbin_loads_from_any_alignment() {
    run(|t| check(t, load(t, &[&[0], FATBIN].concat()[1..])?));
}

#[test]
fn a_compressed_fatbin_loads_by_its_ptx_or_its_machine_code() {
    run(|t| {
        check(t, load(t, include_bytes!("../kernels/sample.zstd.fatbin"))?)?;
        check(t, load(t, include_bytes!("../kernels/sample.lz4.fatbin"))?)
    });
}

#[test]
fn ptx_that_is_too_new_for_the_driver_or_the_gpu_is_refused_with_the_remedy() {
    run(|t| {
        let load = |header| {
            Module::from_ptx(
                &t.context,
                &format!("{header} .address_size 64 .entry k() {{ ret; }}"),
            )
        };
        load(".version 8.4 .target sm_75")?;
        let phrases = ["UNSUPPORTED_PTX_VERSION", "update the driver"];
        refused(load(".version 9.9 .target sm_75"), ErrorKind::InvalidModule, &phrases);
        let phrases = ["INVALID_PTX", "does not support .target sm_90"];
        refused(load(".version 7.0 .target sm_90"), ErrorKind::InvalidModule, &phrases);
        Ok(())
    });
}

#[test]
fn a_cubin_loads_on_its_architecture_and_says_so_on_another() {
    run(|t| {
        let attribute = CUdevice_attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR;
        let ours = t.context.handle().attribute(attribute)?;
        for (major, cubin) in CUBINS {
            if major == ours {
                check(t, load(t, cubin)?)?;
            } else {
                refused(load(t, cubin), ErrorKind::InvalidModule, &["another GPU architecture"]);
            }
        }
        Ok(())
    });
}

#[test]
fn broken_ptx_gives_the_compilers_log() {
    run(|t| {
        let broken = PTX.replace(".param .u32", ".param .wrong");
        let phrases = ["CUDA_ERROR_INVALID_PTX", "the JIT compiler says", ".wrong"];
        refused(Module::from_ptx(&t.context, &broken), ErrorKind::InvalidModule, &phrases);
        Ok(())
    });
}

#[test]
fn what_is_no_whole_image_never_reaches_the_driver() {
    run(|t| {
        let no_driver_call = |result, phrase| {
            assert_eq!(refused(result, ErrorKind::InvalidModule, &[phrase]).code(), None);
        };
        for text in ["", "hello", ".version\0 8.4", "\x7fELF\x02\x01 .version"] {
            no_driver_call(Module::from_ptx(&t.context, text), "not PTX");
        }
        no_driver_call(load(t, b""), "neither a cubin nor a fatbin");
        no_driver_call(load(t, PTX.as_bytes()), "from_ptx");
        for image in [FATBIN, CUBINS[2].1] {
            (6..image.len()).for_each(|len| no_driver_call(load(t, &image[..len]), "cut short"));
        }
        Ok(())
    });
}

#[test]
fn a_missing_kernel_is_named() {
    run(|t| {
        refused(t.kernels.module.kernel::<()>("absent"), ErrorKind::NotFound, &["`absent`"]);
        refused(t.kernels.module.kernel::<()>("fold\0"), ErrorKind::InvalidArgument, &["NUL"]);
        Ok(())
    });
}

/// Under compute-sanitizer, building it does wait.
#[test]
fn the_first_program_is_built_while_a_stream_waits_for_the_host() {
    run(|t| {
        let count = t.word(3)?;
        let gate = t.gate()?;
        let mut replay = Replay::builder(&t.context)
            .program(|p| p.do_while(&count, |p| p.run(t.kernels.count_down(&count))))?;
        gate.open();
        replay.launch(&t.stream)?;
        assert_eq!(count.to_vec()?, [0]);
        Ok(())
    });
}
