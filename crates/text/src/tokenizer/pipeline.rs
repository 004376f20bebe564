//! The steps that each class puts around its vocabulary: normalizer, pre-tokenizer, post-processor and decoder.
//!
//! Version 5 has these in each class's `__init__`, and version 4 in `convert_slow_tokenizer.py`.

use lockstep_error::{Error, Result};
use tokenizers::decoders::{self, DecoderWrapper};
use tokenizers::normalizers::replace::ReplacePattern;
use tokenizers::normalizers::{
    self, BertNormalizer, Lowercase, NFC, NFKD, NormalizerWrapper, Precompiled, Prepend, Replace, Strip, StripAccents,
};
use tokenizers::pre_tokenizers::bert::BertPreTokenizer;
use tokenizers::pre_tokenizers::byte_level::ByteLevel;
use tokenizers::pre_tokenizers::metaspace::{Metaspace, PrependScheme};
use tokenizers::pre_tokenizers::punctuation::Punctuation;
use tokenizers::pre_tokenizers::split::{Split, SplitPattern};
use tokenizers::pre_tokenizers::whitespace::WhitespaceSplit;
use tokenizers::pre_tokenizers::{self, PreTokenizerWrapper};
use tokenizers::processors::roberta::RobertaProcessing;
use tokenizers::processors::template::TemplateProcessing;
use tokenizers::{PostProcessorWrapper, SplitDelimiterBehavior};

use super::class::{Algorithm, Class};
use super::config::{TokenizerConfig, Version};
use super::{invalid, languages};

/// What SentencePiece writes for a space.
const METASPACE: char = '▁';
const QWEN_WORDS: &str =
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";

/// The steps that need no token's id.
pub struct Pipeline {
    pub normalizer: Option<NormalizerWrapper>,
    pub pre_tokenizer: Option<PreTokenizerWrapper>,
    pub decoder: DecoderWrapper,
}

impl Pipeline {
    pub fn word_piece(config: &TokenizerConfig) -> Self {
        Self {
            normalizer: Some(bert_normalizer(config).into()),
            pre_tokenizer: Some(BertPreTokenizer.into()),
            decoder: decoders::wordpiece::WordPiece::default().into(),
        }
    }

    pub fn byte_level(config: &TokenizerConfig) -> Result<Self> {
        let byte_level = ByteLevel::default().add_prefix_space(config.flag("add_prefix_space", false));
        let pre_tokenizer = if config.class == Class::Qwen2 {
            let pattern = SplitPattern::Regex(QWEN_WORDS.into());
            let words = Split::new(pattern, SplitDelimiterBehavior::Isolated, false).map_err(invalid)?;
            pre_tokenizers_in_turn(vec![words.into(), byte_level.use_regex(false).into()])
        } else {
            byte_level.into()
        };
        // Byte pairs under BERT's special tokens are ModernBERT's.
        let composes = matches!(config.class, Class::Qwen2 | Class::Bert);
        Ok(Self {
            normalizer: composes.then(|| NFC.into()),
            pre_tokenizer: Some(pre_tokenizer),
            decoder: ByteLevel::default().into(),
        })
    }

    /// `character_map` is the normalization that the SentencePiece model was trained with.
    pub fn sentencepiece(config: &TokenizerConfig, character_map: Option<Precompiled>) -> Result<Self> {
        match config.class {
            Class::Llama => return Self::llama(config),
            Class::Gemma => return Self::gemma(),
            _ => {}
        }
        let metaspace = Metaspace::new(METASPACE, prepend_scheme(config), true);
        let mut splits: Vec<PreTokenizerWrapper> = Vec::new();
        if config.class == Class::DebertaV2 {
            if config.flag("split_by_punct", false) {
                splits.push(Punctuation::new(SplitDelimiterBehavior::Isolated).into());
            }
        } else if splits_at_white_space(config) {
            splits.push(WhitespaceSplit.into());
        }
        splits.push(metaspace.clone().into());

        let mut steps = match config.class {
            Class::Albert | Class::Xlnet => albert_normalizers(config, character_map)?,
            Class::DebertaV2 => deberta_normalizers(config, character_map)?,
            // transformers runs SentencePiece itself, which drops spaces at the ends and joins those in a row.
            Class::Marian | Class::M2m100 => {
                let spaces = [replace_regex(r"\A +| +\z", "")?, replace_regex(" {2,}", " ")?];
                character_map.into_iter().map(Into::into).chain(spaces).collect()
            }
            Class::Nllb | Class::Mbart | Class::Mbart50 if config.version != Version::Four => {
                translator_normalizers(config, character_map)?
            }
            _ => plain_normalizers(config, character_map)?,
        };
        let normalizer = if steps.len() > 1 { Some(normalizers::Sequence::new(steps).into()) } else { steps.pop() };
        Ok(Self { normalizer, pre_tokenizer: Some(pre_tokenizers_in_turn(splits)), decoder: metaspace.into() })
    }

