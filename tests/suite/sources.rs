//! Kernels from CUDA C++, and their names. These need NVRTC, which `cargo xtask nvrtc` fetches.

use std::{env, fs, path::PathBuf, process, thread};

use cuda_graph::{
    ConstPtr, DeviceBuffer, DevicePtr, ErrorKind, Grid, Module, Result,
    half::{bf16, f16},
    nvrtc::Source,
};
use cuda_suite::{Rig, refused, run, run_as_sm_75};

const STORE: &str = "__global__ void store(unsigned *out) { *out = VALUE; }";

const NAMED: &str = "
    namespace blas {
    template <class T> __global__ void scale(T *x, T by) { x[threadIdx.x] *= by; }
    template __global__ void scale<float>(float *, float);
    }
    enum class Sign { Plus, Minus };
    template <Sign S, unsigned N> __global__ void put(int *out) { *out = S == Sign::Plus ? N : -int(N); }
    namespace { __global__ void hidden(unsigned *out) { *out = 5; } }
    __global__ void fill(unsigned *out) { *out = 1; }
    __global__ void fill(unsigned *out, unsigned value) { *out = value; }
    extern \"C\" __global__ void plain(unsigned *out) { *out = 6; }
";

fn named() -> Source {
    Source::new(NAMED).template("blas::scale<unsigned>").template("put<Sign::Minus, 2 + 2>")
}

/// What the kernel of this name stores through its one parameter.
fn stored(t: &Rig, module: &Module, name: &str) -> Result<u32> {
    let (kernel, out) = (module.kernel::<(DevicePtr<u32>,)>(name)?, t.word(0)?);
    // SAFETY: one thread writes one word.
    t.stream.submit(unsafe { kernel.launch(Grid::new(1, 1), (&out,)) })?;
    Ok(out.to_vec()?[0])
}

fn value_of(t: &Rig, source: impl Into<Source>) -> Result<u32> {
    stored(t, &Module::compile(&t.context, source)?, "store")
}

struct Folder(PathBuf);

impl Folder {
    fn with(name: &str, files: &[(&str, &[u8])]) -> Self {
        let path = env::temp_dir().join(format!("cuda-suite {name} é {}", process::id()));
        fs::create_dir_all(&path).unwrap();
        files.iter().for_each(|(name, bytes)| fs::write(path.join(name), bytes).unwrap());
        Self(path)
    }
}

impl Drop for Folder {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.0);
    }
}

#[test]
fn a_string_compiles_to_kernels_that_run() {
    run(|t| {
        assert_eq!(value_of(t, STORE.replace("VALUE", "7"))?, 7);
        Ok(())
    });
}

#[test]
fn headers_defines_and_options_reach_the_compiler_and_the_last_of_a_name_counts() {
    run(|t| {
        let folder = Folder::with("include", &[("disk.h", b"#define DISK 300")]);
        let source = Source::new(format!("#include \"lib/sum.h\"\n{STORE}"))
            .header("lib/sum.h", "#error replaced")
            .header("lib/sum.h", "#include <disk.h>\n#define VALUE (OPTION + DISK + TWICE(TEN))")
            .include_dir(&folder.0)
            .define("TEN", 9)
            .define("TEN", 10)
            .define("TWICE(x)", "(2 * x)")
            .option("-DOPTION=4000");
        assert_eq!(source.compile(&t.context)?.warnings, "");
        assert_eq!(value_of(t, source)?, 4320);
        Ok(())
    });
}

#[test]
fn a_file_includes_the_headers_beside_it() {
    run(|t| {
        let text = format!("\u{feff}#include \"value.h\"\r\n{STORE}\r\n");
        let files: [(_, &[u8]); 4] = [
            ("main.cu", text.as_bytes()),
            ("value.h", b"#define VALUE \\\r\n 8\r\n"),
            ("marked.h", b"\xEF\xBB\xBF#define VALUE 8\r\n"),
            ("wide.cu", b"\xFF\xFEa\0"),
        ];
        let folder = Folder::with("file", &files);
        assert_eq!(value_of(t, Source::from_file(folder.0.join("main.cu"))?)?, 8);
        let marked = Source::new("#include <marked.h>").include_dir(&folder.0);
        refused(value_of(t, marked), ErrorKind::InvalidModule, &["marked.h(1)", "byte-order mark"]);
        refused(
            Source::from_file(folder.0.join("wide.cu")),
            ErrorKind::File,
            &["wide.cu", "UTF-8"],
        );
        refused(Source::from_file(folder.0.join("absent.cu")), ErrorKind::File, &["absent.cu"]);
        Ok(())
    });
}

