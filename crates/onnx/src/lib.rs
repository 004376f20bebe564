//! ONNX files: written as a stream, and read without their weights.

mod element;
mod in_place;
mod layout;
pub mod proto;
mod read;
mod signature;
mod tensor_data;

pub use element::Element;
pub use in_place::with_weights_in_place;
pub use layout::{Placement, lay_out};
pub use read::read;
pub use signature::{Axis, Signature, Value};
pub use tensor_data::{dequantize, elements};
