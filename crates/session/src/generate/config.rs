//! Accounts for each setting of transformers' `GenerationConfig`, in versions 4.57 and 5: it is applied, named as not
//! applied, or harmless.

use serde_json::{Map, Value};

/// The tokens that a model's generation config gives a part to.
pub struct Generation {
    pub(super) bos: Option<u32>,
    pub(super) decoder_start: Option<u32>,
    pub(super) forced_bos: Option<u32>,
    pub(super) forced_eos: Option<u32>,
    pub(super) eos: Vec<u32>,
    /// The settings that would change transformers' text and do not change ours, as `key = value`.
    pub not_applied: Vec<String>,
}

/// What `generate` does about a setting.
enum Handling {
    /// Applied, if its value is a token's id or a list of them.
    Tokens,
    /// Named, unless it has this value, at which it does nothing.
    NamedUnless(f64),
    /// Named, unless it is false or empty.
    NamedIfSet,
    /// It cannot change the text of one prompt, or only together with a setting that is named.
    Harmless,
}

/// Nothing for a key that transformers does not read. A model's own config may stand in for the generation config.
fn handling(key: &str, settings: &Map<String, Value>) -> Option<Handling> {
    use Handling::{Harmless, NamedIfSet, NamedUnless, Tokens};
    let has = |key, value: Value| settings.get(key) == Some(&value);
    Some(match key {
        "bos_token_id" | "decoder_start_token_id" | "eos_token_id" | "forced_bos_token_id" | "forced_eos_token_id" => {
            Tokens
        }

        // Length. Old configs spell out the default of `max_length`, which says nothing about the model.
        "max_length" => NamedUnless(20.0),
        "min_length" | "min_new_tokens" => NamedUnless(0.0),
        "max_new_tokens" | "max_time" | "stop_strings" | "exponential_decay_length_penalty" => NamedIfSet,

        // Search.
        "num_beams" | "num_beam_groups" | "num_return_sequences" | "length_penalty" => NamedUnless(1.0),
        "diversity_penalty" | "penalty_alpha" => NamedUnless(0.0),
        "early_stopping" | "constraints" | "force_words_ids" | "dola_layers" => NamedIfSet,

        // Sampling. The default of `top_k` is a limit, but only for a model that samples.
        "top_k" if has("do_sample", true.into()) => NamedUnless(0.0),
        "top_k" => NamedUnless(50.0),
        "temperature" | "top_p" | "typical_p" => NamedUnless(1.0),
        "min_p" | "epsilon_cutoff" | "eta_cutoff" => NamedUnless(0.0),
        "do_sample" | "top_h" => NamedIfSet,

        // Changes to the scores or the prompt.
        "repetition_penalty" | "encoder_repetition_penalty" | "guidance_scale" => NamedUnless(1.0),
        "no_repeat_ngram_size" | "encoder_no_repeat_ngram_size" => NamedUnless(0.0),
        "bad_words_ids" | "suppress_tokens" | "begin_suppress_tokens" | "sequence_bias" => NamedIfSet,
        "remove_invalid_values" | "token_healing" | "watermarking_config" => NamedIfSet,
        "renormalize_logits" => Harmless,

        // Drafting tokens ahead gives the same text, but for these two.
        "assistant_ensemble_weight" | "is_assistant" => NamedIfSet,
        "assistant_confidence_threshold" | "assistant_early_exit" | "assistant_lookbehind" => Harmless,
        "num_assistant_tokens" | "num_assistant_tokens_schedule" | "target_lookbehind" => Harmless,
        "prompt_lookup_num_tokens" | "max_matching_ngram_size" | "speculation_type" | "use_mtp" => Harmless,

        // Speed and memory. Only a quantized cache computes other numbers.
        "cache_implementation" if has(key, "quantized".into()) => NamedIfSet,
        "cache_implementation" | "cache_config" | "max_cache_len" | "use_cache" | "prefill_chunk_size" => Harmless,
        "compile_config" | "disable_compile" | "continuous_batching_config" | "low_memory" => Harmless,

        // Batches, and what is returned beside the tokens.
        "pad_token_id" | "return_dict_in_generate" | "return_legacy_cache" => Harmless,
        "output_attentions" | "output_hidden_states" | "output_logits" | "output_scores" => Harmless,
        _ => return None,
    })
}

impl Generation {
    pub fn new(settings: &Map<String, Value>) -> Self {
        let ids = |key| settings.get(key).and_then(token_ids).unwrap_or_default();
        let first_id = |key| ids(key).first().copied();
        // The first BART configs force the first token with a switch.
        let forces_bos = settings.get("force_bos_token_to_be_generated") == Some(&Value::Bool(true));

        let mut not_applied = Vec::new();
        for (key, value) in settings.iter().filter(|(_, value)| !value.is_null()) {
            let is_named = match handling(key, settings) {
                Some(Handling::Tokens) => token_ids(value).is_none(),
                Some(Handling::NamedUnless(neutral)) => value.as_f64() != Some(neutral),
                Some(Handling::NamedIfSet) => *value != false && value.as_array().is_none_or(|list| !list.is_empty()),
                Some(Handling::Harmless) | None => false,
            };
            if is_named {
                not_applied.push(format!("{key} = {value}"));
            }
        }
        Self {
            bos: first_id("bos_token_id"),
            decoder_start: first_id("decoder_start_token_id"),
            forced_bos: first_id("forced_bos_token_id").or(first_id("bos_token_id").filter(|_| forces_bos)),
            // Several forced tokens tie, and the lowest id wins.
            forced_eos: ids("forced_eos_token_id").into_iter().min(),
            eos: ids("eos_token_id"),
            not_applied,
        }
    }
}

/// From one id or a list of them.
fn token_ids(value: &Value) -> Option<Vec<u32>> {
    let list = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
    list.iter().map(|id| id.as_u64()?.try_into().ok()).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn generation(settings: Value) -> Generation {
        Generation::new(settings.as_object().unwrap())
    }

    #[test]
    fn each_setting_that_would_change_the_text_is_named() {
        let settings = json!({
            "num_beams": 4, "max_new_tokens": 2048, "stop_strings": ["\n"], "sequence_bias": [[[5], -1.0]],
            "encoder_no_repeat_ngram_size": 3, "penalty_alpha": 0.6, "eta_cutoff": 0.001, "guidance_scale": 1.5,
            "watermarking_config": {}, "cache_implementation": "quantized", "do_sample": true, "top_k": 50,
            "eos_token_id": "</s>",
        });
        let all: Vec<_> = settings.as_object().unwrap().iter().map(|(key, value)| format!("{key} = {value}")).collect();
        assert_eq!(generation(settings).not_applied, all);
    }

    #[test]
    fn neutral_harmless_and_unknown_settings_are_not_named() {
        let settings = json!({
            "temperature": 1, "top_p": 1.0, "top_k": 50, "max_length": 20, "do_sample": false, "suppress_tokens": [],
            "bad_words_ids": null, "use_cache": false, "cache_implementation": "static", "hidden_size": 8,
        });
        assert_eq!(generation(settings).not_applied, [""; 0]);
    }

    #[test]
    fn tokens_are_read_in_every_form() {
        let generation = generation(json!({
            "eos_token_id": [1, 2], "forced_eos_token_id": [9, 4], "bos_token_id": 7, "force_bos_token_to_be_generated": true,
        }));
        assert_eq!((generation.eos, generation.forced_eos, generation.forced_bos), (vec![1, 2], Some(4), Some(7)));
    }
}
