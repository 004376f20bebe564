//! From a model's files to a tokenizer.

use std::path::Path;

use lockstep_error::{Error, Result};
use lockstep_files::file_names::{TOKENIZER_JSON, TRANSFORMER_SETTINGS};
use lockstep_files::read_text;
use serde_json::Value;
use tokenizers::normalizers::NormalizerWrapper;
use tokenizers::{PaddingDirection, TruncationDirection};

use super::chat::{self, ChatTemplate};
use super::class::Class;
use super::config::{Files, Json, SPECIAL_TOKEN_KEYS, TokenizerConfig, Version, unimplemented_key};
use super::sentence::SentenceConfig;
use super::vocabulary::VocabularyFile;
use super::{Baked, Tokenizer, guarded, invalid, overrides};

/// A model's tokenizer files, and what the rest of the model says about them.
#[derive(Clone, Copy)]
pub struct TokenizerSource<'a> {
    pub files: &'a Files,
    /// The model's `config.json`, for `tokenizer_class` and `transformers_version`.
    pub model_config: &'a Json,
    /// The class to use where the files name none, such as `BertTokenizer`.
    pub default_class: Option<&'a str>,
    /// The class in which transformers 5 loads this model's `tokenizer.json`, whichever one the files name.
    pub imposed_class: Option<&'a str>,
    /// Whether the model is given a text's own tokens alone, without special ones around them.
    pub is_bare: bool,
    /// The most tokens that the model takes.
    pub positions: Option<usize>,
    /// Overrides what the files say about case.
    pub lowercase: Option<bool>,
}

#[derive(Debug)]
pub enum Loaded {
    Ready(Box<Tokenizer>),
    /// The files hold no vocabulary.
    Missing,
    /// The files are for a class that is not implemented.
    Unsupported {
        class: String,
    },
}

/// What other programs make of a model's tokenizer files.
#[derive(Debug)]
pub struct OtherReadings {
    /// The `tokenizer.json` as it stands.
    pub file: Option<Tokenizer>,
    /// As each version of transformers loads the files, without sentence-transformers.
    pub by_version: Vec<Tokenizer>,
}

/// One way to read the files.
#[derive(Clone, Copy)]
struct Reading {
    /// Nothing for the version that saved them.
    version: Option<Version>,
    adds_class_tokens: bool,
}

impl Reading {
    const USUAL: Self = Self { version: None, adds_class_tokens: true };
}

impl Loaded {
    pub fn into_tokenizer(self) -> Option<Tokenizer> {
        match self {
            Self::Ready(tokenizer) => Some(*tokenizer),
            Self::Missing | Self::Unsupported { .. } => None,
        }
    }
}

impl Tokenizer {
    /// A `tokenizer.json` as it stands, which is how a service that loads nothing else has it.
    pub fn from_file(path: &Path) -> Result<Self> {
        let text = read_text(path)?;
        let mut inner: tokenizers::Tokenizer =
            guarded(|| text.parse()).map_err(|error| error.within(path.display()))?;
        let baked = Baked { truncation: inner.get_truncation().cloned(), padding: inner.get_padding().cloned() };
        inner.with_padding(None).with_truncation(None).map_err(invalid)?;
        Ok(Self { baked, ..Self::new(inner, TokenizerConfig::empty())? })
    }
}

