//! NomicBERT: BERT with rotary positions, a gated MLP and no biases in its layers.
//!
//! The first checkpoints were made with code of their own, which has other names for the tensors and the keys.

use lockstep_graph::Tensor;
use lockstep_interface::Task::{self, *};

use super::bert;
use crate::config::Config;
use crate::config::keys::{Keys, NOT_CAUSAL, OFF, refuse};
use crate::context::Context;
use crate::family::{Family, FamilyFacts, FamilyTokenizer, Kind, RemoteCode, TensorLayout, task_head};
use crate::forward::Forward;
use crate::heads;
use crate::layers::rope::{self, Rope, RopeParameters};
use crate::layers::{Attention, Layer, Linear, Mlp, Norm, Projections, Residual, UpProjection};
use crate::scope::Scope;

pub const NOMIC_BERT: Family = Family {
    name: "NomicBERT",
    model_type: "nomic_bert",
    tokenizer: FamilyTokenizer::of_class("BertTokenizer"),
    keys: &[rope::KEYS, rope::DECODER_KEYS, SHARED_KEYS, KEYS, ORIGINAL_KEYS],
    remote_code: Some(RemoteCode { classes: &["NomicBert"], other_name: None }),
    layout: TensorLayout {
        base_model_prefix: "nomic_bert",
        anchor: "embeddings.word_embeddings.weight",
        input_embeddings: "embeddings.word_embeddings",
        tied_embeddings: &[],
        output_embeddings: "cls.predictions.decoder",
        pooler: Some("pooler.dense"),
        optional: &[],
        pretraining: &["cls.predictions.decoder", "cls.predictions.bias"],
        heads: &[
            task_head(FillMask, &["cls.predictions.transform.dense", "cls.predictions.transform.layer_norm"]),
            task_head(TextClassification, &["classifier"]),
            task_head(TokenClassification, &["classifier"]),
        ],
        other_heads: &[],
    },
    kind: Kind::Encoder,
    facts,
    trunk,
    head,
};

/// What GTE reads too.
pub const SHARED_KEYS: Keys = Keys {
    implemented: r#"{"hidden_size": 768, "num_hidden_layers": 12, "num_attention_heads": 12, "head_dim": null,
        "intermediate_size": 3072, "layer_norm_eps": 1e-12}"#,
    refused: &[NOT_CAUSAL],
    harmless: &["attention_probs_dropout_prob", "hidden_dropout_prob", "classifier_dropout"],
    ..Keys::NONE
};

const KEYS: Keys = Keys {
    implemented: r#"{"hidden_act": "silu", "max_position_embeddings": 2048, "type_vocab_size": 2, "rope_theta": 1000,
        "pad_token_id": 0}"#,
    ..Keys::NONE
};

/// transformers reads none of these, and so would run a model with other values wrongly.
const ORIGINAL_KEYS: Keys = Keys {
    implemented: r#"{"n_embd": null, "n_layer": null, "n_head": null, "n_inner": null, "layer_norm_epsilon": null,
        "rotary_emb_base": null}"#,
    refused: &[
        refuse("activation_function", r#"["swiglu"]"#),
        refuse("causal", OFF),
        refuse("mlp_fc1_bias", OFF),
        refuse("mlp_fc2_bias", OFF),
        refuse("moe_every_n_layers", "[0, null]"),
        refuse("norm_mlp", OFF),
        refuse("parallel_block", OFF),
        refuse("prenorm", OFF),
        refuse("qkv_proj_bias", OFF),
        refuse("rotary_emb_fraction", "[1, 1.0]"),
        refuse("rotary_emb_interleaved", OFF),
        refuse("rotary_emb_scale_base", "[null]"),
        refuse("rotary_scaling_factor", "[null, 1, 1.0]"),
        refuse("use_rms_norm", OFF),
    ],
    ..Keys::NONE
};

fn facts(context: &Context<'_>, task: Task) -> FamilyFacts {
    // Its consumers feed segments even to an embedder.
    FamilyFacts { takes_segments: true, ..bert::facts(context, task) }
}

/// Which of the two keys to read: the original one, where transformers' own is absent.
fn spelling<'k>(config: &Config<'_>, own: &'k str, original: &'k str) -> &'k str {
    if !config.has(original) {
        return own;
    }
    if config.states(own) && config.get(own).as_f64() != config.get(original).as_f64() {
        config.refuse(original, format!("contradicts {}", config.quote(&[own])));
    }
    original
}

