//! Runs exports on ONNX Runtime, whoever wrote them: finds their files, matches their names, and looks inside them.

mod binding;
mod dataflow;
mod export;
mod generate;
mod input_use;
mod layout;
mod naming;
mod part;
mod precision;
mod provider;
mod runtime;
mod signature;
mod tables;
mod values;
mod weights;
mod widen;

pub use binding::Binding;
pub use export::{Export, Loaded, SUBFOLDER, describes_model};
pub use generate::{Generation, SamplingRequest};
pub use layout::{default_export, exports_among, onnx_files};
pub use part::Part;
pub use provider::{Placement, Provider};
pub use runtime::{Level, Runtime};
pub use tables::ExportTable;
pub use weights::ExportWeight;
