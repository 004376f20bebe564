//! The ops, shapes and builder that define a model once for both back ends.
//!
//! Invariant: nothing here can read a tensor's value, so no shape or value can be baked into a graph by accident.

mod builder;
mod dim;
mod graph;
mod infer;
mod op;
mod tensor;

pub use builder::Builder;
pub use dim::{Dim, Factor, Sizes, Symbol, Term};
pub use graph::{Dtype, Graph, Id, NamedType, Node, Type};
pub use op::{Attention, Binary, Compare, Layout, Literal, Op, Real, Reduce, Unary};
pub use tensor::{AttentionMask, Operand, Tensor};
