//! MPNet: RoBERTa with T5's position bias.

use lockstep_graph::{AttentionMask, Tensor};

use super::Family;
use super::bert::{self, Layer, Names};
use super::roberta::{self, ROBERTA};
use crate::pass::Pass;
use crate::relative::Buckets;
use crate::scope::Scope;

pub const MPNET: Family = Family {
    name: "MPNet",
    model_type: "mpnet",
    tokenizer_class: "MPNetTokenizer",
    defaults: r#"{"hidden_size": 768, "num_hidden_layers": 12, "num_attention_heads": 12, "intermediate_size": 3072,
        "hidden_act": "gelu", "max_position_embeddings": 512, "layer_norm_eps": 1e-12,
        "relative_attention_num_buckets": 32, "pad_token_id": 1, "tie_word_embeddings": true}"#,
    base: "mpnet",
    anchor: "encoder.layer.0.attention.attn.q.weight",
    trunk,
    ..ROBERTA
};

const NAMES: Names = Names {
    query_key_value: ["attention.attn.q", "attention.attn.k", "attention.attn.v"],
    mix: "attention.attn.o",
    mix_norm: "attention.LayerNorm",
    ..bert::NAMES
};
/// transformers fixes these, and the padding token, whatever the config says.
const BUCKETS: Buckets = Buckets { count: 32, max_distance: 128, both_ways: true };
const PAD: u32 = 1;

fn trunk<'g>(w: &Scope<'g>, pass: &Pass<'g>) -> Tensor<'g> {
    let (x, layer) = (roberta::embeddings(w, pass, PAD), Layer::new(w.config(), NAMES));
    let key = "relative_attention_num_buckets";
    if w.config().size(key) < BUCKETS.count {
        w.config().refuse(key, "is fewer than MPNet uses", ());
    }
    let bias = BUCKETS.bias(&w.at("encoder"), pass, w.config().size(key), layer.heads);
    layer.stack(&w.at("encoder.layer"), pass, x, AttentionMask { bias: Some(bias), ..pass.sight() })
}
