//! What a sentence-transformers folder asks for. Every key that version 6.3 reads is in a list below.
//!
//! sentence-transformers ignores a key that it does not know in `config_sentence_transformers.json`, Dense and
//! Normalize, and fails on one in the other modules. So does this.

use lockstep_checkpoint::sentence::DOWNLOAD_ARGUMENTS;
use lockstep_checkpoint::{Description, Json, Module, is_truthy, setting};
use lockstep_error::{Error, Result};
use lockstep_files::file_names::{MODEL_SETTINGS, MODULES, TRANSFORMER_SETTINGS};
use serde_json::{Value, json};

use crate::activation::Activation;

// `config_sentence_transformers.json`
//   implemented: `truncate_dim`, and `model_type`, of which only SentenceTransformer makes embeddings this way
//   carried over, since a prompt is text that the consumer puts before its own: `prompts`, `default_prompt_name`
//   harmless: `similarity_fn_name`, `requirements`, `__version__`
//
// Dense: `in_features` is harmless, since the tensors must fit; the rest is implemented, apart from `init_weight` and
// `init_bias`, which the saved tensors replace.

const TRANSFORMER_KEYS: &[&str] = &[
    // Implemented or refused here.
    "transformer_task",
    "modality_config",
    "module_output_name",
    "query_expansion",
    "model_args",
    "model_kwargs",
    // `lockstep-checkpoint` applies them to the config.
    "config_args",
    "config_kwargs",
    // `lockstep-text` applies or refuses them.
    "max_seq_length",
    "do_lower_case",
    "tokenizer_args",
    "processor_kwargs",
    "processing_kwargs",
    "tokenizer_name_or_path",
    // Harmless: how and where it runs.
    "backend",
    "cache_dir",
    "unpad_inputs",
    // Harmless: `encode` does not use them. They are carried over for a consumer's `encode_query` and `encode_document`.
    "query_length",
    "document_length",
];
/// The `model_kwargs` that choose only how and where the same weights run.
const HARMLESS_MODEL_ARGUMENTS: &[&str] =
    &["add_pooling_layer", "attn_implementation", "device_map", "dtype", "low_cpu_mem_usage", "torch_dtype"];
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
const EXPORT_THE_TRUNK: &str = "pass --task feature-extraction to export the trunk alone";

/// The way from the trunk's outputs to a sentence's embedding.
pub struct Chain<'d> {
    /// Which of the trunk's `hidden_states` is pooled, as Python indexes a list. The last one unless given.
    pub hidden_state: Option<i64>,
    pub pooling_path: &'d str,
    pub pooling_modes: Vec<PoolingMode>,
    pub layers: Vec<Layer<'d>>,
    /// The end of the slice that is kept. As in Python, a negative one counts from the end.
    pub truncate_dim: Option<i64>,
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

/// A module after the pooling.
pub struct Layer<'d> {
    pub path: &'d str,
    pub kind: LayerKind,
}

pub enum LayerKind {
    Dense { out_features: usize, bias: bool, activation: Activation, use_residual: bool },
    LayerNorm,
    Normalize,
    Dropout,
}

/// One file of settings, whose name goes into each refusal.
struct SettingsFile<'d> {
    values: &'d Json,
    path: String,
}

impl<'d> Chain<'d> {
    pub fn read(description: &'d Description) -> Result<Self> {
        let no_pooling = || {
            Error::input("sentence-embedding needs a sentence-transformers folder with a pooling module")
                .with_hint(EXPORT_THE_TRUNK)
        };
        let [trunk, after_trunk @ ..] = &description.modules[..] else { return Err(no_pooling()) };
        let transformer = SettingsFile { values: &trunk.config, path: description.path_of(TRANSFORMER_SETTINGS) };
        check_task(trunk, &transformer)?;
        let model_settings = description.settings(MODEL_SETTINGS)?;
        let model = SettingsFile { values: &model_settings, path: description.path_of(MODEL_SETTINGS) };
        if model_settings.get("model_type").is_some_and(|kind| kind != "SentenceTransformer") {
            return Err(model.refuse("model_type", "is not implemented"));
        }
        if trunk.kind != "Transformer" {
            return Err(unknown_module(trunk));
        }
        check_transformer(trunk, &transformer)?;
        let hidden_state = hidden_state(&transformer)?;

        let [pooling, after_pooling @ ..] = after_trunk else { return Err(no_pooling()) };
        if pooling.kind != "Pooling" {
            return Err(unknown_module(pooling));
        }
        let pooling_settings = SettingsFile::of(description, pooling);
        let pooling_modes = pooling_modes(&pooling_settings)?;
        check_prompts(&pooling_settings, &model, &transformer)?;

        let layers = after_pooling.iter().map(|module| Layer::read(description, module)).collect::<Result<_>>()?;
        let truncate_dim = match model.get("truncate_dim") {
            Value::Null => None,
            end => Some(end.as_i64().ok_or_else(|| model.refuse("truncate_dim", "is not a whole number"))?),
        };
        Ok(Self { hidden_state, pooling_path: &pooling.path, pooling_modes, layers, truncate_dim })
    }
}

