//! The workspace's development commands: `cargo xtask COMMAND`.

mod bench;
mod bindgen;
mod bundle;
mod candle;
mod chart;
mod kernels;
mod models;
mod package;
mod python;
mod test;
mod wheel;
mod workspace;

use std::{path::Path, process::ExitCode};

use anyhow::{Result, bail};

use crate::workspace::Mode;

const USAGE: &str = "usage: cargo xtask COMMAND

  test                     every test that needs no GPU, the loom models included, except those of
                           cuda-graph-candle, which `candle test` runs
  test-gpu [ARGS]          the suite, the manual and the real libraries on a GPU; ARGS go to the test
                           harness, and with none the fault sweep runs too
  bench [ARGS]             the benchmarks, on a GPU; ARGS are --json, --no-context and names
  check-package            build and run outside users from the packages and from a git URL
  bundle DIR [PART]..      binaries and a `run` script for a GPU host without Rust; the parts are
                           suite, libraries, faults, bench, stress and examples, and by default all
  bundle --candle DIR      the same for cuda-graph-candle: its GPU tests, benchmarks and example
  candle COMMAND [ARGS]    cargo in cuda-graph-candle, which builds `--features cuda` without a
                           GPU or a toolkit (needs pip)
  check-models             load real models on the simulator, and compare them with what Python
                           reads (needs pip and the Hugging Face hub)
  check-python             ruff and mypy on the Python files (needs pip)
  bindgen [--check]        regenerate cuda-sys's bindings (needs pip and libclang)
  chart [--check]          redraw the chart of docs/reference/performance.md
  kernels [--check]        recompile the committed GPU code (needs pip)
  nvrtc                    fetch NVRTC, so that plain `cargo test` finds it (needs pip)";

fn run(args: &[&str]) -> Result<()> {
    match args {
        ["test"] => test::without_gpu(),
        ["test-gpu", rest @ ..] => test::on_gpu(rest),
        ["bench", rest @ ..] => bench::run(rest),
        ["check-package"] => package::run(),
        ["check-models"] => models::check(),
        ["check-python"] => python::check(),
        ["candle", command, rest @ ..] => candle::run(command, rest),
        ["bundle", "--candle", dir] => bundle::candle(Path::new(dir)),
        ["bundle", "--candle", ..] => bail!("`bundle --candle` takes one folder\n\n{USAGE}"),
        ["bundle", dir, parts @ ..] => bundle::run(Path::new(dir), parts),
        ["bindgen"] => bindgen::run(Mode::Write),
        ["bindgen", "--check"] => bindgen::run(Mode::Check),
        ["chart"] => chart::run(Mode::Write),
        ["chart", "--check"] => chart::run(Mode::Check),
        ["kernels"] => kernels::run(Mode::Write),
        ["kernels", "--check"] => kernels::run(Mode::Check),
        ["nvrtc"] => wheel::nvrtc().map(|folder| println!("NVRTC is in {}", folder.display())),
        ["help" | "--help" | "-h"] => {
            println!("{USAGE}");
            Ok(())
        }
        _ => bail!("no such command: `{}`\n\n{USAGE}", args.join(" ")),
    }
}

fn main() -> ExitCode {
    let args: Vec<String> = std::env::args().skip(1).collect();
    match run(&args.iter().map(String::as_str).collect::<Vec<_>>()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}
