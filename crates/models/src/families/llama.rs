//! Llama: causal pre-norm layers with RMS norms, rotary positions, grouped KV heads and a gated MLP. Mistral adds a
//! sliding window, Qwen2 biases, and Qwen3 a norm on each head.

use lockstep_graph::Tensor;
use lockstep_interface::Task::{self, *};

use crate::config::Config;
use crate::config::keys::{Keys, refuse};
use crate::context::Context;
use crate::family::{Family, FamilyFacts, FamilyTokenizer, Kind, TensorLayout, task_head};
use crate::forward::Forward;
use crate::heads;
use crate::layers::rope::{self, Rope, TypeKey};
use crate::layers::{self, Attention, CAUSAL_KEYS, Layer, Linear, Mlp, Norm, Projections, Residual, UpProjection};
use crate::scope::Scope;

pub const LLAMA: Family = Family {
    name: "Llama",
    model_type: "llama",
    tokenizer: FamilyTokenizer::of_class("LlamaTokenizer"),
    keys: &[CAUSAL_KEYS, rope::KEYS, rope::DECODER_KEYS, SHARED_KEYS, LLAMA_KEYS],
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
    facts,
    trunk: llama,
    head: heads::of_decoder,
};

pub const MISTRAL: Family = Family {
    name: "Mistral",
    model_type: "mistral",
    tokenizer: LLAMA.tokenizer.imposing("TokenizersBackend"),
    keys: &[CAUSAL_KEYS, rope::KEYS, rope::DECODER_KEYS, SHARED_KEYS, MISTRAL_KEYS],
    trunk: mistral,
    ..LLAMA
};

pub const QWEN2: Family = Family {
    name: "Qwen2",
    model_type: "qwen2",
    tokenizer: FamilyTokenizer::of_class("Qwen2Tokenizer").imposing("Qwen2Tokenizer"),
    keys: &[CAUSAL_KEYS, rope::KEYS, rope::DECODER_KEYS, SHARED_KEYS, QWEN2_KEYS],
    trunk: qwen2,
    ..LLAMA
};

pub const QWEN3: Family = Family {
    name: "Qwen3",
    model_type: "qwen3",
    tokenizer: FamilyTokenizer::of_class("Qwen2Tokenizer"),
    keys: &[CAUSAL_KEYS, rope::KEYS, rope::DECODER_KEYS, SHARED_KEYS, QWEN2_KEYS, QWEN3_KEYS],
    trunk: qwen3,
    ..QWEN2
};

const SHARED_KEYS: Keys = Keys {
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

/// What the four differ in.
struct Variant {
    /// On the queries, keys and values.
    qkv_bias: bool,
    output_bias: bool,
    mlp_bias: bool,
    /// On each head of the queries and keys.
    qk_norm: bool,
    /// For each layer, the size of its sliding window.
    windows: Vec<Option<usize>>,
    rope_type_key: TypeKey,
}

impl Variant {
    fn plain(config: &Config<'_>) -> Self {
        Self {
            qkv_bias: false,
            output_bias: false,
            mlp_bias: false,
            qk_norm: false,
            windows: vec![None; config.layers("num_hidden_layers")],
            rope_type_key: TypeKey::Type,
        }
    }
}

fn llama<'g>(scope: &Scope<'g>, forward: &Forward<'g>) -> Tensor<'g> {
    let config = scope.config();
    let (bias, mlp_bias) = (config.flag("attention_bias"), config.flag("mlp_bias"));
    model(scope, forward, &Variant { qkv_bias: bias, output_bias: bias, mlp_bias, ..Variant::plain(config) })
}

fn mistral<'g>(scope: &Scope<'g>, forward: &Forward<'g>) -> Tensor<'g> {
    let config = scope.config();
    let windows = vec![sliding_window(config); config.layers("num_hidden_layers")];
    model(scope, forward, &Variant { windows, rope_type_key: TypeKey::RopeType, ..Variant::plain(config) })
}

fn qwen2<'g>(scope: &Scope<'g>, forward: &Forward<'g>) -> Tensor<'g> {
    let config = scope.config();
    model(scope, forward, &Variant { qkv_bias: true, windows: qwen_windows(config), ..Variant::plain(config) })
}

fn qwen3<'g>(scope: &Scope<'g>, forward: &Forward<'g>) -> Tensor<'g> {
    let config = scope.config();
    let (bias, windows) = (config.flag("attention_bias"), qwen_windows(config));
    let variant = Variant { qkv_bias: bias, output_bias: bias, qk_norm: true, windows, ..Variant::plain(config) };
    model(scope, forward, &variant)
}

fn sliding_window(config: &Config<'_>) -> Option<usize> {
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

fn facts(context: &Context<'_>, _: Task) -> FamilyFacts {
    FamilyFacts { positions: Some(context.config.size("max_position_embeddings")), ..FamilyFacts::default() }
}

/// `LlamaModel`
fn model<'g>(scope: &Scope<'g>, forward: &Forward<'g>, variant: &Variant) -> Tensor<'g> {
    let config = scope.config();
    let layer = decoder_layer(config, variant);
    let rope = Rope::new(&rope::decoder_parameters(config, variant.rope_type_key), forward, layer.attention.head_dim);
    let mut x = scope.embed_tokens("embed_tokens", forward.input_ids, config.size("hidden_size"));
    for (index, &window) in variant.windows.iter().enumerate() {
        let mask = layers::causal_mask(config, forward, window);
        x = layer.forward(&scope.at("layers").at(index), forward, x, mask, Some(rope));
    }
    scope.rms_norm("norm", x, config.number("rms_norm_eps"))
}

/// `LlamaDecoderLayer`
fn decoder_layer(config: &Config<'_>, variant: &Variant) -> Layer {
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
