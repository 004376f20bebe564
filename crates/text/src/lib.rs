//! Tokenizers, sample files and SQuAD windows.
