//! transformers' tokenizer classes, and the defaults that each one has.

use super::config::Version;

/// Classes that transformers runs in Python, and for which it reads no `tokenizer.json`.
const PYTHON_ONLY: [&str; 12] = [
    "Bartpho",
    "BertJapanese",
    "Bertweet",
    "BioGpt",
    "ByT5",
    "Canine",
    "Esm",
    "Flaubert",
    "GPTSw3",
    "Phobert",
    "RoCBert",
    "XLM",
];

/// A tokenizer class, or several that work alike.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Class {
    /// Has no pipeline or tokens of its own, and takes a `tokenizer.json` as it stands.
    Generic,
    Bert,
    Mpnet,
    Gpt2,
    Qwen2,
    Roberta,
    XlmRoberta,
    Camembert,
    Albert,
    Xlnet,
    DebertaV2,
    T5,
    Llama,
    Gemma,
    Marian,
    M2m100,
    Nllb,
    Mbart,
    Mbart50,
}

/// The algorithm that splits a word into tokens.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Algorithm {
    WordPiece,
    Bpe,
    Unigram,
}

impl Class {
    pub const GENERIC_NAME: &str = "PreTrainedTokenizerFast";

    /// From a name such as `BertTokenizerFast`.
    pub fn from_name(name: &str) -> Option<Self> {
        Some(match stem(name) {
            "PreTrained" | "TokenizersBackend" | "PythonBackend" => Self::Generic,
            "Bert" | "DistilBert" | "Electra" | "MobileBert" | "SqueezeBert" | "ConvBert" => Self::Bert,
            "MPNet" => Self::Mpnet,
            "GPT2" => Self::Gpt2,
            "Qwen2" => Self::Qwen2,
            "Roberta" | "Bart" | "Longformer" => Self::Roberta,
            "XLMRoberta" => Self::XlmRoberta,
            "Camembert" => Self::Camembert,
            "Albert" => Self::Albert,
            "XLNet" => Self::Xlnet,
            "DebertaV2" => Self::DebertaV2,
            "T5" | "MT5" => Self::T5,
            "Llama" => Self::Llama,
            "Gemma" => Self::Gemma,
            "Marian" => Self::Marian,
            "M2M100" => Self::M2m100,
            "Nllb" => Self::Nllb,
            "MBart" => Self::Mbart,
            "MBart50" => Self::Mbart50,
            _ => return None,
        })
    }

    pub fn exists_only_in_python(name: &str) -> bool {
        PYTHON_ONLY.contains(&stem(name))
    }

    pub fn algorithm(self) -> Option<Algorithm> {
        match self {
            Self::Generic => None,
            Self::Bert | Self::Mpnet => Some(Algorithm::WordPiece),
            Self::Gpt2 | Self::Qwen2 | Self::Roberta | Self::Llama => Some(Algorithm::Bpe),
            Self::Gemma | Self::M2m100 | Self::Nllb => Some(Algorithm::Bpe),
            Self::Marian | Self::Mbart | Self::Mbart50 => Some(Algorithm::Unigram),
            Self::XlmRoberta | Self::Camembert | Self::Albert | Self::Xlnet | Self::DebertaV2 | Self::T5 => {
                Some(Algorithm::Unigram)
            }
        }
    }

    pub fn reads_sentencepiece(self) -> bool {
        matches!(self, Self::Llama | Self::Gemma | Self::M2m100 | Self::Nllb)
            || self.algorithm() == Some(Algorithm::Unigram)
    }

    /// Whether its SentencePiece model only splits the text, and `vocab.json` has the ids. transformers then runs
    /// SentencePiece itself, and reads no `tokenizer.json`.
    pub fn has_separate_ids(self) -> bool {
        matches!(self, Self::Marian | Self::M2m100)
    }

    pub fn pads_left(self) -> bool {
        matches!(self, Self::Xlnet | Self::Llama | Self::Gemma)
    }

    /// Whether a mask token that is given as plain text takes in the space before it.
    pub fn mask_strips_left(self, version: Version) -> bool {
        match self {
            Self::Mpnet | Self::Camembert | Self::Xlnet | Self::XlmRoberta | Self::Albert => true,
            Self::Nllb | Self::Mbart | Self::Mbart50 => true,
            Self::Roberta => version == Version::Four,
            _ => false,
        }
    }

    /// The text of a special token, such as `pad_token`, where the files do not name one.
    pub fn default_token(self, key: &str) -> Option<&'static str> {
        use Class::{Albert, Bert, Camembert, DebertaV2, Gpt2, Llama, Mpnet, Qwen2, Roberta, T5, XlmRoberta, Xlnet};
        use Class::{Gemma, M2m100, Marian, Mbart, Mbart50, Nllb};
        Some(match (key, self) {
            ("bos_token", Gemma) => "<bos>",
            ("eos_token", Gemma) => "<eos>",
            ("bos_token", M2m100 | Nllb | Mbart) | ("cls_token", Nllb | Mbart | Mbart50) => "<s>",
            ("eos_token", Marian) | ("eos_token" | "sep_token", M2m100 | Nllb | Mbart | Mbart50) => "</s>",
            ("unk_token", Gemma | Marian | M2m100 | Nllb | Mbart | Mbart50) => "<unk>",
            ("pad_token", Gemma | Marian | M2m100 | Nllb | Mbart | Mbart50) => "<pad>",
            ("mask_token", Gemma | Nllb | Mbart | Mbart50) => "<mask>",
            ("bos_token", Gpt2) | ("eos_token" | "unk_token", Gpt2 | Qwen2) | ("pad_token", Qwen2) => "<|endoftext|>",
            ("bos_token", Albert | DebertaV2) | ("cls_token", Bert | Albert | DebertaV2) => "[CLS]",
            ("eos_token", Albert | DebertaV2) | ("sep_token", Bert | Albert | DebertaV2) => "[SEP]",
            ("bos_token" | "cls_token", Mpnet | Roberta | XlmRoberta | Camembert) => "<s>",
            ("eos_token" | "sep_token", Mpnet | Roberta | XlmRoberta | Camembert) => "</s>",
            ("bos_token", Xlnet | Llama) => "<s>",
            ("eos_token", Xlnet | T5 | Llama) => "</s>",
            ("cls_token", Xlnet) => "<cls>",
            ("sep_token", Xlnet) => "<sep>",
            ("unk_token", Bert | Mpnet | DebertaV2) => "[UNK]",
            ("unk_token", Roberta | XlmRoberta | Camembert | Albert | Xlnet | T5 | Llama) => "<unk>",
            ("pad_token", Bert | DebertaV2) => "[PAD]",
            ("pad_token", Mpnet | Roberta | XlmRoberta | Camembert | Albert | Xlnet | T5) => "<pad>",
            ("mask_token", Bert | Albert | DebertaV2) => "[MASK]",
            ("mask_token", Mpnet | Roberta | XlmRoberta | Camembert | Xlnet) => "<mask>",
            _ => return None,
        })
    }
}

fn stem(name: &str) -> &str {
    name.trim_end_matches("Fast").trim_end_matches("Tokenizer")
}
