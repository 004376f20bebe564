//! The tasks that are Python scripts, because they drive Python's own tools.

use std::path::PathBuf;
use std::process::{Command, ExitCode};

use anyhow::Result;
use lockstep_runtimes::{PYTHON, Runtime};

use crate::{build, process, venv, workspace};

/// The crate that loads exports in fastembed and tract.
pub const CONSUMERS: &str = "scripts/consumers/Cargo.toml";

#[derive(clap::Args)]
pub struct ConformanceArgs {
    /// The trials to run, as AREA[/SUBJECT[/KEY]] with wildcards. The areas are config, tokenizer, sentence and adapter
    #[arg(value_name = "FILTER")]
    filters: Vec<String>,
    /// Chooses the weights, the heads and the values
    #[arg(long, default_value_t)]
    seed: u64,
    /// Try all of a key's values, and not a sample
    #[arg(long)]
    every_value: bool,
    /// Show every trial, and not only the failures
    #[arg(long)]
    verbose: bool,
}

pub fn bench(parts: &[String]) -> Result<()> {
    let lockstep = build::run()?;
    // onnxruntime-genai's builder needs a newer transformers than optimum allows.
    let (genai, others): (Vec<_>, Vec<_>) = parts.iter().partition(|part| *part == "genai");
    if parts.is_empty() || !others.is_empty() {
        process::run(script(python("peer")?, "bench.py").arg(&lockstep).args(others))?;
    }
    if parts.is_empty() || !genai.is_empty() {
        process::run(script(python("genai")?, "bench_genai.py").arg(&lockstep))?;
    }
    Ok(())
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
    process::run(script(python("genai")?, "interop_genai.py").arg(&lockstep))?;
    let mut interop = script(python("peer")?, "interop.py");
    process::run(
        interop.arg(lockstep).arg(target).env(Runtime::OnnxRuntime.variable(), Runtime::OnnxRuntime.find()?.path),
    )
}

/// Sweeps with transformers 5, and then with transformers 4 for the files that it saves and reads differently.
pub fn conformance(args: &ConformanceArgs) -> Result<ExitCode> {
    let lockstep = build::run()?;
    let sweeps = [
        ("conformance", &["config", "tokenizer", "sentence", "adapter"][..]),
        ("conformance-4", &["config", "tokenizer"]),
    ];
    let mut outcome = ExitCode::SUCCESS;
    for (environment, areas) in sweeps {
        let mut sweep = Command::new(python(environment)?);
        sweep.current_dir(workspace::root().join("scripts")).args(["-m", "conformance"]);
        sweep.arg(&lockstep).args(&args.filters).arg(format!("--seed={}", args.seed));
        sweep.args(args.every_value.then_some("--every-value")).args(args.verbose.then_some("--verbose"));
        if process::exit_code(sweep.arg("--areas").args(areas))? != ExitCode::SUCCESS {
            outcome = ExitCode::FAILURE;
        }
    }
    Ok(outcome)
}

pub fn dist() -> Result<()> {
    let lockstep = build::run()?;
    process::run(script(PYTHON.into(), "package.py").args(lockstep.parent()).arg(workspace::target_dir()?.join("dist")))
}

pub fn goldens() -> Result<()> {
    process::run(&mut script(python("goldens")?, "record_goldens.py"))?;
    process::run(&mut script(python("conformance-4")?, "record_answers.py"))
}

fn python(environment: &str) -> Result<PathBuf> {
    venv::python(environment, &workspace::root().join(format!("scripts/requirements-{environment}.txt")))
}

fn script(python: PathBuf, name: &str) -> Command {
    let mut command = Command::new(python);
    command.arg(workspace::root().join("scripts").join(name));
    command
}
