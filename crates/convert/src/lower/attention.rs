//! Attention, and the mask that all layers share.

use lockstep_error::Result;
use lockstep_graph::{Attention, Dim, Reduce, shape};
use lockstep_onnx::Element;
use lockstep_onnx::proto::Attribute;

use super::{Lowering, Name, fixed};

/// Added to the score of a masked key. It is finite, so that a row of them gives no NaN.
const MASKED_SCORE: f64 = -1e30;

/// An attention op's operands and lengths, by name.
pub struct AttentionOp<'a> {
    settings: &'a Attention,
    query: &'a Name,
    key: &'a Name,
    value: &'a Name,
    key_mask: Option<&'a Name>,
    bias: Option<&'a Name>,
    rows: Dim,
    heads: Dim,
    kv_heads: Dim,
    queries: Dim,
    keys: Dim,
    head_size: Dim,
    value_size: Dim,
    /// Whether the result matters only for queries that are keys too, and so see one.
    pub only_unmasked_queries_matter: bool,
}

impl<'a> AttentionOp<'a> {
    pub fn new(settings: &'a Attention, operands: &'a [Name], shapes: &[&[Dim]]) -> Self {
        let (query_shape, value_shape) = (shapes[0], shapes[2]);
        Self {
            settings,
            query: &operands[0],
            key: &operands[1],
            value: &operands[2],
            key_mask: settings.mask(operands),
            bias: settings.bias(operands),
            rows: query_shape[0],
            heads: query_shape[1],
            kv_heads: value_shape[1],
            queries: query_shape[2],
            keys: value_shape[2],
            head_size: query_shape[3],
            value_size: value_shape[3],
            only_unmasked_queries_matter: false,
        }
    }

    /// The same where no key is padding.
    pub fn without_mask(&self) -> Self {
        Self { key_mask: None, only_unmasked_queries_matter: true, ..*self }
    }

    fn shape_by_head(&self, width: Dim) -> Vec<Dim> {
        vec![self.rows, self.heads, self.queries, width]
    }

    /// Heads that share their keys are stacked as further queries, so that keys and values are never repeated.
    fn shape_by_kv_head(&self, width: Dim) -> Result<Vec<Dim>> {
        let heads_per_kv_head = self.heads.floor_div(fixed(self.kv_heads)?);
        Ok(vec![self.rows, self.kv_heads, self.queries * heads_per_kv_head, width])
    }

    fn mask_shape(&self) -> Vec<Dim> {
        shape![1, 1, self.queries, self.keys]
    }
}

