//! Where a head reads one token, computes only that token's query and feed-forward in the last layer.

use std::collections::HashMap;

use lockstep_graph::{Attention, AttentionMask, Builder, Graph, Id, Op, Tensor};

use super::{is_tokenwise, named, redo};

pub fn compute_only_picked(graph: &Graph) -> Result<Graph, String> {
    let g = Builder::default();
    let mut sink = Sink { graph, g: &g, whole: needed_whole(graph), copies: Vec::new(), picked: HashMap::new() };
    for (id, node) in graph.nodes.iter().enumerate() {
        let copy = match node.op {
            Op::Pick if !sink.whole[node.operands[0]] => sink.picked(node.operands[0], node.operands[1]).squeeze(1),
            _ => redo(&g, node, |&operand| sink.copies[operand]),
        };
        sink.copies.push(if sink.whole[id] { named(copy, node) } else { copy });
    }
    graph.outputs.iter().for_each(|(name, id)| g.output(name, sink.copies[*id]));
    g.finish()
}

/// For each node, whether anything needs more of it than picked tokens.
fn needed_whole(graph: &Graph) -> Vec<bool> {
    let mut whole = vec![false; graph.nodes.len()];
    graph.outputs.iter().for_each(|(_, id)| whole[*id] = true);
    for (id, node) in graph.nodes.iter().enumerate().rev() {
        let spared = match node.op {
            Op::Pick => 1,
            _ if whole[id] => 0,
            _ if is_tokenwise(node) => node
                .operands
                .iter()
                .take_while(|&&operand| graph.nodes[operand].ty.shape.get(..2) == node.ty.shape.get(..2))
                .count(),
            Op::MergeHeads if takes_one_query(graph, node.operands[0]).is_some() => 1,
            Op::Attention(_) | Op::SplitHeads(_) => 1,
            _ => 0,
        };
        node.operands[spared..].iter().for_each(|&operand| whole[operand] = true);
    }
    whole
}

/// An attention's settings, and what its queries are split from, if it can be run for any one of them.
fn takes_one_query(graph: &Graph, attention: Id) -> Option<(Attention, Id, usize)> {
    let Op::Attention(settings @ Attention { window: None, sees_self: false, biased: false, .. }) =
        graph.nodes[attention].op
    else {
        return None;
    };
    let queries = &graph.nodes[graph.nodes[attention].operands[0]];
    let Op::SplitHeads(heads) = queries.op else { return None };
    Some((settings, queries.operands[0], heads))
}

struct Sink<'g> {
    graph: &'g Graph,
    g: &'g Builder,
    whole: Vec<bool>,
    copies: Vec<Tensor<'g>>,
    picked: HashMap<(Id, Id), Tensor<'g>>,
}

impl<'g> Sink<'g> {
    /// `[rows, 1, width]`: the node's value at `index`.
    fn picked(&mut self, id: Id, index: Id) -> Tensor<'g> {
        if let Some(&done) = self.picked.get(&(id, index)) {
            return done;
        }
        let (graph, node) = (self.graph, &self.graph.nodes[id]);
        let one_query = (node.op == Op::MergeHeads).then(|| takes_one_query(graph, node.operands[0])).flatten();
        let value = match one_query {
            Some((settings, queries, heads)) if !self.whole[id] => {
                let query = self.picked(queries, index).split_heads(heads);
                self.attend(query, &settings, &graph.nodes[node.operands[0]].operands, self.copies[index], id)
            }
            _ if !self.whole[id] && is_tokenwise(node) => {
                let has_tokens = |operand: Id| graph.nodes[operand].ty.shape.len() == 3;
                named(
                    redo(self.g, node, |&operand| {
                        if has_tokens(operand) { self.picked_from(operand, index, id) } else { self.copies[operand] }
                    }),
                    node,
                )
            }
            _ => self.copies[id].pick(self.copies[index]).unsqueeze(1),
        };
        self.picked.insert((id, index), value);
        value
    }

    /// The same for an operand of `user`, which may be broadcast over rows or tokens.
    fn picked_from(&mut self, operand: Id, index: Id, user: Id) -> Tensor<'g> {
        let (own, full) = (&self.graph.nodes[operand].ty.shape, &self.graph.nodes[user].ty.shape);
        if own[..2] == full[..2] {
            return self.picked(operand, index);
        }
        self.copies[operand].expand(vec![full[0], full[1], own[2]]).pick(self.copies[index]).unsqueeze(1)
    }

    fn attend(
        &self,
        query: Tensor<'g>,
        settings: &Attention,
        operands: &[Id],
        index: Tensor<'g>,
        result: Id,
    ) -> Tensor<'g> {
        let (key, value) = (self.copies[operands[1]], self.copies[operands[2]]);
        let mut keys = settings.extras(operands).0.map(|&mask| self.copies[mask]);
        if settings.causal {
            let own = (index + (key.dim(2) - self.graph.nodes[result].ty.shape[1])).expand(vec![key.dim(0)]);
            let before = !self.g.range(key.dim(2)).unsqueeze(0).greater(own.unsqueeze(1));
            keys = Some(keys.map_or(before, |keys| keys & before));
        }
        query.attend(key, value, settings.scale.0, AttentionMask { keys, ..AttentionMask::default() }).0.merge_heads()
    }
}
