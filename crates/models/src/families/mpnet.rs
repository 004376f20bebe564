//! MPNet: RoBERTa without segments, and with T5's position bias.

use lockstep_graph::{AttentionMask, Tensor};
use lockstep_interface::Task;

use super::bert::{self, LayerNames, LayerSizes};
use super::roberta::{self, ROBERTA};
use crate::config::keys::{Keys, OFF, refuse_before_5};
use crate::context::Context;
use crate::family::{Family, FamilyFacts, FamilyTokenizer, TensorLayout};
use crate::forward::Forward;
use crate::layers::relative::Buckets;
use crate::scope::Scope;

pub const MPNET: Family = Family {
    name: "MPNet",
    model_type: "mpnet",
    tokenizer: FamilyTokenizer::of_class("MPNetTokenizer").reserving(2),
    keys: &[bert::LAYER_KEYS, KEYS],
    layout: TensorLayout {
        base_model_prefix: "mpnet",
        anchor: "encoder.layer.0.attention.attn.q.weight",
        ..ROBERTA.layout
    },
    facts,
    trunk,
    ..ROBERTA
};

const KEYS: Keys = Keys {
    implemented: r#"{"relative_attention_num_buckets": 32, "pad_token_id": 1}"#,
    // In transformers 4, `get_extended_attention_mask` makes it causal.
    refused: &[refuse_before_5("is_decoder", OFF)],
    ..Keys::NONE
};

const NAMES: LayerNames = LayerNames {
    query_key_value: ["attention.attn.q", "attention.attn.k", "attention.attn.v"],
    attention_output: "attention.attn.o",
    attention_norm: "attention.LayerNorm",
    ..bert::NAMES
};
/// transformers fixes these, and the padding token, whatever the config says.
const BUCKETS: Buckets = Buckets { num_buckets: 32, max_distance: 128, bidirectional: true };
const PAD: u32 = 1;

fn facts(context: &Context<'_>, _: Task) -> FamilyFacts {
    FamilyFacts { positions: Some(roberta::usable_positions(&context.config, PAD)), ..FamilyFacts::default() }
}

/// `MPNetModel`
fn trunk<'g>(scope: &Scope<'g>, forward: &Forward<'g>) -> Tensor<'g> {
    let (config, embeddings) = (scope.config(), scope.at("embeddings"));
    let sizes = LayerSizes::of(config);
    let positions = roberta::positions(forward, PAD);
    let x = embeddings.embed_tokens("word_embeddings", forward.input_ids, sizes.hidden_size);
    let x = embeddings.layer_norm("LayerNorm", bert::add_positions(&embeddings, x, positions), sizes.epsilon);

    let table_rows = config.size("relative_attention_num_buckets");
    if table_rows < BUCKETS.num_buckets {
        config.refuse("relative_attention_num_buckets", "is fewer than MPNet uses");
    }
    let bias = BUCKETS.bias(&scope.at("encoder"), forward, table_rows, sizes.num_heads);
    let mask = AttentionMask { bias: Some(bias), ..forward.bidirectional_mask() };
    bert::layer(&NAMES, &sizes).stack(&scope.at("encoder.layer"), forward, x, mask, config.layers("num_hidden_layers"))
}
