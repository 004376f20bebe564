//! Where a head reads one token, computes only that token's query and feed-forward in the last layer.

use std::collections::HashMap;

use lockstep_graph::{Attention, AttentionMask, Builder, Graph, Id, Op, Tensor};

use super::is_tokenwise;
use super::rewrite::{Copies, Rewritten, copy_graph, name_after};

pub fn compute_only_picked(graph: &Graph) -> Result<Graph, String> {
    let builder = Builder::default();
    let mut picker = Picker { needs_all_tokens: needs_all_tokens(graph), picked: HashMap::new() };
    let copies = copy_graph(graph, &builder, |copies, id| {
        let node = &graph.nodes[id];
        let value = match (&node.op, &node.operands[..]) {
            (Op::Pick, &[tokens, index]) if !picker.needs_all_tokens[tokens] => {
                picker.one_token(copies, tokens, index).squeeze(1)
            }
            _ => copies.repeat(node),
        };
        // Otherwise this copy will be pruned, and the one for the picked token gets the name.
        if picker.needs_all_tokens[id] { Rewritten::To(value) } else { Rewritten::ToUnnamed(value) }
    });
    copies.finish()
}

/// For each node, whether anything needs more of it than picked tokens.
fn needs_all_tokens(graph: &Graph) -> Vec<bool> {
    let mut needs_all = vec![false; graph.nodes.len()];
    for (_, id) in &graph.outputs {
        needs_all[*id] = true;
    }
    for (id, node) in graph.nodes.iter().enumerate().rev() {
        let has_same_tokens = |operand: Id| graph.nodes[operand].ty.shape.get(..2) == node.ty.shape.get(..2);
        // How many of its first operands this node needs only the picked tokens of.
        let picked_operands = match node.op {
            Op::Pick => 1,
            _ if needs_all[id] => 0,
            _ if is_tokenwise(node) => node.operands.iter().take_while(|&&operand| has_same_tokens(operand)).count(),
            Op::MergeHeads if SingleQueryAttention::before(graph, id).is_some() => 1,
            Op::Attention(_) | Op::SplitHeads(_) => 1,
            _ => 0,
        };
        for &operand in &node.operands[picked_operands..] {
            needs_all[operand] = true;
        }
    }
    needs_all
}

/// An attention that can be run for any one of its queries.
struct SingleQueryAttention<'g> {
    settings: Attention,
    operands: &'g [Id],
    /// The queries before they are split into heads.
    queries: Id,
    heads: usize,
}

impl<'g> SingleQueryAttention<'g> {
    /// Nothing unless the node `merged` merges the heads of such an attention.
    fn before(graph: &'g Graph, merged: Id) -> Option<Self> {
        let merged = &graph.nodes[merged];
        if merged.op != Op::MergeHeads {
            return None;
        }
        let attention = &graph.nodes[merged.operands[0]];
        let Op::Attention(settings @ Attention { window: None, sees_self: false, biased: false, .. }) = attention.op
        else {
            return None;
        };
        let split = &graph.nodes[attention.operands[0]];
        let Op::SplitHeads(heads) = split.op else { return None };
        Some(Self { settings, operands: &attention.operands, queries: split.operands[0], heads })
    }

    /// `[rows, 1, width]`: the merged heads for `query`, which is the one at `index`.
    fn attend(&self, copies: &Copies<'g>, query: Tensor<'g>, index: Tensor<'g>) -> Tensor<'g> {
        let query = query.split_heads(self.heads);
        let (key, value) = (copies.of(self.operands[1]), copies.of(self.operands[2]));
        let mut keys = self.settings.mask(self.operands).map(|&mask| copies.of(mask));
        if self.settings.causal {
            let cached_tokens = key.dim(2) - copies.original.nodes[self.queries].ty.shape[1];
            let own_position = (index + cached_tokens).expand(vec![key.dim(0)]);
            let is_not_later = !copies.builder.range(key.dim(2)).unsqueeze(0).greater(own_position.unsqueeze(1));
            keys = Some(keys.map_or(is_not_later, |keys| keys & is_not_later));
        }
        let mask = AttentionMask { keys, ..AttentionMask::default() };
        let (output, _) = query.attend(key, value, self.settings.scale.0, mask);
        output.merge_heads()
    }
}

struct Picker<'g> {
    needs_all_tokens: Vec<bool>,
    /// What [`Picker::one_token`] gave, by node and index.
    picked: HashMap<(Id, Id), Tensor<'g>>,
}

impl<'g> Picker<'g> {
    /// `[rows, 1, width]`: the node's value at `index`.
    fn one_token(&mut self, copies: &Copies<'g>, id: Id, index: Id) -> Tensor<'g> {
        if let Some(&done) = self.picked.get(&(id, index)) {
            return done;
        }
        let (node, can_narrow) = (&copies.original.nodes[id], !self.needs_all_tokens[id]);
        let value = if can_narrow && let Some(attention) = SingleQueryAttention::before(copies.original, id) {
            let query = self.one_token(copies, attention.queries, index);
            attention.attend(copies, query, copies.of(index))
        } else if can_narrow && is_tokenwise(node) {
            name_after(copies.repeat_on(node, |operand| self.operand(copies, operand, id, index)), node)
        } else {
            copies.of(id).pick(copies.of(index)).unsqueeze(1)
        };
        self.picked.insert((id, index), value);
        value
    }

    /// The same for an operand of `user`, which may be a weight, or be broadcast over rows or tokens.
    fn operand(&mut self, copies: &Copies<'g>, operand: Id, user: Id, index: Id) -> Tensor<'g> {
        let nodes = &copies.original.nodes;
        let [rows, tokens, width] = nodes[operand].ty.shape[..] else { return copies.of(operand) };
        let batch = &nodes[user].ty.shape[..2];
        if batch == [rows, tokens] {
            return self.one_token(copies, operand, index);
        }
        copies.of(operand).expand(vec![batch[0], batch[1], width]).pick(copies.of(index)).unsqueeze(1)
    }
}
