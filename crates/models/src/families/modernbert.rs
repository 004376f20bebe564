//! ModernBERT: pre-norm layers with rotary positions, most of which see only a window.

use lockstep_graph::{AttentionMask, Tensor};
use lockstep_interface::Task::{self, *};

use crate::config::Config;
use crate::config::keys::{Keys, NOT_CAUSAL};
use crate::config::version::Readings;
use crate::context::Context;
use crate::family::{Family, FamilyFacts, FamilyTokenizer, Kind, TensorLayout, task_head};
use crate::forward::Forward;
use crate::heads;
use crate::layers::rope::{self, Rope, RopeParameters};
use crate::layers::{self, Attention, Layer, Linear, Mlp, Norm, Projections, Residual, UpProjection};
use crate::scope::Scope;

pub const MODERNBERT: Family = Family {
    name: "ModernBERT",
    model_type: "modernbert",
    tokenizer: FamilyTokenizer::of_class("PreTrainedTokenizerFast").imposing("TokenizersBackend"),
    keys: &[rope::KEYS, KEYS],
    remote_code: None,
    layout: TensorLayout {
        base_model_prefix: "model",
        anchor: "layers.0.attn.Wqkv.weight",
        input_embeddings: "embeddings.tok_embeddings",
        tied_embeddings: &[],
        output_embeddings: "decoder",
        pooler: None,
        optional: &[],
        pretraining: &[],
        heads: &[
            task_head(FillMask, &["head.dense", "head.norm", "decoder"]),
            task_head(TextClassification, CLASSIFIER_MODULES),
            task_head(TokenClassification, CLASSIFIER_MODULES),
            task_head(QuestionAnswering, CLASSIFIER_MODULES),
            task_head(MultipleChoice, CLASSIFIER_MODULES),
        ],
        other_heads: &[],
    },
    kind: Kind::Encoder,
    facts,
    trunk,
    head,
};

const CLASSIFIER_MODULES: &[&str] = &["head.dense", "head.norm", "classifier"];

const KEYS: Keys = Keys {
    implemented: r#"{"hidden_size": 768, "intermediate_size": 1152, "num_hidden_layers": 22, "num_attention_heads": 12,
        "head_dim": null, "hidden_activation": "gelu", "max_position_embeddings": 8192, "pad_token_id": 50283,
        "norm_eps": 1e-5, "norm_bias": false, "attention_bias": false, "mlp_bias": false, "decoder_bias": true,
        "global_attn_every_n_layers": 3, "layer_types": null, "local_attention": 128, "sliding_window": null,
        "global_rope_theta": 160000, "local_rope_theta": 10000,
        "classifier_pooling": "cls", "classifier_bias": false, "classifier_activation": "gelu"}"#,
    refused: &[NOT_CAUSAL],
    harmless: &[
        // An alias in transformers 4, which `global_rope_theta` or its default always overwrites.
        "rope_theta",
        // Training, and how transformers computes.
        "attention_dropout",
        "classifier_dropout",
        "cls_token_id",
        "deterministic_flash_attn",
        "embedding_dropout",
        "initializer_cutoff_factor",
        "mlp_dropout",
        "reference_compile",
        "repad_logits_with_grad",
        "sparse_pred_ignore_index",
        "sparse_prediction",
    ],
    ..Keys::NONE
};

fn facts(context: &Context<'_>, _: Task) -> FamilyFacts {
    FamilyFacts {
        positions: Some(context.config.size("max_position_embeddings")),
        // A window may hold nothing but padding.
        padding_may_see_nothing: true,
        ..FamilyFacts::default()
    }
}

/// `ModernBertModel`
fn trunk<'g>(scope: &Scope<'g>, forward: &Forward<'g>) -> Tensor<'g> {
    let config = scope.config();
    let hidden_size = config.table_size("hidden_size");
    let layer = encoder_layer(config, hidden_size);
    let head_dim = layer.attention.head_dim;
    // Only the rotation reads `head_dim`.
    if config.optional_size("head_dim").is_some_and(|stated| stated != head_dim) {
        config.refuse("head_dim", format!("is not the heads' size, which is {head_dim}"));
    }
    let global_rope = Rope::new(&rope_parameters(config, false), forward, head_dim);
    let local_rope = Rope::new(&rope_parameters(config, true), forward, head_dim);
    let global_mask = forward.bidirectional_mask();
    let local_mask = AttentionMask { window: Some(window(config)), ..global_mask };

    let x = scope.embed_tokens("embeddings.tok_embeddings", forward.input_ids, hidden_size);
    let mut x = norm(config, "embeddings.norm").forward(scope, x);
    for (index, is_sliding) in sliding_layers(config).into_iter().enumerate() {
        let (mask, rope) = if is_sliding { (local_mask, local_rope) } else { (global_mask, global_rope) };
        // The embeddings' norm serves the first attention.
        let layer = if index == 0 { Layer { attention_residual: Residual::Plain, ..layer } } else { layer };
        x = layer.forward(&scope.at("layers").at(index), forward, x, mask, Some(rope));
    }
    norm(config, "final_norm").forward(scope, x)
}

