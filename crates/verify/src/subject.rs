//! The export under test.

use lockstep_interface::Precision;
use lockstep_session::{Export, Runtime};

#[derive(Clone, Copy)]
pub struct Subject<'a> {
    pub export: &'a Export,
    pub runtime: &'a Runtime,
    /// The type whose rule it is judged by.
    pub precision: Precision,
}
