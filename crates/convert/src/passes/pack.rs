//! Skips padding: linear layers, norms and activations run on one packed row of the tokens that matter, which are
//! unpacked only for attention and the outputs.

use lockstep_graph::{Attention, Binary, Builder, Dim, Dtype, Graph, Id, Node, Op, Symbol, Tensor};
use lockstep_interface::{Axis, Meaning, Port, Ports};

use super::is_tokenwise;
use super::rewrite::{Copies, Rewritten, copy_graph, name_after};
use super::token_index::TokenIndex;

/// What padded span logits hold, so that no consumer picks one.
const NEVER_AN_ANSWER: f64 = -1e4;

pub fn skip_padding(graph: &Graph, ports: &Ports) -> Result<Graph, String> {
    let Some(mask) = padding_mask(graph) else { return Ok(graph.clone()) };
    let builder = Builder::default();
    let early_copies = copy_inputs_and_indices(graph, &builder);
    let padding_matters = padding_matters(graph, mask);

    // The mask also covers the tokens in the cache. A head may pick a token that is padding, so that is kept too.
    let tokens = Dim::from(Symbol::Sequence);
    let mask = early_copies[mask].ok_or("its mask depends on its weights")?;
    let is_real = mask.narrow(1, mask.dim(1) - tokens, tokens);
    let mut is_kept = is_real;
    for pick in graph.nodes.iter().filter(|node| node.op == Op::Pick) {
        let index = early_copies[pick.operands[1]].ok_or("the token that its head reads depends on its weights")?;
        is_kept = is_kept | builder.range(tokens).unsqueeze(0).equals(index.expand(vec![is_real.dim(0)]).unsqueeze(1));
    }

    let mut packer = Packer { batch: is_real.shape(), is_kept, index: TokenIndex::new(is_kept), forms: Vec::new() };
    let mut zeroed_outputs = Vec::new();
    let copies = copy_graph(graph, &builder, |copies, id| {
        let node = &graph.nodes[id];
        let forms = match early_copies[id] {
            Some(copy) => Forms::padded(copy),
            None if padding_matters[id] => Forms::padded(copies.repeat(node)),
            None if is_vocabulary_head(graph, id) && node.ty.shape.starts_with(&packer.batch) => {
                let input = copies.of(node.operands[0]).keep(is_real, 0.0);
                zeroed_outputs.extend(graph.outputs.iter().filter(|(_, output)| *output == id).map(|(name, _)| name));
                Forms::padded(builder.push(node.op.clone(), &[input, copies.of(node.operands[1])]))
            }
            None => packer.rewrite(copies, node).unwrap_or_else(|| Forms::padded(copies.repeat(node))),
        };
        name_after(forms.packed.unwrap_or(forms.padded), node);
        packer.forms.push(forms);
        Rewritten::ToUnnamed(forms.padded)
    });
    copies.finish_with(|name, value| {
        let fill = if ports.output(name).is_some_and(chooses_a_token) { NEVER_AN_ANSWER } else { 0.0 };
        let has_padding =
            value.shape().starts_with(&packer.batch) && !zeroed_outputs.iter().any(|zeroed| *zeroed == name);
        if has_padding { value.keep(is_real, fill) } else { value }
    })
}

/// Whether a node is an output's linear layer that has no bias, and is wider than its input. Spreading out its result
/// would slow an unpadded call, so it runs on all positions, and gives zeros where its input has them.
fn is_vocabulary_head(graph: &Graph, id: Id) -> bool {
    let (node, width) = (&graph.nodes[id], |id: Id| graph.nodes[id].ty.shape.last()?.fixed());
    let is_output = graph.outputs.iter().any(|(_, output)| *output == id);
    is_output && matches!((&node.op, &node.operands[..]), (Op::Linear(_), &[input, _]) if width(id) > width(input))
}

/// Whether an output is read by a softmax over the tokens, as an answer's start and end are.
fn chooses_a_token(port: &Port) -> bool {
    port.meaning == Meaning::SoftmaxLogits && port.axes.last() == Some(&Axis::Tokens)
}

/// Inputs come first, to keep their order. Masks and indices come with them, since they decide what is kept.
fn copy_inputs_and_indices<'g>(graph: &Graph, builder: &'g Builder) -> Vec<Option<Tensor<'g>>> {
    let mut copies = Vec::new();
    for node in &graph.nodes {
        let is_wanted = matches!(node.op, Op::Input { .. }) || node.ty.dtype != Dtype::Float;
        let operands: Option<Vec<_>> = node.operands.iter().map(|&operand| copies[operand]).collect();
        copies.push(match operands {
            Some(operands) if is_wanted => Some(builder.push(node.op.clone(), &operands)),
            _ => None,
        });
    }
    copies
}