impl TokenizerSource<'_> {
    /// The tokenizer as the version of transformers that saved the model loads it, and sentence-transformers after it.
    pub fn load(&self) -> Result<Loaded> {
        self.load_as(Reading::USUAL, None)
    }

    /// Like [`Self::load`], for the files of an export, whose `tokenizer.json` was already parsed into `file`.
    ///
    /// The further special tokens that a class adds by itself, such as XLNet's `<eop>`, are left out. transformers adds
    /// them over a `tokenizer.json` and not over a vocabulary, so they would tell a right export from its source.
    pub fn load_export(&self, file: Option<Tokenizer>) -> Result<Loaded> {
        self.load_as(Reading { adds_class_tokens: false, ..Reading::USUAL }, file)
    }

    /// A reading that fails is left out, since nobody can have it in use.
    pub fn other_readings(&self) -> OtherReadings {
        let mut files = self.files.clone();
        files.remove(TRANSFORMER_SETTINGS);
        let plain = TokenizerSource { files: &files, ..*self };
        let file = files.get(TOKENIZER_JSON).and_then(|path| Tokenizer::from_file(path).ok());

        let mut by_version = Vec::new();
        for version in [Version::Four, Version::Five, Version::Unstated] {
            let loaded = plain.load_as(Reading { version: Some(version), ..Reading::USUAL }, file.clone());
            by_version.extend(loaded.ok().and_then(Loaded::into_tokenizer));
        }
        OtherReadings { file, by_version }
    }

    fn load_as(&self, reading: Reading, parsed: Option<Tokenizer>) -> Result<Loaded> {
        let file_path = self.files.get(TOKENIZER_JSON);
        if file_path.is_none() && VocabularyFile::find(self.files, Class::Generic).is_none() {
            return Ok(Loaded::Missing);
        }
        let sentence = SentenceConfig::read(self.files)?;
        let mut config = TokenizerConfig::read(self.files)?;
        config.version = reading.version.unwrap_or_else(|| self.saved_version(&config));
        config.adds_class_tokens = reading.adds_class_tokens || file_path.is_none();
        sentence.override_config(&mut config, self.positions);
        if let Some(lowercase) = self.lowercase {
            config.set("do_lower_case", lowercase);
        }

        let stated_class = self.stated_class(&config);
        let unknown_class = stated_class.clone().filter(|name| Class::from_name(name).is_none());
        if let Some(class) = unknown_class.clone()
            && (file_path.is_none() || Class::exists_only_in_python(&class))
        {
            return Ok(Loaded::Unsupported { class });
        }
        config.class = self.class(stated_class.as_deref(), config.version);
        let imposed = self.imposed_class.filter(|_| file_path.is_none() && config.version == Version::Five);
        if imposed.is_some_and(|name| Class::from_name(name).is_none_or(|class| class == Class::Generic)) {
            config.follows_sentencepiece_model = true;
            config.set_if_absent("padding_side", "right");
        }
        config.refuse_unimplemented()?;

        let vocabulary = VocabularyFile::find(self.files, config.class);
        let mut tokenizer = match (file_path, vocabulary) {
            (_, Some(vocabulary)) if file_path.is_none() || prefers_vocabulary(&config) => {
                state_prefix_space(&mut config, file_path.is_some());
                let mut inner = vocabulary.build(self.files, &mut config)?;
                sentence.add_lowercasing(&mut inner)?;
                Tokenizer { differs_from_file: true, ..Tokenizer::new(inner, config)? }
            }
            (Some(path), _) => {
                let file = parsed.map_or_else(|| Tokenizer::from_file(path), Ok)?;
                self.apply_to_file(file, config, &sentence)?
            }
            (None, _) => return Ok(Loaded::Missing),
        };
        tokenizer.unknown_class = unknown_class;
        self.finish(&mut tokenizer, &sentence)?;
        Ok(Loaded::Ready(Box::new(tokenizer)))
    }

    fn saved_version(&self, config: &TokenizerConfig) -> Version {
        let stated = self.model_config.get("transformers_version").and_then(Value::as_str);
        match stated.and_then(|version| version.split('.').next()?.parse::<u32>().ok()) {
            Some(5..) => Version::Five,
            Some(_) => Version::Four,
            // Only version 5 writes this key.
            None if config.has("backend") => Version::Five,
            None => Version::Unstated,
        }
    }

    fn stated_class(&self, config: &TokenizerConfig) -> Option<String> {
        let in_model_config = self.model_config.get("tokenizer_class").and_then(Value::as_str);
        config.get("tokenizer_class").as_str().or(in_model_config).map(String::from)
    }

    fn class(&self, stated: Option<&str>, version: Version) -> Class {
        let default = self.default_class.and_then(Class::from_name);
        if self.files.contains_key(TOKENIZER_JSON) {
            let imposed = self.imposed_class.filter(|_| version == Version::Five);
            let named = imposed.or(stated).map_or(default, Class::from_name);
            return named.unwrap_or(Class::Generic);
        }
        // The generic class cannot say how a bare vocabulary is used.
        let mut candidates = [stated.and_then(Class::from_name), default].into_iter().flatten();
        candidates.find(|class| *class != Class::Generic).unwrap_or(Class::Bert)
    }

    fn apply_to_file(
        &self,
        file: Tokenizer,
        mut config: TokenizerConfig,
        sentence: &SentenceConfig,
    ) -> Result<Tokenizer> {
        let Tokenizer { mut inner, baked, .. } = file;
        let before = overrides::outline(&inner);
        keep_baked_settings(&baked, &mut config);
        if self.is_bare {
            inner.with_post_processor(None::<tokenizers::PostProcessorWrapper>);
            if let Some(truncation) = &baked.truncation {
                config.set("model_max_length", truncation.max_length);
            }
        } else {
            overrides::apply(&mut inner, self.files, &mut config)?;
        }
        if let Some(lowercase) = self.lowercase {
            force_case(&mut inner, &config, lowercase)?;
        }
        sentence.add_lowercasing(&mut inner)?;
        let is_baked = baked.truncation.is_some() || baked.padding.is_some();
        let differs_from_file = is_baked || overrides::outline(&inner) != before;
        Ok(Tokenizer { differs_from_file, ..Tokenizer::new(inner, config)? })
    }

    /// Applies the settings that no `tokenizer.json` holds.
    fn finish(&self, tokenizer: &mut Tokenizer, sentence: &SentenceConfig) -> Result<()> {
        let config = &mut tokenizer.config;
        if config.flag("split_special_tokens", false) {
            tokenizer.inner.set_encode_special_tokens(true);
            tokenizer.differs_from_file = true;
        }
        // Some consumers need these stated, where transformers would take its class's defaults.
        if !config.has_file || !config.has("pad_token") {
            for key in SPECIAL_TOKEN_KEYS {
                if let Some(text) = config.special_text(key).filter(|text| tokenizer.inner.token_to_id(text).is_some())
                {
                    config.set_if_absent(key, text);
                }
            }
        }
        if let Some(limit) = config.max_length().or(self.positions) {
            config.set("model_max_length", limit);
        }

        tokenizer.prompts = sentence.prompts.clone();
        tokenizer.chat_source = chat::read_source(self.files, config)?;
        if let Some(options) = &sentence.chat {
            if config.flag("sanitize_control_tokens", false) {
                return Err(unimplemented_key("sanitize_control_tokens"));
            }
            let Some(source) = &tokenizer.chat_source else {
                return Err(Error::input(format!(
                    "{TRANSFORMER_SETTINGS} asks for a chat template, and there is none"
                ))
                .with_hint("put the model's chat_template.jinja beside its tokenizer"));
            };
            tokenizer.chat = Some(ChatTemplate::new(source, options, config)?);
        }
        Ok(())
    }
}