/// `ModernBertEncoderLayer`
fn encoder_layer(config: &Config<'_>, hidden_size: usize) -> Layer {
    let num_heads = config.heads("num_attention_heads", hidden_size);
    let (attention_bias, mlp_bias) = (config.flag("attention_bias"), config.flag("mlp_bias"));
    let projections = Projections::Fused(Linear::with_bias("Wqkv", attention_bias));
    let output_projection = Linear::with_bias("Wo", attention_bias);
    Layer {
        attention: Attention::new("attn", projections, output_projection, num_heads, hidden_size / num_heads),
        attention_residual: Residual::PreNorm(norm(config, "attn_norm")),
        mlp: Mlp {
            module: "mlp",
            up_projection: UpProjection::GateThenUp(Linear::with_bias("Wi", mlp_bias)),
            activation: config.activation("hidden_activation"),
            activation_module: None,
            down_projection: Linear::with_bias("Wo", mlp_bias),
            intermediate_size: config.size("intermediate_size"),
        },
        mlp_residual: Residual::PreNorm(norm(config, "mlp_norm")),
    }
}

fn norm(config: &Config<'_>, name: &'static str) -> Norm {
    Norm::Layer { name, epsilon: config.number("norm_eps"), bias: config.flag("norm_bias") }
}

/// For each layer, whether it sees only a window.
fn sliding_layers(config: &Config<'_>) -> Vec<bool> {
    let (num_layers, period) = (config.layers("num_hidden_layers"), config.size("global_attn_every_n_layers"));
    let in_4: Vec<bool> = (0..num_layers).map(|index| !index.is_multiple_of(period)).collect();
    let in_5 = layers::sliding_layers(config, num_layers).unwrap_or_else(|| in_4.clone());
    config.by_version(&["layer_types", "global_attn_every_n_layers"], Readings { in_4, in_5 }, |layers| {
        let sliding: Vec<_> = (0..layers.len()).filter(|&index| layers[index]).collect();
        format!("gives the layers {sliding:?} a window")
    })
}

/// How far a sliding layer sees to each side.
fn window(config: &Config<'_>) -> usize {
    let in_4 = config.size("local_attention") / 2;
    let readings = Readings { in_4, in_5: config.size_or("sliding_window", in_4) };
    config.by_version(&["sliding_window", "local_attention"], readings, |reach| format!("sees {reach} tokens each way"))
}

/// Sliding and global layers each have their own.
fn rope_parameters(config: &Config<'_>, is_sliding: bool) -> RopeParameters {
    // Null lets the sliding layers share the global base.
    let theta_key = if is_sliding && config.has("local_rope_theta") { "local_rope_theta" } else { "global_rope_theta" };
    rope::of_layer_type(config, is_sliding, theta_key, rope::object(config, "rope_scaling"))
}

fn head<'g>(scope: &Scope<'g>, forward: &Forward<'g>, x: Tensor<'g>, task: Task) -> Tensor<'g> {
    let config = scope.config();
    let x = match (task, config.choice("classifier_pooling", &["cls", "mean"])) {
        (TextClassification | MultipleChoice, "mean") => heads::mean(x, forward.real_tokens()),
        (TextClassification, _) => x.pick(0),
        (MultipleChoice, _) => x.pick(heads::first(forward.real_tokens())),
        _ => x,
    };
    // `ModernBertPredictionHead`
    let x = scope.linear_with("head.dense", x, x.width(), config.flag("classifier_bias"));
    let x = norm(config, "head.norm").forward(scope, config.activation("classifier_activation").of(x));
    match task {
        FillMask if config.flag("decoder_bias") => heads::lm_head_with_bias(scope, "decoder", x),
        FillMask => scope.lm_head("decoder", x, None),
        _ => scope.project("classifier", x, true),
    }
}
