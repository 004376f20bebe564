//! DistilBERT: BERT under other names, without segments or a pooler.

use lockstep_graph::Tensor;
use lockstep_interface::Task::{self, *};

use super::Family;
use super::bert::{self, BERT, Layer, Names};
use crate::activation::Activation;
use crate::heads;
use crate::pass::Pass;
use crate::scope::Scope;

pub const DISTILBERT: Family = Family {
    name: "DistilBERT",
    model_type: "distilbert",
    tokenizer_class: "BertTokenizer",
    defaults: r#"{"dim": 768, "n_layers": 6, "n_heads": 12, "hidden_dim": 3072, "activation": "gelu",
        "max_position_embeddings": 512, "pad_token_id": 0, "tie_word_embeddings": true}"#,
    aliases: &[("hidden_size", "dim"), ("num_attention_heads", "n_heads"), ("num_hidden_layers", "n_layers")],
    base: "distilbert",
    anchor: "transformer.layer.0.attention.q_lin.weight",
    pooler: None,
    pretraining_heads: &["vocab_transform", "vocab_layer_norm", "vocab_projector"],
    heads: &[
        (FillMask, "vocab_transform."),
        (TextClassification, "pre_classifier."),
        (TokenClassification, "classifier."),
        (QuestionAnswering, "qa_outputs."),
        (MultipleChoice, "pre_classifier."),
    ],
    takes_segments: |_| false,
    trunk,
    head,
    ..BERT
};

const NAMES: Names = Names {
    query_key_value: ["attention.q_lin", "attention.k_lin", "attention.v_lin"],
    mix: "attention.out_lin",
    mix_norm: "sa_layer_norm",
    up: "ffn.lin1",
    activated: "ffn.activation",
    down: "ffn.lin2",
    norm: "output_layer_norm",
};
/// Not in the config.
const EPSILON: f64 = 1e-12;

fn trunk<'g>(w: &Scope<'g>, pass: &Pass<'g>) -> Tensor<'g> {
    let (config, embeddings) = (w.config(), w.at("embeddings"));
    let width = config.size("dim");
    // Sinusoidal positions are stored like learned ones.
    let x =
        bert::add_positions(&embeddings, embeddings.embed_tokens("word_embeddings", pass.ids, width), pass.positions());
    let x = pass.hidden(embeddings.layer_norm("LayerNorm", x, EPSILON));
    let layer = Layer {
        names: NAMES,
        heads: config.heads("n_heads", width),
        inner: config.size("hidden_dim"),
        activation: config.activation("activation"),
        epsilon: EPSILON,
    };
    (0..config.layers("n_layers"))
        .fold(x, |x, index| pass.hidden(layer.run(&w.at("transformer.layer").at(index), pass, x, pass.sight())))
}

fn head<'g>(w: &Scope<'g>, _: &Pass<'g>, x: Tensor<'g>, task: Task) -> Tensor<'g> {
    match task {
        FillMask => {
            let x = w.config().activation("activation").of(w.linear("vocab_transform", x, x.width()));
            w.unembed("vocab_projector", w.layer_norm("vocab_layer_norm", x, EPSILON), &["vocab_projector.bias"])
        }
        TextClassification | MultipleChoice => {
            heads::two_layers(w, ["pre_classifier", "classifier"], x.pick(0), Activation::Relu)
        }
        _ => heads::per_token(w, x, task),
    }
}
