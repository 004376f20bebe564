//! The tasks that are Python scripts, because they drive Python's own tools: `bench`, `interop`, `dist` and `goldens`.

use std::path::PathBuf;
use std::process::Command;

use anyhow::Result;
use lockstep_runtimes::{PYTHON, Runtime};

use crate::{build, process, venv, workspace};

/// The crate that loads exports in fastembed and tract.
pub const CONSUMERS: &str = "scripts/consumers/Cargo.toml";

pub fn bench(parts: &[String]) -> Result<()> {
    let lockstep = build::run()?;
    process::run(script(python("peer")?, "bench.py").arg(lockstep).args(parts))
}

pub fn interop() -> Result<()> {
    let (lockstep, target) = (build::run()?, workspace::target_dir()?.join("interop"));
    for (subcommand, rest) in [("clippy", &["--", "--deny", "warnings"][..]), ("build", &[])] {
        process::run(
            workspace::cargo(subcommand)?
                .args(["--manifest-path", CONSUMERS])
                .args(rest)
                .env("CARGO_TARGET_DIR", &target),
        )?;
    }
    let mut interop = script(python("peer")?, "interop.py");
    process::run(
        interop.arg(lockstep).arg(target).env(Runtime::OnnxRuntime.variable(), Runtime::OnnxRuntime.find()?.path),
    )
}

pub fn dist() -> Result<()> {
    let lockstep = build::run()?;
    process::run(script(PYTHON.into(), "package.py").args(lockstep.parent()).arg(workspace::target_dir()?.join("dist")))
}

pub fn goldens() -> Result<()> {
    process::run(&mut script(python("goldens")?, "record_goldens.py"))
}

fn python(environment: &str) -> Result<PathBuf> {
    venv::python(environment, &workspace::root().join(format!("scripts/requirements-{environment}.txt")))
}

fn script(python: PathBuf, name: &str) -> Command {
    let mut command = Command::new(python);
    command.arg(workspace::root().join("scripts").join(name));
    command
}
