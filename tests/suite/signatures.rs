//! Signatures that the PTX shows to be wrong, and those that it does not.

use bytemuck::{Pod, Zeroable};
use cuda_graph::{
    Condition, ConstPtr, DevicePtr, ErrorKind::InvalidArgument, Module, Struct, half::f16,
};
use cuda_suite::{refused, run};

type In = ConstPtr<f32>;
type Out = DevicePtr<f32>;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
struct Bits(u32);

#[test]
fn a_float_passes_for_no_integer_or_pointer_and_those_for_no_float() {
    run(|t| {
        let text = "__global__ void a(unsigned *x, unsigned len, int by) { x[len] = by; }
            __global__ void b(float x, double y) {}";
        let module = Module::compile(&t.context, text)?;
        module.kernel::<(DevicePtr<u32>, u32, i32)>("a")?;
        let phrases =
            ["kernel `a`", "parameter 0 is a pointer", "is `f64`", "make that a `DevicePtr`"];
        refused(module.kernel::<(f64, f32, f32)>("a"), InvalidArgument, &phrases);
        let phrases = ["parameter 2 is a 32-bit integer", "is `f32`", "`u32` or `i32`"];
        refused(module.kernel::<(u64, u32, f32)>("a"), InvalidArgument, &phrases);

        module.kernel::<(f32, f64)>("b")?;
        let phrases = ["parameter 0 is a `float`", "is `i32`", "make that `f32`"];
        refused(module.kernel::<(i32, f64)>("b"), InvalidArgument, &phrases);
        let phrases = ["parameter 1 is a `double`", "is `DevicePtr<f16>`", "make that `f64`"];
        refused(module.kernel::<(f32, DevicePtr<f16>)>("b"), InvalidArgument, &phrases);
        refused(module.kernel::<(f32, Condition)>("b"), InvalidArgument, &["`Condition`"]);
        refused(module.kernel::<(f32, usize)>("b"), InvalidArgument, &["`usize`"]);
        Ok(())
    });
}

#[test]
fn a_pointer_to_one_float_type_passes_for_none_to_the_other() {
    run(|t| {
        let text = "template <class T> __global__ void a(const double *__restrict__ x, T *y) {}
            template __global__ void a<float>(const double *, float *);";
        let module = Module::compile(&t.context, text)?;
        module.kernel::<(ConstPtr<f64>, Out)>("a<float>")?;
        module.kernel::<(ConstPtr<u8>, DevicePtr<[f32; 4]>)>("a<float>")?;
        let phrases = ["parameter 0 is a `const double*`", "is `ConstPtr<f32>`", "`f64` elements"];
        refused(module.kernel::<(In, Out)>("a<float>"), InvalidArgument, &phrases);
        let wrong = module.kernel::<(ConstPtr<f64>, DevicePtr<f64>)>("a<float>");
        refused(wrong, InvalidArgument, &["parameter 1 is a `float*`", "`f32` elements"]);
        Ok(())
    });
}

#[test]
fn what_has_no_certain_type_on_either_side_passes() {
    run(|t| {
        let ptx = ".version 8.4 .target sm_75 .address_size 64
            .entry bits(.param .b32 a, .param .b64 b, .param .align 4 .b8 c[4]) { ret; }
            .entry typed(.param .f32 a, .param .u64 b, .param .u16 c) { ret; }";
        let module = Module::from_ptx(&t.context, ptx)?;
        module.kernel::<(f32, f64, f32)>("bits")?;
        module.kernel::<(u32, Out, i32)>("bits")?;
        module.kernel::<(Bits, [f32; 2], f16)>("typed")?;
        module.kernel::<(Struct<(f32,)>, u64, i16)>("typed")?;
        refused(module.kernel::<(u32, u64, u16)>("typed"), InvalidArgument, &["a `float`"]);
        Ok(())
    });
}

/// Each kernel writes through its first parameter, and reads through its second.
const WRITERS: [&str; 8] = [
    "out[threadIdx.x] = in[threadIdx.x];",
    "if (threadIdx.x < n) out[threadIdx.x * n + 1] = *in;",
    "for (size_t i = threadIdx.x; i < n; i += blockDim.x) out[i] += in[i];",
    "for (size_t i = n; i-- > 0;) out[i] = in[n - i];",
    "atomicAdd(out + int(*in), 1.0f);",
    "out[((const long long *)in)[threadIdx.x]] = 1;",
    "*(float4 *)((char *)out + n) = *(const float4 *)in;",
    "__shared__ float tile[64]; tile[threadIdx.x] = in[threadIdx.x]; __syncthreads(); *out = tile[n];",
];

/// In these the second pointer is near a store, and is not certainly its address.
const BYSTANDERS: [&str; 10] = [
    "if (in == out) out[0] = 1; else out[n] = in[1];",
    "for (const float *at = in; at != in + n; at++) out[at - in] = *at;",
    "out[(const float *)n - in] = 1;",
    "out[in == out] = 1; if (in > out) out[2] = 2;",
    "const float *from = n ? in : out; out[1] = *from;",
    "*(const float **)out = in;",
    "out[(size_t)in % 16] = 1; ((char *)out)[(size_t)in & 15] = 2;",
    "float *both[] = {out, (float *)in}; *both[n % 2] = *both[1 - n % 2];",
    "*out = atomicAdd((int *)in, 0) + atomicCAS((int *)in + 1, 0, 0);",
    "*out = atomicAdd((float *)in, 0.0f) + atomicAdd((double *)in + 1, 0.0) + atomicMax((unsigned *)in + 4, 0u);",
];

#[test]
fn a_const_pointer_is_refused_just_where_the_kernel_writes_through_it() {
    run(|t| {
        let bodies = WRITERS.iter().chain(&BYSTANDERS).enumerate();
        let kernels = bodies.clone().map(|(index, body)| {
            format!(
                "__global__ void k{index}(float *out, const float *in, size_t n) {{ {body} }}\n"
            )
        });
        // Where two pointers are equal, a compiler may store through the earlier parameter.
        let swapped =
            "__global__ void swapped(const float *in, float *out) { if (in == out) *out = 1; }";
        let module = Module::compile(&t.context, String::from_iter(kernels) + swapped)?;
        module.kernel::<(In, Out)>("swapped")?;
        for (index, body) in bodies {
            let name = format!("k{index}");
            module.kernel::<(Out, In, u64)>(&name).map_err(|error| format!("{body}: {error}"))?;
            if index < WRITERS.len() {
                let phrases =
                    [&name, "writes through its parameter 0", "`ConstPtr<f32>`", "a `DevicePtr`"];
                refused(module.kernel::<(In, In, u64)>(&name), InvalidArgument, &phrases);
            }
        }
        Ok(())
    });
}

#[test]
fn a_const_pointer_in_a_struct_is_refused_by_its_offset() {
    type Job<A, B> = Struct<(u8, Struct<(A, u32)>, Struct<[B; 2]>)>;
    run(|t| {
        let text = "struct View { const float *data; unsigned len; };
            struct Job { char tag; View from; float *to[2]; };
            __global__ void k(int at, Job job) { job.to[1][at] = job.from.data[at] + *job.to[0]; }";
        let module = Module::compile(&t.context, text)?;
        module.kernel::<(i32, Job<In, Out>)>("k")?;
        module.kernel::<(i32, Struct<(u8, In, u32, In, Out)>)>("k")?;
        let phrases =
            ["at byte 32 of its parameter 1", "Struct<[ConstPtr<f32>; 2]>", "a `DevicePtr`"];
        refused(module.kernel::<(i32, Job<In, In>)>("k"), InvalidArgument, &phrases);
        Ok(())
    });
}
