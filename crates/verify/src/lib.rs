//! Holds an ONNX export to a reference: cases, measurements, the verdict, fault location, recordings and reports.
//!
//! A check runs each [`Case`] on both sides, measures each output (`measure`), and has `judge` rule on each measurement.
//! `findings` adds those up into the report. Nothing here knows a family, our graphs, or how a reference computes.

mod cases;
mod check;
mod diagnose;
mod findings;
mod judge;
mod locate;
mod measure;
mod recording;
mod rejections;
pub mod report;
mod rounding;
mod samples;
mod settings;
mod subject;
mod survey;
mod tables;

pub use cases::{Case, CaseKind, Declared, DeclaredInput, GivenTensors, Plan};
pub use check::{LiveCheck, Prepared};
pub use recording::{Pinned, Recording};
pub use settings::{Samples, Settings, Tolerance};
pub use subject::{Precisions, Subject};
pub use survey::survey;
pub use tables::check_tables;