/// SPLADE and the rerankers put their modules on a head of transformers', which is a task of its own here.
fn check_task(trunk: &Module, transformer: &SettingsFile<'_>) -> Result<()> {
    let hint = |task: &str| format!("pass --task {task}, and apply the modules after the first to its logits");
    if trunk.kind == "MLMTransformer" {
        return Err(unknown_module(trunk).with_hint(hint("fill-mask")));
    }
    let Some(task) = transformer.values.get("transformer_task") else { return Ok(()) };
    let refusal = transformer.refuse("transformer_task", "is not implemented for sentence-embedding");
    match task.as_str() {
        Some("feature-extraction") => Ok(()),
        Some(task @ ("fill-mask" | "text-generation")) => Err(refusal.with_hint(hint(task))),
        Some("sequence-classification") => Err(refusal.with_hint(hint("text-classification"))),
        _ => Err(refusal),
    }
}

fn check_transformer(trunk: &Module, transformer: &SettingsFile<'_>) -> Result<()> {
    transformer.allow_only(|key| TRANSFORMER_KEYS.contains(&key))?;
    if is_truthy(transformer.get("query_expansion")) {
        return Err(transformer.refuse("query_expansion", "is not implemented"));
    }
    if let Some((key, arguments)) = trunk.arguments(["model_args", "model_kwargs"]) {
        let is_harmless = |name: &String| [HARMLESS_MODEL_ARGUMENTS, DOWNLOAD_ARGUMENTS].concat().contains(&&name[..]);
        if !arguments.as_object().is_some_and(|arguments| arguments.keys().all(is_harmless)) {
            let harmless = HARMLESS_MODEL_ARGUMENTS.join(", ");
            return Err(transformer.refuse(key, format!("is not implemented (only {harmless})")));
        }
    }
    Ok(())
}

/// Which of the trunk's outputs `modality_config` takes for the tokens' embeddings.
fn hidden_state(transformer: &SettingsFile<'_>) -> Result<Option<i64>> {
    // Without it, the output and its name are the defaults, whatever else the file says.
    let Some(modalities) = transformer.values.get("modality_config") else { return Ok(None) };
    if transformer.get("module_output_name") != "token_embeddings" {
        return Err(transformer.refuse("module_output_name", "is not implemented (only token_embeddings)"));
    }
    // With a chat template, every text is a message.
    let modality = modalities.get("message").unwrap_or(&modalities["text"]);
    let output = &modality["method_output_name"];
    if modality["method"] == "forward" {
        if output == "last_hidden_state" || *output == json!(["last_hidden_state"]) {
            return Ok(None);
        }
        if let Some(index) = output[1].as_i64().filter(|index| *output == json!(["hidden_states", index])) {
            return Ok(Some(index));
        }
    }
    let problem = "is not implemented (only forward's last_hidden_state, or one of its hidden_states)";
    Err(transformer.refuse("modality_config", problem))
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
fn check_prompts(pooling: &SettingsFile<'_>, model: &SettingsFile<'_>, transformer: &SettingsFile<'_>) -> Result<()> {
    let excludes_prompt = pooling.values.get("include_prompt").is_some_and(|value| !is_truthy(value));
    let has_prompt = model.get("prompts").as_object().is_some_and(|prompts| prompts.values().any(is_truthy));
    let has_chat_template = transformer.get("modality_config").get("message").is_some();
    if excludes_prompt && has_prompt && !has_chat_template {
        let problem = "is not implemented for a model with prompts, since a graph cannot tell where a prompt ends";
        return Err(pooling.refuse("include_prompt", problem));
    }
    Ok(())
}

impl<'d> Layer<'d> {
    fn read(description: &Description, module: &'d Module) -> Result<Self> {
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
                LayerKind::Dropout
            }
            _ => return Err(unknown_module(module)),
        };
        // A null output name means the input's. A null input name makes Normalize do nothing.
        let input = settings.values.get("module_input_name");
        let output = settings.values.get("module_output_name").filter(|name| !name.is_null());
        for (key, name) in [("module_input_name", input), ("module_output_name", output)] {
            if name.is_some_and(|name| name != "sentence_embedding") {
                return Err(settings.refuse(key, "is not implemented (only sentence_embedding)"));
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

fn unknown_module(module: &Module) -> Error {
    Error::input(format!("the module {} is not implemented in this place", module.kind))
        .within(MODULES)
        .with_hint(EXPORT_THE_TRUNK)
}

impl<'d> SettingsFile<'d> {
    fn of(description: &Description, module: &'d Module) -> Self {
        Self { values: &module.config, path: description.path_of(&format!("{}/config.json", module.path)) }
    }

    fn get(&self, key: &str) -> &'d Value {
        setting(self.values, key)
    }

    fn require_file(&self) -> Result<()> {
        if self.values.is_empty() {
            return Err(Error::input(format!("{} is missing or empty", self.path)).with_hint(EXPORT_THE_TRUNK));
        }
        Ok(())
    }

    fn allow_only(&self, is_known: impl Fn(&str) -> bool) -> Result<()> {
        match self.values.keys().find(|key| !is_known(key)) {
            Some(key) => Err(self.refuse(key, "is not a setting that is known")),
            None => Ok(()),
        }
    }

    fn refuse(&self, key: &str, problem: impl std::fmt::Display) -> Error {
        Error::input(format!("{key} = {} {problem}", self.get(key))).within(&self.path).with_hint(EXPORT_THE_TRUNK)
    }
}
