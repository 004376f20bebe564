//! `cargo xtask build`.

use std::env::consts::EXE_SUFFIX;
use std::path::PathBuf;

use anyhow::Result;
use lockstep_runtimes::Runtime;

use crate::{process, workspace};

/// Builds `lockstep` and its worker, ready to run, and returns the path of `lockstep`.
pub fn run() -> Result<PathBuf> {
    Runtime::OnnxRuntime.fetch(true)?;
    process::run(workspace::compile("build")?.args(["--bins", workspace::WITH_TEST_FEATURES]))?;
    Ok(workspace::target_dir()?.join("release").join(format!("lockstep{EXE_SUFFIX}")))
}
