//! RoBERTa: BERT with positions that skip padding, and other heads. XLM-RoBERTa and CamemBERT differ in name only.

use lockstep_graph::{Dtype, Tensor};
use lockstep_interface::Task::{self, *};

use super::Family;
use super::bert::{self, BERT};
use crate::activation::Activation;
use crate::heads;
use crate::pass::Pass;
use crate::scope::Scope;

pub const ROBERTA: Family = Family {
    name: "RoBERTa",
    model_type: "roberta",
    tokenizer_class: "RobertaTokenizer",
    defaults: r#"{"hidden_size": 768, "num_hidden_layers": 12, "num_attention_heads": 12, "intermediate_size": 3072,
        "hidden_act": "gelu", "max_position_embeddings": 512, "type_vocab_size": 2, "layer_norm_eps": 1e-12,
        "pad_token_id": 1, "tie_word_embeddings": true}"#,
    base: "roberta",
    pretraining_heads: &["lm_head"],
    heads: &[
        (FillMask, "lm_head."),
        (TextClassification, "classifier.out_proj."),
        (TokenClassification, "classifier.weight"),
        (QuestionAnswering, "qa_outputs."),
        (MultipleChoice, "classifier.weight"),
    ],
    takes_segments: |_| false,
    trunk,
    head,
    ..BERT
};
pub const XLM_ROBERTA: Family =
    Family { name: "XLM-RoBERTa", model_type: "xlm-roberta", tokenizer_class: "XLMRobertaTokenizer", ..ROBERTA };
pub const CAMEMBERT: Family =
    Family { name: "CamemBERT", model_type: "camembert", tokenizer_class: "CamembertTokenizer", ..ROBERTA };

fn trunk<'g>(w: &Scope<'g>, pass: &Pass<'g>) -> Tensor<'g> {
    let pad = w.config().token("pad_token_id").unwrap_or_else(|| w.config().refuse("pad_token_id", "is not an id", 1));
    bert::encoder(w, pass, embeddings(w, pass, pad))
}

/// Positions count the tokens that are not `pad`, from `pad + 1` on.
pub fn embeddings<'g>(w: &Scope<'g>, pass: &Pass<'g>, pad: u32) -> Tensor<'g> {
    w.cx.facts.borrow_mut().positions =
        Some(w.config().size("max_position_embeddings").saturating_sub(pad as usize + 1));
    let counted = (!pass.ids.equals(i64::from(pad))).cast(Dtype::Int);
    let positions = pass.position_ids.unwrap_or(counted.cumsum(1) * counted + i64::from(pad));
    bert::embeddings(w, pass, positions, w.config().size("hidden_size"))
}

fn head<'g>(w: &Scope<'g>, pass: &Pass<'g>, x: Tensor<'g>, task: Task) -> Tensor<'g> {
    match task {
        FillMask => {
            let w = w.at("lm_head");
            let x = heads::transform(&w, ["dense", "layer_norm"], x, Activation::Gelu);
            w.unembed("decoder", x, &["decoder.bias", "bias"])
        }
        TextClassification => {
            heads::two_layers(&w.at("classifier"), ["dense", "out_proj"], x.pick(0), Activation::Tanh)
        }
        _ => bert::head(w, pass, x, task),
    }
}
