//! `cargo xtask`: sets up, builds and checks this repository. It links neither runtime, so it builds anywhere.

mod build;
mod lint;
mod parity;
mod process;
mod scripts;
mod test;
mod venv;
mod workspace;

use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;
use lockstep_progress::ProgressDisplay;
use lockstep_runtimes::Runtime;

/// Sets up, builds and checks Lockstep. Every task fetches what it needs.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Fetch libtorch and ONNX Runtime into the per-user cache, and show where they are
    Fetch,
    /// Build lockstep and its worker into target/release
    Build,
    /// Build, then run every test, those of the Python package too
    Test(test::Args),
    /// Check the Rust code and its docs, and the Python code
    Lint,
    /// Build, then run the matrix in lockstep.toml
    Parity(parity::Args),
    /// Build, then time Lockstep and its peers in turns. The machine should be idle
    Bench {
        /// The parts to run: export, inference, long, decoding, int8, commands, genai. All unless given
        parts: Vec<String>,
    },
    /// Build, then load exports in optimum, sentence-transformers, transformers.js, fastembed and tract
    Interop,
    /// Build, then change each setting that the Python libraries read, and require their result or a refusal
    Conformance(scripts::ConformanceArgs),
    /// Build an archive and a wheel into target/dist
    Dist,
    /// Rewrite testdata/ from transformers
    Goldens,
}

/// What `lockstep` exits with when the environment fails, so that a failed build never reads as a parity verdict.
const ENVIRONMENT_FAILED: u8 = 3;

/// Says when a runtime is being fetched. pip shows the download itself.
struct Notes;

impl ProgressDisplay for Notes {
    fn note(&self, line: &str) {
        eprintln!("{line}");
    }
}

fn main() -> ExitCode {
    lockstep_progress::set_progress_display(Notes);
    run(Task::parse()).unwrap_or_else(|error| {
        eprintln!("error: {error:#}");
        if let Some(hint) = error.downcast_ref().and_then(lockstep_error::Error::hint) {
            eprintln!("hint: {hint}");
        }
        ExitCode::from(ENVIRONMENT_FAILED)
    })
}

fn run(task: Task) -> Result<ExitCode> {
    match task {
        Task::Fetch => fetch()?,
        Task::Build => println!("{}", build::run()?.display()),
        Task::Bench { parts } => scripts::bench(&parts)?,
        Task::Interop => scripts::interop()?,
        Task::Dist => scripts::dist()?,
        Task::Goldens => scripts::goldens()?,
        Task::Conformance(args) => return scripts::conformance(&args),
        Task::Lint => return lint::run(),
        Task::Test(args) => return test::run(args),
        Task::Parity(args) => return parity::run(args),
    }
    Ok(ExitCode::SUCCESS)
}

fn fetch() -> Result<()> {
    for runtime in [Runtime::Libtorch, Runtime::OnnxRuntime] {
        let found = runtime.fetch(true)?;
        println!("{runtime}: {} (from {})", found.path.display(), found.origin);
    }
    Ok(())
}
