//! Finds the two runtimes when they are first needed, and fetches them if they are missing.

use lockstep_error::{Error, Result};
use lockstep_reference::{Launch, find_worker};
use lockstep_runtimes::{Origin, Runtime};

use crate::RuntimeOptions;

const MOST_THREADS: usize = 1024;

pub fn onnx_runtime(options: &RuntimeOptions, progress: bool) -> Result<lockstep_session::Runtime> {
    let (path, is_pinned) = match &options.ort_library {
        Some(path) => (
            path.canonicalize()
                .map_err(|cause| Error::environment(format!("--ort-library {}: {cause}", path.display())))?,
            false,
        ),
        None => Runtime::OnnxRuntime.fetch(progress).map(|found| (found.path, found.origin == Origin::Cache))?,
    };
    let which = if is_pinned { Runtime::OnnxRuntime.version().into() } else { format!("at {}", path.display()) };
    lockstep_session::Runtime::load(&path, format!("ONNX Runtime {which}"), options.level, threads(options)?)
}

pub fn libtorch(options: &RuntimeOptions, progress: bool) -> Result<Launch> {
    let worker = find_worker().ok_or_else(|| {
        Error::environment("lockstep-torch, the program that runs libtorch, is neither beside this one nor on PATH").with_hint(
            "after cargo install, run `LIBTORCH=$(lockstep doctor --libtorch) cargo install --locked --git URL lockstep-torch`; in a checkout, `cargo xtask build`",
        )
    })?;
    Ok(Launch::new(worker, Runtime::Libtorch.fetch(progress)?, threads(options)?))
}

fn threads(options: &RuntimeOptions) -> Result<Option<usize>> {
    match options.threads {
        Some(count) if !(1..=MOST_THREADS).contains(&count) => {
            Err(Error::input(format!("--threads must be from 1 to {MOST_THREADS}")))
        }
        count => Ok(count),
    }
}
