//! `lockstep doctor`.

use lockstep_error::Result;
use lockstep_runtimes::{Runtime, cache_dir};

use super::{Console, Exit};
use crate::{RuntimeOptions, engines};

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
        let (progress, options) = (console.shows_progress(), RuntimeOptions::default());
        if self.libtorch {
            return console.result(Runtime::Libtorch.fetch(progress)?.path.display()).map(|()| Exit::Done);
        }
        console.result(format!("lockstep {}", env!("CARGO_PKG_VERSION")))?;
        console.result(format!("cache: {}", cache_dir().map_or("none".into(), |path| path.display().to_string())))?;
        console.result(format!(
            "worker: {}",
            lockstep_reference::find_worker().map_or("not found".into(), |path| path.display().to_string())
        ))?;

        let mut exit = Exit::Done;
        for runtime in [Runtime::Libtorch, Runtime::OnnxRuntime] {
            let found = if self.fetch { runtime.fetch(progress) } else { runtime.find() };
            let place = found
                .as_ref()
                .map_or("not found".into(), |found| format!("{} (from {})", found.path.display(), found.origin));
            let loads = found.and_then(|_| match runtime {
                Runtime::Libtorch => lockstep_reference::try_out(&engines::libtorch(&options, progress)?),
                Runtime::OnnxRuntime => engines::onnx_runtime(&options, progress).map(drop),
            });
            console.result(format!("{runtime}: {place}{}", if loads.is_ok() { ", loads" } else { "" }))?;
            exit = loads.map_or_else(|error| console.fail(&error), |()| exit);
        }
        Ok(exit)
    }
}
