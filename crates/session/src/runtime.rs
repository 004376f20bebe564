//! ONNX Runtime's library, and the sessions made with it.

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};

use lockstep_error::{Error, Result};
use ort::environment::Environment;
use ort::session::Session;
use ort::session::builder::{GraphOptimizationLevel, SessionBuilder};
use serde::{Deserialize, Serialize};

/// A process can load the library only once.
static LOADED: Mutex<Option<(PathBuf, Environment)>> = Mutex::new(None);

/// How far ONNX Runtime optimises a graph when it loads it.
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    Serialize,
    Deserialize,
    strum::Display,
    strum::EnumString,
    strum::VariantNames,
)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Level {
    /// Runs the graph as it is written.
    None,
    /// Folds constants and drops what is redundant.
    Basic,
    /// Also fuses operators.
    Extended,
    /// Everything, which is what users get unless they say otherwise.
    #[default]
    All,
}

#[derive(Clone)]
pub struct Runtime {
    environment: Environment,
    pub level: Level,
    pub threads: Option<usize>,
    /// Whether weights are mapped, and loaded on all threads. A session computes the same either way.
    pub(crate) loads_quickly: bool,
    /// The library, in words.
    pub name: String,
}

impl Runtime {
    pub fn load(library: &Path, name: String, level: Level, threads: Option<usize>) -> Result<Self> {
        let unusable = |cause: String| {
            Error::environment(format!("cannot load ONNX Runtime from {}: {cause}", library.display()))
                .with_hint("run `lockstep doctor`")
        };
        let mut loaded = LOADED.lock().unwrap_or_else(PoisonError::into_inner);
        let environment = match &*loaded {
            Some((path, environment)) if path == library => environment.clone(),
            Some((path, _)) => return Err(unusable(format!("this process has already loaded {}", path.display()))),
            None => {
                let builder = ort::init_from(library).map_err(|cause| unusable(cause.to_string()))?;
                // Whatever matters in its log also comes back as an error.
                let silent = builder.with_telemetry(false).with_logger(Arc::new(|_, _, _, _, _| {}));
                let environment = silent.build().map_err(|cause| unusable(cause.to_string()))?;
                loaded.insert((library.to_owned(), environment)).1.clone()
            }
        };
        Ok(Self { environment, level, threads, loads_quickly: true, name })
    }

    /// The same, without optimisations.
    pub fn unoptimised(&self) -> Self {
        Self { level: Level::None, ..self.clone() }
    }

    /// The same, loading a file as a user's program does.
    pub fn loading_plainly(&self) -> Self {
        Self { loads_quickly: false, ..self.clone() }
    }

    pub(crate) fn builder(&self) -> ort::Result<SessionBuilder> {
        let level = match self.level {
            Level::None => GraphOptimizationLevel::Disable,
            Level::Basic => GraphOptimizationLevel::Level1,
            Level::Extended => GraphOptimizationLevel::Level2,
            Level::All => GraphOptimizationLevel::All,
        };
        let builder = Session::builder(&self.environment)?.with_optimization_level(level)?;
        // Between runs its threads would spin, and take the cores from libtorch or another session.
        let builder = builder.with_config_entry("session.force_spinning_stop", "1")?;
        let builder =
            builder.with_config_entry("session.prepack.enable_parallel", if self.loads_quickly { "1" } else { "0" })?;
        Ok(builder.with_intra_threads(self.threads.unwrap_or(0))?)
    }
}
