//! BERT, and the embeddings and post-norm layer that its descendants share.

use lockstep_graph::Tensor;
use lockstep_interface::Task::{self, *};

use crate::activation::Activation;
use crate::config::Config;
use crate::config::keys::{Keys, NOT_CAUSAL, OFF, Refused, refuse};
use crate::context::Context;
use crate::family::{Family, FamilyFacts, FamilyTokenizer, Kind, TensorLayout, task_head};
use crate::forward::Forward;
use crate::heads;
use crate::layers::{Attention, Layer, Linear, Mlp, Norm, Projections, Residual, UpProjection};
use crate::scope::Scope;

pub const BERT: Family = Family {
    name: "BERT",
    model_type: "bert",
    tokenizer: FamilyTokenizer::of_class("BertTokenizer"),
    keys: &[LAYER_KEYS, MODEL_KEYS],
    remote_code: None,
    layout: TensorLayout {
        base_model_prefix: "bert",
        anchor: "encoder.layer.0.attention.self.query.weight",
        input_embeddings: "embeddings.word_embeddings",
        tied_embeddings: &[],
        output_embeddings: "cls.predictions.decoder",
        pooler: Some("pooler.dense"),
        optional: &[],
        pretraining: &["cls.predictions.bias"],
        heads: &[
            task_head(FillMask, MLM_MODULES),
            task_head(TextClassification, &["classifier"]),
            task_head(TokenClassification, &["classifier"]),
            task_head(QuestionAnswering, &["qa_outputs"]),
            task_head(MultipleChoice, &["classifier"]),
            task_head(NextSentencePrediction, &["cls.seq_relationship"]),
        ],
        other_heads: &[],
    },
    kind: Kind::Encoder,
    facts,
    trunk,
    head,
};

pub const MLM_MODULES: &[&str] =
    &["cls.predictions.transform.dense", "cls.predictions.transform.LayerNorm", "cls.predictions.decoder"];

/// What every family reads whose layers are BERT's.
pub const LAYER_KEYS: Keys = Keys {
    implemented: r#"{"hidden_size": 768, "num_hidden_layers": 12, "num_attention_heads": 12, "intermediate_size": 3072,
        "hidden_act": "gelu", "layer_norm_eps": 1e-12, "max_position_embeddings": 512}"#,
    // Having an `embedding_size` only skips a check that the heads divide the width.
    harmless: &["attention_probs_dropout_prob", "hidden_dropout_prob", "embedding_size"],
    ..Keys::NONE
};

/// What `BertModel` and its copies add to that.
pub const MODEL_KEYS: Keys = Keys {
    implemented: r#"{"type_vocab_size": 2, "pad_token_id": 0}"#,
    refused: &[refuse("is_decoder", OFF), refuse("add_cross_attention", OFF), NOT_CAUSAL, ABSOLUTE_POSITIONS],
    harmless: &["classifier_dropout"],
    ..Keys::NONE
};