/// Whether transformers sets a `tokenizer.json` aside, and reads the vocabulary file.
fn prefers_vocabulary(config: &TokenizerConfig) -> bool {
    if config.class.has_separate_ids() {
        return true;
    }
    let states_prefix_space = config.optional_flag("add_prefix_space").is_some();
    let is_converted_for_it = matches!(config.class, Class::Llama | Class::T5) && states_prefix_space;
    let has_converter = config.class != Class::Generic;
    config.version == Version::Four && has_converter && (config.flag("from_slow", false) || is_converted_for_it)
}

/// With `from_slow`, version 4's Llama and T5 add a space by default only where there is no `tokenizer.json`. An export
/// always has one, so its config must state what the model's left open.
fn state_prefix_space(config: &mut TokenizerConfig, has_tokenizer_json: bool) {
    if matches!(config.class, Class::Llama | Class::T5) && prefers_vocabulary(config) {
        config.set_if_absent("add_prefix_space", !has_tokenizer_json);
    }
}

/// transformers takes its defaults from a file's own truncation and padding. The export's file has neither.
fn keep_baked_settings(baked: &Baked, config: &mut TokenizerConfig) {
    if baked.truncation.as_ref().is_some_and(|truncation| truncation.direction == TruncationDirection::Left) {
        config.set_if_absent("truncation_side", "left");
    }
    if let Some(padding) = &baked.padding {
        let is_left = matches!(padding.direction, PaddingDirection::Left);
        config.set_if_absent("padding_side", if is_left { "left" } else { "right" });
        if config.special_token("pad_token").is_none() {
            config.set_if_absent("pad_token", padding.pad_token.as_str());
        }
    }
}

fn force_case(tokenizer: &mut tokenizers::Tokenizer, config: &TokenizerConfig, lowercase: bool) -> Result<()> {
    if let Some(&NormalizerWrapper::BertNormalizer(mut normalizer)) = tokenizer.get_normalizer() {
        normalizer.lowercase = lowercase;
        tokenizer.with_normalizer(Some(normalizer)).map_err(invalid)?;
        return Ok(());
    }
    let has_switch = matches!(config.class, Class::Albert | Class::Xlnet | Class::DebertaV2);
    if has_switch && config.version == Version::Five && config.has_file {
        return Ok(());
    }
    Err(Error::input("--lowercase cannot change this tokenizer.json, which is not BERT's"))
}
