//! `cargo xtask check-python`: formats, lints and types the Python files.

use std::process::Command;

use anyhow::Result;

use crate::{candle, models, wheel, workspace};

/// ruff and mypy, with what mypy needs.
const TOOLS: [(&str, &str); 5] = [
    ("ruff", "0.14.0"),
    ("mypy", "1.18.2"),
    ("mypy-extensions", "1.1.0"),
    ("pathspec", "0.12.1"),
    ("typing-extensions", "4.15.0"),
];

pub fn check() -> Result<()> {
    let tools = wheel::fetch_together("ruff-0.14-mypy-1.18", &TOOLS)?;
    let scripts = [candle::folder().join("benches/decode/baseline.py"), models::script()];
    for check in ["format --check", "check"] {
        let mut ruff = Command::new(tools.join("bin/ruff"));
        workspace::run(
            ruff.args(check.split(' ')).args(["--no-cache", "--line-length=120"]).args(&scripts),
        )?;
    }
    // The packages that they import are not installed, so their types are not known.
    workspace::run(
        Command::new("python3")
            .env("PYTHONPATH", &tools)
            .args(["-m", "mypy", "--strict", "--ignore-missing-imports", "--cache-dir"])
            .arg(workspace::target().join("mypy"))
            .args(&scripts),
    )
}
