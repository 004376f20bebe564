//! Decoding while a model generates.

use lockstep_error::Result;
use tokenizers::{
    DecodeStream, DecoderWrapper, ModelWrapper, NormalizerWrapper, PostProcessorWrapper, PreTokenizerWrapper,
};

use super::{Tokenizer, guarded};

type Decoder<'t> =
    DecodeStream<'t, ModelWrapper, NormalizerWrapper, PreTokenizerWrapper, PostProcessorWrapper, DecoderWrapper>;

/// What transformers' `clean_up_tokenization_spaces` replaces, in its order.
const CLEAN_UPS: [(&str, &str); 10] = [
    (" .", "."),
    (" ?", "?"),
    (" !", "!"),
    (" ,", ","),
    (" ' ", "'"),
    (" n't", "n't"),
    (" 'm", "'m"),
    (" 's", "'s"),
    (" 've", "'ve"),
    (" 're", "'re"),
];

/// Gives the text of generated tokens as soon as it is whole.
pub struct TextStream<'t> {
    tokenizer: &'t Tokenizer,
    decoder: Decoder<'t>,
    /// Tokens that so far end in the middle of a character, or have no text.
    waiting: Vec<u32>,
    /// Where spaces are cleaned up, the text that ends in what may be the start of such a space.
    unfinished: Option<String>,
}

impl<'t> TextStream<'t> {
    pub(super) fn new(tokenizer: &'t Tokenizer, prompt: &[u32]) -> Self {
        let mut stream =
            Self { tokenizer, decoder: tokenizer.inner.decode_stream(true), waiting: Vec::new(), unfinished: None };
        // A token's text depends on what it follows: it may or may not start with a space.
        for &id in prompt {
            // The prompt's text is not shown. Tables that cannot decode it fail again at the first new token.
            stream.push(id).ok();
        }
        stream.waiting.clear();
        // transformers 5 leaves a BPE's spaces alone, since they are the text's own.
        let is_bpe = matches!(tokenizer.inner.get_model(), ModelWrapper::BPE(_));
        stream.unfinished = (tokenizer.config.flag("clean_up_tokenization_spaces", false) && !is_bpe).then(String::new);
        stream
    }

    /// Takes the next token, and gives the text that it completes.
    pub fn push(&mut self, id: u32) -> Result<Option<String>> {
        let text = self.decode(id)?;
        let Some(unfinished) = &mut self.unfinished else { return Ok(text) };
        unfinished.extend(text);
        let may_go_on = |(spaced, _): &(&str, &str)| (1..spaced.len()).any(|end| unfinished.ends_with(&spaced[..end]));
        Ok(if CLEAN_UPS.iter().any(may_go_on) { None } else { cleaned_up(std::mem::take(unfinished)) })
    }

    fn decode(&mut self, id: u32) -> Result<Option<String>> {
        self.waiting.push(id);
        match guarded(|| Ok(self.decoder.step(id)))? {
            Ok(None) => Ok(None),
            Ok(text) => {
                self.waiting.clear();
                Ok(text)
            }
            // A stray byte makes some decoders give up on the bytes before it too, which were already shown.
            Err(_) => {
                self.decoder = self.tokenizer.inner.decode_stream(true);
                guarded(|| self.decoder.step(id))?;
                self.take_waiting_text()
            }
        }
    }

    /// Gives what is left when generation stops in the middle of a character.
    pub fn finish(mut self) -> Result<Option<String>> {
        let text = self.take_waiting_text()?;
        Ok(match self.unfinished {
            Some(unfinished) => cleaned_up(unfinished + &text.unwrap_or_default()),
            None => text,
        })
    }

    fn take_waiting_text(&mut self) -> Result<Option<String>> {
        let text = self.tokenizer.decode(&std::mem::take(&mut self.waiting))?;
        Ok(Some(text).filter(|text| !text.is_empty()))
    }
}

fn cleaned_up(mut text: String) -> Option<String> {
    for (spaced, joined) in CLEAN_UPS {
        text = text.replace(spaced, joined);
    }
    Some(text).filter(|text| !text.is_empty())
}