#[test]
fn marks_line_ends_and_terminators_are_no_part_of_a_text_and_another_nul_is_refused() {
    run(|t| {
        let source = Source::new(format!("\u{feff}#include \"a.h\" // é\r\n{STORE}\0"));
        let good = source.clone().header("a.h", "\u{feff}#define VALUE \\\r\n 9\r\n\0");
        assert_eq!(value_of(t, good)?, 9);
        let cut = source.header("a.h", "#define VALUE 1\r\n\0 + 1");
        refused(value_of(t, cut), ErrorKind::InvalidArgument, &["line 2 of `a.h` holds a NUL"]);
        Ok(())
    });
}

#[test]
fn the_headers_of_narrow_floats_are_found() {
    run(|t| {
        let text = "#include <cuda_fp16.h>\n#include <cuda_bf16.h>
            __global__ void sum(float *out, __half a, __nv_bfloat16 b) { *out = float(a) + float(b); }";
        let sum =
            Module::compile(&t.context, text)?.kernel::<(DevicePtr<f32>, f16, bf16)>("sum")?;
        let out = DeviceBuffer::<f32>::zeroed(&t.context, 1)?;
        let args = (&out, f16::from_f32(1.5), bf16::from_f32(4.0));
        // SAFETY: one thread writes one float.
        t.stream.submit(unsafe { sum.launch(Grid::new(1, 1), args) })?;
        assert_eq!(out.to_vec()?, [5.5]);
        Ok(())
    });
}

#[test]
fn errors_and_warnings_have_their_files_and_lines() {
    run(|t| {
        let source = Source::new(format!("#include \"a.h\"\r\n\r\n{STORE}")).name("step.cu");
        let broken = source.clone().header("a.h", "\n__device__ int f() { return nobody; }");
        let phrases = ["cannot compile `step.cu`", "a.h(2)", "nobody", "step.cu(3)", "VALUE"];
        refused(value_of(t, broken), ErrorKind::InvalidModule, &phrases);
        refused(value_of(t, &source), ErrorKind::InvalidModule, &["step.cu(1)", "Source::header"]);
        let unused = source.header("a.h", "#define VALUE 1\n__device__ void f() { int idle; }");
        let warnings = unused.compile(&t.context)?.warnings;
        assert!(warnings.contains("a.h(2)") && warnings.contains("idle"), "{warnings}");
        Ok(())
    });
}

#[test]
fn what_the_compiler_cannot_take_is_refused_with_its_cause() {
    run(|t| {
        let (source, invalid) =
            (|| Source::new(STORE).define("VALUE", 1), ErrorKind::InvalidArgument);
        for (source, kind, phrase) in [
            (source().option("--no-such-option"), invalid, "--no-such-option"),
            (source().option("-DA\0"), invalid, "NUL"),
            (source().option("-dlto"), invalid, "no PTX"),
            (source().define("A=B", 1), invalid, "\"A=B\""),
            (source().define("A", "1\n2"), invalid, "one line"),
            (source().include_dir("no such folder"), ErrorKind::File, "`no such folder`"),
            (source().template("absent<int>"), ErrorKind::InvalidModule, "absent<int>"),
            (Source::new("#include <vector>"), ErrorKind::InvalidModule, "no standard library"),
            (Source::new(""), ErrorKind::NotFound, "the module has no kernels"),
        ] {
            refused(value_of(t, source), kind, &[phrase]);
        }
        Ok(())
    });
}

#[test]
fn a_place_without_nvrtc_is_refused_with_how_to_get_one() {
    run(|t| {
        let folder = Folder::with("nvrtc", &[("libnvrtc.so.12", b"cut short")]);
        // SAFETY: neither place has a library.
        let [absent, broken] =
            ["absent", ""].map(|name| unsafe { Source::new("").nvrtc(folder.0.join(name)) });
        let phrases = ["no NVRTC", "absent`", "pip install \"nvidia-cuda-nvrtc"];
        refused(absent.compile(&t.context), ErrorKind::Unavailable, &phrases);
        let phrases = ["libnvrtc.so.12` does not serve"];
        refused(broken.compile(&t.context), ErrorKind::Unavailable, &phrases);
        Ok(())
    });
}

