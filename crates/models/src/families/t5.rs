//! T5, Flan-T5 and mT5: an encoder and a decoder with RMS norms, no biases, and bucketed relative positions.

use lockstep_graph::{AttentionMask, Tensor};
use lockstep_interface::Task::{self, *};

use crate::config::Config;
use crate::config::keys::{Keys, OFF, alias, refuse_before_5};
use crate::config::version::Readings;
use crate::family::{Family, FamilyFacts, FamilyTokenizer, Kind, TensorLayout, task_head};
use crate::forward::{EncoderOutput, Forward};
use crate::layers::relative::Buckets;
use crate::layers::{self, Attention, Layer, Linear, Mlp, Norm, Projections, Residual, UpProjection};
use crate::scope::Scope;

pub const T5: Family = Family {
    name: "T5 and Flan-T5",
    model_type: "t5",
    tokenizer: FamilyTokenizer::of_class("T5Tokenizer"),
    keys: &[layers::ENCODER_DECODER_KEYS, SHARED_KEYS, T5_KEYS],
    remote_code: None,
    layout: TensorLayout {
        base_model_prefix: "",
        anchor: "encoder.block.0.layer.0.SelfAttention.q.weight",
        input_embeddings: "shared",
        tied_embeddings: &["encoder.embed_tokens", "decoder.embed_tokens"],
        output_embeddings: "lm_head",
        pooler: None,
        optional: &[
            // Left by the conversion from TensorFlow.
            "decoder.block.0.layer.1.EncDecAttention.relative_attention_bias",
            // Only generation has a decoder.
            "decoder.block.",
            "decoder.embed_tokens",
        ],
        pretraining: &["lm_head"],
        heads: &[task_head(Text2textGenerationWithPast, &["decoder.final_layer_norm"])],
        other_heads: &[],
    },
    kind: Kind::EncoderDecoder { encoder, decoder },
    facts: |_, _| FamilyFacts::default(),
    trunk: encoder_model,
    head: t5_head,
};

pub const MT5: Family = Family {
    name: "mT5",
    model_type: "mt5",
    keys: &[layers::ENCODER_DECODER_KEYS, SHARED_KEYS, MT5_KEYS],
    head: mt5_head,
    ..T5
};

const SHARED_KEYS: Keys = Keys {
    implemented: r#"{"d_model": 512, "d_kv": 64, "num_decoder_layers": null, "layer_norm_epsilon": 1e-6,
        "relative_attention_num_buckets": 32, "relative_attention_max_distance": 128, "dense_act_fn": null,
        "is_gated_act": null, "is_decoder": false, "pad_token_id": 0, "decoder_start_token_id": 0}"#,
    aliases: &[
        alias("head_dim", "d_kv"),
        alias("hidden_size", "d_model"),
        alias("num_attention_heads", "num_heads"),
        alias("num_hidden_layers", "num_layers"),
    ],
    refused: &[refuse_before_5("tie_encoder_decoder", OFF)],
    harmless: &["classifier_dropout", "dropout_rate", "initializer_factor"],
    ..Keys::NONE
};

const T5_KEYS: Keys = Keys {
    implemented: r#"{"d_ff": 2048, "num_layers": 6, "num_heads": 8, "feed_forward_proj": "relu",
        "scale_decoder_outputs": null}"#,
    new_in_5: &["scale_decoder_outputs"],
    ..Keys::NONE
};

const MT5_KEYS: Keys = Keys {
    implemented: r#"{"d_ff": 1024, "num_layers": 8, "num_heads": 6, "feed_forward_proj": "gated-gelu",
        "tie_word_embeddings": false}"#,
    ..Keys::NONE
};

/// `T5EncoderModel`, which unlike the whole model leaves `is_decoder` as the config has it.
fn encoder_model<'g>(scope: &Scope<'g>, forward: &Forward<'g>) -> Tensor<'g> {
    if scope.config().flag("is_decoder") {
        scope.config().refuse("is_decoder", "is not implemented");
    }
    encoder(scope, forward)
}

/// `T5Stack` as the encoder.
fn encoder<'g>(scope: &Scope<'g>, forward: &Forward<'g>) -> Tensor<'g> {
    let (scope, config) = (scope.at("encoder"), scope.config());
    let mask = AttentionMask { bias: Some(position_bias(&scope, forward, true)), ..forward.bidirectional_mask() };
    let block = block(config, "layer.1.DenseReluDense", "layer.1.layer_norm");
    let x = scope.embed_tokens("embed_tokens", forward.input_ids, config.size("d_model"));
    let x = block.stack(&scope.at("block"), forward, x, mask, config.layers("num_layers"));
    norm(config, "final_layer_norm").forward(&scope, x)
}

/// `T5Stack` as the decoder.
fn decoder<'g>(scope: &Scope<'g>, forward: &Forward<'g>, encoder: EncoderOutput<'g>) -> Tensor<'g> {
    let (scope, config) = (scope.at("decoder"), scope.config());
    let bias = position_bias(&scope, forward, false);
    let mask = AttentionMask { bias: Some(bias), ..layers::causal_mask(config, forward, None) };
    let block = block(config, "layer.2.DenseReluDense", "layer.2.layer_norm");
    let cross_attention = Attention { module: "layer.1.EncDecAttention", ..block.attention };
    let cross_residual = Residual::PreNorm(norm(config, "layer.1.layer_norm"));

    let mut x = scope.embed_tokens("embed_tokens", forward.input_ids, config.size("d_model"));
    for index in 0..decoder_layers(config) {
        let scope = scope.at("block").at(index);
        x = block.self_attention(&scope, forward, x, mask, None);
        x = cross_residual.around(&scope, x, |x| cross_attention.forward_cross(&scope, forward, x, encoder));
        x = block.feed_forward(&scope, x);
    }
    norm(config, "final_layer_norm").forward(&scope, x)
}

