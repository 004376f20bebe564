//! The modules that sentence-transformers puts after a trunk.

mod settings;

use lockstep_error::{Error, Result};
use lockstep_files::file_names::{MODEL_SETTINGS, TRANSFORMER_SETTINGS};
use lockstep_graph::{Dtype, Reduce, Tensor};

use crate::forward::Forward;
use crate::heads;
use crate::scope::Scope;
use settings::{Chain, Layer, LayerKind, PoolingMode};

/// `torch.nn.LayerNorm`'s default.
const LAYER_NORM_EPSILON: f64 = 1e-5;
/// `torch.nn.functional.normalize`'s default.
const MIN_NORM: f64 = 1e-12;
/// Far below any real value, yet its square is finite, so that an empty row can be normalised.
const BELOW_ANY_VALUE: f64 = -1e9;

pub struct Embeddings<'g> {
    /// `[batch, tokens, width]`: what is pooled.
    pub tokens: Tensor<'g>,
    /// `[batch, width]`
    pub sentence: Tensor<'g>,
}

/// `last_hidden_state` is what the trunk gave in `forward`.
pub fn embed<'g>(w: &Scope<'g>, forward: &Forward<'g>, last_hidden_state: Tensor<'g>) -> Embeddings<'g> {
    run_chain(w, forward, last_hidden_state).unwrap_or_else(|error| {
        // The graph is thrown away, and the error is reported, once it has been built.
        w.config().fail(error);
        Embeddings { tokens: last_hidden_state, sentence: last_hidden_state.pick(0) }
    })
}

fn run_chain<'g>(w: &Scope<'g>, forward: &Forward<'g>, last_hidden_state: Tensor<'g>) -> Result<Embeddings<'g>> {
    let chain = Chain::read(w.context.description)?;
    let tokens = match chain.hidden_state {
        Some(index) => hidden_state(forward, last_hidden_state, index)?,
        None => last_hidden_state,
    };
    let mask = forward.real_tokens();
    let pooled: Vec<_> = chain.pooling_modes.iter().map(|mode| pool(*mode, tokens, mask)).collect();
    let mut sentence = w.graph.concat(&pooled, 1).named(chain.pooling_path);
    for layer in &chain.layers {
        sentence = run_layer(w, layer, sentence).named(layer.path);
    }
    if let Some(end) = chain.truncate_dim {
        sentence = truncate(sentence, end)?;
    }
    Ok(Embeddings { tokens, sentence })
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

fn pool<'g>(mode: PoolingMode, x: Tensor<'g>, mask: Tensor<'g>) -> Tensor<'g> {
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
            let weights = x.builder().range(x.dim(1)).unsqueeze(0) + 1 - heads::first(mask).unsqueeze(1);
            let (sum, total) = heads::weighted_sum(x, mask, Some(weights.cast(Dtype::Float)));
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
        LayerKind::Normalize => x / (x * x).reduce(Reduce::Sum, 1).sqrt().max(MIN_NORM),
        LayerKind::Dropout => x,
    }
}

/// `x[:, :end]`. It comes after Normalize, so a truncated embedding is shorter than 1, as sentence-transformers' is.
fn truncate(x: Tensor<'_>, end: i64) -> Result<Tensor<'_>> {
    let width = x.width() as i64;
    match if end < 0 { width + end } else { end } {
        ..=0 => Err(Error::input(format!("truncate_dim = {end} keeps nothing")).within(MODEL_SETTINGS)),
        kept if kept >= width => Ok(x),
        kept => Ok(x.narrow(1, 0, kept as usize)),
    }
}