#[test]
fn the_target_is_the_devices_unless_an_option_names_one() {
    let source = Source::new(STORE).define("VALUE", "__CUDA_ARCH__");
    run_as_sm_75(|t| {
        assert_eq!(value_of(t, &source)?, 750);
        Ok(())
    });
    run(|t| {
        assert_eq!(value_of(t, source.option("-arch=compute_80"))?, 800);
        Ok(())
    });
}

#[test]
fn kernels_have_their_cpp_names_also_in_ptx_that_was_kept() {
    run(|t| {
        let kept = named().compile(&t.context)?.ptx.replace('\n', "\r\n");
        for module in [Module::compile(&t.context, named())?, Module::from_ptx(&t.context, &kept)?]
        {
            for (name, expected) in [
                ("put<Sign::Minus, 2+2>", -4i32 as u32),
                ("hidden", 5),
                ("plain", 6),
                ("fill(unsigned *)", 1),
                ("_Z4fillPj", 1),
            ] {
                assert_eq!(stored(t, &module, name)?, expected, "{name}");
            }
            let floats = module.kernel::<(DevicePtr<f32>, f32)>("blas::scale<float>")?;
            let words = module.kernel::<(DevicePtr<u32>, u32)>("::blas::scale< unsigned int >")?;
            let (x, y) = (DeviceBuffer::from_slice(&t.context, &[1.5, 2.0])?, t.word(3)?);
            // SAFETY: each thread has an element.
            unsafe {
                t.stream.submit(floats.launch(Grid::new(1, 2), (&x, 2.0)))?;
                t.stream.submit(words.launch(Grid::new(1, 1), (&y, 5)))?;
            }
            assert_eq!((x.to_vec()?, y.to_vec()?), (vec![3.0, 4.0], vec![15]));
        }
        Ok(())
    });
}

#[test]
fn a_name_that_fits_no_kernel_or_several_lists_them() {
    run(|t| {
        let module = Module::compile(&t.context, named())?;
        let phrases = [
            "has `blas::scale<float>`, `blas::scale<unsigned int>`, ",
            "`plain`",
            "Source::template",
        ];
        for name in ["blas::scale<double>", "scale"] {
            refused(module.kernel::<()>(name), ErrorKind::NotFound, &phrases);
        }
        let phrases =
            ["`fill(unsigned int*)`, `fill(unsigned int*, unsigned int)`", "with its parameters"];
        refused(module.kernel::<()>("fill"), ErrorKind::InvalidArgument, &phrases);
        // SAFETY: the image is the compiler's.
        let fatbin =
            unsafe { Module::from_binary(&t.context, include_bytes!("../kernels/sample.fatbin")) }?;
        refused(fatbin.kernel::<()>("scale<float>"), ErrorKind::NotFound, &["mangled name"]);
        Ok(())
    });
}

#[test]
fn a_replay_optimizes_compiled_kernels_and_shows_their_cpp_names() {
    run(|t| {
        let (module, x) = (Module::compile(&t.context, named())?, t.word(1)?);
        let scale = module.kernel::<(DevicePtr<u32>, u32)>("blas::scale<unsigned>")?;
        // SAFETY: one thread has one element.
        let steps = [2, 3, 5].map(|by| unsafe { scale.launch(Grid::new(1, 1), (&x, by)) }.into());
        let mut replay = t.program_of(steps)?;
        replay.launch(&t.stream)?;
        assert_eq!(x.to_vec()?, [30]);
        let dot = replay.to_dot()?;
        assert_eq!(dot.matches("blas::scale<unsigned int>").count(), 3, "{dot}");
        assert_eq!(dot.matches("programmatic").count(), 2, "{dot}");
        let wrong = module.kernel::<(ConstPtr<f32>, f32)>("_ZN4blas5scaleIfEEvPT_S1_");
        refused(wrong, ErrorKind::InvalidArgument, &["kernel `blas::scale<float>`"]);
        Ok(())
    });
}

#[test]
fn threads_compile_at_once() {
    run(|t| {
        let compile =
            |value| Module::compile(&t.context, Source::new(STORE).define("VALUE", value));
        let modules = thread::scope(|scope| {
            [1, 2, 3, 4]
                .map(|value| scope.spawn(move || compile(value)))
                .map(|it| it.join().unwrap())
        });
        for (module, value) in modules.into_iter().zip(1..) {
            assert_eq!(stored(t, &module?, "store")?, value);
        }
        Ok(())
    });
}
