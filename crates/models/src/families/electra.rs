//! ELECTRA: BERT with embeddings that may be narrower than its layers, and no pooler.

use lockstep_graph::Tensor;
use lockstep_interface::Task::{self, *};

use super::Family;
use super::bert::{self, BERT};
use crate::activation::Activation;
use crate::heads;
use crate::pass::Pass;
use crate::scope::Scope;

pub const ELECTRA: Family = Family {
    name: "ELECTRA",
    model_type: "electra",
    tokenizer_class: "BertTokenizer",
    defaults: r#"{"embedding_size": 128, "hidden_size": 256, "num_hidden_layers": 12, "num_attention_heads": 4,
        "intermediate_size": 1024, "hidden_act": "gelu", "max_position_embeddings": 512, "type_vocab_size": 2,
        "layer_norm_eps": 1e-12, "summary_type": "first", "summary_use_proj": true, "summary_activation": "gelu",
        "pad_token_id": 0, "tie_word_embeddings": true}"#,
    base: "electra",
    pooler: None,
    // Checkpoints converted from TensorFlow hold it even where the widths are equal.
    unused: &[".embeddings_project."],
    pretraining_heads: &["generator_predictions", "generator_lm_head", "discriminator_predictions"],
    heads: &[
        (FillMask, "generator_predictions."),
        (TextClassification, "classifier.out_proj."),
        (TokenClassification, "classifier.weight"),
        (QuestionAnswering, "qa_outputs."),
        (MultipleChoice, "sequence_summary."),
    ],
    trunk,
    head,
    ..BERT
};

fn trunk<'g>(w: &Scope<'g>, pass: &Pass<'g>) -> Tensor<'g> {
    let x = bert::embeddings(w, pass, pass.positions(), w.config().size("embedding_size"));
    let width = w.config().size("hidden_size");
    bert::encoder(w, pass, if x.width() == width { x } else { w.linear("embeddings_project", x, width) })
}

fn head<'g>(w: &Scope<'g>, _: &Pass<'g>, x: Tensor<'g>, task: Task) -> Tensor<'g> {
    match task {
        FillMask => {
            let x = heads::transform(&w.at("generator_predictions"), ["dense", "LayerNorm"], x, Activation::Gelu);
            w.unembed("generator_lm_head", x, &["generator_lm_head.bias"])
        }
        TextClassification => {
            heads::two_layers(&w.at("classifier"), ["dense", "out_proj"], x.pick(0), Activation::Gelu)
        }
        MultipleChoice => w.project("classifier", heads::summary(w, x), true),
        _ => heads::per_token(w, x, task),
    }
}
