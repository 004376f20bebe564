//! `StaticEmbedding`: a table of tokens in the place of a transformer.

use lockstep_checkpoint::sentence::STATIC_MODEL_TYPE;
use lockstep_graph::Tensor;

use crate::family::{Family, FamilyFacts, FamilyTokenizer, Kind, TensorLayout};
use crate::forward::Forward;
use crate::scope::Scope;

pub const STATIC_EMBEDDING: Family = Family {
    name: "StaticEmbedding",
    model_type: STATIC_MODEL_TYPE,
    tokenizer: FamilyTokenizer { is_bare: true, ..FamilyTokenizer::of_class("PreTrainedTokenizerFast") },
    keys: &[],
    remote_code: None,
    layout: TensorLayout {
        base_model_prefix: "",
        anchor: "embedding.weight",
        input_embeddings: "embedding",
        tied_embeddings: &[],
        output_embeddings: "embedding",
        pooler: None,
        optional: &[],
        pretraining: &[],
        heads: &[],
        other_heads: &[],
    },
    kind: Kind::Encoder,
    facts: |_, _| FamilyFacts::default(),
    trunk,
    head: |_, _, x, _| x,
};

fn trunk<'g>(scope: &Scope<'g>, forward: &Forward<'g>) -> Tensor<'g> {
    // A table of another rank is reported as not having the shape that is asked for.
    let width = scope.shape_of("embedding.weight").and_then(|shape| shape.last().copied()).unwrap_or(1);
    scope.embed_tokens("embedding", forward.input_ids, width)
}
