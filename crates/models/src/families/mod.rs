//! One file for each family, and the table of them all. `docs/families.md` says how to add one.

mod albert;
mod bart;
mod bert;
mod deberta;
mod distilbert;
mod electra;
mod gemma3;
mod gpt2;
mod gte;
mod llama;
mod m2m_100;
mod marian;
mod mbart;
mod modernbert;
mod mpnet;
mod nomic_bert;
mod phi3;
mod roberta;
mod smollm3;
mod t5;
mod xlnet;

pub use phi3::cache_restart_length;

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
    nomic_bert::NOMIC_BERT,
    gte::GTE,
    xlnet::XLNET,
    gpt2::GPT2,
    llama::LLAMA,
    llama::MISTRAL,
    llama::QWEN2,
    llama::QWEN3,
    smollm3::SMOLLM3,
    phi3::PHI3,
    gemma3::GEMMA3,
    bart::BART,
    mbart::MBART,
    marian::MARIAN,
    m2m_100::M2M_100,
    t5::T5,
    t5::MT5,
];
