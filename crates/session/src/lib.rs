//! Runs exports on ONNX Runtime, whoever wrote them: finds their files, matches their names, and feeds their caches.

mod chain;
mod export;
mod generate;
mod naming;
mod part;
mod runtime;
mod values;

pub use chain::{Chain, Feed};
pub use export::{Export, Loaded, onnx_files};
pub use generate::{Generation, Sampling};
pub use part::Part;
pub use runtime::{Level, Runtime};
