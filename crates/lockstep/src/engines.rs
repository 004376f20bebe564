//! Finds the two runtimes when they are first needed, and fetches them if they are missing.

use lockstep_error::{Error, Result};
use lockstep_reference::{Launch, find_worker};
use lockstep_runtimes::{Origin, Runtime};

use crate::RuntimeOptions;

pub fn onnx_runtime(options: &RuntimeOptions, progress: bool) -> Result<lockstep_session::Runtime> {
    let threads = options.checked_threads()?;
    let (path, is_pinned) = match &options.ort_library {
        Some(path) => {
            let missing = |cause| Error::environment(format!("--ort-library {}: {cause}", path.display()));
            (path.canonicalize().map_err(missing)?, false)
        }
        None => {
            let found = Runtime::OnnxRuntime.fetch(progress)?;
            (found.path, found.origin == Origin::Cache)
        }
    };
    tracing::debug!("ONNX Runtime is {}", path.display());
    let which = if is_pinned { Runtime::OnnxRuntime.version().into() } else { format!("at {}", path.display()) };
    let runtime = lockstep_session::Runtime::load(&path, format!("ONNX Runtime {which}"), options.level, threads)?;
    runtime.with_provider(options.provider, &options.provider_options)
}

pub fn libtorch(options: &RuntimeOptions, progress: bool) -> Result<Launch> {
    let threads = options.checked_threads()?;
    let Some(worker) = find_worker() else {
        let problem = "lockstep-torch, the program that runs libtorch, is neither beside this one nor on PATH";
        return Err(Error::environment(problem).with_hint(
            "after cargo install, run `LIBTORCH=$(lockstep doctor --libtorch) cargo install --locked --git URL \
             lockstep-torch`; in a checkout, `cargo xtask build`",
        ));
    };
    let found = Runtime::Libtorch.fetch(progress)?;
    tracing::debug!("libtorch is {}, run by {}", found.path.display(), worker.display());
    Ok(Launch::new(worker, found, threads))
}

/// For `lockstep doctor`: loads a runtime that has been found, as a check would.
pub fn try_runtime(runtime: Runtime) -> Result<()> {
    let options = RuntimeOptions::default();
    match runtime {
        Runtime::Libtorch => lockstep_reference::try_out(&libtorch(&options, false)?),
        Runtime::OnnxRuntime => onnx_runtime(&options, false).map(drop),
    }
}
