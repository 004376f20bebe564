//! What `lockstep tokenize` prints.

use lockstep_error::Result;
use lockstep_text::TokenizeOptions;

use crate::{Source, TextOptions, companions};

/// Gives `write` a line of JSON for each text, several lines at a time.
pub fn tokenize(
    source: &Source,
    texts: &TextOptions,
    options: &TokenizeOptions,
    mut write: impl FnMut(&[u8]) -> Result<()>,
) -> Result<()> {
    let texts = texts.to_texts()?;
    let description = source.files().describe()?;
    let tokenizer = companions::require_tokenizer(&description, source.lowercase, &source.name)?;
    lockstep_text::tokenize(&tokenizer, &texts, options, &mut write)
}
