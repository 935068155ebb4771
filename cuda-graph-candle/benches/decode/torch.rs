//! PyTorch's side, in a process that decodes a round whenever it is asked to.

use std::{
    io::{BufRead, BufReader, Write},
    process::{Child, ChildStdout, Command, Stdio},
    time::Duration,
};

use anyhow::{Context, Result};

pub struct Torch {
    process: Child,
    answers: BufReader<ChildStdout>,
}

impl Torch {
    /// Returns once it has its graph, so that its start is beside nothing that is timed.
    pub fn start(tokens: usize, rows: usize) -> Result<Self> {
        let mut process = Command::new("python3")
            .args(["-c", include_str!("baseline.py"), &tokens.to_string(), &rows.to_string()])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .context("cannot start python3")?;
        let answers = BufReader::new(process.stdout.take().context("it has no output")?);
        let mut torch = Self { process, answers };
        torch.round().map(|_| torch)
    }

    pub fn round(&mut self) -> Result<Duration> {
        let mut ask = || -> Result<Duration> {
            let mut answer = String::new();
            writeln!(self.process.stdin.as_ref().context("it has no input")?)?;
            self.answers.read_line(&mut answer)?;
            Ok(Duration::try_from_secs_f64(answer.trim().parse()?)?)
        };
        ask().context("the baseline gave no time; it needs a python3 with PyTorch for CUDA")
    }
}

impl Drop for Torch {
    fn drop(&mut self) {
        // This closes its input, at which it ends.
        let _ = self.process.wait();
    }
}
