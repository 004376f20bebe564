//! ONNX files: written as a stream, and read without their weights.

mod layout;
pub mod proto;
mod read;
mod signature;

pub use layout::{Placement, lay_out};
pub use read::read;
pub use signature::{Axis, Element, Signature, Value};
