//! Llama: causal pre-norm layers with RMS norms, rotary positions, grouped KV heads and a gated MLP. Mistral adds a
//! sliding window, Qwen2 biases, and Qwen3 a norm on each head.

use lockstep_graph::Tensor;
use lockstep_interface::Task::*;

use crate::config::Config;
use crate::config::keys::{Keys, refuse};
use crate::family::{Family, FamilyFacts, FamilyTokenizer, Kind, TensorLayout, task_head};
use crate::forward::Forward;
use crate::heads;
use crate::layers::rope::{self, Rope, RopeParameters, TypeKey};
use crate::layers::{self, Attention, CAUSAL_KEYS, Layer, Linear, Mlp, Norm, Projections, Residual, UpProjection};
use crate::scope::Scope;

pub const LLAMA: Family = Family {
    name: "Llama",
    model_type: "llama",
    tokenizer: FamilyTokenizer::of_class("LlamaTokenizer"),
    keys: &[CAUSAL_KEYS, rope::KEYS, rope::DECODER_KEYS, SHARED_KEYS, LLAMA_KEYS],
    remote_code: None,
    layout: TensorLayout {
        base_model_prefix: "model",
        anchor: "layers.0.self_attn.q_proj.weight",
        input_embeddings: "embed_tokens",
        tied_embeddings: &[],
        output_embeddings: "lm_head",
        pooler: None,
        optional: &[],
        pretraining: &[],
        heads: &[
            task_head(TextGenerationWithPast, &["lm_head"]),
            task_head(TextGeneration, &["lm_head"]),
            task_head(TextClassification, &["score"]),
        ],
        other_heads: &[&["qa_outputs"]],
    },
    kind: Kind::Decoder,
    facts: |context, _| llama(&context.config).facts(&context.config),
    trunk: |scope, forward| model(scope, forward, &llama(scope.config())),
    head: heads::of_decoder,
};

pub const MISTRAL: Family = Family {
    name: "Mistral",
    model_type: "mistral",
    tokenizer: LLAMA.tokenizer.imposing("TokenizersBackend"),
    keys: &[CAUSAL_KEYS, rope::KEYS, rope::DECODER_KEYS, SHARED_KEYS, MISTRAL_KEYS],
    facts: |context, _| mistral(&context.config).facts(&context.config),
    trunk: |scope, forward| model(scope, forward, &mistral(scope.config())),
    ..LLAMA
};

pub const QWEN2: Family = Family {
    name: "Qwen2",
    model_type: "qwen2",
    tokenizer: FamilyTokenizer::of_class("Qwen2Tokenizer").imposing("Qwen2Tokenizer"),
    keys: &[CAUSAL_KEYS, rope::KEYS, rope::DECODER_KEYS, SHARED_KEYS, QWEN2_KEYS],
    facts: |context, _| qwen2(&context.config).facts(&context.config),
    trunk: |scope, forward| model(scope, forward, &qwen2(scope.config())),
    ..LLAMA
};

pub const QWEN3: Family = Family {
    name: "Qwen3",
    model_type: "qwen3",
    tokenizer: FamilyTokenizer::of_class("Qwen2Tokenizer"),
    keys: &[CAUSAL_KEYS, rope::KEYS, rope::DECODER_KEYS, SHARED_KEYS, QWEN2_KEYS, QWEN3_KEYS],
    facts: |context, _| qwen3(&context.config).facts(&context.config),
    trunk: |scope, forward| model(scope, forward, &qwen3(scope.config())),
    ..QWEN2
};

pub const SHARED_KEYS: Keys = Keys {
    implemented: r#"{"hidden_size": 4096, "num_hidden_layers": 32, "num_attention_heads": 32, "head_dim": null,
        "hidden_act": "silu", "rms_norm_eps": 1e-6, "tie_word_embeddings": false}"#,
    // All but the first are for the head that classifies tokens, which is not exported.
    harmless: &["attention_dropout", "classifier_dropout", "hidden_dropout", "token_classification_bias"],
    ..Keys::NONE
};

const LLAMA_KEYS: Keys = Keys {
    implemented: r#"{"intermediate_size": 11008, "max_position_embeddings": 2048, "num_key_value_heads": null,
        "attention_bias": false, "mlp_bias": false}"#,
    // It once split the same products into slices.
    harmless: &["pretraining_tp"],
    ..Keys::NONE
};

const MISTRAL_KEYS: Keys = Keys {
    implemented: r#"{"intermediate_size": 14336, "max_position_embeddings": 131072, "num_key_value_heads": 8,
        "sliding_window": 4096}"#,
    // With it, `AutoConfig` makes the model a Ministral.
    refused: &[refuse("layer_types", "[null]")],
    ..Keys::NONE
};

const QWEN2_KEYS: Keys = Keys {
    implemented: r#"{"intermediate_size": 22016, "max_position_embeddings": 32768, "num_key_value_heads": 32,
        "use_sliding_window": false, "sliding_window": 4096, "max_window_layers": 28, "layer_types": null}"#,
    ..Keys::NONE
};

