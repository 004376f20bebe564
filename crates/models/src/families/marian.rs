//! Marian, as in OPUS-MT: BART with sinusoids for positions, and no norm on its embeddings.

use lockstep_graph::Tensor;
use lockstep_interface::Task::Text2textGenerationWithPast;

use super::bart::{self, BART, Variant};
use crate::config::keys::{Keys, refuse};
use crate::family::{Family, FamilyTokenizer, Kind, TensorLayout, task_head};
use crate::forward::Forward;
use crate::layers;
use crate::scope::Scope;

pub const MARIAN: Family = Family {
    name: "Marian",
    model_type: "marian",
    tokenizer: FamilyTokenizer::of_class("MarianTokenizer"),
    keys: &[layers::ENCODER_DECODER_KEYS, bart::KEYS, KEYS],
    layout: TensorLayout {
        // Only generation has a decoder.
        optional: &["decoder.layers.", "decoder.embed_tokens", "decoder.embed_positions"],
        heads: &[task_head(Text2textGenerationWithPast, &["lm_head", "final_logits_bias"])],
        ..BART.layout
    },
    kind: Kind::EncoderDecoder { encoder, decoder: |scope, forward, encoder| VARIANT.decoder(scope, forward, encoder) },
    trunk: encoder,
    ..BART
};

const KEYS: Keys = Keys {
    implemented: r#"{"pad_token_id": 58100, "eos_token_id": 0, "decoder_start_token_id": 58100}"#,
    // An export has one vocabulary.
    refused: &[refuse("share_encoder_decoder_embeddings", "[true]")],
    harmless: &["decoder_vocab_size"],
    ..Keys::NONE
};

const VARIANT: Variant = Variant { is_pre_norm: false, add_positions };
/// Elements. It is computed whole, and written into the graph.
const MAX_TABLE: usize = 1 << 22;

fn encoder<'g>(scope: &Scope<'g>, forward: &Forward<'g>) -> Tensor<'g> {
    VARIANT.encoder(scope, forward)
}

/// `MarianSinusoidalPositionalEmbedding`. A table that is stored wins, as in transformers.
fn add_positions<'g>(scope: &Scope<'g>, forward: &Forward<'g>, x: Tensor<'g>) -> Tensor<'g> {
    let (rows, width) = (scope.config().size("max_position_embeddings"), x.width());
    if scope.has("embed_positions.weight") {
        return x + scope.embedding("embed_positions", forward.positions(), rows, width);
    }
    if rows * width > MAX_TABLE {
        scope.config().refuse("max_position_embeddings", format!("gives a table of over {MAX_TABLE} sinusoids"));
        return x;
    }
    // In f64, as in transformers: computed in the graph, late positions would be off in their fifth digit.
    let periods: Vec<f64> = (0..width).step_by(2).map(|column| 1e4_f64.powf(column as f64 / width as f64)).collect();
    let mut table = Vec::with_capacity(rows * width);
    for position in 0..rows {
        let angles = || periods.iter().map(|period| position as f64 / period);
        table.extend(angles().map(f64::sin).chain(angles().take(width / 2).map(f64::cos)));
    }
    x + scope.name("embed_positions", scope.graph.floats(table, &[rows, width]).gather(0, forward.positions()))
}
