//! RoBERTa: BERT with positions that skip padding, and other heads. XLM-RoBERTa and CamemBERT differ in name only.

use lockstep_files::file_names::TOKENIZER_CONFIG;
use lockstep_graph::{Dtype, Tensor};
use lockstep_interface::Task::{self, *};
use serde_json::Value;

use super::bert::{self, BERT};
use crate::activation::Activation;
use crate::config::Config;
use crate::config::keys::Keys;
use crate::context::Context;
use crate::family::{Family, FamilyFacts, FamilyTokenizer, TensorLayout, task_head};
use crate::forward::Forward;
use crate::heads;
use crate::scope::Scope;

pub const ROBERTA: Family = Family {
    name: "RoBERTa",
    model_type: "roberta",
    tokenizer: FamilyTokenizer::of_class("RobertaTokenizer").reserving(2),
    keys: &[bert::LAYER_KEYS, bert::MODEL_KEYS, Keys { implemented: r#"{"pad_token_id": 1}"#, ..Keys::NONE }],
    layout: TensorLayout {
        base_model_prefix: "roberta",
        output_embeddings: "lm_head.decoder",
        pretraining: &["lm_head.bias"],
        heads: &[
            task_head(FillMask, &["lm_head.dense", "lm_head.layer_norm", "lm_head.decoder"]),
            task_head(TextClassification, &["classifier.dense", "classifier.out_proj"]),
            task_head(TokenClassification, &["classifier"]),
            task_head(QuestionAnswering, &["qa_outputs"]),
            task_head(MultipleChoice, &["classifier"]),
        ],
        ..BERT.layout
    },
    facts,
    trunk,
    head,
    ..BERT
};
pub const XLM_ROBERTA: Family = Family {
    name: "XLM-RoBERTa",
    model_type: "xlm-roberta",
    tokenizer: FamilyTokenizer::of_class("XLMRobertaTokenizer").reserving(2),
    ..ROBERTA
};
pub const CAMEMBERT: Family = Family {
    name: "CamemBERT",
    model_type: "camembert",
    tokenizer: FamilyTokenizer::of_class("CamembertTokenizer").reserving(2),
    ..ROBERTA
};

fn facts(context: &Context<'_>, task: Task) -> FamilyFacts {
    let as_bert = bert::facts(context, task);
    FamilyFacts {
        positions: Some(usable_positions(&context.config, context.config.required_token("pad_token_id"))),
        takes_segments: as_bert.takes_segments && as_bert.segments > 1 && tokenizer_gives_segments(context),
        ..as_bert
    }
}

/// The family's own tokenizers give no `token_type_ids`, but some models were trained with BERT's, which does.
fn tokenizer_gives_segments(context: &Context<'_>) -> bool {
    let settings = match context.description.settings(TOKENIZER_CONFIG) {
        Ok(settings) => settings,
        Err(error) => {
            context.config.fail(error);
            return false;
        }
    };
    if let Some(inputs) = settings.get("model_input_names").and_then(Value::as_array) {
        return inputs.iter().any(|input| input == "token_type_ids");
    }
    let class = [&settings, &context.description.config].iter().find_map(|file| file.get("tokenizer_class")?.as_str());
    let is_own = |class: &str| {
        [ROBERTA, XLM_ROBERTA, CAMEMBERT].iter().any(|own| class.starts_with(own.tokenizer.default_class))
    };
    class.is_some_and(|class| !is_own(class))
}

/// `RobertaModel`
fn trunk<'g>(scope: &Scope<'g>, forward: &Forward<'g>) -> Tensor<'g> {
    let config = scope.config();
    let positions = positions(forward, config.required_token("pad_token_id"));
    bert::encoder(scope, forward, bert::embeddings(scope, forward, positions, config.size("hidden_size")))
}

/// `create_position_ids_from_input_ids`: positions count the tokens that are not `pad`, from `pad + 1` on.
pub fn positions<'g>(forward: &Forward<'g>, pad: u32) -> Tensor<'g> {
    let counted = (!forward.input_ids.equals(i64::from(pad))).cast(Dtype::Int);
    forward.position_ids.unwrap_or(counted.cumsum(1) * counted + i64::from(pad))
}

pub fn usable_positions(config: &Config<'_>, pad: u32) -> usize {
    let usable = config.size("max_position_embeddings").saturating_sub(pad as usize + 1);
    if usable == 0 {
        config.refuse("max_position_embeddings", format!("leaves no position after pad_token_id {pad}"));
    }
    usable
}

fn head<'g>(scope: &Scope<'g>, forward: &Forward<'g>, x: Tensor<'g>, task: Task) -> Tensor<'g> {
    match task {
        FillMask => {
            let scope = scope.at("lm_head");
            heads::decoder_with_bias(&scope, heads::transform(&scope, "layer_norm", x, x.width(), Activation::Gelu))
        }
        TextClassification => heads::classification_head(&scope.at("classifier"), x.pick(0), Activation::Tanh),
        _ => bert::head(scope, forward, x, task),
    }
}
