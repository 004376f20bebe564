//! `--optimize`: rewrites that keep a graph's signature and its answers at real tokens.

mod halve;
mod merge;
mod pack;
mod sink;
mod spots;

use lockstep_error::{Error, Result};
use lockstep_graph::{Builder, Graph, Id, Node, Op, Tensor};

use crate::Precision;

pub fn optimize(graph: &Graph, precision: Precision) -> Result<Graph> {
    let optimized = sink::compute_only_picked(graph)
        .and_then(|graph| merge::merge_projections(&graph))
        .and_then(|graph| if precision == Precision::Fp32 { halve::halve_feed_forwards(&graph) } else { Ok(graph) })
        .and_then(|graph| pack::skip_padding(&graph));
    optimized.map_err(|problem| {
        Error::input(format!("this model cannot be optimized: {problem}")).with_hint("leave out --optimize")
    })
}

/// Whether a node gives each token's vector from that token's vectors alone.
fn is_tokenwise(node: &Node) -> bool {
    let works_on_vectors = matches!(
        node.op,
        Op::Unary(_)
            | Op::Binary(_)
            | Op::Linear(_)
            | Op::LayerNorm { .. }
            | Op::RmsNorm { .. }
            | Op::Narrow { axis: 2, .. }
    );
    works_on_vectors && node.ty.shape.len() == 3 && node.ty.shape[2].constant().is_some()
}

/// Whether a node is a weight that only one other reads. A pass that rearranged any other would store it twice.
fn is_own_weight(graph: &Graph, users: &[Vec<Id>], id: Id) -> bool {
    matches!(graph.nodes[id].op, Op::Weight { .. }) && users[id].len() == 1
}

/// A node's op on other operands.
fn redo<'g>(g: &'g Builder, node: &Node, operand: impl FnMut(&usize) -> Tensor<'g>) -> Tensor<'g> {
    g.push(node.op.clone(), &node.operands.iter().map(operand).collect::<Vec<_>>())
}

fn named<'g>(value: Tensor<'g>, node: &Node) -> Tensor<'g> {
    node.module.as_ref().map_or(value, |module| value.named(module))
}
