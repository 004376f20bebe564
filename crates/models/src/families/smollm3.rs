//! SmolLM3: Llama in which some layers have no positions at all.

use super::llama::{self, LLAMA, Variant};
use crate::config::Config;
use crate::config::keys::Keys;
use crate::family::{Family, FamilyTokenizer};
use crate::layers::rope::{self, TypeKey};
use crate::layers::{self, CAUSAL_KEYS};

pub const SMOLLM3: Family = Family {
    name: "SmolLM3",
    model_type: "smollm3",
    tokenizer: FamilyTokenizer::of_class("PreTrainedTokenizerFast"),
    keys: &[CAUSAL_KEYS, rope::KEYS, rope::DECODER_KEYS, llama::SHARED_KEYS, KEYS],
    facts: |context, _| variant(&context.config).facts(&context.config),
    trunk: |scope, forward| llama::model(scope, forward, &variant(scope.config())),
    ..LLAMA
};

const KEYS: Keys = Keys {
    implemented: r#"{"hidden_size": 2048, "intermediate_size": 11008, "num_hidden_layers": 36,
        "num_attention_heads": 16, "num_key_value_heads": 4, "max_position_embeddings": 32768, "rope_theta": 2000000,
        "no_rope_layers": null, "no_rope_layer_interval": 4, "use_sliding_window": false, "sliding_window": null,
        "layer_types": null, "attention_bias": false, "mlp_bias": false, "tie_word_embeddings": true,
        "pad_token_id": 128004}"#,
    ..Keys::NONE
};

fn variant(config: &Config<'_>) -> Variant {
    let (bias, mlp_bias) = (config.flag("attention_bias"), config.flag("mlp_bias"));
    let rotates = layers_that_rotate(config);
    let windows = windows(config, &rotates);
    Variant { qkv_bias: bias, output_bias: bias, mlp_bias, windows, rotates, ..Variant::plain(config, TypeKey::Type) }
}

/// Despite its name, `no_rope_layers` has a 1 for each layer that does rotate.
fn layers_that_rotate(config: &Config<'_>) -> Vec<bool> {
    let num_layers = config.layers("num_hidden_layers");
    if !config.has("no_rope_layers") {
        let interval = config.size("no_rope_layer_interval");
        return (1..=num_layers).map(|number| !number.is_multiple_of(interval)).collect();
    }
    let listed = config.get("no_rope_layers").as_array().and_then(|listed| listed.get(..num_layers));
    let rotates = listed.and_then(|listed| listed.iter().map(|value| Some(value.as_u64()? != 0)).collect());
    rotates.unwrap_or_else(|| {
        config.refuse("no_rope_layers", format!("is not a 0 or a 1 for each of {num_layers} layers"));
        vec![true; num_layers]
    })
}

/// The layers that `layer_types` names slide, or else with `use_sliding_window` those that do not rotate.
fn windows(config: &Config<'_>, rotates: &[bool]) -> Vec<Option<usize>> {
    let window = llama::sliding_window(config);
    let Some(sliding) = layers::sliding_layers(config, rotates.len()) else {
        let window = window.filter(|_| config.flag("use_sliding_window"));
        return rotates.iter().map(|rotates| window.filter(|_| !rotates)).collect();
    };
    if window.is_none() && sliding.contains(&true) {
        config.refuse("layer_types", "has sliding layers, and there is no sliding_window");
    }
    sliding.into_iter().map(|is_sliding| window.filter(|_| is_sliding)).collect()
}
