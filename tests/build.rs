//! Compiles the suite's kernels for the simulator.

fn main() {
    for path in ["kernels", "sim/include"] {
        println!("cargo::rerun-if-changed={path}");
    }
    let mut build = cc::Build::new();
    build.cpp(true).std("c++17").include("sim/include");
    build.file("kernels/host.cpp").compile("cuda_suite_kernels");
}
