//! The parts that transformers are made of, each written once. A family fills in their sizes and its modules' names.

mod attention;
mod layer;
mod mask;
mod mlp;
mod modules;
pub mod relative;
pub mod rope;

pub use attention::{Attention, Projections, attend};
pub use layer::{Layer, Residual};
pub use mask::{CAUSAL_KEYS, ENCODER_DECODER_KEYS, causal_mask, sliding_layers};
pub use mlp::{Mlp, UpProjection};
pub use modules::{Linear, Norm};