impl Lowering<'_> {
    pub(super) fn attention(&mut self, op: &AttentionOp<'_>) -> Result<Name> {
        let output = if self.onnx.opset >= 23 {
            self.native_attention(op)?
        } else {
            let probabilities = self.probabilities(op)?;
            let grouped = self.group_heads(op, &probabilities, op.keys)?;
            let output = self.onnx.op("MatMul", &[&grouped, op.value]);
            self.ungroup_heads(op, &output, op.value_size)?
        };
        self.zero_fully_masked_queries(op, output)
    }

    /// Emits the masks that [`Self::attention`] will ask for, so that all layers share them though each has a subgraph.
    pub(super) fn emit_masks(&mut self, op: &AttentionOp<'_>) -> Result<()> {
        if self.onnx.opset >= 23 {
            self.native_mask(op)?;
        } else {
            self.additive_mask(op)?;
        }
        self.sees_a_key(op).map(drop)
    }

    pub(super) fn attention_weights(&mut self, op: &AttentionOp<'_>) -> Result<Name> {
        let probabilities = self.probabilities(op)?;
        self.zero_fully_masked_queries(op, probabilities)
    }

    /// Runtimes disagree on `is_causal` with a cache, and do not broadcast a mask over the queries.
    pub(super) fn native_mask(&mut self, op: &AttentionOp<'_>) -> Result<Option<Name>> {
        self.additive_mask(op)?.map(|mask| self.expand(&mask, &op.mask_shape())).transpose()
    }

    fn native_attention(&mut self, op: &AttentionOp<'_>) -> Result<Name> {
        let mask = self.native_mask(op)?;
        let inputs: Vec<_> = [op.query, op.key, op.value].into_iter().chain(&mask).collect();
        Ok(self.onnx.op_with("Attention", &inputs, [Attribute::float("scale", op.settings.scale.0)]))
    }

    fn probabilities(&mut self, op: &AttentionOp<'_>) -> Result<Name> {
        let key = self.onnx.transpose(op.key, &[0, 1, 3, 2]);
        let query = self.group_heads(op, op.query, op.head_size)?;
        let mut scores = self.onnx.op("MatMul", &[&query, &key]);
        if op.settings.scale != 1.0 {
            scores = self.onnx.op_with_number("Mul", &scores, op.settings.scale.0);
        }
        scores = self.ungroup_heads(op, &scores, op.keys)?;
        if let Some(mask) = self.additive_mask(op)? {
            scores = self.onnx.op("Add", &[&scores, &mask]);
        }
        Ok(self.onnx.op_with("Softmax", &[&scores], [Attribute::int("axis", 3)]))
    }

    fn group_heads(&mut self, op: &AttentionOp<'_>, x: &Name, width: Dim) -> Result<Name> {
        self.reshape(x, &op.shape_by_head(width), &op.shape_by_kv_head(width)?)
    }

    fn ungroup_heads(&mut self, op: &AttentionOp<'_>, x: &Name, width: Dim) -> Result<Name> {
        self.reshape(x, &op.shape_by_kv_head(width)?, &op.shape_by_head(width))
    }

    /// The bias and the mask, as one term for the scores.
    fn additive_mask(&mut self, op: &AttentionOp<'_>) -> Result<Option<Name>> {
        let Some(is_visible) = self.boolean_mask(op)? else { return Ok(op.bias.cloned()) };
        let (zero, masked_score) = (self.onnx.float(0.0), self.onnx.float(MASKED_SCORE));
        let mask = self.onnx.op("Where", &[&is_visible, &zero, &masked_score]);
        // Spread over the queries once, it is added to each layer's scores in long runs.
        let mask = self.expand(&mask, &op.mask_shape())?;
        Ok(Some(self.onnx.accumulate("Add", op.bias.cloned(), mask)))
    }

    /// `[rows or 1, 1, queries or 1, keys]`, true where a query sees a key. Nothing if every query sees every key.
    fn boolean_mask(&mut self, op: &AttentionOp<'_>) -> Result<Option<Name>> {
        let mut conditions = Vec::new();
        if let Some(key_mask) = op.key_mask {
            let mut is_unmasked = self.onnx.unsqueeze(key_mask, &[1, 2]);
            if op.settings.sees_self {
                let is_own_position = self.is_within(op, 0)?;
                is_unmasked = self.onnx.op("Or", &[&is_unmasked, &is_own_position]);
            }
            conditions.push(is_unmasked);
        }
        if op.settings.causal {
            let (relative_positions, one) = (self.relative_positions(op)?, self.onnx.int(1));
            conditions.push(self.onnx.op("Less", &[&relative_positions, &one]));
        }
        if let Some(window) = op.settings.window {
            conditions.push(self.is_within(op, window)?);
        }
        Ok(conditions.into_iter().reduce(|a, b| self.onnx.op("And", &[&a, &b])))
    }

    /// `[1, 1, queries, keys]`: how far each key stands after each query.
    fn relative_positions(&mut self, op: &AttentionOp<'_>) -> Result<Name> {
        let (first_query, end, one) = (self.scalar(op.keys - op.queries)?, self.scalar(op.keys)?, self.onnx.int(1));
        let query_positions = self.onnx.op("Range", &[&first_query, &end, &one]);
        let key_positions = self.range(op.keys)?;
        let query_positions = self.onnx.unsqueeze(&query_positions, &[0, 1, 3]);
        Ok(self.onnx.op("Sub", &[&key_positions, &query_positions]))
    }

    fn is_within(&mut self, op: &AttentionOp<'_>, max_distance: usize) -> Result<Name> {
        let (relative_positions, too_far) = (self.relative_positions(op)?, self.scalar(Dim::from(max_distance) + 1)?);
        let distances = self.onnx.op("Abs", &[&relative_positions]);
        Ok(self.onnx.op("Less", &[&distances, &too_far]))
    }

    /// A softmax over nothing but masked keys is uniform, and the op gives zeros there.
    fn zero_fully_masked_queries(&mut self, op: &AttentionOp<'_>, x: Name) -> Result<Name> {
        Ok(match self.sees_a_key(op)? {
            Some(sees_a_key) => self.onnx.op("Mul", &[&x, &sees_a_key]),
            None => x,
        })
    }

    /// 1 or 0 for each query. Nothing if each is sure to.
    pub(super) fn sees_a_key(&mut self, op: &AttentionOp<'_>) -> Result<Option<Name>> {
        let may_see_no_key = op.settings.masked && !op.settings.sees_self && !op.only_unmasked_queries_matter;
        if may_see_no_key && let Some(is_visible) = self.boolean_mask(op)? {
            let is_visible = self.onnx.cast(&is_visible, Element::Float32);
            return Ok(Some(self.onnx.reduce(Reduce::Max, &is_visible, -1)));
        }
        Ok(None)
    }
}
