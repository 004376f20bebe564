//! Tokenizers, sample files and SQuAD windows. Nothing here knows a model's maths.

mod samples;
mod tokenize;
mod tokenizer;

pub use samples::{PipeCopy, Sample, SampleFile, Texts};
pub use tokenize::{TokenizeOptions, tokenize};
pub use tokenizer::{Encoded, Fingerprint, Text, TextStream, Tokenizer, Window, Windows, silence_guarded_panics};