/// The mask that a self-attention has for the graph's own tokens.
fn padding_mask(graph: &Graph) -> Option<Id> {
    for node in &graph.nodes {
        let Op::Attention(settings) = &node.op else { continue };
        let has_own_tokens = |operand: &Id| graph.nodes[*operand].ty.shape[2].depends_on(Symbol::Sequence);
        let is_self_attention = node.operands[..2].iter().all(has_own_tokens);
        if is_self_attention && let Some(&mask) = settings.mask(&node.operands) {
            return Some(mask);
        }
    }
    None
}

/// For each node, whether its values at padded positions reach a result.
fn padding_matters(graph: &Graph, padding_mask: Id) -> Vec<bool> {
    // A mask may be there for another reason, such as causality.
    let hides_padding = |&mask: &Id| {
        let node = &graph.nodes[mask];
        mask == padding_mask || (node.op == Op::Binary(Binary::And) && node.operands.contains(&padding_mask))
    };
    let mut matters = vec![false; graph.nodes.len()];
    for (id, node) in graph.nodes.iter().enumerate().rev() {
        let mut matters_in_operand = vec![matters[id]; node.operands.len()];
        match &node.op {
            Op::Keep { .. } => matters_in_operand[0] = false,
            Op::Attention(settings) | Op::AttentionWeights(settings) => {
                let is_hidden = settings.mask(&node.operands).is_some_and(hides_padding);
                let padded_keys_are_seen = !is_hidden || (settings.sees_self && matters[id]);
                matters_in_operand[1..3].fill(padded_keys_are_seen);
            }
            Op::Reduce { axis: 1, .. }
            | Op::CumSum { axis: 1 }
            | Op::Concat { axis: 1 }
            | Op::Narrow { axis: 1, .. } => {
                let works_across_tokens = node.ty.shape.len() > 2;
                matters_in_operand.fill(matters[id] || works_across_tokens);
            }
            _ => {}
        }
        for (&operand, matters_here) in node.operands.iter().zip(matters_in_operand) {
            matters[operand] |= matters_here;
        }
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
    /// `[rows, heads, kept columns, head size]`
    trimmed: Option<Tensor<'g>>,
}

impl<'g> Forms<'g> {
    fn padded(padded: Tensor<'g>) -> Self {
        Self { padded, packed: None, trimmed: None }
    }
}

struct Packer<'g> {
    /// `[rows, tokens]`
    batch: Vec<Dim>,
    /// Of that shape.
    is_kept: Tensor<'g>,
    index: TokenIndex<'g>,
    /// Of the nodes so far.
    forms: Vec<Forms<'g>>,
}

