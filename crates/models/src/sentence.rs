//! The modules that sentence-transformers puts after a trunk.

mod file;
mod logit_score;
mod settings;
mod static_embedding;
mod transformer;

use lockstep_error::{Error, Result};
use lockstep_files::file_names::{MODEL_SETTINGS, TRANSFORMER_SETTINGS};
use lockstep_graph::{Dtype, Reduce, Tensor, Unary};
use lockstep_interface::Task;

use crate::forward::Forward;
use crate::heads;
use crate::scope::Scope;
pub use logit_score::{LogitScore, scores_by_logits};
pub use settings::{Chain, PYLATE_KEYS};
use settings::{Layer, LayerKind, Pooling, PoolingMode};
pub use static_embedding::STATIC_EMBEDDING;

/// `torch.nn.LayerNorm`'s default.
const LAYER_NORM_EPSILON: f64 = 1e-5;
/// `torch.nn.functional.normalize`'s default.
const MIN_NORM: f64 = 1e-12;
/// Far below any real value, yet its square is finite, so that an empty row can be normalised.
const BELOW_ANY_VALUE: f64 = -1e9;

pub struct Embeddings<'g> {
    /// `[batch, tokens, width]`: what is pooled, or what late interaction compares.
    pub tokens: Option<Tensor<'g>>,
    /// `[batch, width]`
    pub sentence: Option<Tensor<'g>>,
}

impl Chain<'_> {
    pub fn takes_prompt_length(&self) -> bool {
        matches!(self.pooling, Pooling::Dense { leaves_out_prompt: true, .. })
    }

    pub fn reads_padding(&self) -> bool {
        matches!(self.pooling, Pooling::None { expands_queries: true })
    }

    /// `last_hidden_state` is what the trunk gave in `forward`.
    pub fn embed<'g>(
        &self,
        w: &Scope<'g>,
        forward: &Forward<'g>,
        last_hidden_state: Tensor<'g>,
        prompt_length: Option<Tensor<'g>>,
    ) -> Result<Embeddings<'g>> {
        let tokens = match self.hidden_state {
            Some(index) => hidden_state(forward, last_hidden_state, index)?,
            None => last_hidden_state,
        };
        let real = forward.real_tokens();
        Ok(match &self.pooling {
            Pooling::Dense { modes, .. } => {
                // Each token's place, counted from the row's first real one.
                let places = w.graph.range(tokens.dim(1)).unsqueeze(0) - heads::first(real).unsqueeze(1);
                let mask = prompt_length.map_or(real, |length| real & !places.less(length.unsqueeze(1)));
                let pooled: Vec<_> = modes.iter().map(|mode| pool(*mode, tokens, mask, places)).collect();
                let sentence = self.finish(w, w.graph.concat(&pooled, 1).named(self.pooling_path))?;
                // Looking a static model's tokens up is all its work, and an output of them would double that.
                Embeddings {
                    tokens: (!w.context.description.is_static_embedding()).then_some(tokens),
                    sentence: Some(sentence),
                }
            }
            Pooling::Splade { .. } if self.truncate_dim.is_some() => {
                return Err(Error::input("a sparse embedding cannot be truncated, since each dimension is a token"));
            }
            &Pooling::Splade { sums, logarithms } => {
                let pooled = splade(masked_lm(w, forward, tokens)?.keep(real, 0.0), sums, logarithms);
                Embeddings { tokens: None, sentence: Some(self.finish(w, pooled.named(self.pooling_path))?) }
            }
            Pooling::None { .. } => {
                // Unlike a pooled vector, these are normalised again after they are cut.
                let tokens = self.finish(w, tokens)?;
                let tokens = if self.truncate_dim.is_some() { normalize(tokens) } else { tokens };
                Embeddings { tokens: Some(tokens), sentence: None }
            }
        })
    }

    fn finish<'g>(&self, w: &Scope<'g>, mut x: Tensor<'g>) -> Result<Tensor<'g>> {
        for layer in &self.layers {
            x = run_layer(w, layer, x).named(layer.path);
        }
        self.truncate_dim.map_or(Ok(x), |end| truncate(x, end))
    }
}

