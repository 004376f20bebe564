//! `cargo xtask test`.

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
    // The command-line tests start the worker, which `cargo test` alone does not leave beside `lockstep`.
    build::run()?;
    let mut test = workspace::compile("test")?;
    test.args(args.cargo);
    if !args.harness.is_empty() {
        test.arg("--").args(args.harness);
    }
    process::exit_code(&mut test)
}
