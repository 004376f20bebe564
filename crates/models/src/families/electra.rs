//! ELECTRA: BERT with embeddings that may be narrower than its layers, and no pooler.

use lockstep_graph::Tensor;
use lockstep_interface::Task::{self, *};

use super::bert::{self, BERT};
use crate::activation::Activation;
use crate::config::keys::Keys;
use crate::family::{Family, TensorLayout, task_head};
use crate::forward::Forward;
use crate::heads;
use crate::scope::Scope;

pub const ELECTRA: Family = Family {
    name: "ELECTRA",
    model_type: "electra",
    keys: &[bert::LAYER_KEYS, bert::MODEL_KEYS, heads::SUMMARY_KEYS, KEYS],
    layout: TensorLayout {
        base_model_prefix: "electra",
        output_embeddings: "generator_lm_head",
        pooler: None,
        // Checkpoints converted from TensorFlow hold it even where the widths are equal.
        optional: &["embeddings_project"],
        pretraining: &["discriminator_predictions.dense", "discriminator_predictions.dense_prediction"],
        heads: &[
            task_head(
                FillMask,
                &["generator_predictions.dense", "generator_predictions.LayerNorm", "generator_lm_head"],
            ),
            task_head(TextClassification, &["classifier.dense", "classifier.out_proj"]),
            task_head(TokenClassification, &["classifier"]),
            task_head(QuestionAnswering, &["qa_outputs"]),
            task_head(MultipleChoice, &["sequence_summary.summary", "classifier"]),
        ],
        ..BERT.layout
    },
    trunk,
    head,
    ..BERT
};

const KEYS: Keys = Keys {
    implemented: r#"{"embedding_size": 128, "hidden_size": 256, "num_attention_heads": 4, "intermediate_size": 1024,
        "summary_type": "first", "summary_activation": "gelu"}"#,
    ..Keys::NONE
};

/// `ElectraModel`
fn trunk<'g>(scope: &Scope<'g>, forward: &Forward<'g>) -> Tensor<'g> {
    let config = scope.config();
    let (embedding_size, hidden_size) = (config.size("embedding_size"), config.size("hidden_size"));
    let mut x = bert::embeddings(scope, forward, forward.positions(), embedding_size);
    if embedding_size != hidden_size {
        x = scope.linear("embeddings_project", x, hidden_size);
    }
    bert::encoder(scope, forward, x)
}

fn head<'g>(scope: &Scope<'g>, _: &Forward<'g>, x: Tensor<'g>, task: Task) -> Tensor<'g> {
    match task {
        FillMask => {
            let embedding_size = scope.config().size("embedding_size");
            let predictions = scope.at("generator_predictions");
            let x = heads::transform(&predictions, "LayerNorm", x, embedding_size, Activation::Gelu);
            heads::lm_head_with_bias(scope, "generator_lm_head", x)
        }
        TextClassification => heads::classification_head(&scope.at("classifier"), x.pick(0), Activation::Gelu),
        MultipleChoice => scope.project("classifier", heads::sequence_summary(scope, x), true),
        _ => heads::per_token(scope, x, task),
    }
}
