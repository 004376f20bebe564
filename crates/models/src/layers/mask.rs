//! A decoder's mask, as transformers' `masking_utils.py` makes it from the config.

use lockstep_error::Error;
use lockstep_graph::AttentionMask;

use crate::config::Config;
use crate::config::keys::{Keys, refuse};
use crate::config::version::{TRANSFORMERS_5, Version};
use crate::forward::{Cache, Forward};

/// What [`causal_mask`] reads. With null, transformers 5 masks only some batches.
pub const CAUSAL_KEYS: Keys =
    Keys { implemented: r#"{"is_causal": true}"#, refused: &[refuse("is_causal", "[true, false]")], ..Keys::NONE };

/// The same in an encoder-decoder, where a stated `true` also reaches the encoder, in some batches.
pub const ENCODER_DECODER_KEYS: Keys = Keys { refused: &[refuse("is_causal", "[false]")], ..CAUSAL_KEYS };

/// The first version that reads `is_causal`.
const READS_IS_CAUSAL: Version = Version { major: 5, minor: 2 };

/// Lets each token attend to the real ones up to itself, or with `is_causal: false` to all real ones.
pub fn causal_mask<'g>(config: &Config<'_>, forward: &Forward<'g>, sliding_window: Option<usize>) -> AttentionMask<'g> {
    if config.flag("is_causal") {
        // A causal window counts the query itself.
        let window = sliding_window.map(|size| size - 1);
        return AttentionMask { causal: true, window, ..forward.bidirectional_mask() };
    }
    if config.saved_by().is_some_and(|version| version < READS_IS_CAUSAL) {
        let problem = format!(
            "is_causal = false makes the decoder bidirectional from transformers 5.2 on, but with {} it was saved by \
             one that ignores the key and stays causal",
            config.quote(&["transformers_version"])
        );
        config.fail_here(Error::input(problem).with_hint(format!(
            "pass --set transformers_version={TRANSFORMERS_5} for the first, or --set is_causal=true for the second"
        )));
    }
    if forward.cache != Cache::Off {
        let problem = "is_causal = false cannot have a cache, since each new token changes the keys of those before it";
        let hint = "pass a --task without a cache, such as feature-extraction, or text-generation for a decoder alone";
        config.fail_here(Error::input(problem).with_hint(hint));
    }
    // A bidirectional window reaches that far to each side.
    AttentionMask { window: sliding_window, ..forward.bidirectional_mask() }
}

/// For each layer, whether `layer_types` gives it a sliding window. Nothing if the config has no such list.
pub fn sliding_layers(config: &Config<'_>, num_layers: usize) -> Option<Vec<bool>> {
    if !config.has("layer_types") {
        return None;
    }
    let is_sliding = |layer_type: &serde_json::Value| match layer_type.as_str()? {
        "sliding_attention" => Some(true),
        "full_attention" => Some(false),
        _ => None,
    };
    let listed = config.get("layer_types").as_array().filter(|types| types.len() == num_layers);
    let layers = listed.and_then(|types| types.iter().map(is_sliding).collect());
    if layers.is_none() {
        config.refuse(
            "layer_types",
            format!("is not full_attention or sliding_attention for each of {num_layers} layers"),
        );
    }
    layers
}