const QWEN3_KEYS: Keys = Keys { implemented: r#"{"head_dim": 128, "attention_bias": false}"#, ..Keys::NONE };

/// What Llama's kin differ in.
pub struct Variant {
    /// On the queries, keys and values.
    pub qkv_bias: bool,
    pub output_bias: bool,
    pub mlp_bias: bool,
    /// On each head of the queries and keys.
    pub qk_norm: bool,
    /// For each layer, the size of its sliding window.
    pub windows: Vec<Option<usize>>,
    /// For each layer, whether it has rotary positions.
    pub rotates: Vec<bool>,
    pub rope: RopeParameters,
}

impl Variant {
    pub fn plain(config: &Config<'_>, type_key: TypeKey) -> Self {
        Self::with_rope(config, rope::of_decoder(config, type_key))
    }

    pub fn with_rope(config: &Config<'_>, rope: RopeParameters) -> Self {
        let num_layers = config.layers("num_hidden_layers");
        let (windows, rotates) = (vec![None; num_layers], vec![true; num_layers]);
        Self { qkv_bias: false, output_bias: false, mlp_bias: false, qk_norm: false, windows, rotates, rope }
    }

    pub fn facts(&self, config: &Config<'_>) -> FamilyFacts {
        let positions = Some(config.size("max_position_embeddings"));
        FamilyFacts { positions, long_positions_from: self.rope.long_positions_from(), ..FamilyFacts::default() }
    }
}

fn llama(config: &Config<'_>) -> Variant {
    let (bias, mlp_bias) = (config.flag("attention_bias"), config.flag("mlp_bias"));
    Variant { qkv_bias: bias, output_bias: bias, mlp_bias, ..Variant::plain(config, TypeKey::Type) }
}

fn mistral(config: &Config<'_>) -> Variant {
    let windows = vec![sliding_window(config); config.layers("num_hidden_layers")];
    Variant { windows, ..Variant::plain(config, TypeKey::RopeType) }
}

fn qwen2(config: &Config<'_>) -> Variant {
    Variant { qkv_bias: true, windows: qwen_windows(config), ..Variant::plain(config, TypeKey::Type) }
}

fn qwen3(config: &Config<'_>) -> Variant {
    let bias = config.flag("attention_bias");
    Variant { qkv_bias: bias, output_bias: bias, qk_norm: true, ..qwen2(config) }
}

pub fn sliding_window(config: &Config<'_>) -> Option<usize> {
    config.has("sliding_window").then(|| config.size("sliding_window"))
}

/// The layers that `layer_types` names slide, or else those from `max_window_layers` on.
fn qwen_windows(config: &Config<'_>) -> Vec<Option<usize>> {
    let num_layers = config.layers("num_hidden_layers");
    let window = if config.flag("use_sliding_window") { sliding_window(config) } else { None };
    let Some(sliding) = layers::sliding_layers(config, num_layers) else {
        let first_sliding = config.optional_size("max_window_layers").unwrap_or(0);
        return (0..num_layers).map(|index| window.filter(|_| index >= first_sliding)).collect();
    };
    if window.is_none() && sliding.contains(&true) {
        config.refuse("layer_types", "has sliding layers, and use_sliding_window and sliding_window give no window");
    }
    sliding.into_iter().map(|is_sliding| window.filter(|_| is_sliding)).collect()
}

/// `LlamaModel`
pub fn model<'g>(scope: &Scope<'g>, forward: &Forward<'g>, variant: &Variant) -> Tensor<'g> {
    stack(scope, forward, &decoder_layer(scope.config(), variant), variant)
}

/// The same with any kind of layer.
pub fn stack<'g>(scope: &Scope<'g>, forward: &Forward<'g>, layer: &Layer, variant: &Variant) -> Tensor<'g> {
    let config = scope.config();
    let rope = Rope::new(&variant.rope, forward, layer.attention.head_dim);
    let mut x = scope.embed_tokens("embed_tokens", forward.input_ids, config.size("hidden_size"));
    for (index, (&window, rotates)) in variant.windows.iter().zip(&variant.rotates).enumerate() {
        let mask = layers::causal_mask(config, forward, window);
        x = layer.forward(&scope.at("layers").at(index), forward, x, mask, rotates.then_some(rope));
    }
    scope.rms_norm("norm", x, config.number("rms_norm_eps"))
}

/// `LlamaDecoderLayer`
pub fn decoder_layer(config: &Config<'_>, variant: &Variant) -> Layer {
    let norm = |name| Norm::Rms { name, epsilon: config.number("rms_norm_eps") };
    let num_heads = config.size("num_attention_heads");
    let num_kv_heads =
        if config.has("num_key_value_heads") { config.heads("num_key_value_heads", num_heads) } else { num_heads };
    let head_dim = if config.has("head_dim") {
        config.table_size("head_dim")
    } else {
        config.table_size("hidden_size") / num_heads
    };
    let projections = Projections::separate(["q_proj", "k_proj", "v_proj"], variant.qkv_bias);
    let output_projection = Linear::with_bias("o_proj", variant.output_bias);
    let mlp_linear = |name| Linear::with_bias(name, variant.mlp_bias);
    Layer {
        attention: Attention {
            num_kv_heads,
            query_norm: variant.qk_norm.then(|| norm("q_norm")),
            key_norm: variant.qk_norm.then(|| norm("k_norm")),
            ..Attention::new("self_attn", projections, output_projection, num_heads, head_dim)
        },
        attention_residual: Residual::PreNorm(norm("input_layernorm")),
        mlp: Mlp {
            module: "mlp",
            up_projection: UpProjection::Gated { gate: mlp_linear("gate_proj"), up: mlp_linear("up_proj") },
            activation: config.activation("hidden_act"),
            activation_module: Some("act_fn"),
            down_projection: mlp_linear("down_proj"),
            intermediate_size: config.size("intermediate_size"),
        },
        mlp_residual: Residual::PreNorm(norm("post_attention_layernorm")),
    }
}
