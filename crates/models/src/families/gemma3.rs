//! Gemma 3 for text, and EmbeddingGemma: a norm on both sides of each sublayer, and sliding layers with a rotation of
//! their own.

use lockstep_checkpoint::Json;
use lockstep_error::Error;
use lockstep_graph::{AttentionMask, Tensor};
use lockstep_interface::Task;

use super::llama::LLAMA;
use crate::config::Config;
use crate::config::keys::Keys;
use crate::context::Context;
use crate::family::{Family, FamilyFacts, FamilyTokenizer};
use crate::forward::{Cache, Forward};
use crate::heads;
use crate::layers::rope::{self, Rope, RopeParameters};
use crate::layers::{self, Attention, CAUSAL_KEYS, Layer, Linear, Mlp, Norm, Projections, Residual, UpProjection};
use crate::scope::Scope;

pub const GEMMA3: Family = Family {
    name: "Gemma 3",
    model_type: "gemma3_text",
    tokenizer: FamilyTokenizer::of_class("GemmaTokenizer"),
    keys: &[CAUSAL_KEYS, rope::KEYS, KEYS],
    facts,
    trunk,
    head,
    ..LLAMA
};

const KEYS: Keys = Keys {
    implemented: r#"{"hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26, "num_attention_heads": 8,
        "num_key_value_heads": 4, "head_dim": 256, "hidden_activation": "gelu_pytorch_tanh", "rms_norm_eps": 1e-6,
        "max_position_embeddings": 131072, "rope_theta": 1000000, "rope_local_base_freq": 10000,
        "attention_bias": false, "query_pre_attn_scalar": 256, "sliding_window": 4096, "sliding_window_pattern": 6,
        "layer_types": null, "final_logit_softcapping": null, "use_bidirectional_attention": false,
        "pad_token_id": 0}"#,
    harmless: &[
        // transformers stores this cap in each layer, and never applies it.
        "attn_logit_softcapping",
        "attention_dropout",
        // Only the model that also takes images reads these.
        "image_size",
        "patch_size",
        "layer_norm_eps",
        "image_token_id",
        "image_token_index",
        "mm_tokens_per_image",
        "text_config",
        "vision_config",
    ],
    ..Keys::NONE
};

fn facts(context: &Context<'_>, _: Task) -> FamilyFacts {
    FamilyFacts {
        positions: Some(context.config.size("max_position_embeddings")),
        // A window may hold nothing but padding.
        padding_may_see_nothing: context.config.flag("use_bidirectional_attention"),
        ..FamilyFacts::default()
    }
}

/// `Gemma3TextModel`
fn trunk<'g>(scope: &Scope<'g>, forward: &Forward<'g>) -> Tensor<'g> {
    let config = scope.config();
    let (hidden_size, layer) = (config.size("hidden_size"), decoder_layer(config));
    let mut x = scope.embed_tokens("embed_tokens", forward.input_ids, hidden_size) * (hidden_size as f64).sqrt();
    for (index, is_sliding) in sliding_layers(config).into_iter().enumerate() {
        let rope = Rope::new(&rope_parameters(config, is_sliding), forward, layer.attention.head_dim);
        x = layer.forward(&scope.at("layers").at(index), forward, x, mask(config, forward, is_sliding), Some(rope));
    }
    norm(config, "norm").forward(scope, x)
}

/// `Gemma3DecoderLayer`
fn decoder_layer(config: &Config<'_>) -> Layer {
    let (num_heads, bias) = (config.size("num_attention_heads"), config.flag("attention_bias"));
    let projections = Projections::separate(["q_proj", "k_proj", "v_proj"], bias);
    let output_projection = Linear::with_bias("o_proj", bias);
    let between = |before, after| Residual::BetweenNorms { before: norm(config, before), after: norm(config, after) };
    let mlp_linear = |name| Linear::with_bias(name, false);
    Layer {
        attention: Attention {
            num_kv_heads: config.heads("num_key_value_heads", num_heads),
            scaling: (config.size("query_pre_attn_scalar") as f64).sqrt().recip(),
            query_norm: Some(norm(config, "q_norm")),
            key_norm: Some(norm(config, "k_norm")),
            ..Attention::new("self_attn", projections, output_projection, num_heads, config.table_size("head_dim"))
        },
        attention_residual: between("input_layernorm", "post_attention_layernorm"),
        mlp: Mlp {
            module: "mlp",
            up_projection: UpProjection::Gated { gate: mlp_linear("gate_proj"), up: mlp_linear("up_proj") },
            activation: config.activation("hidden_activation"),
            activation_module: Some("act_fn"),
            down_projection: mlp_linear("down_proj"),
            intermediate_size: config.size("intermediate_size"),
        },
        mlp_residual: between("pre_feedforward_layernorm", "post_feedforward_layernorm"),
    }
}

fn norm(config: &Config<'_>, name: &'static str) -> Norm {
    Norm::RmsPlusOne { name, epsilon: config.number("rms_norm_eps") }
}

/// For each layer, whether it sees only a window.
fn sliding_layers(config: &Config<'_>) -> Vec<bool> {
    let num_layers = config.layers("num_hidden_layers");
    layers::sliding_layers(config, num_layers).unwrap_or_else(|| {
        let period = config.size("sliding_window_pattern");
        (1..=num_layers).map(|number| !number.is_multiple_of(period)).collect()
    })
}

fn mask<'g>(config: &Config<'_>, forward: &Forward<'g>, is_sliding: bool) -> AttentionMask<'g> {
    let window = is_sliding.then(|| config.size("sliding_window"));
    if !config.flag("use_bidirectional_attention") {
        return layers::causal_mask(config, forward, window);
    }
    if config.states("is_causal") && config.flag("is_causal") {
        config.refuse("is_causal", "contradicts use_bidirectional_attention");
    }
    if forward.cache != Cache::Off {
        let problem = "use_bidirectional_attention = true cannot have a cache, since each new token changes the keys \
                       of those before it";
        config.fail_here(Error::input(problem).with_hint("pass a --task without a cache, such as feature-extraction"));
    }
    // The window is then shared between the two sides.
    AttentionMask { window: window.map(|size| size / 2), ..forward.bidirectional_mask() }
}

/// `rope_scaling` is for the global layers alone.
fn rope_parameters(config: &Config<'_>, is_sliding: bool) -> RopeParameters {
    match is_sliding {
        true => rope::of_layer_type(config, is_sliding, "rope_local_base_freq", Json::new()),
        false => rope::of_layer_type(config, is_sliding, "rope_theta", rope::object(config, "rope_scaling")),
    }
}

fn head<'g>(scope: &Scope<'g>, forward: &Forward<'g>, x: Tensor<'g>, task: Task) -> Tensor<'g> {
    const CAP: &str = "final_logit_softcapping";
    let (config, logits) = (scope.config(), heads::of_decoder(scope, forward, x, task));
    if !task.generates() || !config.has(CAP) {
        return logits;
    }
    let cap = config.number(CAP);
    if cap == 0.0 {
        config.refuse(CAP, "is zero");
    }
    (logits / cap).tanh() * cap
}
