//! The head of `XLNetForQuestionAnswering`: the likeliest starts of an answer, and for each its likeliest ends.
//!
//! As in transformers, it does not look at the mask, and what it calls log probabilities are probabilities.

use lockstep_graph::{Tensor, shape};
use lockstep_interface::{Meaning, names};

use crate::config::Config;
use crate::context::Context;
use crate::scope::Scope;

pub fn is_stored(context: &Context<'_>) -> bool {
    context.weights.get(&format!("{}start_logits.dense.weight", context.prefixes.root)).is_some()
}

/// There must be as many tokens as it ranks.
pub fn min_tokens(config: &Config<'_>) -> usize {
    config.size("start_n_top").max(config.size("end_n_top"))
}

pub fn outputs<'g>(scope: &Scope<'g>, x: Tensor<'g>) -> Vec<(&'static str, Tensor<'g>, Meaning)> {
    let (starts, ends) = (scope.config().size("start_n_top"), scope.config().size("end_n_top"));
    let (rows, tokens, width) = (x.dim(0), x.dim(1), x.width());

    let start_probabilities = scope.linear("start_logits.dense", x, 1).squeeze(2).softmax(1);
    let start_index = start_probabilities.top_k(starts);
    let start_states = x.permute(&[0, 2, 1]).take_along(start_index.unsqueeze(1)).permute(&[0, 2, 1]);

    // `[rows, starts, tokens]`
    let end_probabilities = end_logits(&scope.at("end_logits"), x, start_states).softmax(2);
    let end_index = end_probabilities.top_k(ends);
    // transformers lists each start's best end, then each start's second best, and so on.
    let by_rank = |values: Tensor<'g>| values.permute(&[0, 2, 1]).reshape(shape![rows, starts * ends]);

    let expected_start = start_probabilities.unsqueeze(1).matmul(x).squeeze(1);
    let class = scope.at("answer_class");
    let hidden = class.linear("dense_0", scope.graph.concat(&[expected_start, x.pick(tokens - 1)], 1), width).tanh();
    vec![
        (names::START_TOP_LOG_PROBS, start_probabilities.take_along(start_index), Meaning::Scores),
        (names::START_TOP_INDEX, start_index, Meaning::Opaque),
        (names::END_TOP_LOG_PROBS, by_rank(end_probabilities.take_along(end_index)), Meaning::Scores),
        (names::END_TOP_INDEX, by_rank(end_index), Meaning::Opaque),
        (names::CLS_LOGITS, class.linear_with("dense_1", hidden, 1, false).squeeze(1), Meaning::SigmoidLogits),
    ]
}

/// `XLNetPoolerEndLogits`, for each token after each of `start_states`.
fn end_logits<'g>(scope: &Scope<'g>, x: Tensor<'g>, start_states: Tensor<'g>) -> Tensor<'g> {
    let (rows, starts, tokens, width) = (x.dim(0), start_states.dim(1), x.dim(1), x.width());
    let pairs =
        [x.unsqueeze(1), start_states.unsqueeze(2)].map(|side| side.expand(shape![rows, starts, tokens, width]));
    let pairs = scope.graph.concat(&pairs, 3).reshape(shape![rows, starts * tokens, 2 * width]);
    let hidden = scope.linear("dense_0", pairs, width).tanh();
    let hidden = scope.layer_norm("LayerNorm", hidden, scope.config().number("layer_norm_eps"));
    scope.linear("dense_1", hidden, 1).reshape(shape![rows, starts, tokens])
}
