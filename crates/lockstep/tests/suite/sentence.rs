//! sentence-transformers folders and PEFT adapters.
