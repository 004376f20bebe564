//! Reads a SentencePiece model.

use std::path::Path;

use lockstep_error::{Error, Result};
use lockstep_files::{LFS_POINTER, lfs_pointer};
use prost::Message;
use tokenizers::models::bpe::{BPE, Merges, Vocab};
use tokenizers::models::unigram::Unigram;
use tokenizers::normalizers::Precompiled;
use tokenizers::{AddedToken, ModelWrapper};

use super::added_tokens::{listed_special_tokens, sentinels};
use super::class::Class;
use super::config::{TokenizerConfig, Version, unimplemented_key};
use super::guarded;
use super::pipeline::{Pipeline, Spaces};
use super::vocabulary::Parts;

/// A value of [`TrainerSpec::model_type`].
const UNIGRAM: i32 = 1;
/// Values of [`Piece::kind`].
const CONTROL: i32 = 3;
const USER_DEFINED: i32 = 4;
/// The id of `<unk>` among the tokens that fairseq puts before the pieces.
const FAIRSEQ_UNKNOWN_ID: usize = 3;
/// The score of a token that is no piece. Any way to spell it with pieces is likelier.
const NEVER_CHOSEN: f64 = -1e4;

/// The fields of `sentencepiece_model.proto` that transformers reads.
#[derive(Message)]
struct ModelProto {
    #[prost(message, repeated, tag = "1")]
    pieces: Vec<Piece>,
    #[prost(message, required, tag = "2")]
    trainer_spec: TrainerSpec,
    #[prost(message, required, tag = "3")]
    normalizer_spec: NormalizerSpec,
}

#[derive(Message)]
struct Piece {
    #[prost(string, tag = "1")]
    text: String,
    #[prost(float, tag = "2")]
    score: f32,
    #[prost(int32, tag = "3")]
    kind: i32,
}

#[derive(Message)]
struct TrainerSpec {
    #[prost(int32, optional, tag = "3")]
    model_type: Option<i32>,
    #[prost(int32, tag = "40")]
    unk_id: i32,
}

#[derive(Message)]
struct NormalizerSpec {
    #[prost(bytes = "vec", tag = "2")]
    precompiled_charsmap: Vec<u8>,
    #[prost(bool, optional, tag = "3")]
    add_dummy_prefix: Option<bool>,
    #[prost(bool, optional, tag = "4")]
    remove_extra_whitespaces: Option<bool>,
}

/// Each token's text and score, in the order of the ids.
type ScoredTokens = Vec<(String, f64)>;

pub fn read(path: &Path, config: &TokenizerConfig) -> Result<Parts> {
    let proto = ModelProto::read(path)?;
    // transformers 5 cannot build these two from a SentencePiece model, and their checkpoints have a `tokenizer.json`.
    let needs_json = matches!(config.class, Class::Gemma | Class::Nllb);
    if !config.class.reads_sentencepiece() || needs_json || (config.class == Class::Llama && proto.is_unigram()) {
        return Err(refusal(path, "is not a kind of SentencePiece model that this tokenizer class has"));
    }
    proto.to_parts(config).map_err(|error| error.within(path.display()))
}

/// The model at `path` splits a text, and `ids` number its pieces, among tokens that only a decoder writes.
pub fn read_renumbered(path: &Path, ids: Vocab, config: &TokenizerConfig) -> Result<Parts> {
    if config.flag("separate_vocabs", false) {
        return Err(unimplemented_key("separate_vocabs"));
    }
    let proto = ModelProto::read(path)?;
    let pieces = proto.pieces.iter().filter(|piece| ids.contains_key(&piece.text));
    let pieces: ScoredTokens = pieces.map(|piece| (piece.text.clone(), piece.score.into())).collect();
    let languages = ids.keys().filter(|token| config.class.language_of(token).is_some());
    let mut reserved_tokens: Vec<_> = languages.map(|token| AddedToken::from(token, false).normalized(false)).collect();
    reserved_tokens.sort_by(|one, other| one.content.cmp(&other.content));

    let model = if proto.is_unigram() {
        let unknown_id = ids.get(&config.required_text("unk_token")?).map(|&id| id as usize);
        let mut tokens: ScoredTokens = vec![Default::default(); ids.len()];
        let others = ids.keys().map(|token| (token.clone(), NEVER_CHOSEN));
        for (text, score) in others.chain(pieces) {
            let place = ids.get(&text).and_then(|&id| tokens.get_mut(id as usize));
            *place.ok_or_else(|| Error::input("the ids in vocab.json have gaps"))? = (text, score);
        }
        guarded(|| Unigram::from(tokens, unknown_id, false))?.into()
    } else {
        byte_pairs(&pieces, ids, config)?
    };
    Ok(Parts { model, pipeline: Pipeline::sentencepiece(config, proto.character_map()?)?, reserved_tokens })
}

