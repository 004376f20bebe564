//! What transformers and sentence-transformers call the files of a model's folder.

pub const CONFIG: &str = "config.json";
pub const GENERATION_CONFIG: &str = "generation_config.json";
pub const TOKENIZER_JSON: &str = "tokenizer.json";
pub const TOKENIZER_CONFIG: &str = "tokenizer_config.json";
/// Every name that a SentencePiece model goes by. The first that is there counts.
pub const SENTENCEPIECE: [&str; 4] = ["spiece.model", "sentencepiece.bpe.model", "spm.model", "tokenizer.model"];
/// Marian's SentencePiece models: for the text that it reads, and for the one that it writes.
pub const SOURCE_PIECES: &str = "source.spm";
pub const TARGET_PIECES: &str = "target.spm";

/// sentence-transformers' list of modules.
pub const MODULES: &str = "modules.json";
/// Its settings of the whole model, such as the prompts.
pub const MODEL_SETTINGS: &str = "config_sentence_transformers.json";
/// Its settings of the Transformer module.
pub const TRANSFORMER_SETTINGS: &str = "sentence_bert_config.json";
