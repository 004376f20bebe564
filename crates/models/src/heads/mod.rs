//! The pieces that transformers' heads are made of.

pub mod beam_answer;
pub mod home_made;
mod pooling;

use lockstep_error::Error;
use lockstep_graph::{Reduce, Tensor};
use lockstep_interface::Task;

pub use pooling::{first, last, mean, weighted_sum};

use crate::activation::Activation;
use crate::config::keys::Keys;
use crate::forward::Forward;
use crate::scope::Scope;

/// What [`sequence_summary`] reads.
pub const SUMMARY_KEYS: Keys = Keys {
    implemented: r#"{"summary_type": "last", "summary_use_proj": true, "summary_activation": null}"#,
    // The projection's tensor decides its width.
    harmless: &["summary_proj_to_labels", "summary_first_dropout", "summary_last_dropout"],
    ..Keys::NONE
};

/// The heads that nearly every family shares: one linear layer over each token.
pub fn per_token<'g>(scope: &Scope<'g>, x: Tensor<'g>, task: Task) -> Tensor<'g> {
    scope.project(if task == Task::QuestionAnswering { "qa_outputs" } else { "classifier" }, x, true)
}

/// The family's pooler.
pub fn pooled<'g>(scope: &Scope<'g>, x: Tensor<'g>) -> Tensor<'g> {
    let family = scope.context.family;
    let Some(pooler) = family.layout.pooler else {
        scope.config().fail(Error::input(format!("{} has no pooler", family.name)));
        return x.pick(0);
    };
    scope.trunk().linear(pooler, x.pick(0), x.width()).tanh()
}

/// `RobertaClassificationHead` and its like: a hidden layer, then one that scores the labels.
pub fn classification_head<'g>(scope: &Scope<'g>, x: Tensor<'g>, activation: Activation) -> Tensor<'g> {
    scope.project("out_proj", activation.of(scope.linear("dense", x, x.width())), true)
}

/// `BertPredictionHeadTransform`: what a masked language model does to each token before it scores the vocabulary.
pub fn transform<'g>(scope: &Scope<'g>, norm: &str, x: Tensor<'g>, width: usize, activation: Activation) -> Tensor<'g> {
    scope.layer_norm(norm, activation.of(scope.linear("dense", x, width)), scope.config().number("layer_norm_eps"))
}

/// A masked language model's `decoder`, whose bias is tied to the head's own and may be stored as either.
pub fn decoder_with_bias<'g>(scope: &Scope<'g>, x: Tensor<'g>) -> Tensor<'g> {
    scope.lm_head("decoder", x, Some(scope.weight_or("decoder.bias", "bias", &[scope.context.vocabulary()])))
}

pub fn lm_head_with_bias<'g>(scope: &Scope<'g>, name: &str, x: Tensor<'g>) -> Tensor<'g> {
    scope.lm_head(name, x, Some(scope.at(name).weight("bias", &[scope.context.vocabulary()])))
}

/// The `sequence_summary` of XLNet and ELECTRA. As in transformers, it does not look at the mask.
pub fn sequence_summary<'g>(scope: &Scope<'g>, x: Tensor<'g>) -> Tensor<'g> {
    let config = scope.config();
    let mut x = match config.choice("summary_type", &["last", "cls_index", "first", "mean"]) {
        "first" => x.pick(0),
        "mean" => x.reduce(Reduce::Mean, 1).squeeze(1),
        _ => x.pick(x.dim(1) - 1),
    };
    if config.flag("summary_use_proj") {
        x = scope.project("sequence_summary.summary", x, true);
    }
    if config.has("summary_activation") && config.get("summary_activation") != "" {
        x = config.activation("summary_activation").of(x);
    }
    x
}

/// The heads of a decoder alone. Its classifier reads the last token that is not the padding token.
pub fn of_decoder<'g>(scope: &Scope<'g>, forward: &Forward<'g>, x: Tensor<'g>, task: Task) -> Tensor<'g> {
    match task {
        Task::TextClassification => {
            let real = match scope.config().token("pad_token_id") {
                Some(pad) => !forward.input_ids.equals(i64::from(pad)),
                None => forward.real_tokens(),
            };
            scope.project("score", x.pick(last(real)), false)
        }
        Task::TokenClassification => per_token(scope, x, task),
        _ => scope.lm_head("lm_head", x, None),
    }
}
