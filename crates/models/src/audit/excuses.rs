//! The tensors that a model may leave unread with nothing lost. Every excuse is an exact name: a module that merely
//! has `pooler` or `scaler` in its own is somebody's trained layer.

use lockstep_checkpoint::{Element, Stored};

use super::names::{Pattern, head_is_stored, is_under};
use crate::context::Context;
use crate::{Request, task};

/// transformers' own buffers, which older versions saved and which archives and whole pickled modules hold.
const BUFFERS: [&str; 4] = ["position_ids", "token_type_ids", "cos_cached", "sin_cached"];
/// Where trainers keep what is not the model: Lightning's keys, and the usual ones for an optimiser and its schedule.
const TRAINER_KEYS: [&str; 11] = [
    "callbacks",
    "loops",
    "lr_scheduler",
    "lr_scheduler_state_dict",
    "lr_schedulers",
    "optimizer",
    "optimizer_state",
    "optimizer_state_dict",
    "optimizer_states",
    "scheduler",
    "scheduler_state_dict",
];
/// The last words of the keys under which a training loop notes how far it has come.
const PROGRESS_WORDS: [&str; 9] = ["acc", "accuracy", "epoch", "f1", "loss", "lr", "metric", "score", "step"];
/// What a module usually calls its loss, whose class weights are a buffer.
const LOSSES: [&str; 5] = ["criterion", "loss", "loss_fct", "loss_fn", "loss_func"];

/// transformers' names for what the family has, and this export has no use for.
pub fn family_patterns<'c>(context: &'c Context<'_>, request: &Request) -> Vec<Pattern<'c>> {
    let (layout, prefixes, used) = (&context.family.layout, &context.prefixes, context.used.borrow());
    let is_unread = |pattern: &Pattern<'_>| !used.iter().any(|name| pattern.matches(name));
    let beside_trunk = |name| Pattern { prefix: &prefixes.root, name };

    let in_trunk = layout.pooler.iter().chain(layout.optional).map(|name| Pattern { prefix: &prefixes.trunk, name });
    let mut patterns: Vec<_> = in_trunk.chain(layout.pretraining.iter().copied().map(beside_trunk)).collect();

    // In a home-made module, a layer called `classifier` need not be one of transformers' heads.
    let is_home_made = !request.heads.is_empty();
    let own_heads = layout.heads.iter().filter(|head| !is_home_made || task::is_pretraining(head.task));
    let other_heads = layout.other_heads.iter().copied().filter(|_| !is_home_made);
    for modules in own_heads.map(|head| head.modules).chain(other_heads) {
        // If the export runs a head's last layer, those before it are missing from the export, not another head.
        let ends_unread = modules.last().is_some_and(|last| is_unread(&beside_trunk(last)));
        if ends_unread && head_is_stored(context, modules) {
            patterns.extend(modules.iter().copied().map(beside_trunk));
        }
    }
    // What is left of a module that the export runs, such as a bias, is missing from the export too.
    patterns.retain(is_unread);
    patterns
}

/// The prefixes under which the checkpoint has the whole model once more, such as its weights before averaging.
pub fn other_copies(context: &Context<'_>) -> Vec<String> {
    let used = context.used.borrow();
    let mut copies = Vec::new();
    for other in &context.prefixes.other_trunks {
        for wrapper in context.prefixes.wrappers() {
            let Some(other_wrapper) = other.strip_suffix(&context.prefixes.trunk[wrapper.len()..]) else { continue };
            let twin = |name: &str| Some(format!("{other_wrapper}{}", name.strip_prefix(wrapper)?));
            let has_twin = |name: &String| twin(name).is_some_and(|twin| context.weights.get(&twin).is_some());
            if used.iter().filter(|name| context.weights.get(name).is_some()).all(has_twin) {
                copies.extend(context.weights.iter().filter_map(|(name, _)| twin(name)));
                break;
            }
        }
    }
    copies
}

/// If `name` belongs to a trainer rather than to the model, the prefix of all that does.
pub fn training_state<'n>(context: &Context<'_>, name: &'n str, tensor: &Stored) -> Option<&'n str> {
    let first = name.split('.').next()?;
    let last = name.rsplit('.').next()?;
    // A model may itself be stored under such a key, and may have a layer of such a name.
    if is_under(&context.prefixes.trunk, first) || ["weight", "bias"].contains(&last) {
        return None;
    }
    let is_progress = name == first && tensor.shape.is_empty() && PROGRESS_WORDS.contains(&name.rsplit('_').next()?);
    if TRAINER_KEYS.contains(&first) || is_progress {
        return Some(first);
    }
    // Under any other key, an optimiser's `state_dict()` shows by its `state.{index of a parameter}.{name}`.
    let (state, rest) = name.split_once(".state.")?;
    let (index, _) = rest.split_once('.')?;
    index.parse::<usize>().is_ok().then_some(state)
}

/// Whether it is a buffer that training never changes.
pub fn is_untrained_buffer(name: &str, tensor: &Stored) -> bool {
    let mut parts = name.rsplit('.');
    let (last, module) = (parts.next().unwrap_or_default(), parts.next().unwrap_or_default());
    let is_class_weights =
        LOSSES.contains(&module) && ["weight", "pos_weight"].contains(&last) && tensor.shape.len() <= 1;
    // Gradients need floats, so integers are trained only where they stand for quantized weights.
    let is_counter_or_index = is_integer(&tensor.element) && !last.contains("weight");
    BUFFERS.contains(&last) || last.ends_with("inv_freq") || is_class_weights || is_counter_or_index
}

fn is_integer(element: &Element) -> bool {
    matches!(element, Element::Other(name) if name.to_lowercase().starts_with(['i', 'u']) || name.eq_ignore_ascii_case("bool"))
}
