//! The ops, shapes and builder that define a model once for both back ends.
//!
//! Invariant: nothing here can read a tensor's value, so no shape or value can be baked into a graph by accident.

mod array;
mod backend;
mod builder;
mod dim;
mod graph;
mod infer;
mod model;
pub mod names;
mod op;
mod tensor;

pub use array::{Array, Arrays};
pub use backend::{Arithmetic, Backend, Reference};
pub use builder::Builder;
pub use dim::{Dim, Sizes, Symbol};
pub use graph::{Dtype, Graph, Id, Node, Port, Type};
pub use model::{Facts, Model, Stage, Task};
pub use op::{Attention, Binary, Compare, Layout, Literal, Op, Real, Reduce, Unary};
pub use tensor::{Operand, Sight, Tensor};