impl<'g> Packer<'g> {
    /// Nothing if the node is best left as it is.
    fn rewrite(&self, copies: &Copies<'g>, node: &Node) -> Option<Forms<'g>> {
        let x = self.forms[*node.operands.first()?];
        let has_tokens = node.ty.shape.starts_with(&self.batch);
        let from_trimmed = |trimmed| Forms { padded: copies.repeat(node), packed: None, trimmed: Some(trimmed) };
        let from_packed = |packed| Forms { padded: self.index.unpack(packed), packed: Some(packed), trimmed: None };
        match &node.op {
            Op::Gather { axis: 0 } if has_tokens && node.ty.shape.len() == 3 && x.padded.shape().len() == 2 => {
                Some(from_packed(x.padded.gather(0, self.packed(node.operands[1]))))
            }
            op if has_tokens && is_tokenwise(node) => {
                // Packing is a copy, which only a product pays for.
                let has_packed_operand = node.operands.iter().any(|&operand| self.forms[operand].packed.is_some());
                let is_worth_packing = matches!(op, Op::Linear(_)) || has_packed_operand;
                is_worth_packing.then(|| from_packed(copies.repeat_on(node, |operand| self.packed(operand))))
            }
            Op::SplitHeads(heads) => self.split_heads(copies.original, node.operands[0], *heads),
            Op::RmsNorm { epsilon } => Some(from_trimmed(x.trimmed?.rms_norm(copies.of(node.operands[1]), epsilon.0))),
            Op::Narrow { axis: 3, .. } | Op::Concat { axis: 3 } => {
                let parts: Option<Vec<_>> = node.operands.iter().map(|&operand| self.forms[operand].trimmed).collect();
                Some(from_trimmed(copies.builder.push(node.op.clone(), &parts?)))
            }
            Op::Rotary => {
                let [cos, sin] = [1, 2].map(|operand| self.trim(copies.of(node.operands[operand]), &[1]));
                Some(from_trimmed(x.trimmed?.rotary(cos, sin)))
            }
            Op::Attention(settings) => {
                let output = self.trimmed_attention(copies, settings, &node.operands)?;
                // Where only a picked token asks, there are no queries to trim.
                Some(if output.shape() == node.ty.shape { Forms::padded(output) } else { from_trimmed(output) })
            }
            Op::MergeHeads if has_tokens => Some(from_packed(self.index.pack_heads(x.trimmed.unwrap_or(x.padded)))),
            Op::Pick => {
                let positions = self.index.packed_positions.unsqueeze(2).pick(copies.of(node.operands[1])).squeeze(1);
                Some(Forms::padded(x.packed?.squeeze(0).gather(0, positions)))
            }
            _ => None,
        }
    }

    fn split_heads(&self, graph: &Graph, input: Id, heads: usize) -> Option<Forms<'g>> {
        let head_size = self.forms[input].padded.width() / heads;
        let (packed, first_head) = match self.within_merged_projection(&graph.nodes[input], head_size) {
            Some(found) => found,
            None => (self.forms[input].packed?, 0),
        };
        let unpack = |positions| TokenIndex::unpack_heads(packed, positions, first_head..first_head + heads, head_size);
        let padded = unpack(self.index.packed_positions);
        Some(Forms { padded, packed: None, trimmed: Some(unpack(self.index.trimmed_positions())) })
    }

    /// For a slice of a merged projection, that projection packed, and how many heads come before the slice.
    fn within_merged_projection(&self, slice: &Node, head_size: usize) -> Option<(Tensor<'g>, usize)> {
        let Op::Narrow { axis: 2, start, .. } = slice.op else { return None };
        let (merged, start) = (self.forms[slice.operands[0]].packed?, start.fixed()?);
        let is_in_whole_heads = start.is_multiple_of(head_size) && merged.width().is_multiple_of(head_size);
        is_in_whole_heads.then(|| (merged, start / head_size))
    }

    /// An operand of a packed op. One without a token axis is broadcast as it is.
    fn packed(&self, id: Id) -> Tensor<'g> {
        match self.forms[id] {
            Forms { packed: Some(packed), .. } => packed,
            Forms { padded, .. } if padded.shape().get(1) == Some(&self.tokens()) => self.index.pack(padded),
            Forms { padded, .. } => padded,
        }
    }

    /// Attention without the columns that are padding in every row.
    fn trimmed_attention(&self, copies: &Copies<'g>, settings: &Attention, operands: &[Id]) -> Option<Tensor<'g>> {
        let [query, key, value] = [0, 1, 2].map(|operand| self.forms[operands[operand]]);
        let query = if query.padded.dim(2) == self.tokens() { query.trimmed? } else { query.padded };
        let mut trimmed = vec![query, key.trimmed?, value.trimmed?];
        trimmed.push(self.trim(copies.of(*settings.mask(operands)?), &[1]));
        if let Some(&bias) = settings.bias(operands) {
            // A bias that each layer computes from its own queries would cost as much to trim as trimming saves.
            let is_shared_by_rows = copies.of(bias).dim(0) == 1.into();
            if !is_shared_by_rows {
                return None;
            }
            trimmed.push(self.trim(copies.of(bias), &[2, 3]));
        }
        let has_whole_bias = settings.bias(&trimmed).is_none_or(|bias| bias.dim(2) == bias.dim(3));
        if query.dim(2) != trimmed[1].dim(2) || !has_whole_bias {
            return Some(copies.builder.push(Op::Attention(*settings), &trimmed));
        }
        trimmed.insert(0, self.trim(self.is_kept, &[1]));
        Some(copies.builder.push(Op::AttentionByRows(*settings), &trimmed))
    }

    /// Keeps the kept columns along those of `axes` that run over the tokens.
    fn trim(&self, mut x: Tensor<'g>, axes: &[usize]) -> Tensor<'g> {
        for &axis in axes {
            if x.dim(axis) == self.tokens() {
                x = x.gather(axis, self.index.kept_columns);
            }
        }
        x
    }

    fn tokens(&self) -> Dim {
        self.batch[1]
    }
}
