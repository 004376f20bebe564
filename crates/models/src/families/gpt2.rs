//! GPT-2: causal pre-norm layers with learned positions.

use std::ops::Range;

use lockstep_error::Error;
use lockstep_graph::Tensor;
use lockstep_interface::Task::{self, *};

use crate::config::Config;
use crate::config::keys::{Keys, OFF, alias, refuse};
use crate::config::version::{TRANSFORMERS_5, Version};
use crate::context::Context;
use crate::family::{Family, FamilyFacts, FamilyTokenizer, Kind, TensorLayout, task_head};
use crate::forward::Forward;
use crate::heads;
use crate::layers::{self, Attention, Layer, Linear, Mlp, Norm, Projections, Residual, UpProjection};
use crate::scope::Scope;

pub const GPT2: Family = Family {
    name: "GPT-2",
    model_type: "gpt2",
    tokenizer: FamilyTokenizer::of_class("GPT2Tokenizer"),
    keys: &[layers::CAUSAL_KEYS, KEYS],
    remote_code: None,
    layout: TensorLayout {
        base_model_prefix: "transformer",
        anchor: "h.0.attn.c_attn.weight",
        input_embeddings: "wte",
        tied_embeddings: &[],
        output_embeddings: "lm_head",
        pooler: None,
        // Causal masks, which older versions saved.
        optional: &["h.*.attn.bias", "h.*.attn.masked_bias"],
        pretraining: &[],
        heads: &[
            task_head(TextGenerationWithPast, &["lm_head"]),
            task_head(TextGeneration, &["lm_head"]),
            task_head(TextClassification, &["score"]),
            task_head(TokenClassification, &["classifier"]),
        ],
        other_heads: &[&["qa_outputs"], &["multiple_choice_head.summary"]],
    },
    kind: Kind::Decoder,
    facts,
    trunk,
    head: heads::of_decoder,
};

const KEYS: Keys = Keys {
    implemented: r#"{"n_positions": 1024, "n_embd": 768, "n_layer": 12, "n_head": 12, "n_inner": null,
        "activation_function": "gelu_new", "layer_norm_epsilon": 1e-5, "scale_attn_weights": true,
        "scale_attn_by_inverse_layer_idx": false}"#,
    aliases: &[
        alias("hidden_size", "n_embd"),
        alias("max_position_embeddings", "n_positions"),
        alias("num_attention_heads", "n_head"),
        alias("num_hidden_layers", "n_layer"),
    ],
    refused: &[refuse("add_cross_attention", OFF)],
    harmless: &[
        // The same attention, computed in f32.
        "reorder_and_upcast_attn",
        // For `GPT2DoubleHeadsModel`'s second head, which is not exported.
        "summary_activation",
        "summary_first_dropout",
        "summary_last_dropout",
        "summary_proj_to_labels",
        "summary_type",
        "summary_use_proj",
        // Training.
        "attn_pdrop",
        "classifier_dropout",
        "embd_pdrop",
        "hidden_dropout",
        "resid_pdrop",
    ],
    ..Keys::NONE
};

/// The versions whose default attention, SDPA, ignores the two scaling switches. Their eager attention applies them.
const SDPA_IGNORES_SCALING: Range<Version> = Version { major: 4, minor: 42 }..Version { major: 5, minor: 4 };

fn facts(context: &Context<'_>, _: Task) -> FamilyFacts {
    // Only another tool's export takes segments. They are looked up among the tokens.
    FamilyFacts { positions: Some(context.config.size("n_positions")), segments: 2, ..FamilyFacts::default() }
}

/// `GPT2Model`
fn trunk<'g>(scope: &Scope<'g>, forward: &Forward<'g>) -> Tensor<'g> {
    let config = scope.config();
    let hidden_size = config.size("n_embd");
    let mut x = scope.embed_tokens("wte", forward.input_ids, hidden_size);
    x = x + scope.embedding("wpe", forward.positions(), config.size("n_positions"), hidden_size);
    if let Some(segments) = forward.token_type_ids {
        x = x + scope.embed_tokens("wte", segments, hidden_size);
    }
    refuse_ambiguous_scaling(config);
    let mask = layers::causal_mask(config, forward, None);
    for index in 0..config.layers("n_layer") {
        x = block(config, index).forward(&scope.at("h").at(index), forward, x, mask, None);
    }
    scope.layer_norm("ln_f", x, config.number("layer_norm_epsilon"))
}

fn refuse_ambiguous_scaling(config: &Config<'_>) {
    let has_usual_scaling = config.flag("scale_attn_weights") && !config.flag("scale_attn_by_inverse_layer_idx");
    if has_usual_scaling || !config.saved_by().is_some_and(|version| SDPA_IGNORES_SCALING.contains(&version)) {
        return;
    }
    let problem = format!(
        "with {}, transformers' eager attention scales the scores as these say, and its default, SDPA, ignores them",
        config.quote(&["scale_attn_weights", "scale_attn_by_inverse_layer_idx", "transformers_version"])
    );
    config.fail_here(Error::input(problem).with_hint(format!(
        "pass --set transformers_version={TRANSFORMERS_5} for the first, or --set scale_attn_weights=true \
         --set scale_attn_by_inverse_layer_idx=false for the second"
    )));
}

/// `GPT2Block`
fn block(config: &Config<'_>, index: usize) -> Layer {
    let (hidden_size, epsilon) = (config.size("n_embd"), config.number("layer_norm_epsilon"));
    let num_heads = config.heads("n_head", hidden_size);
    let conv1d = |name| Linear::Conv1d { name };
    let projections = Projections::Fused(conv1d("c_attn"));
    let mut attention = Attention::new("attn", projections, conv1d("c_proj"), num_heads, hidden_size / num_heads);
    if !config.flag("scale_attn_weights") {
        attention.scaling = 1.0;
    }
    if config.flag("scale_attn_by_inverse_layer_idx") {
        attention.scaling /= (index + 1) as f64;
    }
    Layer {
        attention,
        attention_residual: Residual::PreNorm(Norm::layer("ln_1", epsilon)),
        mlp: Mlp {
            module: "mlp",
            up_projection: UpProjection::Plain(conv1d("c_fc")),
            activation: config.activation("activation_function"),
            activation_module: Some("act"),
            down_projection: conv1d("c_proj"),
            intermediate_size: config.size_or("n_inner", 4 * hidden_size),
        },
        mlp_residual: Residual::PreNorm(Norm::layer("ln_2", epsilon)),
    }
}
