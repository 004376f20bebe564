//! Execution providers other than the CPU, and how much of a graph one takes.

use std::fmt;
use std::sync::{Arc, Mutex, PoisonError};

use lockstep_error::{Error, Result};
use ort::ep::{self, ArbitrarilyConfigurableExecutionProvider, ExecutionProvider};
use ort::logging::LoggerFunction;
use ort::session::builder::SessionBuilder;
use serde::{Deserialize, Serialize};

const CPU_PROVIDER: &str = "CPUExecutionProvider";

/// What ONNX Runtime runs a graph on.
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
    strum::VariantArray,
)]
#[serde(rename_all = "lowercase", try_from = "String")]
#[strum(serialize_all = "lowercase", ascii_case_insensitive)]
#[non_exhaustive]
pub enum Provider {
    #[default]
    Cpu,
    Cuda,
    TensorRt,
    NvTensorRtRtx,
    CoreMl,
    OpenVino,
    #[strum(to_string = "directml", serialize = "dml")]
    DirectMl,
    Rocm,
    MiGraphX,
    #[strum(to_string = "onednn", serialize = "dnnl")]
    OneDnn,
    Qnn,
    WebGpu,
    Xnnpack,
}

impl TryFrom<String> for Provider {
    type Error = Error;

    /// Also from ONNX Runtime's own name, such as `CUDAExecutionProvider`.
    fn try_from(name: String) -> Result<Self> {
        name.trim_end_matches("ExecutionProvider").parse().map_err(|_| {
            let names: Vec<_> = <Self as strum::VariantArray>::VARIANTS.iter().map(Self::to_string).collect();
            Error::input(format!("the providers are {}", names.join(", ")))
        })
    }
}

/// How an export's nodes were shared out, after ONNX Runtime optimised its graphs.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Placement {
    /// The provider that was asked for.
    pub name: Provider,
    /// The nodes that it runs. One that compiles the graph makes a single node of many.
    pub nodes: usize,
    /// The nodes that it left to the CPU.
    pub cpu_nodes: usize,
}

impl fmt::Display for Placement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { name, nodes, cpu_nodes } = self;
        write!(f, "{name} ran {nodes} of {} nodes", nodes + cpu_nodes)
    }
}

impl Provider {
    /// Makes it the first choice of the session that `builder` makes.
    pub(crate) fn register(self, options: &[(String, String)], builder: &mut SessionBuilder) -> Result<()> {
        if options.iter().any(|(key, value)| key.contains('\0') || value.contains('\0')) {
            return Err(Error::input("a --provider-option holds a zero byte"));
        }
        let takes_no_options = matches!(self, Self::Cpu | Self::DirectMl | Self::MiGraphX);
        if takes_no_options && !options.is_empty() {
            return Err(Error::input(format!("the provider {self} takes no --provider-option"))
                .with_hint("name the provider with --provider"));
        }
        match self {
            Self::Cpu => Ok(()),
            // TF32 rounds products to 10 bits, which no fp32 tolerance admits. The user's own value comes later
            // and wins.
            Self::Cuda => self.add(configured(ep::CUDA::default().with_tf32(false), options), builder),
            Self::TensorRt => self.add(configured(ep::TensorRT::default(), options), builder),
            Self::NvTensorRtRtx => self.add(configured(ep::NVRTX::default(), options), builder),
            Self::CoreMl => self.add(configured(ep::CoreML::default(), options), builder),
            Self::OpenVino => self.add(configured(ep::OpenVINO::default(), options), builder),
            Self::DirectMl => self.add(ep::DirectML::default(), builder),
            Self::Rocm => self.add(configured(ep::ROCm::default(), options), builder),
            Self::MiGraphX => self.add(ep::MIGraphX::default(), builder),
            Self::OneDnn => self.add(configured(ep::OneDNN::default(), options), builder),
            Self::Qnn => self.add(configured(ep::QNN::default(), options), builder),
            Self::WebGpu => self.add(configured(ep::WebGPU::default(), options), builder),
            Self::Xnnpack => self.add(configured(ep::XNNPACK::default(), options), builder),
        }
    }

    fn add<E: ExecutionProvider>(self, provider: E, builder: &mut SessionBuilder) -> Result<()> {
        let failed = |cause: ort::Error| {
            Error::environment(format!("the provider {self} cannot start: {}", cause.to_string().trim()))
                .with_hint("check each --provider-option; --verbose may show more")
        };
        if !E::is_available().map_err(failed)? {
            return Err(Error::environment(format!("this ONNX Runtime has no provider {self}"))
                .with_hint("pass --ort-library with the library of a build that has it"));
        }
        provider.register(builder).map_err(failed)
    }
}

fn configured<E: ArbitrarilyConfigurableExecutionProvider>(provider: E, options: &[(String, String)]) -> E {
    options.iter().fold(provider, |provider, (key, value)| provider.with_arbitrary_config(key, value))
}

/// Adds up the placements that sessions log as they load. ONNX Runtime has no other way to tell them before 1.24.
#[derive(Clone)]
pub(crate) struct PlacementLog(Arc<Mutex<Placement>>);

impl PlacementLog {
    pub fn new(name: Provider) -> Self {
        Self(Arc::new(Mutex::new(Placement { name, ..Placement::default() })))
    }

    pub fn logger(&self) -> LoggerFunction {
        let log = self.clone();
        Arc::new(move |level, _, _, _, message| {
            tracing::debug!(target: "onnxruntime", "{level:?}: {message}");
            log.read(message);
        })
    }

    /// Takes in a line such as `Node(s) placed on [CPUExecutionProvider]. Number of nodes: 3`.
    fn read(&self, message: &str) {
        if let Some((_, rest)) = message.split_once(" placed on [")
            && let Some((provider, count)) = rest.split_once("]. Number of nodes: ")
            && let Ok(count) = count.trim().parse::<usize>()
        {
            let mut placement = self.0.lock().unwrap_or_else(PoisonError::into_inner);
            if provider == CPU_PROVIDER {
                placement.cpu_nodes += count;
            } else {
                placement.nodes += count;
            }
        }
    }

    /// An error if the provider took nothing, since the CPU alone would then be tested.
    pub fn finish(self) -> Result<Placement> {
        let placement = self.0.lock().unwrap_or_else(PoisonError::into_inner).clone();
        if placement.nodes == 0 {
            return Err(Error::environment(format!("the provider {} took none of the graph's nodes", placement.name))
                .with_hint("--verbose shows why; it may need fixed sizes, another opset or a --provider-option"));
        }
        Ok(placement)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_provider_that_takes_no_node_is_an_error() {
        let log = PlacementLog::new(Provider::Cuda);
        log.read(" All nodes placed on [CPUExecutionProvider]. Number of nodes: 7");
        assert_eq!(log.clone().finish().unwrap_err().kind(), lockstep_error::ErrorKind::Environment);
        log.read(" Node(s) placed on [CUDAExecutionProvider]. Number of nodes: 20");
        assert_eq!(log.finish().unwrap().to_string(), "cuda ran 20 of 27 nodes");
    }

    #[test]
    fn onnx_runtimes_own_names_are_known() {
        for (name, provider) in
            [("CUDAExecutionProvider", Provider::Cuda), ("DmlExecutionProvider", Provider::DirectMl)]
        {
            assert_eq!(Provider::try_from(name.to_owned()).unwrap(), provider);
        }
    }
}
