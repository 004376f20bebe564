//! Computes a feed-forward block in two halves, where its inner width would crowd the processor's cache.
//!
//! A product walks down many rows at once. Where a row is a multiple of 4 KiB, they all fall into one set of the cache.

use std::collections::BTreeSet;
use std::ops::Range;

use lockstep_graph::{Builder, Graph, Id, Layout, Node, Op, Tensor};

use super::is_unshared_weight;
use super::rewrite::{Copies, Rewritten, copy_graph};

/// Floats in 4 KiB.
const CROWDED_WIDTH: usize = 1024;
/// Moves the cut off such a multiple, by one of the blocks that ONNX Runtime multiplies in.
const SHIFT: usize = 256;

pub fn halve_feed_forwards(graph: &Graph) -> Result<Graph, String> {
    let (builder, users) = (Builder::default(), graph.users());
    let copies = copy_graph(graph, &builder, |copies, id| {
        let node = &graph.nodes[id];
        match (&node.op, crowded_width(graph, &users, id)) {
            (Op::Linear(layout), Some(width)) => Rewritten::To(sum_of_halves(copies, node, *layout, width)),
            _ => Rewritten::Unchanged,
        }
    });
    copies.finish()
}

/// The inner width of the block that ends at `down`, if it is crowded and nothing else reads what is inside the block.
fn crowded_width(graph: &Graph, users: &[Vec<Id>], down: Id) -> Option<usize> {
    let width_of = |id: Id| graph.nodes[id].ty.shape.last()?.fixed();
    let is_unshared_linear = |id: Id| {
        matches!(graph.nodes[id].op, Op::Linear(_)) && is_unshared_weight(graph, users, graph.nodes[id].operands[1])
    };
    if !is_unshared_linear(down) {
        return None;
    }
    let activation = graph.nodes[down].operands[0];
    let width = width_of(activation)?;
    if !width.is_multiple_of(CROWDED_WIDTH) || width_of(down)? >= width {
        return None;
    }

    // From the activation back to the up projections, there may be only elementwise ops.
    let (mut inside, mut pending) = (BTreeSet::new(), vec![activation]);
    while let Some(id) = pending.pop() {
        let node = &graph.nodes[id];
        if is_same_for_all_channels(node) {
            continue;
        }
        match node.op {
            Op::Unary(_) | Op::Binary(_) => pending.extend(&node.operands),
            _ if is_unshared_linear(id) => {}
            _ => return None,
        }
        inside.insert(id);
    }
    let is_read_outside = |id: Id| {
        let is_output = graph.outputs.iter().any(|(_, output)| *output == id);
        is_output || users[id].iter().any(|user| *user != down && !inside.contains(user))
    };
    if inside.iter().any(|&id| is_read_outside(id)) { None } else { Some(width) }
}

/// The output of the down projection, as the sum of what each half of the inner channels gives.
fn sum_of_halves<'g>(copies: &Copies<'g>, down: &Node, layout: Layout, width: usize) -> Tensor<'g> {
    let middle = width / 2;
    let cut = if middle.is_multiple_of(CROWDED_WIDTH) { middle + SHIFT } else { middle };
    let half = |channels: Range<usize>, bias| {
        let weight = narrow(copies.of(down.operands[1]), layout.inputs_axis(), &channels);
        only_channels(copies, down.operands[0], &channels).linear(layout, weight, bias)
    };
    let bias = down.operands.get(2).map(|&bias| copies.of(bias));
    half(0..cut, None) + half(cut..width, bias)
}

/// A part of the last axis of a node inside a block, computed from that part of the weights.
fn only_channels<'g>(copies: &Copies<'g>, id: Id, channels: &Range<usize>) -> Tensor<'g> {
    let node = &copies.original.nodes[id];
    if is_same_for_all_channels(node) {
        return copies.of(id);
    }
    let Op::Linear(layout) = node.op else {
        return copies.repeat_on(node, |operand| only_channels(copies, operand, channels));
    };
    let bias = node.operands.get(2).map(|&bias| narrow(copies.of(bias), 0, channels));
    let weight = narrow(copies.of(node.operands[1]), layout.outputs_axis(), channels);
    copies.of(node.operands[0]).linear(layout, weight, bias)
}

fn is_same_for_all_channels(node: &Node) -> bool {
    node.ty.shape.last().is_none_or(|width| width.constant() == Some(1))
}

fn narrow<'g>(x: Tensor<'g>, axis: usize, part: &Range<usize>) -> Tensor<'g> {
    x.narrow(axis, part.start, part.len())
}
