//! `cargo xtask test`.

use std::env;
use std::env::consts::EXE_SUFFIX;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};

use anyhow::Result;

use crate::{build, process, venv, workspace};

#[derive(clap::Args)]
pub struct Args {
    /// Run only the Python package's tests, and pass the arguments to pytest
    #[arg(long)]
    python: bool,
    /// Arguments for `cargo test`, such as part of a test's name. With a name, the Python tests are left out
    #[arg(allow_hyphen_values = true)]
    cargo: Vec<String>,
    /// Arguments for the test programs
    #[arg(last = true)]
    harness: Vec<String>,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let lockstep = build::run()?;
    if args.python {
        return test_python(&lockstep, &args.cargo);
    }
    // Tests start the worker, which `cargo test` alone may not build, and which the docs' examples are not beside.
    let worker = lockstep.with_file_name(format!("lockstep-torch{EXE_SUFFIX}"));
    let mut test = workspace::compile("test")?;
    test.args(&args.cargo).env("LOCKSTEP_WORKER", worker);
    if !args.harness.is_empty() {
        test.arg("--").args(&args.harness);
    }
    let rust = process::exit_code(&mut test)?;
    let is_filtered = !args.harness.is_empty() || args.cargo.iter().any(|argument| !argument.starts_with('-'));
    let python = if is_filtered { ExitCode::SUCCESS } else { test_python(&lockstep, &[])? };
    Ok(if rust == ExitCode::SUCCESS { python } else { rust })
}

/// The Python with torch and transformers that the tests and the real models are run against.
pub fn reference_python() -> Result<PathBuf> {
    venv::python("reference", &workspace::root().join("python/tests/requirements.txt"))
}

fn test_python(lockstep: &Path, arguments: &[String]) -> Result<ExitCode> {
    let inherited = env::var_os("PATH").unwrap_or_default();
    let path = env::join_paths(lockstep.parent().map(Path::to_owned).into_iter().chain(env::split_paths(&inherited)))?;
    let mut pytest = Command::new(reference_python()?);
    pytest.args(["-B", "-m", "pytest"]).args(arguments).current_dir(workspace::root().join("python"));
    process::exit_code(pytest.env("PATH", path))
}
