//! Holds an ONNX export to a reference: cases, comparison, fault location, metrics and reports.
//!
//! Nothing here knows a family's name, or how a reference computes.

mod cases;
mod check;
mod compare;
mod diagnose;
mod frame;
mod interface;
mod judge;
mod locate;
mod recording;
pub mod report;
mod samples;
mod score;
mod settings;

pub use cases::{Case, CaseKind, Plan};
pub use check::{Live, Prepared, Subject};
pub use interface::Interface;
pub use recording::Recording;
pub use settings::{Samples, Settings, Tolerance};
