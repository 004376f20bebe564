//! DistilBERT: BERT under other names, without segments or a pooler.

use lockstep_graph::Tensor;
use lockstep_interface::Task::{self, *};

use super::bert::{self, BERT, LayerNames, LayerSizes};
use crate::activation::Activation;
use crate::config::keys::{Keys, NOT_CAUSAL, alias};
use crate::context::Context;
use crate::family::{Family, FamilyFacts, FamilyTokenizer, Kind, TensorLayout, task_head};
use crate::forward::Forward;
use crate::heads;
use crate::scope::Scope;

pub const DISTILBERT: Family = Family {
    name: "DistilBERT",
    model_type: "distilbert",
    tokenizer: FamilyTokenizer::of_class("BertTokenizer"),
    keys: &[KEYS],
    remote_code: None,
    layout: TensorLayout {
        base_model_prefix: "distilbert",
        anchor: "transformer.layer.0.attention.q_lin.weight",
        output_embeddings: "vocab_projector",
        pooler: None,
        pretraining: &[],
        heads: &[
            task_head(FillMask, &["vocab_transform", "vocab_layer_norm", "vocab_projector"]),
            task_head(TextClassification, &["pre_classifier", "classifier"]),
            task_head(TokenClassification, &["classifier"]),
            task_head(QuestionAnswering, &["qa_outputs"]),
            task_head(MultipleChoice, &["pre_classifier", "classifier"]),
        ],
        ..BERT.layout
    },
    kind: Kind::Encoder,
    facts,
    trunk,
    head,
};

const KEYS: Keys = Keys {
    implemented: r#"{"dim": 768, "n_layers": 6, "n_heads": 12, "hidden_dim": 3072, "activation": "gelu",
        "max_position_embeddings": 512, "pad_token_id": 0}"#,
    aliases: &[
        alias("hidden_size", "dim"),
        alias("num_attention_heads", "n_heads"),
        alias("num_hidden_layers", "n_layers"),
    ],
    refused: &[NOT_CAUSAL],
    // Sinusoidal positions are stored like learned ones.
    harmless: &["sinusoidal_pos_embds", "attention_dropout", "dropout", "qa_dropout", "seq_classif_dropout"],
    ..Keys::NONE
};

const NAMES: LayerNames = LayerNames {
    query_key_value: ["attention.q_lin", "attention.k_lin", "attention.v_lin"],
    attention_output: "attention.out_lin",
    attention_norm: "sa_layer_norm",
    intermediate: "ffn.lin1",
    activation: "ffn.activation",
    output: "ffn.lin2",
    output_norm: "output_layer_norm",
};
/// Not in the config.
const EPSILON: f64 = 1e-12;

fn facts(context: &Context<'_>, _: Task) -> FamilyFacts {
    FamilyFacts { positions: Some(context.config.size("max_position_embeddings")), ..FamilyFacts::default() }
}

/// `DistilBertModel`
fn trunk<'g>(scope: &Scope<'g>, forward: &Forward<'g>) -> Tensor<'g> {
    let (config, embeddings) = (scope.config(), scope.at("embeddings"));
    let hidden_size = config.size("dim");
    let x = embeddings.embed_tokens("word_embeddings", forward.input_ids, hidden_size);
    let x = embeddings.layer_norm("LayerNorm", bert::add_positions(&embeddings, x, forward.positions()), EPSILON);

    let sizes = LayerSizes {
        hidden_size,
        num_heads: config.heads("n_heads", hidden_size),
        intermediate_size: config.size("hidden_dim"),
        activation: config.activation("activation"),
        epsilon: EPSILON,
    };
    let layer = bert::layer(&NAMES, &sizes);
    layer.stack(&scope.at("transformer.layer"), forward, x, forward.bidirectional_mask(), config.layers("n_layers"))
}

fn head<'g>(scope: &Scope<'g>, _: &Forward<'g>, x: Tensor<'g>, task: Task) -> Tensor<'g> {
    match task {
        FillMask => {
            let x = scope.config().activation("activation").of(scope.linear("vocab_transform", x, x.width()));
            heads::lm_head_with_bias(scope, "vocab_projector", scope.layer_norm("vocab_layer_norm", x, EPSILON))
        }
        TextClassification | MultipleChoice => {
            let x = Activation::Relu.of(scope.linear("pre_classifier", x.pick(0), x.width()));
            scope.project("classifier", x, true)
        }
        _ => heads::per_token(scope, x, task),
    }
}
