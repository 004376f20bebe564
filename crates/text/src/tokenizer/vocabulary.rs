//! Builds a tokenizer from the files that came before `tokenizer.json`, step for step as transformers does.

use std::path::Path;

use lockstep_error::{Error, Result};
use lockstep_files::file_names::{SENTENCEPIECE, SOURCE_PIECES};
use lockstep_files::{read_json, read_text};
use tokenizers::models::bpe::{BPE, Merges, Vocab};
use tokenizers::models::wordpiece::WordPiece;
use tokenizers::{AddedToken, ModelWrapper};

use super::added_tokens::AddedTokens;
use super::class::{Algorithm, Class};
use super::config::{Files, Json, TokenizerConfig, Version};
use super::pipeline::{self, Pipeline};
use super::{guarded, sentencepiece};

/// Writing a tokenizer takes time and memory for every id up to the highest.
const MAX_TOKENS: u32 = 1 << 24;

/// The file that holds a vocabulary.
#[derive(Clone, Copy)]
pub enum VocabularyFile<'a> {
    WordPiece(&'a Path),
    ByteLevel(&'a Path),
    SentencePiece(&'a Path),
    /// A SentencePiece model, and the `vocab.json` that gives its pieces their ids.
    Renumbered {
        pieces: &'a Path,
        ids: &'a Path,
    },
}

/// A tokenizer that still lacks its added tokens and its post-processor.
pub struct Parts {
    pub model: ModelWrapper,
    pub pipeline: Pipeline,
    /// The tokens that the vocabulary file itself marks as never to be split.
    pub reserved_tokens: Vec<AddedToken>,
}

impl<'a> VocabularyFile<'a> {
    /// The file that `class` reads, or else any other.
    pub fn find(files: &'a Files, class: Class) -> Option<Self> {
        let first_of = |names: &[&str]| names.iter().find_map(|name| files.get(*name)).map(|path| path.as_path());
        if class.has_separate_ids() {
            let pieces = first_of(&[SOURCE_PIECES]).or(first_of(&SENTENCEPIECE))?;
            return Some(Self::Renumbered { pieces, ids: first_of(&["vocab.json"])? });
        }
        let sentencepiece = first_of(&SENTENCEPIECE).map(Self::SentencePiece);
        let byte_level = first_of(&["vocab.json", "encoder.json"]).map(Self::ByteLevel);
        let word_piece = first_of(&["vocab.txt"]).map(Self::WordPiece);
        let preferred = match class.algorithm() {
            _ if class.reads_sentencepiece() => sentencepiece,
            Some(Algorithm::Bpe) => byte_level,
            _ => word_piece,
        };
        preferred.or(sentencepiece).or(byte_level).or(word_piece)
    }

    pub fn build(self, files: &Files, config: &mut TokenizerConfig) -> Result<tokenizers::Tokenizer> {
        let (path, parts) = match self {
            Self::WordPiece(path) => (path, read_word_pieces(path, config)?),
            Self::ByteLevel(path) => (path, read_byte_pairs(path, files, config)?),
            Self::SentencePiece(path) => (path, sentencepiece::read(path, config)?),
            Self::Renumbered { pieces, ids } => (ids, sentencepiece::read_renumbered(pieces, read_ids(ids)?, config)?),
        };
        let mut tokenizer = tokenizers::Tokenizer::new(parts.model);
        parts.pipeline.install(&mut tokenizer)?;
        let mut added = AddedTokens::read(files, config, &tokenizer)?;
        // Version 5 takes a SentencePiece model's control pieces in their place.
        if config.version == Version::Four {
            added = added.with_class_defaults(config).with_slow_class_switches(config);
        }
        added.add_to(&mut tokenizer, parts.reserved_tokens).map_err(|error| error.within(path.display()))?;
        added.check_ids(&tokenizer)?;
        let processor = pipeline::post_processor(&tokenizer, config).map_err(|error| error.within(path.display()))?;
        tokenizer.with_post_processor(Some(processor));
        Ok(tokenizer)
    }
}

fn read_word_pieces(path: &Path, config: &mut TokenizerConfig) -> Result<Parts> {
    let mut vocabulary = Vocab::default();
    for (line, id) in read_text(path)?.lines().zip(0..) {
        // Version 4 keeps a token that is, or ends in, white space such as U+2028.
        let token = if config.version == Version::Four { line } else { line.trim_end() };
        vocabulary.insert(token.into(), id);
    }
    let unknown = config.required_text("unk_token")?;
    if !vocabulary.contains_key(&unknown) {
        return Err(Error::input(format!("{} has no line {unknown}", path.display())));
    }
    // An uncased vocabulary has capitals only in its few special tokens.
    let capitalized = vocabulary.keys().filter(|token| token.starts_with(|first: char| first.is_ascii_uppercase()));
    let looks_uncased = capitalized.count() * 100 <= vocabulary.len();
    config.set("do_lower_case", config.flag("do_lower_case", looks_uncased));

    let model = guarded(|| WordPiece::builder().vocab(vocabulary).unk_token(unknown).build())?;
    Ok(Parts { model: model.into(), pipeline: Pipeline::word_piece(config), reserved_tokens: Vec::new() })
}

fn read_byte_pairs(path: &Path, files: &Files, config: &TokenizerConfig) -> Result<Parts> {
    let Some(merges_path) = files.get("merges.txt").or(files.get("vocab.bpe")) else {
        return Err(Error::input(format!("there is no merges.txt beside {}", path.display())));
    };
    let vocabulary = read_ids(path)?;
    let merges = read_merges(merges_path)?;
    if merges.is_empty() && has_merged_token(&vocabulary) {
        let problem = format!("has no merges, so most tokens of {} could never be made", path.display());
        return Err(Error::input(format!("{} {problem}", merges_path.display()))
            .with_hint("copy or download the file again, or pass a tokenizer.json with --tokenizer"));
    }
    let model = guarded(|| BPE::builder().vocab_and_merges(vocabulary, merges).build());
    let model = model.map_err(|error| error.within(merges_path.display()))?;
    Ok(Parts { model: model.into(), pipeline: Pipeline::byte_level(config)?, reserved_tokens: Vec::new() })
}

fn read_ids(path: &Path) -> Result<Vocab> {
    let mut vocabulary = Vocab::default();
    for (token, id) in read_json::<Json>(path)? {
        let Some(valid_id) = id.as_u64().filter(|id| *id < u64::from(MAX_TOKENS)) else {
            let problem = format!("gives {token:?} the id {id}, and ids are below {MAX_TOKENS}");
            return Err(Error::input(format!("{} {problem}", path.display())));
        };
        vocabulary.insert(token, valid_id as u32);
    }
    Ok(vocabulary)
}

fn read_merges(path: &Path) -> Result<Merges> {
    let mut merges = Merges::new();
    for (line, number) in read_text(path)?.lines().zip(1..) {
        if line.starts_with("#version") || line.trim().is_empty() {
            continue;
        }
        let Some((left, right)) = line.split_once(' ') else {
            return Err(Error::input(format!("{}, line {number}: {line:?} is not two tokens", path.display())));
        };
        merges.push((left.into(), right.into()));
    }
    Ok(merges)
}

/// A vocabulary of single bytes and special tokens needs no merges. Any other has a token of two bytes.
fn has_merged_token(vocabulary: &Vocab) -> bool {
    vocabulary.keys().any(|token| token.chars().count() == 2)
}
