//! What a model takes and gives: ports with their meaning, tasks, arrays, and the traits of what runs a model.
//!
//! An [`Interface`] comes from a model's definition, from a recording or from an ONNX signature. Everything that feeds
//! or judges a model works from it, and never guesses from a port's name. Nothing here knows how anything computes.

mod array;
mod backend;
mod calibration;
mod chain;
mod defaults;
mod interface;
pub mod names;
mod port;
mod positions;
mod precision;
pub mod safetensors;
mod task;
mod tokens;
mod weights;

pub use array::{Array, Arrays};
pub use backend::{Abilities, Arithmetic, Backend, ModuleOutput, Reference, Rerun, Table, TraceNames};
pub use calibration::{Calibration, LayerStatistics, Loss};
pub use chain::{Call, Chain};
pub use interface::{Facts, Interface, Ports, Stage};
pub use lockstep_graph::Dtype;
pub use port::{Axis, CacheKind, Meaning, Port};
pub use positions::{Mask, Positions, Vector};
pub use precision::Precision;
pub use task::Task;
pub use tokens::{Side, TokenBatch, TokenRow};
pub use weights::WeightSummary;

/// An optimized export attends row by row only in batches of at least so many columns, and the check has a case there.
/// At this width, two rows are enough for it if one is short.
pub const MIN_COLUMNS_FOR_ROWS: usize = 112;
