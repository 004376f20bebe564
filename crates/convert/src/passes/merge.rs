//! Merges products with the same input into one, which spares small batches most of their fixed costs: those for
//! queries, keys and values, and on request a gated feed-forward's two.

use std::collections::HashMap;

use lockstep_graph::{Builder, Dim, Graph, Id, Layout, Op, Tensor};

use super::is_unshared_weight;
use super::rewrite::{Copies, Rewritten, copy_graph};

/// Projections can be merged if they have this in common.
#[derive(PartialEq, Eq, Hash)]
struct Projection {
    input: Id,
    has_bias: bool,
    makes_heads: bool,
}

pub fn merge_projections(graph: &Graph, merges_gates: bool) -> Result<Graph, String> {
    let users = graph.users();
    let mut groups = HashMap::<Projection, Vec<Id>>::new();
    for id in 0..graph.nodes.len() {
        if let Some(projection) = projection(graph, &users, id) {
            groups.entry(projection).or_default().push(id);
        }
    }
    // A larger group is every layer's cross-attention, which all read the encoder's output.
    groups.retain(|projection, group| (2..=3).contains(&group.len()) && (projection.makes_heads || merges_gates));

    let builder = Builder::default();
    let copies = copy_graph(graph, &builder, |copies, id| {
        match projection(graph, &users, id).and_then(|projection| groups.get(&projection)) {
            Some(group) => Rewritten::To(slice_of_merged(copies, group, id)),
            None => Rewritten::Unchanged,
        }
    });
    copies.finish()
}

/// Nothing unless the node is a linear layer over tokens, with weights of its own and one reader.
fn projection(graph: &Graph, users: &[Vec<Id>], id: Id) -> Option<Projection> {
    let node = &graph.nodes[id];
    let (Op::Linear(Layout::OutputsFirst), [input, weights @ ..]) = (&node.op, &node.operands[..]) else { return None };
    let owns_weights = weights.iter().all(|&weight| is_unshared_weight(graph, users, weight));
    let &[user] = &users[id][..] else { return None };
    let makes_heads = matches!(graph.nodes[user].op, Op::SplitHeads(_));
    (owns_weights && node.ty.shape.len() == 3).then_some(Projection {
        input: *input,
        has_bias: weights.len() == 2,
        makes_heads,
    })
}

/// The builder records the merged product once, although each member of the group asks for it.
fn slice_of_merged<'g>(copies: &Copies<'g>, group: &[Id], member: Id) -> Tensor<'g> {
    let nodes = &copies.original.nodes;
    // Later members' weights have no copies yet.
    let stacked = |operand: usize| {
        let weights: Vec<_> = group.iter().map(|&each| copies.repeat(&nodes[nodes[each].operands[operand]])).collect();
        copies.builder.concat(&weights, 0)
    };
    let operands = &nodes[member].operands;
    let bias = (operands.len() == 3).then(|| stacked(2));
    let merged = copies.of(operands[0]).linear(Layout::OutputsFirst, stacked(1), bias);

    let width = |id: Id| nodes[id].ty.shape[2];
    let earlier_members = group.iter().take_while(|&&each| each != member);
    let start = earlier_members.fold(Dim::from(0), |start, &each| start + width(each));
    merged.narrow(2, start, width(member))
}
