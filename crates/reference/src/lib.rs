//! What an export is held to. So far that is one thing: the model's graphs on libtorch.
//!
//! A program that links libtorch starts slowly, and dies in the loader when the library is missing. So only the worker,
//! `lockstep-torch`, links it, and this crate is the other end of its pipes.

mod libtorch;
mod process;
mod tables;

use lockstep_error::Result;
use lockstep_wire::Call;

pub use libtorch::Libtorch;
use process::Process;
pub use process::{Launch, WORKER_VARIABLE, find_worker, reuse_processes};

/// Starts the worker once, to show that it can load libtorch.
pub fn try_out(launch: &Launch) -> Result<()> {
    Process::start(launch)?.call(&Call::Keep, &[]).map(drop)
}
