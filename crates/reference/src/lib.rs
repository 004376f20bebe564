//! What an export is held to: the model's graphs on libtorch, a model in Python, or another export.

mod export;
mod libtorch;
pub mod python;

pub use export::OtherExport;
pub use libtorch::{Launch, Libtorch, WORKER_VARIABLE, find_worker, try_out};

/// Keeps processes until this program ends, which spares a run of many checks loading libtorch or transformers for each.
pub fn reuse_processes() {
    libtorch::keep_workers();
    python::keep_connections();
}
