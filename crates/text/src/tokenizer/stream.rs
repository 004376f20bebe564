//! Decoding while a model generates.

use lockstep_error::Result;

use super::Tokenizer;

/// Gives the text of generated tokens as soon as it is whole.
#[derive(Debug)]
pub struct TextStream<'t> {
    tokenizer: &'t Tokenizer,
    /// Tokens already shown. A token's text depends on what it follows: it may or may not start with a space.
    shown: Vec<u32>,
    /// Tokens that so far end in the middle of a character, or have no text.
    waiting: Vec<u32>,
}

impl<'t> TextStream<'t> {
    pub(super) fn new(tokenizer: &'t Tokenizer, prompt: &[u32]) -> Self {
        Self { tokenizer, shown: prompt.to_vec(), waiting: Vec::new() }
    }

    /// Takes the next token, and gives the text that it completes.
    pub fn push(&mut self, id: u32) -> Result<Option<String>> {
        self.waiting.push(id);
        let text = self.waiting_text()?.filter(|text| !text.ends_with(char::REPLACEMENT_CHARACTER));
        if text.is_some() {
            self.shown = std::mem::take(&mut self.waiting);
        }
        Ok(text)
    }

    /// Gives what is left when generation stops in the middle of a character.
    pub fn finish(self) -> Result<Option<String>> {
        self.waiting_text()
    }

    fn waiting_text(&self) -> Result<Option<String>> {
        let before = self.tokenizer.decode(&self.shown)?;
        let after = self.tokenizer.decode(&[self.shown.as_slice(), &self.waiting].concat())?;
        let text = match after.strip_prefix(&before) {
            Some(text) => text.to_owned(),
            // An unfinished character makes some decoders give up on the bytes before it too.
            None => self.tokenizer.decode(&self.waiting)?,
        };
        Ok(Some(text).filter(|text| !text.is_empty()))
    }
}