fn refusal(path: &Path, problem: &str) -> Error {
    Error::input(format!("{} {problem}", path.display())).with_hint("pass a tokenizer.json with --tokenizer")
}

impl ModelProto {
    fn read(path: &Path) -> Result<Self> {
        let bytes = std::fs::read(path).map_err(|cause| Error::reading(path, cause))?;
        if bytes.starts_with(LFS_POINTER.as_bytes()) {
            return Err(lfs_pointer(path));
        }
        let proto = Self::decode(&bytes[..]).ok().filter(|proto| proto.pieces.len() > FAIRSEQ_UNKNOWN_ID);
        proto.ok_or_else(|| refusal(path, "is not a SentencePiece model"))
    }

    /// The normalization that it was trained with.
    fn character_map(&self) -> Result<Option<Precompiled>> {
        match self.normalizer_spec.precompiled_charsmap.as_slice() {
            [] => Ok(None),
            bytes => guarded(|| Ok(Some(Precompiled::from(bytes)?))),
        }
    }

    fn is_unigram(&self) -> bool {
        self.trainer_spec.model_type.unwrap_or(UNIGRAM) == UNIGRAM
    }

    fn to_parts(&self, config: &TokenizerConfig) -> Result<Parts> {
        let is_four = config.version == Version::Four;
        // mT5 has its sentinels among its pieces.
        let has_sentinels = self.pieces.iter().any(|piece| piece.text.contains("<extra_id_0>"));
        let sentinels = if config.class == Class::T5 && !has_sentinels { sentinels(config) } else { Vec::new() };
        let mut tokens = self.scored_tokens(config);
        tokens.extend(sentinels.iter().rev().map(|token| (token.content.clone(), 0.0)));

        // Version 5 goes by the class alone, and version 4 by how the model was trained.
        let is_bpe = config.class == Class::Llama || (is_four && !self.is_unigram());
        let ids = || tokens.iter().map(|(text, _)| text.clone()).zip(0..).collect();
        let model = if is_bpe { byte_pairs(&tokens, ids(), config)? } else { self.unigram(tokens, config)? };

        let mut reserved_tokens = Vec::new();
        for piece in &self.pieces {
            let reserves_user_defined = is_four || !self.is_unigram();
            if piece.kind == CONTROL || (piece.kind == USER_DEFINED && reserves_user_defined) {
                reserved_tokens.push(AddedToken::from(&piece.text, piece.kind == CONTROL).normalized(false));
            }
        }
        reserved_tokens.extend(sentinels);
        // Version 5 passes these on as the list of further special tokens, which one in the config displaces.
        if config.version == Version::Five && !listed_special_tokens(config).is_empty() {
            reserved_tokens.clear();
        }
        reserved_tokens.extend(config.class.own_languages().map(|code| AddedToken::from(code, true)));

        let character_map = self.character_map()?;
        let pipeline = if config.follows_sentencepiece_model {
            let spec = &self.normalizer_spec;
            let spaces = Spaces {
                adds_first: spec.add_dummy_prefix != Some(false),
                removes_extra: spec.remove_extra_whitespaces != Some(false),
            };
            Pipeline::as_trained(config, character_map, spaces)?
        } else {
            Pipeline::sentencepiece(config, character_map)?
        };
        Ok(Parts { model, pipeline, reserved_tokens })
    }

