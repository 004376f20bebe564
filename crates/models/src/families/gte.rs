//! GTE: NomicBERT's layers with biases.
//!
//! The first checkpoints were made with code of their own, which calls the model `new` and fuses its projections.

use lockstep_error::Error;
use lockstep_graph::Tensor;
use lockstep_interface::Task::{self, *};

use super::bert;
use super::nomic_bert::{self, NOMIC_BERT, Sizes};
use crate::activation::Activation;
use crate::config::Config;
use crate::config::keys::{Keys, OFF, refuse};
use crate::context::Context;
use crate::family::{Family, FamilyFacts, FamilyTokenizer, RemoteCode, TensorLayout, task_head};
use crate::forward::Forward;
use crate::heads;
use crate::layers::rope::{self, Rope};
use crate::layers::{Linear, Norm, Projections, Residual, UpProjection};
use crate::scope::Scope;

pub const GTE: Family = Family {
    name: "GTE",
    model_type: "gte",
    tokenizer: FamilyTokenizer::of_class("XLMRobertaTokenizer"),
    keys: &[rope::KEYS, rope::DECODER_KEYS, nomic_bert::SHARED_KEYS, KEYS],
    remote_code: Some(RemoteCode { classes: &["New", "Gte"], other_name: Some("new") }),
    layout: TensorLayout {
        base_model_prefix: "gte",
        output_embeddings: "lm_head.decoder",
        pretraining: &["lm_head.layer_norm", "lm_head.norm"],
        heads: &[
            task_head(FillMask, &["lm_head.dense", "lm_head.decoder"]),
            task_head(TextClassification, &["classifier"]),
            task_head(TokenClassification, &["classifier"]),
        ],
        ..NOMIC_BERT.layout
    },
    facts,
    trunk,
    head,
    ..NOMIC_BERT
};

const KEYS: Keys = Keys {
    implemented: r#"{"hidden_act": "gelu", "max_position_embeddings": 8192, "type_vocab_size": 1, "rope_theta": 160000,
        "pad_token_id": 1}"#,
    // The original code's. transformers reads none of them, and so would run a model with other values wrongly.
    refused: &[
        refuse("layer_norm_type", r#"["layer_norm"]"#),
        refuse("logn_attention_scale", OFF),
        refuse("pack_qkv", "[true]"),
        refuse("position_embedding_type", r#"["rope"]"#),
    ],
    ..Keys::NONE
};

fn facts(context: &Context<'_>, _: Task) -> FamilyFacts {
    FamilyFacts {
        positions: Some(context.config.size("max_position_embeddings")),
        segments: context.config.optional_size("type_vocab_size").unwrap_or(0),
        ..FamilyFacts::default()
    }
}

/// `GteModel`
fn trunk<'g>(scope: &Scope<'g>, forward: &Forward<'g>) -> Tensor<'g> {
    let config = scope.config();
    let has_original_names = !scope.has("layers.0.self_attn.q_proj.weight");
    let (hidden_size, epsilon) = (config.table_size("hidden_size"), config.number("layer_norm_eps"));
    let (num_heads, intermediate_size) = (config.size("num_attention_heads"), config.size("intermediate_size"));
    let mut layer = nomic_bert::layer(config, &Sizes { hidden_size, num_heads, intermediate_size, epsilon }, true);
    if has_original_names {
        layer.attention.module = "attention";
        layer.attention.projections = Projections::Fused(Linear::new("qkv_proj"));
        layer.attention_residual = Residual::PostNorm(Norm::layer("attn_ln", epsilon));
        layer.mlp.up_projection = UpProjection::UpThenGate(Linear::with_bias("up_gate_proj", false));
        layer.mlp_residual = Residual::PostNorm(Norm::layer("mlp_ln", epsilon));
    }

    let embeddings = scope.at("embeddings");
    let mut x = embeddings.embed_tokens("word_embeddings", forward.input_ids, hidden_size);
    if config.optional_size("type_vocab_size").is_some() {
        x = bert::add_segments(&embeddings, forward, x);
    }
    x = embeddings.layer_norm("LayerNorm", x, epsilon);
    refuse_ntk(config, layer.attention.head_dim);
    let rope = Rope::new(&rope::of_encoder(config, "rope_theta"), forward, layer.attention.head_dim);
    let layers = scope.at(if has_original_names { "encoder.layer" } else { "layers" });
    for index in 0..config.layers("num_hidden_layers") {
        x = layer.forward(&layers.at(index), forward, x, forward.bidirectional_mask(), Some(rope));
    }
    x
}

/// The original code's `ntk` scaling is a linear one on a larger base, which transformers does have.
fn refuse_ntk(config: &Config<'_>, head_dim: usize) {
    let scaling = config.get("rope_scaling");
    let is_plain_ntk = scaling["type"] == "ntk" && scaling["mixed_b"].is_null();
    if let Some(factor) = scaling["factor"].as_f64().filter(|&factor| is_plain_ntk && factor > 1.0) {
        let (theta, linear) = (config.number("rope_theta") * factor, factor.powf(2.0 / head_dim as f64));
        config.fail_here(Error::input("rope_scaling of the type ntk is not implemented").with_hint(format!(
            r#"the same rotation is --set rope_theta={theta} --set 'rope_scaling={{"rope_type":"linear","factor":{linear}}}'"#
        )));
    }
}

fn head<'g>(scope: &Scope<'g>, forward: &Forward<'g>, x: Tensor<'g>, task: Task) -> Tensor<'g> {
    if task != FillMask {
        return bert::head(scope, forward, x, task);
    }
    let scope = scope.at("lm_head");
    let norm = if scope.has("norm.weight") { "norm" } else { "layer_norm" };
    heads::lm_head_with_bias(&scope, "decoder", heads::transform(&scope, norm, x, x.width(), Activation::Gelu))
}
