//! What is done to a graph before it is lowered: the rewrites of `--optimize`, and the plan for its weights.
//!
//! A rewrite keeps a graph's signature, and its answers at real tokens.

mod halve;
mod merge;
mod pack;
mod pick;
pub mod quantize;
mod rewrite;
mod token_index;

use lockstep_error::{Error, Result};
use lockstep_graph::{Graph, Id, Node, Op};
use lockstep_interface::{Ports, Precision};

/// With `ports`, it also skips the work on their padding.
pub fn optimize(graph: &Graph, ports: Option<&Ports>, precision: Precision) -> Result<Graph> {
    rewrite_in_order(graph, ports, precision).map_err(|problem| {
        Error::input(format!("this model cannot be optimized: {problem}")).with_hint("leave out --optimize")
    })
}

fn rewrite_in_order(graph: &Graph, ports: Option<&Ports>, precision: Precision) -> Result<Graph, String> {
    let mut graph = pick::compute_only_picked(graph)?;
    // Splitting so wide a result costs a whole text more than merging saves, but not a decoder's step.
    graph = merge::merge_projections(&graph, ports.is_none())?;
    if precision == Precision::Fp32 {
        graph = halve::halve_feed_forwards(&graph)?;
    }
    match ports {
        Some(ports) => pack::skip_padding(&graph, ports),
        None => Ok(graph),
    }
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
fn is_unshared_weight(graph: &Graph, users: &[Vec<Id>], id: Id) -> bool {
    matches!(graph.nodes[id].op, Op::Weight { .. }) && users[id].len() == 1
}
