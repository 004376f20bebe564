//! ONNX Runtime's library, and the sessions made with it.

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};

use lockstep_error::{Error, Result};
use ort::environment::Environment;
use ort::logging::LogLevel;
use ort::session::Session;
use ort::session::builder::{GraphOptimizationLevel, SessionBuilder};
use serde::{Deserialize, Serialize};

use crate::Provider;
use crate::provider::PlacementLog;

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
    /// Whether a session keeps a second copy of each matrix, in the order in which its products read it.
    packs_weights: bool,
    /// Whether a session keeps the memory of its tensors for its later runs.
    has_arena: bool,
    /// Whether a product with blocks quantizes its activations, as it does for users.
    quantizes_activations: bool,
    /// Where a session writes its graph, as it is after optimising.
    optimised_file: Option<PathBuf>,
    pub(crate) provider: Provider,
    provider_options: Vec<(String, String)>,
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
                disable_telemetry();
                let builder = ort::init_from(library).map_err(|cause| unusable(cause.to_string()))?;
                // Whatever matters in its log also comes back as an error.
                let log = Arc::new(|level, _: &str, _: &str, _: &str, message: &str| {
                    tracing::debug!(target: "onnxruntime", "{level:?}: {message}");
                });
                let environment = builder.with_telemetry(false).with_logger(log).build();
                let environment = environment.map_err(|cause| unusable(cause.to_string()))?;
                loaded.insert((library.to_owned(), environment)).1.clone()
            }
        };
        Ok(Self {
            environment,
            level,
            threads,
            loads_quickly: true,
            packs_weights: true,
            has_arena: true,
            quantizes_activations: true,
            optimised_file: None,
            provider: Provider::Cpu,
            provider_options: Vec::new(),
            name,
        })
    }

    /// The same with another provider, which must be there.
    pub fn with_provider(self, provider: Provider, options: &[(String, String)]) -> Result<Self> {
        provider.register(options, &mut self.builder().map_err(Error::environment)?)?;
        Ok(Self { provider, provider_options: options.into(), ..self })
    }

    pub fn is_on_cpu(&self) -> bool {
        self.provider == Provider::Cpu
    }

    pub fn on_cpu(&self) -> Self {
        Self { provider: Provider::Cpu, provider_options: Vec::new(), ..self.clone() }
    }

    /// On the CPU, without optimisations.
    pub fn unoptimised(&self) -> Self {
        Self { level: Level::None, ..self.on_cpu() }
    }

    /// On the CPU, with other rounding: matrices are not packed ahead, and convolutions keep their layout.
    pub fn with_sums_reordered(&self) -> Self {
        let level = if self.level == Level::All { Level::Extended } else { self.level };
        Self { level, packs_weights: false, ..self.on_cpu() }
    }

    /// The same, packing each matrix anew in every product. That halves its memory, and sums in another order.
    pub fn without_packed_weights(&self) -> Self {
        Self { packs_weights: false, ..self.clone() }
    }

    /// The same, taking memory from the process's own heap. It computes the same.
    pub fn without_arena(&self) -> Self {
        Self { has_arena: false, ..self.clone() }
    }

    /// On the CPU, multiplying blocks of integers by activations in fp32.
    pub fn with_float_activations(&self) -> Self {
        Self { quantizes_activations: false, ..self.on_cpu() }
    }

    /// The same, writing each graph that it loads to `file`, with the operators that it has fused.
    pub fn saving_optimised_graph(&self, file: PathBuf) -> Self {
        Self { optimised_file: Some(file), ..self.loading_plainly() }
    }

    /// The same, loading a file as a user's program does.
    pub fn loading_plainly(&self) -> Self {
        Self { loads_quickly: false, ..self.clone() }
    }

    /// For a session on the provider, which tells `log` where its nodes go.
    pub(crate) fn builder_on_provider(&self, log: &PlacementLog) -> Result<SessionBuilder> {
        let logging =
            || -> ort::Result<_> { Ok(self.builder()?.with_log_level(LogLevel::Verbose)?.with_logger(log.logger())?) };
        let mut builder = logging().map_err(Error::environment)?;
        self.provider.register(&self.provider_options, &mut builder)?;
        Ok(builder)
    }

    /// For a session on the CPU.
    pub(crate) fn builder(&self) -> ort::Result<SessionBuilder> {
        let level = match self.level {
            Level::None => GraphOptimizationLevel::Disable,
            Level::Basic => GraphOptimizationLevel::Level1,
            Level::Extended => GraphOptimizationLevel::Level2,
            Level::All => GraphOptimizationLevel::All,
        };
        let is_verbose = tracing::enabled!(target: "onnxruntime", tracing::Level::DEBUG);
        let log_level = if is_verbose { LogLevel::Info } else { LogLevel::Error };
        let builder = Session::builder(&self.environment)?.with_optimization_level(level)?.with_log_level(log_level)?;
        // Between runs its threads would spin, and take the cores from libtorch or another session.
        let builder = builder.with_config_entry("session.force_spinning_stop", "1")?;
        let builder =
            builder.with_config_entry("session.prepack.enable_parallel", if self.loads_quickly { "1" } else { "0" })?;
        let builder =
            builder.with_config_entry("session.disable_prepacking", if self.packs_weights { "0" } else { "1" })?;
        let cpu = ort::ep::CPU::default().with_arena_allocator(self.has_arena).build();
        let mut builder = builder.with_execution_providers([cpu])?.with_memory_pattern(self.has_arena)?;
        if !self.quantizes_activations {
            builder = builder.with_config_entry("session.qdq_matmulnbits_accuracy_level", "1")?;
        }
        if let Some(file) = &self.optimised_file {
            builder = builder.with_optimized_model_path(file)?;
        }
        Ok(builder.with_intra_threads(self.threads.unwrap_or(0))?)
    }
}

/// Left on, ONNX Runtime stores a device id and events, and tries to upload them. The switch in its interface comes too
/// late to stop that: only this variable does, if it is set before the library loads.
#[expect(unsafe_code, reason = "the standard library has no safe way to set a variable")]
fn disable_telemetry() {
    const VARIABLE: &str = "ORT_DISABLE_TELEMETRY";
    if std::env::var_os(VARIABLE).is_none_or(|value| value != "1") {
        // SAFETY: Rust's own readers of the environment take the same lock as this does. C code could race with it, and
        // none of Lockstep's runs on another thread at this point. The docs tell programs that have such threads to set
        // the variable themselves, which skips this.
        unsafe { std::env::set_var(VARIABLE, "1") };
    }
}