/// transformers 5 ignores the key, and so runs such a model wrongly even after saving it again.
pub const ABSOLUTE_POSITIONS: Refused = refuse("position_embedding_type", r#"["absolute"]"#);

/// What a family calls the modules of a post-norm layer.
pub struct LayerNames {
    pub query_key_value: [&'static str; 3],
    pub attention_output: &'static str,
    pub attention_norm: &'static str,
    pub intermediate: &'static str,
    pub activation: &'static str,
    pub output: &'static str,
    pub output_norm: &'static str,
}

pub struct LayerSizes {
    pub hidden_size: usize,
    pub num_heads: usize,
    pub intermediate_size: usize,
    pub activation: Activation,
    pub epsilon: f64,
}

pub const NAMES: LayerNames = LayerNames {
    query_key_value: ["attention.self.query", "attention.self.key", "attention.self.value"],
    attention_output: "attention.output.dense",
    attention_norm: "attention.output.LayerNorm",
    intermediate: "intermediate.dense",
    activation: "intermediate",
    output: "output.dense",
    output_norm: "output.LayerNorm",
};

impl LayerSizes {
    /// From [`LAYER_KEYS`].
    pub fn of(config: &Config<'_>) -> Self {
        let hidden_size = config.size("hidden_size");
        Self {
            hidden_size,
            num_heads: config.heads("num_attention_heads", hidden_size),
            intermediate_size: config.size("intermediate_size"),
            activation: config.activation("hidden_act"),
            epsilon: config.number("layer_norm_eps"),
        }
    }
}

/// `BertLayer`
pub fn layer(names: &LayerNames, sizes: &LayerSizes) -> Layer {
    let projections = Projections::separate(names.query_key_value, true);
    let head_dim = sizes.hidden_size / sizes.num_heads;
    Layer {
        attention: Attention::new("", projections, Linear::new(names.attention_output), sizes.num_heads, head_dim),
        attention_residual: Residual::PostNorm(Norm::layer(names.attention_norm, sizes.epsilon)),
        mlp: Mlp {
            module: "",
            up_projection: UpProjection::Plain(Linear::new(names.intermediate)),
            activation: sizes.activation,
            activation_module: Some(names.activation),
            down_projection: Linear::new(names.output),
            intermediate_size: sizes.intermediate_size,
        },
        mlp_residual: Residual::PostNorm(Norm::layer(names.output_norm, sizes.epsilon)),
    }
}

pub fn facts(context: &Context<'_>, task: Task) -> FamilyFacts {
    FamilyFacts {
        positions: Some(context.config.size("max_position_embeddings")),
        segments: context.config.size("type_vocab_size"),
        // A sentence is one text, so all of it is in the first segment.
        takes_segments: task != SentenceEmbedding,
        ..FamilyFacts::default()
    }
}

/// `BertModel`
fn trunk<'g>(scope: &Scope<'g>, forward: &Forward<'g>) -> Tensor<'g> {
    let x = embeddings(scope, forward, forward.positions(), scope.config().size("hidden_size"));
    encoder(scope, forward, x)
}

/// `BertEmbeddings`: the sum of the token, segment and position embeddings, normalised.
pub fn embeddings<'g>(scope: &Scope<'g>, forward: &Forward<'g>, positions: Tensor<'g>, width: usize) -> Tensor<'g> {
    let (scope, config) = (scope.at("embeddings"), scope.config());
    let x = scope.embed_tokens("word_embeddings", forward.input_ids, width);
    let x = add_positions(&scope, add_segments(&scope, forward, x), positions);
    scope.layer_norm("LayerNorm", x, config.number("layer_norm_eps"))
}

pub fn add_segments<'g>(scope: &Scope<'g>, forward: &Forward<'g>, x: Tensor<'g>) -> Tensor<'g> {
    let segments = forward.token_type_ids.unwrap_or(scope.graph.int(0));
    x + scope.embedding("token_type_embeddings", segments, scope.config().size("type_vocab_size"), x.width())
}

pub fn add_positions<'g>(scope: &Scope<'g>, x: Tensor<'g>, positions: Tensor<'g>) -> Tensor<'g> {
    x + scope.embedding("position_embeddings", positions, scope.config().size("max_position_embeddings"), x.width())
}

/// `BertEncoder`
pub fn encoder<'g>(scope: &Scope<'g>, forward: &Forward<'g>, x: Tensor<'g>) -> Tensor<'g> {
    let config = scope.config();
    let (layer, num_layers) = (layer(&NAMES, &LayerSizes::of(config)), config.layers("num_hidden_layers"));
    layer.stack(&scope.at("encoder.layer"), forward, x, forward.bidirectional_mask(), num_layers)
}

pub fn head<'g>(scope: &Scope<'g>, _: &Forward<'g>, x: Tensor<'g>, task: Task) -> Tensor<'g> {
    match task {
        FillMask => lm_prediction_head(scope, x, x.width()),
        TextClassification | MultipleChoice => scope.project("classifier", heads::pooled(scope, x), true),
        NextSentencePrediction => scope.linear("cls.seq_relationship", heads::pooled(scope, x), 2),
        _ => heads::per_token(scope, x, task),
    }
}

/// `BertLMPredictionHead`
pub fn lm_prediction_head<'g>(scope: &Scope<'g>, x: Tensor<'g>, embedding_size: usize) -> Tensor<'g> {
    let (scope, activation) = (scope.at("cls.predictions"), scope.config().activation("hidden_act"));
    let x = heads::transform(&scope.at("transform"), "LayerNorm", x, embedding_size, activation);
    heads::decoder_with_bias(&scope, x)
}
