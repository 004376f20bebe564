//! Computes a feed-forward block in two halves, where its inner width would crowd the processor's cache.
//!
//! A product walks down many rows at once. Where a row is a multiple of 4 KiB, they all fall into one set of the cache.

use std::collections::BTreeSet;
use std::ops::Range;

use lockstep_graph::{Builder, Graph, Id, Layout, Op, Tensor};

use super::{is_own_weight, named, redo};

/// Floats in 4 KiB.
const CROWDED: usize = 1024;
/// Moves the cut off such a multiple, by one of the blocks that ONNX Runtime multiplies in.
const SHIFT: usize = 256;

pub fn halve_feed_forwards(graph: &Graph) -> Result<Graph, String> {
    let (g, users) = (Builder::default(), graph.users());
    let mut halving = Halving { graph, copies: Vec::new() };
    for (id, node) in graph.nodes.iter().enumerate() {
        let copy = match (&node.op, crowded_width(graph, &users, id)) {
            (Op::Linear(layout), Some(width)) => {
                let cut = width / 2 + if (width / 2).is_multiple_of(CROWDED) { SHIFT } else { 0 };
                let bias = node.operands.get(2).map(|&bias| halving.copies[bias]);
                let [first, second] = [(0..cut, None), (cut..width, bias)].map(|(part, bias)| {
                    let weight = narrow(halving.copies[node.operands[1]], 1 - outputs_axis(*layout), &part);
                    halving.channels(node.operands[0], &part).linear(*layout, weight, bias)
                });
                first + second
            }
            _ => redo(&g, node, |&operand| halving.copies[operand]),
        };
        halving.copies.push(named(copy, node));
    }
    graph.outputs.iter().for_each(|(name, id)| g.output(name, halving.copies[*id]));
    g.finish()
}

/// The inner width of the block that ends at `end`, if it is crowded and nothing else reads what is inside the block.
fn crowded_width(graph: &Graph, users: &[Vec<Id>], end: Id) -> Option<usize> {
    let width_of = |id: Id| graph.nodes[id].ty.shape.last().map_or(Some(1), |width| width.constant());
    let is_own_layer = |id: Id| {
        matches!(graph.nodes[id].op, Op::Linear(_)) && is_own_weight(graph, users, graph.nodes[id].operands[1])
    };
    let inner = *graph.nodes[end].operands.first().filter(|_| is_own_layer(end))?;
    let width = Some(width_of(inner)? as usize).filter(|width| width.is_multiple_of(CROWDED))?;
    if width_of(end)? as usize >= width {
        return None;
    }

    let (mut inside, mut open) = (BTreeSet::new(), vec![inner]);
    while let Some(id) = open.pop() {
        match graph.nodes[id].op {
            _ if width_of(id)? == 1 => continue,
            Op::Unary(_) | Op::Binary(_) => open.extend(&graph.nodes[id].operands),
            _ if is_own_layer(id) => {}
            _ => return None,
        }
        inside.insert(id);
    }
    let is_private = |id: &Id| {
        users[*id].iter().all(|user| *user == end || inside.contains(user))
            && graph.outputs.iter().all(|(_, output)| output != id)
    };
    inside.iter().all(is_private).then_some(width)
}

struct Halving<'g> {
    graph: &'g Graph,
    copies: Vec<Tensor<'g>>,
}

impl<'g> Halving<'g> {
    /// A part of the last axis of a node inside a block, computed from that part of the weights.
    fn channels(&self, id: Id, part: &Range<usize>) -> Tensor<'g> {
        let (node, whole) = (&self.graph.nodes[id], self.copies[id]);
        match node.op {
            _ if node.ty.shape.last().is_none_or(|width| width.constant() == Some(1)) => whole,
            Op::Linear(layout) => {
                let [x, weight] = [0, 1].map(|at| self.copies[node.operands[at]]);
                let bias = node.operands.get(2).map(|&bias| narrow(self.copies[bias], 0, part));
                x.linear(layout, narrow(weight, outputs_axis(layout), part), bias)
            }
            _ => redo(whole.builder(), node, |&operand| self.channels(operand, part)),
        }
    }
}

fn outputs_axis(layout: Layout) -> usize {
    usize::from(layout == Layout::InputsFirst)
}

fn narrow<'g>(x: Tensor<'g>, axis: usize, part: &Range<usize>) -> Tensor<'g> {
    x.narrow(axis, part.start, part.len())
}
