//! Skips padding: linear layers, norms and activations run on one packed row of the tokens that matter, which are
//! spread out only for attention and the outputs.

use lockstep_graph::{Binary, Builder, Dim, Dtype, Graph, Id, Node, Op, Symbol, Tensor};
use lockstep_interface::names;

use super::spots::Spots;
use super::{is_tokenwise, named, redo};

/// What padded span logits hold, so that no consumer picks one.
const NEVER_AN_ANSWER: f64 = -1e4;

pub fn skip_padding(graph: &Graph) -> Result<Graph, String> {
    let Some(mask) = padding_mask(graph) else { return Ok(graph.clone()) };
    let g = Builder::default();
    // Inputs come first, to keep their order. Masks and indices follow, since they decide what is kept.
    let mut early: Vec<Option<Tensor<'_>>> = Vec::new();
    for node in &graph.nodes {
        let is_early = matches!(node.op, Op::Input { .. }) || node.ty.dtype != Dtype::Float;
        let operands: Option<Vec<_>> = node.operands.iter().map(|&operand| early[operand]).collect();
        early.push(operands.filter(|_| is_early).map(|operands| g.push(node.op.clone(), &operands)));
    }
    let tokens = Dim::from(Symbol::Sequence);
    let padding_matters = padding_matters(graph, mask);
    let mask = early[mask].ok_or("its mask depends on its weights")?;
    let real = mask.narrow(1, mask.dim(1) - tokens, tokens);
    let mut kept = real;
    for pick in graph.nodes.iter().filter(|node| node.op == Op::Pick) {
        let index = early[pick.operands[1]].ok_or("the token that its head reads depends on its weights")?;
        kept = kept | g.range(tokens).unsqueeze(0).equals(index.expand(vec![real.dim(0)]).unsqueeze(1));
    }

    let mut packing = Packing { graph, g: &g, batch: real.shape(), spots: Spots::new(kept), forms: Vec::new() };
    for ((node, early), padding_matters) in graph.nodes.iter().zip(early).zip(padding_matters) {
        let forms = match early {
            Some(padded) => Forms { padded, packed: None, trimmed: None },
            None if padding_matters => packing.unchanged(node),
            None => packing.rewrite(node).unwrap_or_else(|| packing.unchanged(node)),
        };
        named(forms.packed.unwrap_or(forms.padded), node);
        packing.forms.push(forms);
    }
    for (name, id) in &graph.outputs {
        let value = packing.forms[*id].padded;
        let fill =
            if [names::START_LOGITS, names::END_LOGITS].contains(&name.as_str()) { NEVER_AN_ANSWER } else { 0.0 };
        g.output(name, if value.shape().starts_with(&packing.batch) { value.keep(real, fill) } else { value });
    }
    g.finish()
}

/// The mask that a self-attention has for the graph's own tokens.
fn padding_mask(graph: &Graph) -> Option<Id> {
    graph.nodes.iter().find_map(|node| {
        let Op::Attention(settings) = &node.op else { return None };
        let [queries, keys] = [0, 1].map(|at| graph.nodes[node.operands[at]].ty.shape[2]);
        let is_own = queries.depends_on(Symbol::Sequence) && keys.depends_on(Symbol::Sequence);
        settings.extras(&node.operands).0.copied().filter(|_| is_own)
    })
}

/// For each node, whether its values at padded places reach a result.
fn padding_matters(graph: &Graph, mask: Id) -> Vec<bool> {
    // A mask may be there for another reason, such as causality.
    let hides_padding = |&own: &Id| {
        own == mask || (graph.nodes[own].op == Op::Binary(Binary::And) && graph.nodes[own].operands.contains(&mask))
    };
    let mut matters = vec![false; graph.nodes.len()];
    for (id, node) in graph.nodes.iter().enumerate().rev() {
        let mut passes_on = vec![matters[id]; node.operands.len()];
        match &node.op {
            Op::Keep { .. } => passes_on[0] = false,
            Op::Attention(settings) | Op::AttentionWeights(settings) => {
                let is_hidden = settings.extras(&node.operands).0.is_some_and(hides_padding);
                passes_on[1..3].fill(!is_hidden || (settings.sees_self && matters[id]));
            }
            Op::Reduce { axis: 1, .. }
            | Op::CumSum { axis: 1 }
            | Op::Concat { axis: 1 }
            | Op::Narrow { axis: 1, .. } => {
                passes_on.fill(matters[id] || node.ty.shape.len() > 2);
            }
            _ => {}
        }
        node.operands.iter().zip(passes_on).for_each(|(&operand, passed)| matters[operand] |= passed);
    }
    matters
}

/// A node's value in each layout that it can be had in. Those that nothing reads are pruned.
#[derive(Clone, Copy)]
struct Forms<'g> {
    /// In the node's own shape.
    padded: Tensor<'g>,
    /// `[1, kept tokens, width]`
    packed: Option<Tensor<'g>>,
    /// `[rows, heads, kept columns, size]`
    trimmed: Option<Tensor<'g>>,
}