/// `NomicBertModel`
fn trunk<'g>(scope: &Scope<'g>, forward: &Forward<'g>) -> Tensor<'g> {
    let config = scope.config();
    let has_original_names = !scope.has("layers.0.self_attn.q_proj.weight");
    let hidden_size = config.table_size(spelling(config, "hidden_size", "n_embd"));
    let epsilon = config.number(spelling(config, "layer_norm_eps", "layer_norm_epsilon"));
    let num_heads = config.size(spelling(config, "num_attention_heads", "n_head"));
    let intermediate_size = config.size(spelling(config, "intermediate_size", "n_inner"));
    let mut layer = layer(config, &Sizes { hidden_size, num_heads, intermediate_size, epsilon }, false);
    if has_original_names {
        let linear = |name| Linear::with_bias(name, false);
        layer.attention.module = "attn";
        layer.attention.projections = Projections::Fused(linear("Wqkv"));
        layer.attention.output_projection = linear("out_proj");
        layer.attention_residual = Residual::PostNorm(Norm::layer("norm1", epsilon));
        layer.mlp.up_projection = UpProjection::Gated { gate: linear("fc12"), up: linear("fc11") };
        layer.mlp.down_projection = linear("fc2");
        layer.mlp_residual = Residual::PostNorm(Norm::layer("norm2", epsilon));
    }
    let (norm, layers) =
        if has_original_names { ("emb_ln", "encoder.layers") } else { ("embeddings.LayerNorm", "layers") };

    let embeddings = scope.at("embeddings");
    let x = embeddings.embed_tokens("word_embeddings", forward.input_ids, hidden_size);
    let mut x = scope.layer_norm(norm, bert::add_segments(&embeddings, forward, x), epsilon);
    let rope = Rope::new(&rope_parameters(config), forward, layer.attention.head_dim);
    for index in 0..config.layers(spelling(config, "num_hidden_layers", "n_layer")) {
        x = layer.forward(&scope.at(layers).at(index), forward, x, forward.bidirectional_mask(), Some(rope));
    }
    x
}

fn rope_parameters(config: &Config<'_>) -> RopeParameters {
    let parameters = rope::of_encoder(config, spelling(config, "rope_theta", "rotary_emb_base"));
    if config.has("rotary_emb_base") && config.number("rotary_emb_base") != parameters.theta() {
        config.refuse("rotary_emb_base", format!("contradicts {}", config.quote(&["rope_parameters", "rope_scaling"])));
    }
    parameters
}

pub struct Sizes {
    pub hidden_size: usize,
    pub num_heads: usize,
    pub intermediate_size: usize,
    pub epsilon: f64,
}

/// `NomicBertLayer`, and with `bias` `GteLayer`.
pub fn layer(config: &Config<'_>, sizes: &Sizes, bias: bool) -> Layer {
    let Sizes { hidden_size, num_heads, intermediate_size, epsilon } = *sizes;
    let head_dim = if config.has("head_dim") { config.table_size("head_dim") } else { hidden_size / num_heads };
    let projections = Projections::separate(["q_proj", "k_proj", "v_proj"], bias);
    let [gate, up] = ["gate_proj", "up_proj"].map(|name| Linear::with_bias(name, false));
    Layer {
        attention: Attention::new("self_attn", projections, Linear::with_bias("o_proj", bias), num_heads, head_dim),
        attention_residual: Residual::PostNorm(Norm::layer("post_attention_layernorm", epsilon)),
        mlp: Mlp {
            module: "mlp",
            up_projection: UpProjection::Gated { gate, up },
            activation: config.activation("hidden_act"),
            activation_module: Some("act_fn"),
            down_projection: Linear::with_bias("down_proj", bias),
            intermediate_size,
        },
        mlp_residual: Residual::PostNorm(Norm::layer("post_mlp_layernorm", epsilon)),
    }
}

fn head<'g>(scope: &Scope<'g>, forward: &Forward<'g>, x: Tensor<'g>, task: Task) -> Tensor<'g> {
    if task != FillMask {
        return bert::head(scope, forward, x, task);
    }
    let (scope, config) = (scope.at("cls.predictions"), scope.config());
    let x = config.activation("hidden_act").of(scope.linear("transform.dense", x, x.width()));
    let epsilon = config.number(spelling(config, "layer_norm_eps", "layer_norm_epsilon"));
    heads::decoder_with_bias(&scope, scope.layer_norm("transform.layer_norm", x, epsilon))
}
