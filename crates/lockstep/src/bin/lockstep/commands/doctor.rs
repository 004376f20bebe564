//! `lockstep doctor`.

use std::path::PathBuf;

use lockstep::Result;
use lockstep_runtimes::{Runtime, cache_dir};

use crate::{Console, Exit};

/// Show which runtimes were found, and whether they load
#[derive(clap::Args)]
#[command(after_help = "Examples:
  lockstep doctor
  lockstep doctor --fetch")]
pub struct Doctor {
    /// Fetch what is missing into the per-user cache
    #[arg(long)]
    fetch: bool,
    /// Print only libtorch's folder, after fetching it if need be, for building lockstep-torch
    #[arg(long)]
    libtorch: bool,
}

impl Doctor {
    pub fn run(self, console: &Console) -> Result<Exit> {
        if self.libtorch {
            console.result(Runtime::Libtorch.fetch(console.shows_progress())?.path.display())?;
            return Ok(Exit::Done);
        }
        let shown = |path: Option<PathBuf>, absent: &str| path.map_or(absent.into(), |path| path.display().to_string());
        console.result(format!("lockstep {}", env!("CARGO_PKG_VERSION")))?;
        console.result(format!("cache: {}", shown(cache_dir().ok(), "none")))?;
        console.result(format!("worker: {}", shown(lockstep_reference::find_worker(), "not found")))?;

        let mut exit = Exit::Done;
        for runtime in [Runtime::Libtorch, Runtime::OnnxRuntime] {
            let found = if self.fetch { runtime.fetch(console.shows_progress()) } else { runtime.find() };
            let place = match &found {
                Ok(found) => format!("{} (from {})", found.path.display(), found.origin),
                Err(_) => "not found".into(),
            };
            match found.and_then(|_| lockstep::try_runtime(runtime)) {
                Ok(()) => console.result(format!("{runtime}: {place}, loads"))?,
                Err(error) => {
                    console.result(format!("{runtime}: {place}"))?;
                    exit = console.fail(&error);
                }
            }
        }
        Ok(exit)
    }
}
