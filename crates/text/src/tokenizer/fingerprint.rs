//! Whether two tokenizers behave alike, however their files are spelled.

use lockstep_error::Result;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use tokenizers::ModelWrapper;

use super::{Text, Tokenizer, invalid};

/// Each shows a setting or two of a normalizer or a pre-tokenizer.
const PROBES: [&str; 12] = [
    "The Ferry to Lisbon LEAVES at noon.",
    "Crème brûlée, mañana, Übung",
    "東京は雨 Привет 🙂",
    "It's 12,345.67 -- isn't it?",
    "",
    " a space before and after ",
    "  two spaces,   three,\ta tab\nand lines\r\n\n",
    "soft\u{ad}ware, zero\u{200b}width, a bell\u{7}, no\u{a0}break\u{fffd}",
    "the \u{fb01}rst \u{ff21}\u{ff22} x\u{b2} \u{bd} cafe\u{301} \u{2126} \u{d55c}",
    "``Quoted'' \u{201c}twice\u{201d} snake_case a+b=c (x)[y]{z} #1 $2 @me",
    "[CLS] a [MASK] <s>b <mask> c</s> <|endoftext|>d <unk>",
    "pneumonoultramicroscopicsilicovolcanoconiosis",
];
/// How many of the probes are decoded again.
const DECODED_PROBES: usize = 7;

/// Which of a tokenizer's results a model depends on, beside the ids.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Relevance {
    pub segments: bool,
    /// The text that ids are decoded to.
    pub decoding: bool,
}

/// Enough of a tokenizer to tell another from it. Recordings store it, and those of version 1 lack the optional parts.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Fingerprint {
    tokens: usize,
    /// Of each id (four bytes, little-endian), its token and a zero byte, in the order of the ids.
    sha256: String,
    probes: Vec<Probe>,
    rules_sha256: Option<String>,
    added_tokens_sha256: Option<String>,
    /// The first probes, decoded again.
    #[serde(default)]
    decoded: Vec<String>,
}

/// A text with its ids and its segments. It is stored as a list.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Probe(Text, Vec<u32>, Vec<u32>);

#[derive(Clone, Debug)]
pub struct Digests {
    tokens: usize,
    vocabulary: String,
    /// Of what decides between two ways to split a word: merges, scores or the longest word.
    rules: String,
    /// Of the ids that each added token gives in a few settings.
    added_tokens: String,
}

/// Texts that tell most tokenizers apart.
pub fn probe_texts() -> Vec<Text> {
    PROBES.map(Text::single).into_iter().chain([Text::pair(PROBES[0], PROBES[1])]).collect()
}

impl Fingerprint {
    pub fn of(tokenizer: &Tokenizer) -> Result<Self> {
        let mut probes = Vec::new();
        for text in probe_texts() {
            let row = tokenizer.encode_plain(&text, None)?;
            probes.push(Probe(text, row.ids, row.type_ids));
        }
        let decoded = probes.iter().take(DECODED_PROBES).map(|Probe(_, ids, _)| tokenizer.decode(ids));
        let digests = tokenizer.digests()?;
        Ok(Self {
            tokens: digests.tokens,
            sha256: digests.vocabulary,
            decoded: decoded.collect::<Result<_>>()?,
            probes,
            rules_sha256: Some(digests.rules),
            added_tokens_sha256: Some(digests.added_tokens),
        })
    }

    /// How `other` behaves differently from the tokenizer that this was taken of, in words that follow its name.
    pub fn difference(&self, other: &Tokenizer, relevance: Relevance) -> Result<Option<String>> {
        let digests = other.digests()?;
        if digests.vocabulary != self.sha256 {
            let sizes = match digests.tokens == self.tokens {
                true => "as many tokens as the model's, but not the same ones with the same ids".into(),
                false => format!("{} tokens, and the model's has {}", digests.tokens, self.tokens),
            };
            return Ok(Some(format!("has another vocabulary: {sizes}")));
        }
        for probe in &self.probes {
            if let Some(difference) = probe.difference(other, relevance)? {
                return Ok(Some(difference));
            }
        }
        if self.rules_sha256.as_ref().is_some_and(|rules| *rules != digests.rules) {
            return Ok(Some("splits words by other merges, scores or limits than the model's".into()));
        }
        if self.added_tokens_sha256.as_ref().is_some_and(|added| *added != digests.added_tokens) {
            return Ok(Some("does not match special or added tokens in a text as the model's does".into()));
        }
        if relevance.decoding {
            for (Probe(_, ids, _), expected) in self.probes.iter().zip(&self.decoded) {
                let found = other.decode(ids)?;
                if found != *expected {
                    return Ok(Some(format!("decodes {ids:?} as {found:?}, and the model's as {expected:?}")));
                }
            }
        }
        Ok(None)
    }
}

