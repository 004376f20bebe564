//! Accounts for each setting of transformers' `GenerationConfig`, in versions 4.57 and 5: it is applied, named as not
//! applied, or harmless.

use std::num::NonZeroUsize;

use lockstep_error::{Error, Result};
use serde::Deserialize;
use serde_json::{Map, Value};

use super::Sampling;
use super::beams::{BeamSearch, EarlyStopping};
use super::processors::Processors;

/// Each beam is a row with a cache of its own.
const MAX_BEAMS: usize = 256;
/// Old configs spell out this default of `max_length`, which says nothing about the model.
const DEFAULT_MAX_LENGTH: usize = 20;
const DEFAULT_TOP_K: usize = 50;

/// How a model generates.
pub struct Generation {
    pub(super) bos: Option<u32>,
    pub(super) decoder_start: Option<u32>,
    pub(super) eos: Vec<u32>,
    pub(super) processors: Processors,
    pub(super) search: Search,
    max_new_tokens: Option<usize>,
    /// With the prompt, or after an encoder with the decoder's start token.
    max_length: Option<usize>,
    /// The settings that would change transformers' text and do not change ours, as `key = value`.
    pub not_applied: Vec<String>,
    /// Once a decoder alone has more tokens, their cache is computed anew.
    pub cache_restart_length: Option<usize>,
}

pub(super) enum Search {
    /// One token after the other, greedily or by chance.
    Single(Sampling),
    Beams(BeamSearch),
}

/// What the user says about sampling. A model's own settings never turn it on.
#[derive(Clone, Copy)]
pub struct SamplingRequest {
    /// Whether what is not given comes from the model. Otherwise it is off.
    pub uses_models_settings: bool,
    pub top_k: Option<usize>,
    pub top_p: Option<f64>,
    pub temperature: Option<f64>,
    pub seed: u64,
}

/// What `generate` does about a setting.
enum Handling {
    /// Applied, if its value is a token's id or a list of them.
    Tokens,
    Applied,
    /// Named, unless it has this value, at which it does nothing.
    NamedUnless(f64),
    /// Named, unless it is false or empty.
    NamedIfSet,
    /// It cannot change the text of one prompt, or only together with a setting that is named.
    Harmless,
}