struct Packing<'g> {
    graph: &'g Graph,
    g: &'g Builder,
    /// `[rows, tokens]`
    batch: Vec<Dim>,
    spots: Spots<'g>,
    forms: Vec<Forms<'g>>,
}

impl<'g> Packing<'g> {
    fn unchanged(&self, node: &Node) -> Forms<'g> {
        Forms { padded: redo(self.g, node, |&operand| self.forms[operand].padded), packed: None, trimmed: None }
    }

    fn rewrite(&self, node: &Node) -> Option<Forms<'g>> {
        let first = self.forms[*node.operands.first()?];
        let has_tokens = node.ty.shape.starts_with(&self.batch);
        let in_heads = |trimmed| Forms { trimmed: Some(trimmed), ..self.unchanged(node) };
        let from_packed = |packed| Forms { padded: self.spots.spread(packed), packed: Some(packed), trimmed: None };
        Some(match &node.op {
            Op::Gather { axis: 0 } if has_tokens && node.ty.shape.len() == 3 && first.padded.shape().len() == 2 => {
                from_packed(first.padded.gather(0, self.packed(node.operands[1])))
            }
            op if has_tokens && is_tokenwise(node) => {
                let is_worth_it = matches!(op, Op::Linear(_))
                    || node.operands.iter().any(|&operand| self.forms[operand].packed.is_some());
                is_worth_it.then(|| from_packed(redo(self.g, node, |&operand| self.packed(operand))))?
            }
            Op::SplitHeads(heads) => {
                let size = first.padded.width() / heads;
                let (packed, skipped) =
                    self.heads_within_whole(node.operands[0], size).or(first.packed.zip(Some(0)))?;
                let [padded, trimmed] = [false, true]
                    .map(|trimmed| self.spots.spread_heads(packed, skipped..skipped + heads, size, trimmed));
                Forms { padded, packed: None, trimmed: Some(trimmed) }
            }
            Op::RmsNorm { epsilon } => {
                in_heads(first.trimmed?.rms_norm(self.forms[node.operands[1]].padded, epsilon.0))
            }
            Op::Rotary => {
                let [cos, sin] = [1, 2].map(|at| self.trim(self.forms[node.operands[at]].padded, &[1]));
                in_heads(first.trimmed?.rotary(cos, sin))
            }
            Op::Attention(_) => {
                let trimmed = self.trimmed_attention(node)?;
                if trimmed.shape() == node.ty.shape {
                    Forms { padded: trimmed, packed: None, trimmed: None }
                } else {
                    in_heads(trimmed)
                }
            }
            Op::MergeHeads if has_tokens => from_packed(self.spots.pack_heads(first.trimmed.unwrap_or(first.padded))),
            Op::Pick => {
                let index = self.forms[node.operands[1]].padded;
                let slots = self.spots.slots.unsqueeze(2).pick(index).squeeze(1);
                Forms { padded: first.packed?.squeeze(0).gather(0, slots), packed: None, trimmed: None }
            }
            _ => return None,
        })
    }

    /// For a piece of a merged product, that product and how many heads of `size` come before the piece.
    fn heads_within_whole(&self, piece: Id, size: usize) -> Option<(Tensor<'g>, usize)> {
        let Op::Narrow { axis: 2, start, .. } = self.graph.nodes[piece].op else { return None };
        let (whole, start) = (self.forms[self.graph.nodes[piece].operands[0]].packed?, start.constant()? as usize);
        (start.is_multiple_of(size) && whole.width().is_multiple_of(size)).then_some((whole, start / size))
    }

    /// An operand of a packed op. One without a token axis is broadcast as it is.
    fn packed(&self, id: Id) -> Tensor<'g> {
        let Forms { padded, packed, .. } = self.forms[id];
        packed.unwrap_or_else(|| {
            if padded.shape().get(1) == Some(&self.batch[1]) { self.spots.pack(padded) } else { padded }
        })
    }

    /// Attention without the columns that are padding in every row. A bias that each layer computes from its own
    /// queries would cost as much to trim as trimming saves.
    fn trimmed_attention(&self, node: &Node) -> Option<Tensor<'g>> {
        let Op::Attention(settings) = &node.op else { return None };
        let [query, key, value] = [0, 1, 2].map(|at| self.forms[node.operands[at]]);
        let query = if query.padded.dim(2) == self.batch[1] { query.trimmed? } else { query.padded };
        let mut operands = vec![query, key.trimmed?, value.trimmed?];
        let (mask, bias) = settings.extras(&node.operands);
        operands.push(self.trim(self.forms[*mask?].padded, &[1]));
        if let Some(&bias) = bias {
            let is_shared = self.graph.nodes[bias].ty.shape[0] == 1.into();
            operands.push(is_shared.then(|| self.trim(self.forms[bias].padded, &[2, 3]))?);
        }
        Some(self.g.push(node.op.clone(), &operands))
    }

    fn trim(&self, x: Tensor<'g>, axes: &[usize]) -> Tensor<'g> {
        axes.iter()
            .fold(x, |x, &axis| if x.dim(axis) == self.batch[1] { x.gather(axis, self.spots.columns) } else { x })
    }
}
