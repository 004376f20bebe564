//! What a sentence-transformers folder asks for. Every key that version 6.3 reads is in a list here or in `transformer`.
//!
//! sentence-transformers ignores a key that it does not know in `config_sentence_transformers.json`, Dense and
//! Normalize, and fails on one in the other modules. So does this.

use lockstep_checkpoint::{Description, Module, is_truthy};
use lockstep_error::{Error, Result};
use lockstep_files::file_names::{MODEL_SETTINGS, TRANSFORMER_SETTINGS};
use lockstep_interface::names::{SENTENCE_EMBEDDING, TOKEN_EMBEDDINGS};
use serde_json::Value;

use super::file::{EXPORT_THE_TRUNK, SettingsFile, unknown_module};
use super::transformer::{check_trunk, hidden_state};
use crate::activation::Activation;

// `config_sentence_transformers.json`
//   implemented: `truncate_dim`, `model_type`
//   refused: `max_active_dims`
//   carried over, since they are for the consumer's text: `prompts`, `default_prompt_name`, and PyLate's markers,
//   lengths, query expansion and skip list
//   harmless: `similarity_fn_name`, `requirements`, `__version__`
//
// Dense: `in_features` is harmless, since the tensors must fit; the rest is implemented, apart from `init_weight` and
// `init_bias`, which the saved tensors replace.

/// How PyLate marks, cuts and expands texts, and which tokens it skips. With any of them, queries may be expanded.
pub const PYLATE_KEYS: [&str; 9] = [
    "query_prefix",
    "document_prefix",
    "query_length",
    "document_length",
    "query_expansion",
    "do_query_expansion",
    "attend_to_expansion_tokens",
    "attend_to_mask_tokens",
    "skiplist_words",
];
/// Beside the switches in [`POOLING_MODES`]. The two dimensions are harmless, since the trunk decides the width.
const POOLING_KEYS: &[&str] = &["pooling_mode", "include_prompt", "embedding_dimension", "word_embedding_dimension"];
/// The older spelling has a switch for each mode, and joins several in this order.
const POOLING_MODES: [(&str, PoolingMode); 6] = [
    ("pooling_mode_cls_token", PoolingMode::Cls),
    ("pooling_mode_max_tokens", PoolingMode::Max),
    ("pooling_mode_mean_tokens", PoolingMode::Mean),
    ("pooling_mode_mean_sqrt_len_tokens", PoolingMode::MeanSqrtLenTokens),
    ("pooling_mode_weightedmean_tokens", PoolingMode::WeightedMean),
    ("pooling_mode_lasttoken", PoolingMode::LastToken),
];

/// The way from the trunk's outputs to the embeddings.
pub struct Chain<'d> {
    /// Which of the trunk's `hidden_states` is taken, as Python indexes a list. The last one unless given.
    pub hidden_state: Option<i64>,
    pub pooling: Pooling,
    pub pooling_path: &'d str,
    /// What follows the pooling, or the trunk where there is none.
    pub layers: Vec<Layer<'d>>,
    /// The end of the slice that is kept. As in Python, a negative one counts from the end.
    pub truncate_dim: Option<i64>,
}

pub enum Pooling {
    /// Of the tokens' vectors.
    Dense { modes: Vec<PoolingMode>, leaves_out_prompt: bool },
    /// Of the masked language model's logits.
    Splade { sums: bool, logarithms: usize },
    /// Late interaction keeps a vector for each token. An expanded query is scored by its padding too.
    None { expands_queries: bool },
}

#[derive(Clone, Copy, strum::EnumString)]
#[strum(serialize_all = "lowercase")]
pub enum PoolingMode {
    Cls,
    Max,
    Mean,
    #[strum(serialize = "mean_sqrt_len_tokens")]
    MeanSqrtLenTokens,
    WeightedMean,
    LastToken,
}

/// A module that maps each vector to another.
pub struct Layer<'d> {
    pub path: &'d str,
    pub kind: LayerKind,
}

pub enum LayerKind {
    Dense {
        out_features: usize,
        bias: bool,
        activation: Activation,
        use_residual: bool,
    },
    LayerNorm,
    Normalize,
    /// It changes no vector.
    Identity,
}