/// Nothing for a key that transformers does not read. A model's own config may stand in for the generation config.
fn handling(key: &str, settings: &Map<String, Value>, request: SamplingRequest, samples: bool) -> Option<Handling> {
    use Handling::{Applied, Harmless, NamedIfSet, NamedUnless, Tokens};
    let has = |key, value: Value| settings.get(key) == Some(&value);
    Some(match key {
        "bos_token_id" | "decoder_start_token_id" | "eos_token_id" | "forced_bos_token_id" | "forced_eos_token_id" => {
            Tokens
        }

        // Length.
        "max_length" | "max_new_tokens" | "min_length" | "min_new_tokens" => Applied,
        "max_time" | "stop_strings" | "exponential_decay_length_penalty" => NamedIfSet,

        // Search.
        "num_beams" if samples => NamedUnless(1.0),
        "num_beams" | "length_penalty" | "early_stopping" => Applied,
        "num_beam_groups" | "num_return_sequences" => NamedUnless(1.0),
        "diversity_penalty" | "penalty_alpha" => NamedUnless(0.0),
        "constraints" | "force_words_ids" | "dola_layers" => NamedIfSet,

        // Sampling. The default of `top_k` is a limit, but only for a model that samples.
        "do_sample" | "top_k" | "top_p" | "temperature" if request.uses_models_settings => Applied,
        "do_sample" if samples => Applied,
        "top_k" if has("do_sample", true.into()) => NamedUnless(0.0),
        "top_k" => NamedUnless(DEFAULT_TOP_K as f64),
        "temperature" | "top_p" | "typical_p" => NamedUnless(1.0),
        "min_p" | "epsilon_cutoff" | "eta_cutoff" => NamedUnless(0.0),
        "do_sample" | "top_h" => NamedIfSet,

        // Changes to the scores or the prompt.
        "repetition_penalty" | "encoder_repetition_penalty" | "renormalize_logits" => Applied,
        "no_repeat_ngram_size" | "encoder_no_repeat_ngram_size" => Applied,
        "bad_words_ids" | "suppress_tokens" | "begin_suppress_tokens" | "sequence_bias" => Applied,
        "guidance_scale" => NamedUnless(1.0),
        "remove_invalid_values" | "token_healing" | "watermarking_config" => NamedIfSet,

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
    pub fn new(settings: &Map<String, Value>, request: SamplingRequest) -> Result<Self> {
        let ids = |key| settings.get(key).and_then(token_ids).unwrap_or_default();
        let first_id = |key| ids(key).first().copied();
        // The first BART configs force the first token with a switch.
        let forces_bos = settings.get("force_bos_token_to_be_generated") == Some(&Value::Bool(true));
        let processors = Processors {
            sequence_bias: read(settings, "sequence_bias")?.unwrap_or_default(),
            prompt_penalty: read_penalty(settings, "encoder_repetition_penalty")?,
            repetition_penalty: read_penalty(settings, "repetition_penalty")?,
            ngram_size: read(settings, "no_repeat_ngram_size")?.and_then(NonZeroUsize::new),
            prompt_ngram_size: read(settings, "encoder_no_repeat_ngram_size")?.and_then(NonZeroUsize::new),
            bad_words: read(settings, "bad_words_ids")?.unwrap_or_default(),
            min_length: read(settings, "min_length")?.unwrap_or(0),
            min_new_tokens: read(settings, "min_new_tokens")?,
            forced_bos: first_id("forced_bos_token_id").or(first_id("bos_token_id").filter(|_| forces_bos)),
            forced_eos: ids("forced_eos_token_id"),
            suppressed: read(settings, "suppress_tokens")?.unwrap_or_default(),
            suppressed_at_start: read(settings, "begin_suppress_tokens")?.unwrap_or_default(),
        };
        let sampling = request.with_settings(settings)?;
        let samples = !sampling.is_greedy();
        Ok(Self {
            bos: first_id("bos_token_id"),
            decoder_start: first_id("decoder_start_token_id"),
            eos: ids("eos_token_id"),
            processors,
            search: beam_search(settings)?.filter(|_| !samples).map_or(Search::Single(sampling), Search::Beams),
            max_new_tokens: read(settings, "max_new_tokens")?,
            max_length: read(settings, "max_length")?.filter(|&length| length != DEFAULT_MAX_LENGTH),
            not_applied: not_applied(settings, request, samples),
            cache_restart_length: None,
        })
    }

    pub fn samples(&self) -> bool {
        matches!(self.search, Search::Single(sampling) if !sampling.is_greedy())
    }

    /// The limit that the settings put on what follows `start_length` tokens, if any.
    pub fn max_new_tokens(&self, start_length: usize) -> Result<Option<usize>> {
        match (self.max_new_tokens, self.max_length) {
            (None, Some(length)) if length <= start_length => Err(Error::input(format!(
                "a prompt has {start_length} tokens, and the model's max_length of {length} leaves room for no more"
            ))
            .with_hint("pass --max-new-tokens")),
            (None, Some(length)) => Ok(Some(length - start_length)),
            (limit, _) => Ok(limit),
        }
    }
}

impl SamplingRequest {
    fn with_settings(self, settings: &Map<String, Value>) -> Result<Sampling> {
        let Self { mut top_k, mut top_p, mut temperature, seed, .. } = self;
        if self.uses_models_settings {
            top_k = top_k.or(read(settings, "top_k")?).or(Some(DEFAULT_TOP_K));
            top_p = top_p.or(read(settings, "top_p")?);
            temperature = temperature.or(read(settings, "temperature")?).or(Some(1.0));
        }
        let (top_k, top_p) = (top_k.unwrap_or(0), top_p.unwrap_or(0.0));
        let temperature = temperature.unwrap_or(if top_k > 0 || top_p > 0.0 { 1.0 } else { 0.0 });
        if !(0.0..=1.0).contains(&top_p) || !(0.0..f64::INFINITY).contains(&temperature) {
            return Err(Error::input("--top-p is from 0 to 1, and --temperature from 0 up"));
        }
        Ok(Sampling { top_k, top_p, temperature, seed })
    }
}

/// Nothing for a single beam.
fn beam_search(settings: &Map<String, Value>) -> Result<Option<BeamSearch>> {
    let beams = read(settings, "num_beams")?.unwrap_or(1);
    if !(1..=MAX_BEAMS).contains(&beams) {
        return Err(Error::input(format!("num_beams is from 1 to {MAX_BEAMS}, not {beams}")));
    }
    let early_stopping = match settings.get("early_stopping") {
        Some(value) if value == "never" => EarlyStopping::NoneCanBeBetter,
        _ if read(settings, "early_stopping")? == Some(true) => EarlyStopping::EnoughHaveEnded,
        _ => EarlyStopping::NoneIsBetterYet,
    };
    let length_penalty = read(settings, "length_penalty")?.unwrap_or(1.0);
    let renormalizes = read(settings, "renormalize_logits")?.unwrap_or(false);
    Ok((beams > 1).then_some(BeamSearch { beams, length_penalty, early_stopping, renormalizes }))
}

fn not_applied(settings: &Map<String, Value>, request: SamplingRequest, samples: bool) -> Vec<String> {
    let mut named = Vec::new();
    for (key, value) in settings.iter().filter(|(_, value)| !value.is_null()) {
        let is_named = match handling(key, settings, request, samples) {
            Some(Handling::Tokens) => token_ids(value).is_none(),
            Some(Handling::NamedUnless(neutral)) => value.as_f64() != Some(neutral),
            Some(Handling::NamedIfSet) => *value != false && value.as_array().is_none_or(|list| !list.is_empty()),
            Some(Handling::Applied | Handling::Harmless) | None => false,
        };
        if is_named {
            named.push(format!("{key} = {value}"));
        }
    }
    named
}

/// Nothing if the key is missing or null.
fn read<'s, T: Deserialize<'s>>(settings: &'s Map<String, Value>, key: &str) -> Result<Option<T>> {
    let Some(value) = settings.get(key) else { return Ok(None) };
    Option::deserialize(value).map_err(|cause| Error::input(format!("the setting {key} cannot be used: {cause}")))
}

fn read_penalty(settings: &Map<String, Value>, key: &str) -> Result<f32> {
    match read(settings, key)?.unwrap_or(1.0_f32) {
        penalty if penalty > 0.0 && penalty.is_finite() => Ok(penalty),
        penalty => Err(Error::input(format!("{key} is a number above zero, not {penalty}"))),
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

    const GREEDY: SamplingRequest =
        SamplingRequest { uses_models_settings: false, top_k: None, top_p: None, temperature: None, seed: 0 };

    fn generation(settings: Value) -> Generation {
        Generation::new(settings.as_object().unwrap(), GREEDY).unwrap()
    }

    #[test]
    fn a_value_that_cannot_be_applied_is_refused_by_name() {
        for (key, value) in [("num_beams", json!(0)), ("repetition_penalty", json!(-1)), ("min_length", json!("9"))] {
            let refused = Generation::new(json!({key: value}).as_object().unwrap(), GREEDY).err().unwrap();
            assert!(refused.to_string().contains(key), "{refused}");
        }
    }

    #[test]
    fn the_models_sampling_applies_only_when_asked_for_and_then_in_place_of_beams() {
        let settings = json!({"do_sample": true, "temperature": 0.5, "num_beams": 4});
        assert!(matches!(generation(settings.clone()).search, Search::Beams(_)));
        let request = SamplingRequest { uses_models_settings: true, ..GREEDY };
        let asked = Generation::new(settings.as_object().unwrap(), request).unwrap();
        assert!(matches!(asked.search, Search::Single(Sampling { top_k: 50, temperature: 0.5, .. })));
        assert_eq!(asked.not_applied, ["num_beams = 4"]);
    }

    #[test]
    fn each_setting_that_would_change_the_text_is_named() {
        let settings = json!({
            "num_beam_groups": 2, "stop_strings": ["\n"], "penalty_alpha": 0.6, "eta_cutoff": 0.001,
            "guidance_scale": 1.5,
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
        let Processors { forced_eos, forced_bos, .. } = generation.processors;
        assert_eq!((generation.eos, forced_eos, forced_bos), (vec![1, 2], vec![9, 4], Some(7)));
    }
}
