//! What transformers changes in a `tokenizer.json` as it loads one.

use lockstep_error::{Error, Result};
use lockstep_files::file_names::TOKENIZER_CONFIG;
use serde_json::{Value, json};
use tokenizers::models::bpe::BPE;
use tokenizers::models::unigram::Unigram;
use tokenizers::normalizers::{NormalizerWrapper, Precompiled};
use tokenizers::pre_tokenizers::PreTokenizerWrapper;
use tokenizers::{Model, ModelWrapper, Tokenizer};

use super::added_tokens::AddedTokens;
use super::class::{Algorithm, Class};
use super::config::{Files, SPECIAL_TOKEN_KEYS, TokenizerConfig, Version, unimplemented_key};
use super::pipeline::{self, Pipeline};
use super::{guarded, invalid};

/// transformers applies `fix_mistral_regex` only to a vocabulary that is larger.
const MISTRAL_FIX_MIN_TOKENS: usize = 100_000;
/// Part of the pattern that `fix_mistral_regex` puts in, as JSON spells it.
const MISTRAL_FIX_PATTERN: &str = r"\\p{Lu}\\p{Lt}";

/// Applies `config` to `tokenizer`, which was parsed from the model's `tokenizer.json`.
pub fn apply(tokenizer: &mut Tokenizer, files: &Files, config: &mut TokenizerConfig) -> Result<()> {
    if !config.has_file {
        return describe_lone_file(tokenizer, files, config);
    }
    if config.version == Version::Five && !fits_class(tokenizer, config.class) {
        fall_back_to_generic(tokenizer, config)?;
    }
    let added = AddedTokens::read(files, config, tokenizer)?.with_class_defaults(config);
    match (config.version, config.class) {
        (Version::Five, Class::Generic) => added.add_to(tokenizer, Vec::new()),
        (Version::Five, _) => rebuild_as_five(tokenizer, &added, config),
        (Version::Four | Version::Unstated, _) => adjust_as_four(tokenizer, &added, config),
    }
}

/// The settings of a tokenizer apart from its vocabulary, to tell whether they were changed.
pub fn outline(tokenizer: &Tokenizer) -> Value {
    let mut added: Vec<_> = tokenizer.get_added_tokens_decoder().into_iter().collect();
    added.sort_by_key(|(id, _)| *id);
    let model = match tokenizer.get_model() {
        ModelWrapper::WordPiece(model) => {
            json!([model.unk_token, model.continuing_subword_prefix, model.max_input_chars_per_word])
        }
        ModelWrapper::BPE(model) => json!(BpeOptions::of(model)),
        ModelWrapper::Unigram(model) => json!([model.byte_fallback(), unknown_id_of(model)]),
        ModelWrapper::WordLevel(_) => Value::Null,
    };
    let steps = json!([tokenizer.get_normalizer(), tokenizer.get_pre_tokenizer(), tokenizer.get_post_processor()]);
    json!([steps, tokenizer.get_decoder(), added, model])
}

/// With no config to say otherwise, the file is the tokenizer. The class's defaults, such as lowercasing, could only
/// spoil it, so the export's config is made to agree with the file.
fn describe_lone_file(tokenizer: &mut Tokenizer, files: &Files, config: &mut TokenizerConfig) -> Result<()> {
    if let Some(NormalizerWrapper::BertNormalizer(normalizer)) = tokenizer.get_normalizer() {
        config.set_if_absent("do_lower_case", normalizer.lowercase);
        config.set_if_absent("strip_accents", normalizer.strip_accents);
        config.set_if_absent("tokenize_chinese_chars", normalizer.handle_chinese_chars);
    }
    if let Some(PreTokenizerWrapper::ByteLevel(byte_level)) = tokenizer.get_pre_tokenizer() {
        config.set_if_absent("add_prefix_space", byte_level.add_prefix_space);
    }
    for key in SPECIAL_TOKEN_KEYS {
        if config.special_text(key).is_some_and(|text| tokenizer.token_to_id(&text).is_none()) {
            config.set_if_absent(key, Value::Null);
        }
    }
    AddedTokens::read(files, config, tokenizer)?.add_to(tokenizer, Vec::new())?;
    if !fits_class(tokenizer, config.class) {
        config.set("tokenizer_class", Class::GENERIC_NAME);
    }
    Ok(())
}

