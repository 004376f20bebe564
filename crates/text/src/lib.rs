//! Tokenizers, sample files and SQuAD windows. Nothing here knows a model's maths.

mod samples;
mod tokenize;
mod tokenizer;

pub use samples::{PipeCopy, Sample, SampleFile, Texts};
pub use tokenize::{TokenizeOptions, tokenize};
pub use tokenizer::{
    BakedPadding, BakedTruncation, Encoded, Fingerprint, Loaded, OtherReadings, Relevance, TargetLanguage, Text,
    TextStream, Tokenizer, TokenizerSource, Window, Windows, probe_texts, silence_guarded_panics,
};
