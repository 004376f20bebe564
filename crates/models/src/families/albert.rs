//! ALBERT: BERT with narrow embeddings, and layers that share their weights.

use lockstep_graph::Tensor;
use lockstep_interface::Task::{self, *};

use super::bert::{self, BERT, LayerNames, LayerSizes};
use crate::config::keys::{Keys, NOT_CAUSAL};
use crate::family::{Family, FamilyTokenizer, TensorLayout, task_head};
use crate::forward::Forward;
use crate::heads;
use crate::scope::Scope;

pub const ALBERT: Family = Family {
    name: "ALBERT",
    model_type: "albert",
    tokenizer: FamilyTokenizer::of_class("AlbertTokenizer"),
    keys: &[bert::LAYER_KEYS, KEYS],
    layout: TensorLayout {
        base_model_prefix: "albert",
        anchor: "encoder.embedding_hidden_mapping_in.weight",
        output_embeddings: "predictions.decoder",
        pooler: Some("pooler"),
        pretraining: &["predictions.bias", "sop_classifier.classifier"],
        heads: &[
            task_head(FillMask, &["predictions.dense", "predictions.LayerNorm", "predictions.decoder"]),
            task_head(TextClassification, &["classifier"]),
            task_head(TokenClassification, &["classifier"]),
            task_head(QuestionAnswering, &["qa_outputs"]),
            task_head(MultipleChoice, &["classifier"]),
        ],
        ..BERT.layout
    },
    trunk,
    head,
    ..BERT
};

const KEYS: Keys = Keys {
    implemented: r#"{"embedding_size": 128, "hidden_size": 4096, "num_hidden_groups": 1, "inner_group_num": 1,
        "num_attention_heads": 64, "intermediate_size": 16384, "hidden_act": "gelu_new", "type_vocab_size": 2,
        "pad_token_id": 0}"#,
    refused: &[NOT_CAUSAL, bert::ABSOLUTE_POSITIONS],
    harmless: &["classifier_dropout_prob"],
    ..Keys::NONE
};

const NAMES: LayerNames = LayerNames {
    query_key_value: ["attention.query", "attention.key", "attention.value"],
    attention_output: "attention.dense",
    attention_norm: "attention.LayerNorm",
    intermediate: "ffn",
    activation: "activation",
    output: "ffn_output",
    output_norm: "full_layer_layer_norm",
};
/// Each is run `num_hidden_layers` times, so a small checkpoint could otherwise make a huge graph.
const MAX_INNER_LAYERS: usize = 8;

/// `AlbertModel`
fn trunk<'g>(scope: &Scope<'g>, forward: &Forward<'g>) -> Tensor<'g> {
    let config = scope.config();
    let layer = bert::layer(&NAMES, &LayerSizes::of(config));
    let x = bert::embeddings(scope, forward, forward.positions(), config.size("embedding_size"));
    let mut x = scope.linear("encoder.embedding_hidden_mapping_in", x, config.size("hidden_size"));

    let (num_layers, num_groups) = (config.layers("num_hidden_layers"), config.layers("num_hidden_groups"));
    let inner_layers = config.layers("inner_group_num");
    if inner_layers > MAX_INNER_LAYERS {
        config.refuse("inner_group_num", format!("is over the limit of {MAX_INNER_LAYERS}"));
        return x;
    }
    for index in 0..num_layers {
        let group = scope.at("encoder.albert_layer_groups").at(index * num_groups / num_layers);
        x = layer.stack(&group.at("albert_layers"), forward, x, forward.bidirectional_mask(), inner_layers);
    }
    x
}

fn head<'g>(scope: &Scope<'g>, forward: &Forward<'g>, x: Tensor<'g>, task: Task) -> Tensor<'g> {
    if task != FillMask {
        return bert::head(scope, forward, x, task);
    }
    let (scope, config) = (scope.at("predictions"), scope.config());
    let x = heads::transform(&scope, "LayerNorm", x, config.size("embedding_size"), config.activation("hidden_act"));
    heads::decoder_with_bias(&scope, x)
}