fn masked_lm<'g>(w: &Scope<'g>, forward: &Forward<'g>, hidden: Tensor<'g>) -> Result<Tensor<'g>> {
    let family = w.context.family;
    if !family.tasks().any(|task| task == Task::FillMask) {
        return Err(Error::input(format!("SPLADE pools a masked language model, and {} has none", family.name)));
    }
    Ok((family.head)(&w.root(), forward, hidden, Task::FillMask))
}

fn splade(logits: Tensor<'_>, sums: bool, logarithms: usize) -> Tensor<'_> {
    let saturate = |x| (0..logarithms).fold(Tensor::unary(x, Unary::Relu), |x, _| x.unary(Unary::Log1p));
    // The activation never falls, so it can wait until there is one vector for each text.
    if sums { saturate(logits).reduce(Reduce::Sum, 1) } else { saturate(logits.reduce(Reduce::Max, 1)) }.squeeze(1)
}

/// `hidden_states[index]`, where a negative index counts from the end.
fn hidden_state<'g>(forward: &Forward<'g>, last_hidden_state: Tensor<'g>, index: i64) -> Result<Tensor<'g>> {
    let mut states = forward.recorded.borrow().layer_inputs.clone();
    states.push(last_hidden_state);
    let from_start = if index < 0 { index + states.len() as i64 } else { index };
    usize::try_from(from_start).ok().and_then(|at| states.get(at).copied()).ok_or_else(|| {
        Error::input(format!("modality_config takes hidden_states[{index}], and there are {}", states.len()))
            .within(TRANSFORMER_SETTINGS)
    })
}

fn pool<'g>(mode: PoolingMode, x: Tensor<'g>, mask: Tensor<'g>, places: Tensor<'g>) -> Tensor<'g> {
    match mode {
        PoolingMode::Cls => x.pick(heads::first(mask)),
        PoolingMode::LastToken => x.pick(heads::last(mask)),
        PoolingMode::Max => x.keep(mask, BELOW_ANY_VALUE).reduce(Reduce::Max, 1).squeeze(1),
        PoolingMode::Mean => heads::mean(x, mask),
        PoolingMode::MeanSqrtLenTokens => {
            let (sum, count) = heads::weighted_sum(x, mask, None);
            sum / count.sqrt()
        }
        PoolingMode::WeightedMean => {
            // The first real token has the weight 1, the second 2, and so on.
            let (sum, total) = heads::weighted_sum(x, mask, Some((places + 1).cast(Dtype::Float)));
            sum / total
        }
    }
}

fn run_layer<'g>(w: &Scope<'g>, layer: &Layer<'_>, x: Tensor<'g>) -> Tensor<'g> {
    let w = Scope::new(w.context, w.graph, &format!("{}/", layer.path), layer.path);
    match layer.kind {
        LayerKind::Dense { out_features, bias, activation, use_residual } => {
            let y = activation.of(w.linear_with("linear", x, out_features, bias));
            if !use_residual {
                y
            } else if out_features == x.width() {
                y + x
            } else {
                y + w.linear_with("residual", x, out_features, false)
            }
        }
        LayerKind::LayerNorm => w.layer_norm("norm", x, LAYER_NORM_EPSILON),
        LayerKind::Normalize => normalize(x),
        LayerKind::Identity => x,
    }
}

/// `x[..., :end]`. It comes after Normalize, so a truncated embedding is shorter than 1, as sentence-transformers' is.
fn truncate(x: Tensor<'_>, end: i64) -> Result<Tensor<'_>> {
    let width = x.width() as i64;
    match if end < 0 { width + end } else { end } {
        ..=0 => Err(Error::input(format!("truncate_dim = {end} keeps nothing")).within(MODEL_SETTINGS)),
        kept if kept >= width => Ok(x),
        kept => Ok(x.narrow(last_axis(x), 0, kept as usize)),
    }
}

fn normalize(x: Tensor<'_>) -> Tensor<'_> {
    x / (x * x).reduce(Reduce::Sum, last_axis(x)).sqrt().max(MIN_NORM)
}

fn last_axis(x: Tensor<'_>) -> usize {
    x.shape().len().saturating_sub(1)
}