impl<'d> Chain<'d> {
    pub fn read(description: &'d Description) -> Result<Self> {
        let [trunk, after_trunk @ ..] = &description.modules[..] else { return Err(no_pooling()) };
        let transformer = SettingsFile { values: &trunk.config, path: description.path_of(TRANSFORMER_SETTINGS) };
        let model_settings = description.settings(MODEL_SETTINGS)?;
        let model = SettingsFile { values: &model_settings, path: description.path_of(MODEL_SETTINGS) };
        let kind = model_settings.get("model_type").map_or(Some("SentenceTransformer"), Value::as_str);
        let is_splade = after_trunk.first().is_some_and(|module| module.kind == "SpladePooling");

        let mut chain = match kind {
            Some("SentenceTransformer") if description.is_static_embedding() => {
                let pooling = Pooling::Dense { modes: vec![PoolingMode::Mean], leaves_out_prompt: false };
                Self::new(description, pooling, "pooling", after_trunk)?
            }
            Some("SentenceTransformer" | "SparseEncoder") if is_splade => {
                check_trunk(trunk, &transformer, "fill-mask")?;
                if !model.get("max_active_dims").is_null() {
                    return Err(model.refuse("max_active_dims", "is not implemented"));
                }
                let pooling = splade(&SettingsFile::of(description, &after_trunk[0]))?;
                Self::new(description, pooling, &after_trunk[0].path, &after_trunk[1..])?
            }
            Some("SentenceTransformer") => {
                check_trunk(trunk, &transformer, "feature-extraction")?;
                let [pooling, after_pooling @ ..] = after_trunk else { return Err(no_pooling()) };
                if pooling.kind != "Pooling" {
                    return Err(unknown_module(pooling));
                }
                let settings = SettingsFile::of(description, pooling);
                let leaves_out_prompt = leaves_out_prompt(&settings, &model, &transformer);
                let dense = Pooling::Dense { modes: pooling_modes(&settings)?, leaves_out_prompt };
                Self::new(description, dense, &pooling.path, after_pooling)?
            }
            Some(kind @ ("MultiVectorEncoder" | "ColBERT")) => {
                check_trunk(trunk, &transformer, "feature-extraction")?;
                let is_pylate = kind == "ColBERT";
                let has_pylate_keys = PYLATE_KEYS.iter().any(|key| model_settings.contains_key(*key));
                let expands_queries = is_pylate || has_pylate_keys || is_truthy(transformer.get("query_expansion"));
                let mut chain = Self::new(description, Pooling::None { expands_queries }, "", after_trunk)?;
                // PyLate normalises without a module for it.
                chain.layers.extend(is_pylate.then_some(Layer { path: "normalize", kind: LayerKind::Normalize }));
                chain
            }
            _ => {
                check_trunk(trunk, &transformer, "feature-extraction")?;
                return Err(model.refuse("model_type", "is not implemented with these modules"));
            }
        };
        if !is_splade {
            chain.hidden_state = hidden_state(&transformer)?;
        }
        chain.truncate_dim = match model.get("truncate_dim") {
            Value::Null => None,
            // A `SparseEncoder` does not read it.
            _ if kind == Some("SparseEncoder") => None,
            end => Some(end.as_i64().ok_or_else(|| model.refuse("truncate_dim", "is not a whole number"))?),
        };
        Ok(chain)
    }

    fn new(description: &Description, pooling: Pooling, pooling_path: &'d str, rest: &'d [Module]) -> Result<Self> {
        let reads = if matches!(pooling, Pooling::None { .. }) { TOKEN_EMBEDDINGS } else { SENTENCE_EMBEDDING };
        let layers = rest.iter().map(|module| Layer::read(description, module, reads)).collect::<Result<_>>()?;
        Ok(Self { hidden_state: None, pooling, pooling_path, layers, truncate_dim: None })
    }
}

fn no_pooling() -> Error {
    Error::input("sentence-embedding needs a sentence-transformers folder with a pooling module")
        .with_hint(EXPORT_THE_TRUNK)
}

fn splade(settings: &SettingsFile<'_>) -> Result<Pooling> {
    // Apart from the first two, they are the trunk's width, and how many tokens are computed at a time.
    let keys =
        ["pooling_strategy", "activation_function", "embedding_dimension", "word_embedding_dimension", "chunk_size"];
    settings.allow_only(|key| keys.contains(&key))?;
    let is_second = |key: &str, [default, other]: [&str; 2]| match settings.values.get(key) {
        Some(value) if value != default && value != other => Err(settings.refuse(key, "is not implemented")),
        value => Ok(value.is_some_and(|value| value == other)),
    };
    Ok(Pooling::Splade {
        sums: is_second("pooling_strategy", ["max", "sum"])?,
        logarithms: if is_second("activation_function", ["relu", "log1p_relu"])? { 2 } else { 1 },
    })
}

