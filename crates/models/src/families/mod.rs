//! One file for each family, and the table of them all. `docs/families.md` says how to add one.

mod albert;
mod bart;
mod bert;
mod deberta;
mod distilbert;
mod electra;
mod gpt2;
mod llama;
mod modernbert;
mod mpnet;
mod roberta;
mod t5;
mod xlnet;

use crate::Family;

pub const FAMILIES: &[Family] = &[
    bert::BERT,
    distilbert::DISTILBERT,
    roberta::ROBERTA,
    roberta::XLM_ROBERTA,
    roberta::CAMEMBERT,
    albert::ALBERT,
    electra::ELECTRA,
    mpnet::MPNET,
    deberta::DEBERTA,
    modernbert::MODERNBERT,
    xlnet::XLNET,
    gpt2::GPT2,
    llama::LLAMA,
    llama::MISTRAL,
    llama::QWEN2,
    llama::QWEN3,
    bart::BART,
    t5::T5,
    t5::MT5,
];
