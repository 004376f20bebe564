//! `cargo xtask test`.

use std::env::consts::EXE_SUFFIX;
use std::process::ExitCode;

use anyhow::Result;

use crate::{build, process, workspace};

#[derive(clap::Args)]
pub struct Args {
    /// Arguments for `cargo test`, such as part of a test's name
    #[arg(allow_hyphen_values = true)]
    cargo: Vec<String>,
    /// Arguments for the test programs
    #[arg(last = true)]
    harness: Vec<String>,
}

pub fn run(args: Args) -> Result<ExitCode> {
    // Tests start the worker, which `cargo test` alone may not build, and which the docs' examples are not beside.
    let worker = build::run()?.with_file_name(format!("lockstep-torch{EXE_SUFFIX}"));
    let mut test = workspace::compile("test")?;
    test.args(args.cargo).env("LOCKSTEP_WORKER", worker);
    if !args.harness.is_empty() {
        test.arg("--").args(args.harness);
    }
    process::exit_code(&mut test)
}