    /// For a model with byte fallback that no class adapts.
    pub fn as_trained(config: &TokenizerConfig, character_map: Option<Precompiled>, spaces: Spaces) -> Result<Self> {
        let mut steps: Vec<NormalizerWrapper> = character_map.into_iter().map(Into::into).collect();
        if spaces.removes_extra {
            steps.extend([replace_regex(r"\A +| +\z", "")?, replace_regex(" {2,}", " ")?]);
        }
        steps.push(replace_text(" ", &METASPACE.to_string())?);
        let is_legacy = config.flag("legacy", true);
        if spaces.adds_first && is_legacy {
            // The pre-tokenizer adds none to a text that starts with one, and SentencePiece does.
            steps.push(replace_regex(&format!(r"\A{METASPACE}"), &METASPACE.to_string().repeat(2))?);
        }
        let scheme = if is_legacy { PrependScheme::Always } else { PrependScheme::First };
        Ok(Self {
            normalizer: Some(normalizers::Sequence::new(steps).into()),
            pre_tokenizer: spaces.adds_first.then(|| Metaspace::new(METASPACE, scheme, false).into()),
            decoder: byte_fallback_decoder(spaces.adds_first)?,
        })
    }

    fn llama(config: &TokenizerConfig) -> Result<Self> {
        let adds_space = adds_prefix_space(config);
        let decoder = byte_fallback_decoder(adds_space)?;
        if config.version == Version::Four && config.flag("legacy", true) {
            let mut steps = Vec::new();
            if adds_space {
                steps.push(Prepend::new(METASPACE.into()).into());
            }
            steps.push(replace_text(" ", &METASPACE.to_string())?);
            let normalizer = Some(normalizers::Sequence::new(steps).into());
            return Ok(Self { normalizer, pre_tokenizer: None, decoder });
        }
        let metaspace = Metaspace::new(METASPACE, prepend_scheme(config), false);
        Ok(Self { normalizer: None, pre_tokenizer: Some(metaspace.into()), decoder })
    }

    fn gemma() -> Result<Self> {
        let words = Split::new(" ", SplitDelimiterBehavior::MergedWithPrevious, false).map_err(invalid)?;
        Ok(Self {
            normalizer: Some(replace_text(" ", &METASPACE.to_string())?),
            pre_tokenizer: Some(words.into()),
            decoder: byte_fallback_decoder(false)?,
        })
    }

    pub fn install(self, tokenizer: &mut tokenizers::Tokenizer) -> Result<()> {
        tokenizer.with_normalizer(self.normalizer).map_err(invalid)?;
        tokenizer.with_pre_tokenizer(self.pre_tokenizer).with_decoder(Some(self.decoder));
        Ok(())
    }
}

/// What a SentencePiece model does with spaces.
pub struct Spaces {
    pub adds_first: bool,
    pub removes_extra: bool,
}

fn byte_fallback_decoder(strips_first_space: bool) -> Result<DecoderWrapper> {
    let mut steps: Vec<DecoderWrapper> = vec![
        Replace::new(METASPACE.to_string(), " ").map_err(invalid)?.into(),
        decoders::byte_fallback::ByteFallback::new().into(),
        decoders::fuse::Fuse::new().into(),
    ];
    if strips_first_space {
        steps.push(decoders::strip::Strip::new(' ', 1, 0).into());
    }
    Ok(decoders::sequence::Sequence::new(steps).into())
}

pub fn bert_normalizer(config: &TokenizerConfig) -> BertNormalizer {
    let (cleans_text, splits_chinese) = (true, config.flag("tokenize_chinese_chars", true));
    let (strips_accents, lowercases) = (config.optional_flag("strip_accents"), config.flag("do_lower_case", true));
    BertNormalizer::new(cleans_text, splits_chinese, strips_accents, lowercases)
}

/// Of a SentencePiece tokenizer. Version 4 takes a null for no, and version 5 for the default.
fn adds_prefix_space(config: &TokenizerConfig) -> bool {
    let is_null_for_no = config.version == Version::Four && config.has("add_prefix_space");
    config.flag("add_prefix_space", !is_null_for_no)
}