fn fits_class(tokenizer: &Tokenizer, class: Class) -> bool {
    let algorithm = match tokenizer.get_model() {
        ModelWrapper::WordPiece(_) => Some(Algorithm::WordPiece),
        ModelWrapper::BPE(_) => Some(Algorithm::Bpe),
        ModelWrapper::Unigram(_) => Some(Algorithm::Unigram),
        ModelWrapper::WordLevel(_) => None,
    };
    let is_byte_level_llama = class == Class::Llama && is_byte_level(tokenizer.get_pre_tokenizer());
    class == Class::Generic || (algorithm == class.algorithm() && !is_byte_level_llama)
}

fn is_byte_level(pre_tokenizer: Option<&PreTokenizerWrapper>) -> bool {
    match pre_tokenizer {
        Some(PreTokenizerWrapper::ByteLevel(_)) => true,
        Some(PreTokenizerWrapper::Sequence(steps)) => steps.as_ref().iter().any(|step| is_byte_level(Some(step))),
        _ => false,
    }
}

/// For a file that version 5 cannot rebuild as the class.
fn fall_back_to_generic(tokenizer: &Tokenizer, config: &mut TokenizerConfig) -> Result<()> {
    // transformers itself makes this exception, for the many Llama models that are labelled so.
    let is_excused = config.class == Class::Llama && is_byte_level(tokenizer.get_pre_tokenizer());
    let stated_class =
        config.get("tokenizer_class").as_str().filter(|name| Class::from_name(name) == Some(config.class));
    match stated_class {
        Some(_) if is_excused => {}
        Some(name) => {
            return Err(Error::input(format!(
                "tokenizer_class is {name}, and tokenizer.json holds another kind of tokenizer: transformers 4 would \
                 follow the file, and transformers 5 the class"
            ))
            .with_hint(format!("set tokenizer_class to {} in {TOKENIZER_CONFIG}", Class::GENERIC_NAME)));
        }
        None => config.set("tokenizer_class", Class::GENERIC_NAME),
    }
    config.class = Class::Generic;
    Ok(())
}

fn adjust_as_four(tokenizer: &mut Tokenizer, added: &AddedTokens, config: &TokenizerConfig) -> Result<()> {
    if let Some(NormalizerWrapper::BertNormalizer(stored)) = tokenizer.get_normalizer()
        && matches!(config.class, Class::Bert | Class::Mpnet)
    {
        let mut normalizer = pipeline::bert_normalizer(config);
        normalizer.clean_text = stored.clean_text;
        if config.class == Class::Mpnet {
            normalizer.handle_chinese_chars = stored.handle_chinese_chars;
        }
        tokenizer.with_normalizer(Some(normalizer)).map_err(invalid)?;
    }
    if let Some(&PreTokenizerWrapper::ByteLevel(stored)) = tokenizer.get_pre_tokenizer() {
        let default = config.class == Class::Generic && stored.add_prefix_space;
        tokenizer.with_pre_tokenizer(Some(stored.add_prefix_space(config.flag("add_prefix_space", default))));
    }
    added.add_to(tokenizer, Vec::new())?;
    if matches!(config.class, Class::Llama | Class::Gemma) || config.class.usual_language().is_some() {
        let processor = pipeline::post_processor(tokenizer, config)?;
        tokenizer.with_post_processor(Some(processor));
    }

    let asks_for_mistral_fix =
        config.flag("fix_mistral_regex", false) && tokenizer.get_vocab_size(false) > MISTRAL_FIX_MIN_TOKENS;
    if asks_for_mistral_fix && !json!(tokenizer.get_pre_tokenizer()).to_string().contains(MISTRAL_FIX_PATTERN) {
        return Err(unimplemented_key("fix_mistral_regex"));
    }
    Ok(())
}

fn rebuild_as_five(tokenizer: &mut Tokenizer, added: &AddedTokens, config: &TokenizerConfig) -> Result<()> {
    let pipeline = match config.class.algorithm() {
        _ if config.class.reads_sentencepiece() => {
            Pipeline::sentencepiece(config, tokenizer.get_normalizer().and_then(character_map))?
        }
        Some(Algorithm::Bpe) => Pipeline::byte_level(config)?,
        _ => Pipeline::word_piece(config),
    };
    pipeline.install(tokenizer)?;
    if let Some(model) = model_with_class_options(tokenizer.get_model(), config)? {
        tokenizer.with_model(model);
    }
    added.replace_in(tokenizer)?;

    // These classes keep the file's post-processor, and `add_bos_token` and `add_eos_token` are then ignored.
    let keeps_post_processor = match config.class {
        Class::Gpt2 | Class::Qwen2 | Class::Llama | Class::Gemma => true,
        Class::Albert => tokenizer.get_post_processor().is_some(),
        _ => false,
    };
    if !keeps_post_processor {
        let processor = pipeline::post_processor(tokenizer, config)?;
        tokenizer.with_post_processor(Some(processor));
    }
    Ok(())
}

