//! A decoder's attention as one operator from opset 23 on, which also splits the heads and extends the cache.
//!
//! A step has so little work in each operator that ten fewer in every layer make it faster.

use std::collections::HashMap;

use lockstep_error::Result;
use lockstep_graph::{Attention, Graph, Id, Op};
use lockstep_onnx::proto::Attribute;

use super::attention::AttentionOp;
use super::{Lowering, Name, fixed};

/// The nodes from the projections to the merged heads.
pub struct CachedAttention {
    settings: Attention,
    attention: Id,
    /// Query, key and value.
    projections: [Projection; 3],
    /// Of keys and values: what the cache had, and the concatenation that extends it.
    past: [Id; 2],
    present: [Id; 2],
}

struct Projection {
    /// `[rows, tokens, heads * size]`
    input: Id,
    split: Id,
    rotary: Option<Id>,
}

impl CachedAttention {
    /// By the node that merges each one's heads.
    pub fn find_all(graph: &Graph, users: &[Vec<Id>]) -> HashMap<Id, Self> {
        (0..graph.nodes.len()).filter_map(|id| Some((id, Self::before(graph, users, id)?))).collect()
    }

    fn before(graph: &Graph, users: &[Vec<Id>], merged: Id) -> Option<Self> {
        let nodes = &graph.nodes;
        let is_inside = |id: Id| users[id].len() == 1 && !graph.outputs.iter().any(|(_, output)| *output == id);
        let projection = |id: Id| {
            let rotary = (nodes[id].op == Op::Rotary).then_some(id);
            let split = rotary.map_or(id, |rotary| nodes[rotary].operands[0]);
            let is_one = matches!(nodes[split].op, Op::SplitHeads(_)) && is_inside(id) && is_inside(split);
            is_one.then(|| Projection { input: nodes[split].operands[0], split, rotary })
        };
        let extension = |id: Id| match (&nodes[id].op, &nodes[id].operands[..]) {
            (Op::Concat { axis: 2 }, &[past, new]) if users[id].len() == 1 => Some((past, projection(new)?)),
            _ => None,
        };

        let (Op::MergeHeads, &[attention]) = (&nodes[merged].op, &nodes[merged].operands[..]) else { return None };
        let (&Op::Attention(settings), &[query, key, value, ..]) =
            (&nodes[attention].op, &nodes[attention].operands[..])
        else {
            return None;
        };
        let ((past_key, new_key), (past_value, new_value)) = (extension(key)?, extension(value)?);
        let projections = [projection(query)?, new_key, new_value];
        is_inside(attention).then_some(Self {
            settings,
            attention,
            projections,
            past: [past_key, past_value],
            present: [key, value],
        })
    }

    /// The nodes that the operator stands for, apart from the last.
    pub fn inner_nodes(&self) -> impl Iterator<Item = Id> {
        let of_projections =
            self.projections.iter().flat_map(|projection| projection.rotary.into_iter().chain([projection.split]));
        of_projections.chain(self.present).chain([self.attention])
    }
}

impl Lowering<'_> {
    /// Gives the merged heads, and sets the values of the extended caches.
    pub(super) fn cached_attention(&mut self, fused: &CachedAttention) -> Result<Name> {
        let nodes = &self.graph.nodes;
        let (mut operands, mut head_counts) = (Vec::new(), Vec::new());
        for projection in &fused.projections {
            let (mut x, shape) = (self.value(projection.input)?, &self.ty(projection.split).shape);
            let heads = fixed(shape[1])? as i64;
            if let Some(rotary) = projection.rotary {
                let (cos, sin) = (self.value(nodes[rotary].operands[1])?, self.value(nodes[rotary].operands[2])?);
                let [cos, sin] = self.angles_for_each_row([&cos, &sin], shape)?;
                x = self.onnx.op_with("RotaryEmbedding", &[&x, &cos, &sin], [Attribute::int("num_heads", heads)]);
            }
            operands.push(x);
            head_counts.push(heads);
        }
        let attention = &nodes[fused.attention];
        for &mask_or_bias in &attention.operands[3..] {
            operands.push(self.value(mask_or_bias)?);
        }
        let shapes: Vec<_> = attention.operands.iter().map(|&operand| &self.ty(operand).shape[..]).collect();
        let op = AttentionOp::new(&fused.settings, &operands, &shapes);

        let mask = self.native_mask(&op)?.unwrap_or_else(|| "".into());
        let (past_key, past_value) = (self.value(fused.past[0])?, self.value(fused.past[1])?);
        let attributes = vec![
            Attribute::float("scale", fused.settings.scale.0),
            Attribute::int("q_num_heads", head_counts[0]),
            Attribute::int("kv_num_heads", head_counts[1]),
        ];
        let inputs = [&operands[0], &operands[1], &operands[2], &mask, &past_key, &past_value];
        let outputs = self.onnx.op_with_outputs("Attention", &inputs, attributes, 3);
        for (present, value) in fused.present.into_iter().zip(&outputs[1..]) {
            self.values[present] = Some(value.clone());
        }
        let Some(sees_a_key) = self.sees_a_key(&op)? else { return Ok(outputs[0].clone()) };
        let without_heads = self.onnx.squeeze(&sees_a_key, &[1]);
        Ok(self.onnx.op("Mul", &[&outputs[0], &without_heads]))
    }
}