/// Where a SentencePiece tokenizer puts a space that the text does not have.
fn prepend_scheme(config: &TokenizerConfig) -> PrependScheme {
    use PrependScheme::{Always, First, Never};
    let adds_space = adds_prefix_space(config);
    let is_four = config.version == Version::Four;
    let by_legacy = |default| match (adds_space, config.flag("legacy", default)) {
        (false, _) => Never,
        (true, true) => Always,
        (true, false) => First,
    };
    match config.class {
        Class::Llama => by_legacy(is_four),
        Class::T5 if is_four => by_legacy(true),
        Class::XlmRoberta | Class::Camembert | Class::Albert if !is_four && !adds_space => Never,
        Class::DebertaV2 if !is_four && !adds_space => First,
        _ => Always,
    }
}

fn splits_at_white_space(config: &TokenizerConfig) -> bool {
    match config.class {
        Class::Marian | Class::M2m100 | Class::Nllb | Class::Mbart50 => false,
        _ => config.version != Version::Four,
    }
}

/// Of version 5.
fn translator_normalizers(
    config: &TokenizerConfig,
    character_map: Option<Precompiled>,
) -> Result<Vec<NormalizerWrapper>> {
    let mut steps = Vec::from_iter(character_map.map(NormalizerWrapper::from));
    match config.class {
        Class::Nllb if steps.is_empty() => {}
        Class::Nllb => steps.push(replace_regex(" {2,}", " ")?),
        Class::Mbart => steps.extend([Strip::new(false, true).into(), replace_regex(" {2,}", &METASPACE.to_string())?]),
        _ => steps.extend([Strip::new(false, true).into(), replace_regex(" {2,}", " ")?]),
    }
    Ok(steps)
}

fn plain_normalizers(config: &TokenizerConfig, character_map: Option<Precompiled>) -> Result<Vec<NormalizerWrapper>> {
    let mut steps = Vec::from_iter(character_map.map(NormalizerWrapper::from));
    if config.version == Version::Four {
        steps.extend([Strip::new(false, true).into(), replace_regex(" {2,}", &METASPACE.to_string())?]);
    }
    Ok(steps)
}

/// XLNet's too.
fn albert_normalizers(config: &TokenizerConfig, character_map: Option<Precompiled>) -> Result<Vec<NormalizerWrapper>> {
    let (is_albert, is_four) = (config.class == Class::Albert, config.version == Version::Four);
    let mut steps = vec![replace_text("``", "\"")?, replace_text("''", "\"")?];
    // Version 5's XLNet ignores the switch.
    let keeps_accents = config.flag("keep_accents", false) && (is_albert || is_four);
    if !keeps_accents {
        steps.extend([NFKD.into(), StripAccents.into()]);
    }
    if config.flag("do_lower_case", is_albert) {
        steps.push(Lowercase.into());
    }
    steps.extend(character_map.map(NormalizerWrapper::from));
    if is_four {
        steps.push(replace_regex(" {2,}", " ")?);
    }
    Ok(steps)
}

fn deberta_normalizers(config: &TokenizerConfig, character_map: Option<Precompiled>) -> Result<Vec<NormalizerWrapper>> {
    let mut steps: Vec<NormalizerWrapper> = Vec::new();
    if config.flag("do_lower_case", false) {
        steps.push(Lowercase.into());
    }
    if config.version == Version::Four {
        steps.push(Strip::new(true, true).into());
        steps.extend(character_map.map(NormalizerWrapper::from));
        steps.push(replace_regex(" {2,}", " ")?);
    } else if let Some(character_map) = character_map {
        steps.extend([character_map.into(), Strip::new(false, true).into(), replace_regex(" {2,}", " ")?]);
    } else {
        steps.extend([replace_regex(r"\s{2,}|[\n\r\t]", " ")?, NFC.into(), Strip::new(false, true).into()]);
    }
    Ok(steps)
}

fn replace_text(text: &str, with: &str) -> Result<NormalizerWrapper> {
    Ok(Replace::new(text, with).map_err(invalid)?.into())
}

fn replace_regex(pattern: &str, with: &str) -> Result<NormalizerWrapper> {
    Ok(Replace::new(ReplacePattern::Regex(pattern.into()), with).map_err(invalid)?.into())
}

fn pre_tokenizers_in_turn(steps: Vec<PreTokenizerWrapper>) -> PreTokenizerWrapper {
    pre_tokenizers::sequence::Sequence::new(steps).into()
}