fn character_map(normalizer: &NormalizerWrapper) -> Option<Precompiled> {
    match normalizer {
        NormalizerWrapper::Precompiled(map) => Some(map.clone()),
        NormalizerWrapper::Sequence(steps) => steps.as_ref().iter().find_map(character_map),
        _ => None,
    }
}

/// The model with the options that the class gives it, or nothing if it has them already: a copy is costly.
fn model_with_class_options(model: &ModelWrapper, config: &TokenizerConfig) -> Result<Option<ModelWrapper>> {
    match model {
        ModelWrapper::WordPiece(stored) => {
            let (unknown, prefix, max_characters) = (config.required_text("unk_token")?, "##", 100);
            if stored.unk_token == unknown
                && stored.continuing_subword_prefix == prefix
                && stored.max_input_chars_per_word == max_characters
            {
                return Ok(None);
            }
            let mut model = stored.clone();
            model.unk_token = unknown;
            model.continuing_subword_prefix = prefix.into();
            model.max_input_chars_per_word = max_characters;
            Ok(Some(model.into()))
        }
        ModelWrapper::BPE(stored) => {
            let byte_fallback = matches!(config.class, Class::Llama | Class::Gemma);
            let has_unknown = matches!(config.class, Class::Gemma | Class::Nllb | Class::M2m100);
            let unk_token = config.special_text("unk_token").filter(|_| has_unknown);
            let fuse_unk = byte_fallback || has_unknown;
            let options = BpeOptions { unk_token, fuse_unk, byte_fallback, ..BpeOptions::default() };
            Ok((BpeOptions::of(stored) != options).then(|| options.applied_to(stored.clone()).into()))
        }
        ModelWrapper::Unigram(stored) => {
            let unknown_id = class_unknown_id(stored, config);
            if !stored.byte_fallback() && unknown_id_of(stored) == Some(unknown_id) {
                return Ok(None);
            }
            let tokens = stored.iter().cloned().collect();
            Ok(Some(guarded(|| Unigram::from(tokens, Some(unknown_id as usize), false))?.into()))
        }
        ModelWrapper::WordLevel(_) => Ok(None),
    }
}

/// The id that version 5's class gives to unknown text, whatever the file says.
fn class_unknown_id(model: &Unigram, config: &TokenizerConfig) -> u32 {
    let of_unk_token = config.special_text("unk_token").and_then(|text| model.token_to_id(&text));
    let stated = config.get("unk_id").as_u64().and_then(|id| u32::try_from(id).ok());
    let has_no_score = |id: &u32| model.iter().nth(*id as usize).is_some_and(|(_, score)| *score == 0.0);
    match config.class {
        Class::Albert => 1,
        Class::T5 => 2,
        Class::XlmRoberta | Class::Mbart | Class::Mbart50 => 3,
        Class::Camembert | Class::Marian => of_unk_token.unwrap_or(0),
        Class::DebertaV2 => of_unk_token.filter(has_no_score).or(stated).unwrap_or(1),
        _ => stated.unwrap_or(0),
    }
}

/// The library has no getter for it, so the model is asked for a character that no vocabulary has.
fn unknown_id_of(model: &Unigram) -> Option<u32> {
    Some(guarded(|| model.tokenize("\u{10ffff}")).ok()?.first()?.id)
}

/// All of a BPE model but its vocabulary and merges.
#[derive(Default, PartialEq, serde::Serialize)]
struct BpeOptions {
    dropout: Option<f32>,
    unk_token: Option<String>,
    continuing_subword_prefix: String,
    end_of_word_suffix: String,
    fuse_unk: bool,
    byte_fallback: bool,
    ignore_merges: bool,
}

impl BpeOptions {
    fn of(model: &BPE) -> Self {
        Self {
            dropout: model.dropout,
            unk_token: model.unk_token.clone(),
            continuing_subword_prefix: model.continuing_subword_prefix.clone().unwrap_or_default(),
            end_of_word_suffix: model.end_of_word_suffix.clone().unwrap_or_default(),
            fuse_unk: model.fuse_unk,
            byte_fallback: model.byte_fallback,
            ignore_merges: model.ignore_merges,
        }
    }

    fn applied_to(self, mut model: BPE) -> BPE {
        model.dropout = self.dropout;
        model.unk_token = self.unk_token;
        model.continuing_subword_prefix = Some(self.continuing_subword_prefix);
        model.end_of_word_suffix = Some(self.end_of_word_suffix);
        model.fuse_unk = self.fuse_unk;
        model.byte_fallback = self.byte_fallback;
        model.ignore_merges = self.ignore_merges;
        model
    }
}
