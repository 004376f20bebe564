//! What the config of a model that Lockstep does not define says of its inputs, by transformers' common keys.

use lockstep_checkpoint::{Json, setting};
use lockstep_interface::{Axis, Facts, Interface, Meaning, Task};
use lockstep_models::{labels, task_by_class_name};
use lockstep_verify::DeclaredInput;
use serde_json::Value;

/// The parts of a composite config that describe its text, and its images or sound.
const TEXT_PARTS: [&str; 2] = ["text_config", "decoder"];
const MEDIA_PARTS: [&str; 3] = ["vision_config", "audio_config", "encoder"];
/// A second of sound at the usual rate.
const WAVEFORM_SAMPLES: usize = 16_000;

/// The first of `keys` that the config has, itself or in one of its `parts`.
fn find<'c>(config: &'c Json, parts: &[&str], keys: &[&str]) -> Option<&'c Value> {
    let places = [config].into_iter().chain(parts.iter().filter_map(|part| setting(config, part).as_object()));
    places.flat_map(|place| keys.iter().map(|key| setting(place, key))).find(|value| !value.is_null())
}

fn size(value: Option<&Value>) -> Option<usize> {
    value?.as_u64()?.try_into().ok().filter(|&size| size > 0)
}

/// The vocabulary and the segments are zero where it does not say.
pub fn facts(config: &Json, task: Task) -> Facts {
    let size = |keys: &[&str]| size(find(config, &TEXT_PARTS, keys));
    let token = |key: &str| find(config, &TEXT_PARTS, &[key])?.as_u64()?.try_into().ok();
    let has_window = setting(config, "use_sliding_window") != false;
    let windows =
        Vec::from_iter(size(&["sliding_window", "window_size"]).filter(|_| has_window).map(|width| width - 1));
    let pools_at_end_token = task == Task::TextClassification && setting(config, "is_encoder_decoder") == true;
    Facts {
        vocabulary: size(&["vocab_size"]).unwrap_or(0),
        segments: size(&["type_vocab_size"]).unwrap_or(0),
        positions: size(&["max_target_positions", "max_position_embeddings", "n_positions", "max_seq_len"]),
        // Where a query's reach is short, or padded queries are masked too.
        padding_may_see_nothing: size(&["local_attention"]).is_some() || setting(config, "relative_attention") == true,
        windows,
        pad_token: token("pad_token_id"),
        required_token: token("eos_token_id").filter(|_| pools_at_end_token),
        decoder_start_token: token("decoder_start_token_id"),
        multi_label: setting(config, "problem_type") == "multi_label_classification",
        ..Facts::default()
    }
}

/// Fills in the heads of a decoder's cache and their size, where the export leaves them open.
pub fn complete_caches(config: &Json, interface: &mut Interface) {
    let size = |keys: &[&str]| size(find(config, &TEXT_PARTS, keys));
    let heads = size(&["num_attention_heads", "n_head", "num_heads"]);
    let head_size =
        size(&["head_dim"]).or(size(&["hidden_size", "n_embd"]).zip(heads).map(|(width, heads)| width / heads));
    let sizes = [(1, size(&["num_key_value_heads"]).or(heads)), (3, head_size)];
    let inputs = interface.stages.values_mut().flat_map(|ports| &mut ports.inputs);
    for past in inputs.filter(|port| matches!(port.meaning, Meaning::Past(_))) {
        for (place, length) in sizes {
            if let (Some(axis @ Axis::Dynamic), Some(length)) = (past.axes.get_mut(place), length) {
                *axis = Axis::Fixed(length);
            }
        }
    }
}

/// Tells an image's or a sound's input the sizes that the config gives it.
pub fn add_sizes(config: &Json, input: &mut DeclaredInput) {
    let value = |keys: &[&str]| find(config, &MEDIA_PARTS, keys);
    let rank = input.value.axes.as_ref().map_or(0, Vec::len);
    match (input.name.as_str(), rank) {
        ("input_values", 2) => input.usual.extend([(1, WAVEFORM_SAMPLES)]),
        // Whisper's encoder halves the frames, and has a position for each that is left.
        ("input_features", 3) if value(&["num_mel_bins"]).is_some() => {
            input.needed.extend(size(value(&["num_mel_bins"])).map(|bins| (1, bins)));
            input
                .needed
                .extend(size(value(&["max_source_positions"])).map(|positions| (2, positions.saturating_mul(2))));
        }
        (_, 4) => {
            input.needed.extend(size(value(&["num_channels"])).map(|channels| (1, channels)));
            let image = value(&["image_size"]);
            for (axis, side) in [(2, 0), (3, 1)] {
                input
                    .usual
                    .extend(size(image).or(size(image.and_then(|sides| sides.get(side)))).map(|length| (axis, length)));
            }
        }
        _ => {}
    }
}

/// What its class says. Whether there is a cache is for the export to say.
pub fn task(config: &Json) -> Option<Task> {
    match task_by_class_name(setting(config, "architectures")[0].as_str()?)? {
        Task::TextGenerationWithPast => Some(Task::TextGeneration),
        Task::Text2textGenerationWithPast | Task::MultipleChoice | Task::FeatureExtraction => None,
        task => Some(task),
    }
}

/// A classifier has as many as its first output is wide, and they decide how its logits are read.
pub fn add_labels(interface: &mut Interface, config: &Json) {
    let task = interface.task;
    if !matches!(task, Task::TextClassification | Task::TokenClassification) {
        return;
    }
    let count = interface.outputs().next().and_then(|port| port.fixed(port.axes.len().checked_sub(1)?));
    interface.facts.labels =
        labels::for_classes(config, count.or(labels::from_config(config).map(|names| names.len())).unwrap_or(1));
    let meaning = Meaning::of_logits(task, &interface.facts);
    if let Some(logits) = interface.stages.values_mut().flat_map(|ports| &mut ports.outputs).next() {
        logits.meaning = meaning;
    }
}
