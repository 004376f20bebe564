//! `cargo xtask lint`.

use std::process::{Command, ExitCode};

use anyhow::Result;

use crate::{process, venv, workspace};

/// Runs every check, the quick ones first, so that one run shows all that there is to fix.
pub fn run() -> Result<ExitCode> {
    let scripts = workspace::root().join("scripts");
    let python = venv::python("lint", &scripts.join("requirements-lint.txt"))?;
    let mut checks = Vec::new();
    for folder in [scripts, workspace::root().join("python")] {
        for tool in [&["ruff", "format", "--check"][..], &["ruff", "check"], &["mypy"]] {
            let mut command = Command::new(&python);
            command.arg("-m").args(tool).arg(".").current_dir(&folder);
            checks.push(command);
        }
    }

    let mut rustfmt = workspace::cargo("fmt")?;
    rustfmt.args(["--all", "--check"]);
    let mut consumers = workspace::cargo("fmt")?;
    consumers.args(["--check", "--manifest-path", crate::scripts::CONSUMERS]);
    let mut clippy = workspace::compile("clippy")?;
    clippy.args(["--all-targets", "--", "--deny", "warnings"]);
    let mut rustdoc = workspace::compile("doc")?;
    rustdoc.args(["--no-deps", "--lib", workspace::WITH_TEST_FEATURES]).env("RUSTDOCFLAGS", "--deny warnings");

    checks.extend([rustfmt, consumers, clippy, rustdoc]);
    let failures: Vec<_> = checks.into_iter().filter_map(|mut check| process::run(&mut check).err()).collect();
    for failure in &failures {
        eprintln!("error: {failure:#}");
    }
    Ok(if failures.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
