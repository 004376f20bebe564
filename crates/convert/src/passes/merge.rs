//! Merges the products for queries, keys and values into one, which spares small batches most of their fixed costs.

use std::collections::HashMap;

use lockstep_graph::{Builder, Dim, Graph, Id, Layout, Op, Tensor};

use super::{is_own_weight, named, redo};

pub fn merge_projections(graph: &Graph) -> Result<Graph, String> {
    let users = graph.users();
    let key = |id: Id| {
        let node = &graph.nodes[id];
        let makes_heads = node.op == Op::Linear(Layout::OutputsFirst)
            && node.operands[1..].iter().all(|&weight| is_own_weight(graph, &users, weight))
            && matches!(users[id][..], [user] if matches!(graph.nodes[user].op, Op::SplitHeads(_)));
        makes_heads.then(|| (node.operands[0], node.operands.len()))
    };
    let mut groups = HashMap::<_, Vec<Id>>::new();
    (0..graph.nodes.len())
        .filter_map(|id| Some((key(id)?, id)))
        .for_each(|(key, id)| groups.entry(key).or_default().push(id));

    let (g, mut copies) = (Builder::default(), Vec::<Tensor<'_>>::new());
    for (id, node) in graph.nodes.iter().enumerate() {
        let copy = match key(id).and_then(|key| groups.get(&key)) {
            Some(group) if (2..=3).contains(&group.len()) => {
                let parts = |at: usize| {
                    group
                        .iter()
                        .map(|&member| g.push(graph.nodes[graph.nodes[member].operands[at]].op.clone(), &[]))
                        .collect::<Vec<_>>()
                };
                let bias = (node.operands.len() == 3).then(|| g.concat(&parts(2), 0));
                let all = copies[node.operands[0]].linear(Layout::OutputsFirst, g.concat(&parts(1), 0), bias);
                let before = group.iter().take_while(|&&member| member != id);
                all.narrow(
                    2,
                    before.fold(0.into(), |start: Dim, &member| start + graph.nodes[member].ty.shape[2]),
                    node.ty.shape[2],
                )
            }
            _ => redo(&g, node, |&operand| copies[operand]),
        };
        copies.push(named(copy, node));
    }
    graph.outputs.iter().for_each(|(name, id)| g.output(name, copies[*id]));
    g.finish()
}
