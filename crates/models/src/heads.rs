//! The pieces that heads are made of.

use std::collections::BTreeMap;

use lockstep_error::Error;
use lockstep_graph::Graph;
use lockstep_graph::{Dtype, Reduce, Tensor};
use lockstep_interface::Task;
use lockstep_interface::{Facts, Stage};

use crate::activation::Activation;
use crate::config::Config;
use crate::pass::Pass;
use crate::scope::Scope;
use crate::{Head, HeadInput};

/// The heads that nearly every family shares: one linear layer over each token.
pub fn per_token<'g>(w: &Scope<'g>, x: Tensor<'g>, task: Task) -> Tensor<'g> {
    w.project(if task == Task::QuestionAnswering { "qa_outputs" } else { "classifier" }, x, true)
}

/// The family's pooler.
pub fn pooled<'g>(w: &Scope<'g>, x: Tensor<'g>) -> Tensor<'g> {
    let Some(name) = w.cx.family.pooler else {
        w.config().fail(Error::input(format!("{} has no pooler", w.cx.family.name)));
        return x.pick(0);
    };
    w.trunk().linear(name, x.pick(0), x.width()).tanh()
}

/// A hidden layer, then one that scores the labels.
pub fn two_layers<'g>(w: &Scope<'g>, [first, second]: [&str; 2], x: Tensor<'g>, activation: Activation) -> Tensor<'g> {
    w.project(second, activation.of(w.linear(first, x, x.width())), true)
}

/// What a masked language model does to each token before it scores the vocabulary.
pub fn transform<'g>(w: &Scope<'g>, [dense, norm]: [&str; 2], x: Tensor<'g>, activation: Activation) -> Tensor<'g> {
    let width = w.config().size_or("embedding_size", x.width());
    w.layer_norm(norm, activation.of(w.linear(dense, x, width)), w.config().number("layer_norm_eps"))
}

/// The `sequence_summary` of XLNet and ELECTRA. As in transformers, it does not look at the mask.
pub fn summary<'g>(w: &Scope<'g>, x: Tensor<'g>) -> Tensor<'g> {
    let config = w.config();
    let mut x = match config.choice("summary_type", &["last", "cls_index", "first", "mean"]) {
        "first" => x.pick(0),
        "mean" => x.reduce(Reduce::Mean, 1).squeeze(1),
        _ => x.pick(x.dim(1) - 1),
    };
    if config.flag("summary_use_proj") {
        x = w.project("sequence_summary.summary", x, true);
    }
    if config.has("summary_activation") { config.activation("summary_activation").of(x) } else { x }
}

/// A decoder's classifier reads the last token that is not the padding token.
pub fn score_last_token<'g>(w: &Scope<'g>, pass: &Pass<'g>, x: Tensor<'g>) -> Tensor<'g> {
    let real = w.config().token("pad_token_id").map_or(pass.real(), |pad| !pass.ids.equals(i64::from(pad)));
    w.project("score", x.pick(last(real)), false)
}

/// For each row, the last position at which `marked` is true, or zero.
pub fn last(marked: Tensor<'_>) -> Tensor<'_> {
    (marked.builder().range(marked.dim(1)) * marked.cast(Dtype::Int)).reduce(Reduce::Max, 1).squeeze(1)
}

/// For each row, the first position at which `marked` is true, or the last of all.
pub fn first(marked: Tensor<'_>) -> Tensor<'_> {
    let before = marked.cast(Dtype::Int).cumsum(1).equals(0).cast(Dtype::Int);
    before.reduce(Reduce::Sum, 1).squeeze(1).min(marked.dim(1) - 1)
}

/// The sum of each row's real tokens under `[rows, tokens]` weights, and the sum of those weights, which is never zero.
pub fn weighted_sum<'g>(x: Tensor<'g>, real: Tensor<'g>, weights: Option<Tensor<'g>>) -> (Tensor<'g>, Tensor<'g>) {
    let x = weights.map_or(x, |weights| x * weights.unsqueeze(2)).keep(real, 0.0);
    let weights = weights.map_or(real.cast(Dtype::Float), |weights| weights * real.cast(Dtype::Float));
    (x.reduce(Reduce::Sum, 1).squeeze(1), weights.reduce(Reduce::Sum, 1).max(1e-9))
}

pub fn mean<'g>(x: Tensor<'g>, real: Tensor<'g>) -> Tensor<'g> {
    let (sum, count) = weighted_sum(x, real, None);
    sum / count
}

pub fn home_made<'g>(w: &Scope<'g>, pass: &Pass<'g>, hidden: Tensor<'g>, head: &Head) -> Tensor<'g> {
    let x = match head.input {
        HeadInput::Cls => hidden.pick(0),
        HeadInput::Pooler => pooled(w, hidden),
        HeadInput::Mean => mean(hidden, pass.real()),
        HeadInput::Tokens => hidden,
    };
    // The layer is beside the trunk, or beside one of the modules that wrap it.
    let trunk = &w.cx.prefixes.trunk;
    let wrappers = trunk.rmatch_indices('.').map(|(at, _)| &trunk[..=at]).chain([""]);
    let mut scopes = wrappers.map(|stored| Scope::new(w.cx, w.g, stored, ""));
    let scope = scopes.find(|scope| scope.has(&format!("{}.weight", head.prefix)));
    let scope = scope.unwrap_or_else(|| Scope::new(w.cx, w.g, "", ""));
    scope.project(&head.prefix, x, scope.has(&format!("{}.bias", head.prefix)))
}

/// Takes the config's names for the classes, if it has one for each.
pub fn read_labels(config: &Config<'_>, task: Task, graphs: &BTreeMap<Stage, Graph>, facts: &mut Facts) {
    if !matches!(task, Task::TextClassification | Task::TokenClassification) {
        return;
    }
    let logits = graphs.first_key_value().and_then(|(_, graph)| graph.output_ports().into_iter().next());
    let count = logits.and_then(|port| port.ty.shape.last()?.constant()).unwrap_or(0);
    let named = config.get("id2label").as_object().filter(|named| named.len() as i64 == count);
    let name = |id: i64| named.and_then(|named| named.get(&id.to_string())?.as_str()).map(String::from);
    facts.labels = (0..count).map(|id| name(id).unwrap_or_else(|| format!("LABEL_{id}"))).collect();
    facts.multi_label = config.get("problem_type") == "multi_label_classification";
}