fn decoder_layers(config: &Config<'_>) -> usize {
    if config.has("num_decoder_layers") {
        return config.layers("num_decoder_layers");
    }
    // Not every consumer knows that it is then the encoder's number.
    let num_layers = config.layers("num_layers");
    config.imply("num_decoder_layers", num_layers);
    num_layers
}

/// The first block's, which all blocks of a stack share.
fn position_bias<'g>(stack: &Scope<'g>, forward: &Forward<'g>, bidirectional: bool) -> Tensor<'g> {
    let config = stack.config();
    let num_buckets = config.table_size("relative_attention_num_buckets");
    let max_distance = config.table_size("relative_attention_max_distance");
    let buckets = Buckets { num_buckets, max_distance, bidirectional };
    if !buckets.is_valid() {
        let problem = format!("does not go with relative_attention_num_buckets = {num_buckets}");
        config.refuse("relative_attention_max_distance", problem);
    }
    buckets.bias(&stack.at("block.0.layer.0.SelfAttention"), forward, num_buckets, config.size("num_heads"))
}

/// `T5Block`, without a decoder's cross-attention. That comes second, so the MLP's names depend on it.
fn block(config: &Config<'_>, mlp_module: &'static str, mlp_norm: &'static str) -> Layer {
    let (num_heads, head_dim) = (config.size("num_heads"), config.size("d_kv"));
    let projections = Projections::separate(["q", "k", "v"], false);
    let attention = Attention::new("layer.0.SelfAttention", projections, linear("o"), num_heads, head_dim);
    Layer {
        attention: Attention { scaling: 1.0, ..attention },
        attention_residual: Residual::PreNorm(norm(config, "layer.0.layer_norm")),
        mlp: mlp(config, mlp_module),
        mlp_residual: Residual::PreNorm(norm(config, mlp_norm)),
    }
}

/// `feed_forward_proj` gives the activation and the gate, but the two keys that are worked out from it win if stored.
fn mlp(config: &Config<'_>, module: &'static str) -> Mlp {
    const KIND: &str = "feed_forward_proj";
    let kind = config.get(KIND).as_str().unwrap_or_default();
    let gated_activation = kind.strip_prefix("gated-");
    let activation = match gated_activation {
        _ if config.has("dense_act_fn") => config.activation("dense_act_fn"),
        Some("gelu") => config.activation_named(KIND, "gelu_new"),
        Some(name) => config.activation_named(KIND, name),
        None => config.activation(KIND),
    };
    let is_gated = if config.states("is_gated_act") { config.flag("is_gated_act") } else { gated_activation.is_some() };
    let gated = UpProjection::Gated { gate: linear("wi_0"), up: linear("wi_1") };
    Mlp {
        module,
        up_projection: if is_gated { gated } else { UpProjection::Plain(linear("wi")) },
        activation,
        activation_module: Some("act"),
        down_projection: linear("wo"),
        intermediate_size: config.size("d_ff"),
    }
}

fn linear(name: &'static str) -> Linear {
    Linear::with_bias(name, false)
}

fn norm(config: &Config<'_>, name: &'static str) -> Norm {
    Norm::Rms { name, epsilon: config.number("layer_norm_epsilon") }
}

fn t5_head<'g>(scope: &Scope<'g>, _: &Forward<'g>, x: Tensor<'g>, _: Task) -> Tensor<'g> {
    const SCALE: &str = "scale_decoder_outputs";
    let config = scope.config();
    let scales_in_5 =
        if config.states(SCALE) { config.flag(SCALE) } else { config.get("tie_word_embeddings") != false };
    lm_head(scope, x, &["tie_word_embeddings", SCALE], scales_in_5)
}

fn mt5_head<'g>(scope: &Scope<'g>, _: &Forward<'g>, x: Tensor<'g>, _: Task) -> Tensor<'g> {
    lm_head(scope, x, &["tie_word_embeddings"], false)
}

/// transformers 4 scales the decoder's output exactly when the head is tied.
fn lm_head<'g>(scope: &Scope<'g>, mut x: Tensor<'g>, keys: &[&str], scales_in_5: bool) -> Tensor<'g> {
    let config = scope.config();
    let readings = Readings { in_4: config.flag("tie_word_embeddings"), in_5: scales_in_5 };
    let describe =
        |scales: &bool| format!("{} the decoder's output", if *scales { "scales" } else { "does not scale" });
    if config.by_version(keys, readings, describe) {
        x = x * (x.width() as f64).sqrt().recip();
    }
    // transformers 5 ties a head that is not stored, whatever the config says.
    if config.is_for_5() && !scope.has("lm_head.weight") {
        return scope.tied_lm_head("lm_head", x, None);
    }
    scope.lm_head("lm_head", x, None)
}
