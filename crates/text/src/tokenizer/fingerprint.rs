//! Whether two tokenizers behave alike, however their files are spelled.

use lockstep_error::Result;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::{Text, Tokenizer};

/// Each shows one setting: casing, accents, scripts, digits.
const PROBES: [&str; 4] = [
    "The Ferry to Lisbon LEAVES at noon.",
    "Crème brûlée, mañana, Übung",
    "東京は雨 Привет 🙂",
    "It's 12,345.67 -- isn't it?",
];

/// Enough of a tokenizer to tell another from it. Recordings store it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Fingerprint {
    tokens: usize,
    /// Of each id (four bytes, little-endian), its token and a zero byte, in the order of the ids.
    sha256: String,
    /// Texts, with their ids and segments.
    probes: Vec<(Text, Vec<u32>, Vec<u32>)>,
}

impl Fingerprint {
    pub fn of(tokenizer: &Tokenizer) -> Result<Self> {
        let mut vocabulary: Vec<_> =
            tokenizer.inner.get_vocab(true).into_iter().map(|(token, id)| (id, token)).collect();
        vocabulary.sort_unstable();
        let mut hasher = Sha256::new();
        vocabulary.iter().for_each(|(id, token)| hasher.update([&id.to_le_bytes(), token.as_bytes(), &[0]].concat()));
        let sha256 = hasher.finalize().iter().map(|byte| format!("{byte:02x}")).collect();

        let probe = |text| tokenizer.encode(&text, None).map(|row| (text, row.ids, row.type_ids));
        let probes = PROBES.map(Text::single).into_iter().chain([Text::pair(PROBES[0], PROBES[1])]).map(probe);
        Ok(Self { tokens: vocabulary.len(), sha256, probes: probes.collect::<Result<_>>()? })
    }

    /// How an export's tokenizer behaves differently from the one that this was taken of.
    pub fn difference(&self, exported: &Tokenizer) -> Result<Option<String>> {
        let theirs = Self::of(exported)?;
        if theirs.sha256 != self.sha256 {
            let sizes = format!("{} tokens, and the model's has {}", theirs.tokens, self.tokens);
            return Ok(Some(format!("the export's tokenizer has another vocabulary: {sizes}")));
        }
        for (text, ids, segments) in &self.probes {
            let row = exported.encode(text, None)?;
            for (what, ours, theirs) in [("ids", ids, row.ids), ("segment ids", segments, row.type_ids)] {
                if *ours != theirs {
                    let shown: Vec<_> = [&text.first].into_iter().chain(&text.second).collect();
                    let gives = format!("gives the {what} {theirs:?}, and the model's gives {ours:?}");
                    return Ok(Some(format!("for {shown:?} the export's tokenizer {gives}")));
                }
            }
        }
        Ok(None)
    }
}
