//! ALBERT: BERT with narrow embeddings, and layers that share their weights.

use lockstep_graph::Tensor;
use lockstep_interface::Task::{self, *};

use super::Family;
use super::bert::{self, BERT, Layer, Names};
use crate::heads;
use crate::pass::Pass;
use crate::scope::Scope;

pub const ALBERT: Family = Family {
    name: "ALBERT",
    model_type: "albert",
    tokenizer_class: "AlbertTokenizer",
    defaults: r#"{"embedding_size": 128, "hidden_size": 4096, "num_hidden_layers": 12, "num_hidden_groups": 1,
        "inner_group_num": 1, "num_attention_heads": 64, "intermediate_size": 16384, "hidden_act": "gelu_new",
        "max_position_embeddings": 512, "type_vocab_size": 2, "layer_norm_eps": 1e-12, "pad_token_id": 0,
        "tie_word_embeddings": true}"#,
    base: "albert",
    anchor: "encoder.embedding_hidden_mapping_in.weight",
    pooler: Some("pooler"),
    pretraining_heads: &["predictions", "sop_classifier"],
    heads: &[
        (FillMask, "predictions."),
        (TextClassification, "classifier."),
        (TokenClassification, "classifier."),
        (QuestionAnswering, "qa_outputs."),
        (MultipleChoice, "classifier."),
    ],
    trunk,
    head,
    ..BERT
};

const NAMES: Names = Names {
    query_key_value: ["attention.query", "attention.key", "attention.value"],
    mix: "attention.dense",
    mix_norm: "attention.LayerNorm",
    up: "ffn",
    activated: "activation",
    down: "ffn_output",
    norm: "full_layer_layer_norm",
};
/// No tensors bound the depth of shared layers.
const MOST_INNER_LAYERS: usize = 8;

fn trunk<'g>(w: &Scope<'g>, pass: &Pass<'g>) -> Tensor<'g> {
    let (config, layer) = (w.config(), Layer::new(w.config(), NAMES));
    let x = bert::embeddings(w, pass, pass.positions(), config.size("embedding_size"));
    let mut x = pass.hidden(w.linear("encoder.embedding_hidden_mapping_in", x, config.size("hidden_size")));
    let [steps, groups, mut inner] =
        ["num_hidden_layers", "num_hidden_groups", "inner_group_num"].map(|key| config.layers(key));
    if inner > MOST_INNER_LAYERS {
        inner = config.refuse("inner_group_num", format!("is over the limit of {MOST_INNER_LAYERS}"), 1);
    }
    for step in 0..steps {
        let group = w.at("encoder.albert_layer_groups").at(step * groups / steps).at("albert_layers");
        x = (0..inner).fold(x, |x, index| pass.hidden(layer.run(&group.at(index), pass, x, pass.sight())));
    }
    x
}

fn head<'g>(w: &Scope<'g>, pass: &Pass<'g>, x: Tensor<'g>, task: Task) -> Tensor<'g> {
    if task != FillMask {
        return bert::head(w, pass, x, task);
    }
    let w = w.at("predictions");
    let x = heads::transform(&w, ["dense", "LayerNorm"], x, w.config().activation("hidden_act"));
    w.unembed("decoder", x, &["decoder.bias", "bias"])
}
