//! What `lockstep tokenize` prints.

use lockstep_error::{Error, Result};
use lockstep_text::{TokenizeOptions, Tokenizer};

use crate::{Source, TextOptions};

/// Gives `write` a line of JSON for each text, several lines at a time.
pub fn tokenize(
    source: &Source,
    texts: &TextOptions,
    options: &TokenizeOptions,
    mut write: impl FnMut(&[u8]) -> Result<()>,
) -> Result<()> {
    let texts = texts.to_texts()?;
    let description = source.files().describe()?;
    let Some(tokenizer) = Tokenizer::load(&description.files, &description.config, source.lowercase)? else {
        return Err(Error::input(format!("{} has no tokenizer", source.name)).with_hint("pass --tokenizer"));
    };
    lockstep_text::tokenize(&tokenizer, &texts, options, &mut write)
}