fn pooling_modes(pooling: &SettingsFile<'_>) -> Result<Vec<PoolingMode>> {
    pooling.require_file()?;
    pooling.allow_only(|key| POOLING_KEYS.contains(&key) || POOLING_MODES.iter().any(|(switch, _)| *switch == key))?;
    let names = match pooling.get("pooling_mode") {
        Value::Null => {
            let switched_on = POOLING_MODES.iter().filter(|(switch, _)| is_truthy(pooling.get(switch)));
            let modes: Vec<_> = switched_on.map(|(_, mode)| *mode).collect();
            return Ok(if modes.is_empty() { vec![PoolingMode::Mean] } else { modes });
        }
        Value::Array(names) if !names.is_empty() => &names[..],
        name => std::slice::from_ref(name),
    };
    let modes: Option<_> = names.iter().map(|name| name.as_str()?.parse().ok()).collect();
    modes.ok_or_else(|| pooling.refuse("pooling_mode", "is not implemented"))
}

/// `include_prompt = false` leaves a prompt's tokens out of the pooling, unless a chat template places the prompt.
fn leaves_out_prompt(pooling: &SettingsFile<'_>, model: &SettingsFile<'_>, transformer: &SettingsFile<'_>) -> bool {
    let excludes_prompt = pooling.values.get("include_prompt").is_some_and(|value| !is_truthy(value));
    let has_prompt = model.get("prompts").as_object().is_some_and(|prompts| prompts.values().any(is_truthy));
    let has_chat_template = transformer.get("modality_config").get("message").is_some();
    excludes_prompt && has_prompt && !has_chat_template
}

impl<'d> Layer<'d> {
    /// `reads` names the vectors that the chain has come to.
    fn read(description: &Description, module: &'d Module, reads: &str) -> Result<Self> {
        let settings = SettingsFile::of(description, module);
        let kind = match module.kind.as_str() {
            "Dense" => dense(&settings)?,
            "Normalize" => LayerKind::Normalize,
            "LayerNorm" => {
                settings.allow_only(|key| key == "dimension")?;
                LayerKind::LayerNorm
            }
            "Dropout" => {
                settings.allow_only(|key| key == "dropout")?;
                LayerKind::Identity
            }
            // The consumer drops the tokens of its skip list.
            "MultiVectorMask" if reads == TOKEN_EMBEDDINGS => {
                settings
                    .allow_only(|key| ["skiplist_words", "skiplist_tasks", "keep_only_token_ids"].contains(&key))?;
                LayerKind::Identity
            }
            _ => return Err(unknown_module(module)),
        };
        // Unless told otherwise they work on the pooled vector, apart from a multi-vector model's Dense. A null output
        // name means the input's. A null input name makes Normalize do nothing.
        let default = Value::from(if matches!(module.kind.as_str(), "Dense" | "MultiVectorMask") {
            reads
        } else {
            SENTENCE_EMBEDDING
        });
        let input = settings.values.get("module_input_name").unwrap_or(&default);
        let output = settings.values.get("module_output_name").filter(|name| !name.is_null()).unwrap_or(input);
        for (key, name) in [("module_input_name", input), ("module_output_name", output)] {
            if name != reads {
                return Err(settings.refuse(key, format!("is not implemented (only {reads})")));
            }
        }
        Ok(Self { path: &module.path, kind })
    }
}

fn dense(settings: &SettingsFile<'_>) -> Result<LayerKind> {
    settings.require_file()?;
    let out_features = settings.get("out_features").as_u64().and_then(|count| u32::try_from(count).ok());
    let out_features = out_features.filter(|count| *count > 0);
    let out_features = out_features.ok_or_else(|| settings.refuse("out_features", "is not a number of outputs"))?;
    let activation = match settings.values.get("activation_function") {
        None => Activation::Tanh,
        Some(class) => class
            .as_str()
            .and_then(torch_activation)
            .ok_or_else(|| settings.refuse("activation_function", "is not implemented"))?,
    };
    Ok(LayerKind::Dense {
        out_features: out_features as usize,
        bias: settings.values.get("bias").is_none_or(is_truthy),
        activation,
        use_residual: is_truthy(settings.get("use_residual")),
    })
}

fn torch_activation(class: &str) -> Option<Activation> {
    Some(match class.strip_prefix("torch.nn.")?.rsplit('.').next()? {
        "GELU" => Activation::Gelu,
        "Identity" => Activation::Linear,
        "ReLU" => Activation::Relu,
        "Sigmoid" => Activation::Sigmoid,
        "SiLU" => Activation::Silu,
        "Tanh" => Activation::Tanh,
        _ => return None,
    })
}