    fn scored_tokens(&self, config: &TokenizerConfig) -> ScoredTokens {
        // ALBERT's and XLNet's own code splits a comma off a number, which version 4 imitates with a low score.
        let avoids_commas = config.version == Version::Four && matches!(config.class, Class::Albert | Class::Xlnet);
        let pieces = self.pieces.iter().map(|piece| {
            let before_comma = piece.text.strip_suffix(',');
            let is_number_with_comma = before_comma.is_some_and(|text| text.ends_with(char::is_numeric));
            let penalty = if avoids_commas && is_number_with_comma { 100.0 } else { 0.0 };
            (piece.text.clone(), f64::from(piece.score) - penalty)
        });
        let unscored = |text: &str| (text.to_owned(), 0.0);
        // Version 5 gives these places to whichever tokens the config names.
        let in_role = |key: &str, usual: &str| {
            let named = config.special_text(key).filter(|_| config.version == Version::Five);
            unscored(named.as_deref().unwrap_or(usual))
        };

        // fairseq put tokens of its own around the pieces.
        let mut tokens = ScoredTokens::new();
        match config.class {
            Class::XlmRoberta | Class::Mbart | Class::Mbart50 => {
                tokens.extend([in_role("bos_token", "<s>"), in_role("pad_token", "<pad>")]);
                tokens.extend([in_role("eos_token", "</s>"), in_role("unk_token", "<unk>")]);
                tokens.extend(pieces.skip(3).chain(config.class.own_languages().map(unscored)));
                tokens.push(in_role("mask_token", "<mask>"));
            }
            Class::Camembert => {
                tokens.extend([unscored("<s>NOTUSED"), in_role("pad_token", "<pad>")]);
                tokens.extend([unscored("</s>NOTUSED"), in_role("unk_token", "<unk>")]);
                tokens.push(("<unk>NOTUSED".into(), -100.0));
                tokens.extend(pieces.skip(1));
                tokens.push(in_role("mask_token", "<mask>"));
            }
            _ => tokens.extend(pieces),
        }
        tokens
    }

    fn unigram(&self, tokens: ScoredTokens, config: &TokenizerConfig) -> Result<ModelWrapper> {
        let unknown_id = match config.class {
            Class::XlmRoberta | Class::Camembert | Class::Mbart | Class::Mbart50 => Some(FAIRSEQ_UNKNOWN_ID),
            _ => usize::try_from(self.trainer_spec.unk_id).ok(),
        };
        Ok(guarded(|| Unigram::from(tokens, unknown_id, false))?.into())
    }
}

/// SentencePiece stores no merges: any two tokens that make a third merge.
fn byte_pairs(tokens: &ScoredTokens, vocabulary: Vocab, config: &TokenizerConfig) -> Result<ModelWrapper> {
    struct Merge<'a> {
        left: &'a str,
        right: &'a str,
        score: f64,
    }
    let mut merges = Vec::new();
    for (text, score) in tokens {
        for (position, _) in text.char_indices().skip(1) {
            let (left, right) = text.split_at(position);
            if vocabulary.contains_key(left) && vocabulary.contains_key(right) {
                merges.push(Merge { left, right, score: *score });
            }
        }
    }
    // Version 5 leaves them in the order of the ids. Version 4 puts the best score first, and then the longest parts.
    if config.version == Version::Four {
        let lengths = |merge: &Merge<'_>| (merge.left.chars().count(), merge.right.chars().count());
        merges.sort_by(|one, other| other.score.total_cmp(&one.score).then_with(|| lengths(other).cmp(&lengths(one))));
    }
    let merges: Merges = merges.iter().map(|merge| (merge.left.into(), merge.right.into())).collect();

    let mut builder = BPE::builder().fuse_unk(true).byte_fallback(config.class == Class::Llama);
    if let Some(unknown) = config.special_text("unk_token") {
        builder = builder.unk_token(unknown);
    }
    Ok(guarded(|| builder.vocab_and_merges(vocabulary, merges).build())?.into())
}