/// What puts the class's special tokens around a text and around a pair. The tokens must have been added.
pub fn post_processor(tokenizer: &tokenizers::Tokenizer, config: &TokenizerConfig) -> Result<PostProcessorWrapper> {
    let is_four = config.version == Version::Four;
    let template = |single, pair| template(tokenizer, config, single, pair);
    let states_bos_or_eos = config.has("add_bos_token") || config.has("add_eos_token");
    // Version 5's ALBERT sets its template up before the base class reads these keys, which then replace it.
    let follows_keys = config.class == Class::Albert && config.version == Version::Five && states_bos_or_eos;
    match if follows_keys { Class::Generic } else { config.class } {
        Class::Bert | Class::Albert | Class::DebertaV2 => template("cls $A sep", "cls $A sep $B:1 sep:1"),
        Class::Mpnet if is_four => template("cls $A sep", "cls $A sep sep $B:1 sep:1"),
        Class::Mpnet | Class::Roberta => {
            let is_roberta = config.class == Class::Roberta;
            let sep = token_with_id(tokenizer, config, "sep_token")?;
            let cls = token_with_id(tokenizer, config, "cls_token")?;
            let processor = RobertaProcessing::new(sep, cls)
                .trim_offsets(!is_roberta || config.flag("trim_offsets", true))
                .add_prefix_space(is_roberta && config.flag("add_prefix_space", false));
            Ok(processor.into())
        }
        Class::XlmRoberta | Class::Camembert => template("bos $A eos", "bos $A eos eos $B eos"),
        Class::Xlnet => template("$A sep cls:2", "$A sep $B:1 sep:1 cls:2"),
        Class::T5 => template("$A eos", "$A eos $B eos"),
        Class::Marian => template("$A eos", "$A $B eos"),
        Class::Mbart => template("$A eos language", "$A $B eos language"),
        Class::Nllb if config.flag("legacy_behaviour", false) => template("$A eos language", "$A $B eos language"),
        Class::Nllb | Class::Mbart50 | Class::M2m100 => template("language $A eos", "language $A $B eos"),
        Class::Gpt2 if is_four && config.flag("add_bos_token", false) => template("bos $A", "bos $A $B:1"),
        Class::Gpt2 | Class::Qwen2 if is_four => Ok(bare_post_processor()),
        Class::Gpt2 | Class::Qwen2 | Class::Llama | Class::Gemma | Class::Generic => {
            let bos_by_default = matches!(config.class, Class::Llama | Class::Gemma) && config.version != Version::Five;
            let adds_bos = config.flag("add_bos_token", bos_by_default) && config.special_text("bos_token").is_some();
            let adds_eos = config.flag("add_eos_token", false) && config.special_text("eos_token").is_some();
            match (adds_bos, adds_eos) {
                (true, true) => template("bos $A eos", "bos $A eos bos:1 $B:1 eos:1"),
                (true, false) => template("bos $A", "bos $A bos:1 $B:1"),
                (false, true) => template("$A eos", "$A eos $B:1 eos:1"),
                (false, false) => template("$A", "$A $B:1"),
            }
        }
    }
}

/// Adds no token.
fn bare_post_processor() -> PostProcessorWrapper {
    ByteLevel::default().trim_offsets(false).into()
}

/// `single` and `pair` are in the library's notation, with a role such as `cls` in the place of each token's text.
fn template(
    tokenizer: &tokenizers::Tokenizer,
    config: &TokenizerConfig,
    single: &str,
    pair: &str,
) -> Result<PostProcessorWrapper> {
    let mut special_tokens = Vec::new();
    let mut spell_out = |outline: &str| -> Result<Vec<String>> {
        let mut pieces = Vec::new();
        for piece in outline.split(' ') {
            let (role, segment) = piece.split_once(':').unwrap_or((piece, "0"));
            if role.starts_with('$') {
                pieces.push(format!("{role}:{segment}"));
            } else {
                let (text, id) = token_with_id(tokenizer, config, &format!("{role}_token"))?;
                pieces.push(format!("{text}:{segment}"));
                special_tokens.push((text, id));
            }
        }
        Ok(pieces)
    };
    let (single, pair) = (spell_out(single)?, spell_out(pair)?);
    let mut builder = TemplateProcessing::builder();
    builder.try_single(single).map_err(invalid)?.try_pair(pair).map_err(invalid)?.special_tokens(special_tokens);
    Ok(builder.build().map_err(invalid)?.into())
}

fn token_with_id(tokenizer: &tokenizers::Tokenizer, config: &TokenizerConfig, key: &str) -> Result<(String, u32)> {
    // Version 4's converters of SentencePiece models spell these tokens out, whatever the config names.
    // The translators then set them anew.
    let is_translator = config.class == Class::Marian || config.class.usual_language().is_some();
    let is_fixed =
        config.version == Version::Four && config.class.algorithm() == Some(Algorithm::Unigram) && !is_translator;
    let text = match (config.class.default_token(key), languages::source_token(config)) {
        (_, Some(language)) if key == "language_token" => language,
        (Some(usual), _) if is_fixed => usual.to_owned(),
        _ => config.required_text(key)?,
    };
    let id = tokenizer.token_to_id(&text);
    let id = id.ok_or_else(|| Error::input(format!("the tokenizer's {key}, {text:?}, is not in its vocabulary")))?;
    Ok((text, id))
}
