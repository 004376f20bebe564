//! Holds an ONNX export to a reference: cases, measurements, the verdict, fault location, recordings and reports.
//!
//! A check runs each [`Case`] on both sides, measures each output (`measure`), and has `judge` rule on each measurement.
//! `findings` adds those up into the report. Nothing here knows a family, our graphs, or how a reference computes.

mod cases;
mod check;
mod diagnose;
mod findings;
mod gates;
mod judge;
mod locate;
mod measure;
mod recording;
mod rejections;
mod remedies;
pub mod report;
mod rounding;
mod samples;
mod settings;
mod subject;
mod survey;
mod tables;
mod ties;
mod weights;

pub use cases::{Case, CaseKind, Declared, DeclaredInput, GivenTensors, Plan};
pub use check::{LiveCheck, Prepared};
pub use recording::{Pinned, Recording};
pub use samples::{goal, run_texts};
pub use settings::{Batching, Bound, Samples, Settings, Tolerance};
pub use subject::{Precisions, Subject};
pub use survey::survey;
pub use tables::check_tables;