impl Probe {
    fn difference(&self, other: &Tokenizer, relevance: Relevance) -> Result<Option<String>> {
        let Self(text, ids, segments) = self;
        let row = other.encode_plain(text, None)?;
        let (what, found, expected) = if row.ids != *ids {
            ("ids", &row.ids, ids)
        } else if relevance.segments && row.type_ids != *segments {
            ("segment ids", &row.type_ids, segments)
        } else {
            return Ok(None);
        };
        // A user's text may be long, so only the place where the two part is shown.
        let shared = found.iter().zip(expected).take_while(|(one, other)| one == other).count();
        let from_there = |ids: &[u32]| ids.iter().copied().skip(shared).take(8).collect::<Vec<_>>();
        let start: String = text.first.chars().take(80).collect();
        Ok(Some(format!(
            "gives the {what} {:?} where the model's gives {:?}, from token {shared} of {start:?}{}",
            from_there(found),
            from_there(expected),
            if text.second.is_some() { " and its pair" } else { "" },
        )))
    }
}

impl Tokenizer {
    /// Like [`Fingerprint::difference`], on one text of the caller's.
    pub fn difference_on(&self, text: &Text, other: &Self, relevance: Relevance) -> Result<Option<String>> {
        /// Enough for any check, and short of the limit on a text.
        const MAX_BYTES: usize = 1 << 16;
        let start_of = |text: &str| text[..text.floor_char_boundary(MAX_BYTES)].to_owned();
        let text = Text { first: start_of(&text.first), second: text.second.as_deref().map(start_of) };
        let row = self.encode_plain(&text, None)?;
        Probe(text, row.ids, row.type_ids).difference(other, relevance)
    }

    /// The same, where another program gave the `ids` and the `segments` for the text.
    pub fn difference_from(
        &self,
        text: &Text,
        ids: &[u32],
        segments: &[u32],
        relevance: Relevance,
    ) -> Result<Option<String>> {
        Probe(text.clone(), ids.into(), segments.into()).difference(self, relevance)
    }

    fn digests(&self) -> Result<Digests> {
        let compute = || {
            let mut vocabulary: Vec<_> =
                self.inner.get_vocab(true).into_iter().map(|(token, id)| (id, token)).collect();
            vocabulary.sort_unstable();
            let mut hasher = Sha256::new();
            for (id, token) in &vocabulary {
                hasher.update(id.to_le_bytes());
                hasher.update(token);
                hasher.update([0]);
            }
            Ok(Digests {
                tokens: vocabulary.len(),
                vocabulary: hexadecimal(hasher),
                rules: rules_digest(self.inner.get_model())?,
                added_tokens: self.added_tokens_digest()?,
            })
        };
        self.digests.get_or_init(compute).clone()
    }

    /// The settings show whether a token takes in the spaces beside it, is found inside a word, and is normalized.
    fn added_tokens_digest(&self) -> Result<String> {
        let mut hasher = Sha256::new();
        for id in self.added_ids() {
            let is_split = self.inner.get_encode_special_tokens() && self.is_special(id);
            if let Some(token) = self.inner.id_to_token(id).filter(|_| !is_split) {
                let text = format!("{token} a {token} b{token}c {} {}", token.to_lowercase(), token.to_uppercase());
                for id in self.split(&text)?.get_ids() {
                    hasher.update(id.to_le_bytes());
                }
            }
        }
        Ok(hexadecimal(hasher))
    }
}

fn rules_digest(model: &ModelWrapper) -> Result<String> {
    /// The library shows its merges only by writing them.
    #[derive(Deserialize)]
    struct StoredBpe {
        merges: Vec<[String; 2]>,
    }
    let mut hasher = Sha256::new();
    match model {
        ModelWrapper::BPE(bpe) => {
            let stored: StoredBpe =
                serde_json::from_slice(&serde_json::to_vec(bpe).map_err(invalid)?).map_err(invalid)?;
            for part in stored.merges.iter().flatten() {
                hasher.update(part);
                hasher.update([0]);
            }
            hasher.update([u8::from(bpe.ignore_merges)]);
        }
        ModelWrapper::Unigram(unigram) => {
            // SentencePiece's scores are f32, and JSON does not keep the last digits of an f64.
            for (_, score) in unigram.iter() {
                hasher.update((*score as f32).to_le_bytes());
            }
        }
        ModelWrapper::WordPiece(word_piece) => {
            hasher.update((word_piece.max_input_chars_per_word as u64).to_le_bytes())
        }
        ModelWrapper::WordLevel(_) => {}
    }
    Ok(hexadecimal(hasher))
}

fn hexadecimal(hasher: Sha256) -> String {
    hasher.finalize().iter().map(|byte| format!("{byte:02x}")).collect()
}
