//! Runs exports on ONNX Runtime, whoever wrote them: finds their files, matches their names, and looks inside them.

mod binding;
mod dataflow;
mod export;
mod generate;
mod layout;
mod naming;
mod part;
mod precision;
mod runtime;
mod signature;
mod tables;
mod values;

pub use binding::Binding;
pub use export::{Export, Loaded, SUBFOLDER};
pub use generate::{Generation, Sampling};
pub use layout::onnx_files;
pub use part::Part;
pub use runtime::{Level, Runtime};
pub use tables::ExportTable;
