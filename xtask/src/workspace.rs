//! The workspace's folders, and the one way that every task calls cargo.
//!
//! The dependencies, libtorch's C++ bindings above all, take minutes to compile. Cargo compiles them again when the
//! profile, the packages selected, their features or a build script's variables differ, so here none of them does.

use std::env;
use std::path::{self, Path, PathBuf};
use std::process::Command;

use anyhow::Result;
use lockstep_runtimes::{Runtime, load_libtorch_from};

/// Selecting examples turns on the features that dev-dependencies ask for, as `cargo test` does, but builds no test.
pub const WITH_TEST_FEATURES: &str = "--examples";

/// Prefixes of the variables with which `cargo run` describes xtask itself. Some build scripts, such as ring's, run
/// again when these come or go.
const SET_BY_CARGO_RUN: [&str; 2] = ["CARGO_MANIFEST_", "CARGO_PKG_"];

pub fn root() -> &'static Path {
    let xtask = Path::new(env!("CARGO_MANIFEST_DIR"));
    xtask.parent().unwrap_or(xtask)
}

pub fn target_dir() -> Result<PathBuf> {
    Ok(env::var_os("CARGO_TARGET_DIR").map_or_else(|| Ok(root().join("target")), path::absolute)?)
}

/// A cargo subcommand that compiles the whole workspace against libtorch, which is fetched if it is missing.
pub fn compile(subcommand: &str) -> Result<Command> {
    let libtorch = Runtime::Libtorch.fetch(true)?.path;
    let mut command = cargo(subcommand)?;
    command.args(["--release", "--workspace"]).env(Runtime::Libtorch.variable(), &libtorch);
    load_libtorch_from(&mut command, &libtorch);
    Ok(command)
}

/// A cargo subcommand in the workspace's root.
pub fn cargo(subcommand: &str) -> Result<Command> {
    let mut command = Command::new(env::var_os("CARGO").unwrap_or("cargo".into()));
    command.arg(subcommand).current_dir(root()).env("CARGO_TARGET_DIR", target_dir()?);
    for (name, _) in env::vars_os() {
        if SET_BY_CARGO_RUN.iter().any(|prefix| name.to_string_lossy().starts_with(prefix)) {
            command.env_remove(name);
        }
    }
    Ok(command)
}
