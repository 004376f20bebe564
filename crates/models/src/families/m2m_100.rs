//! M2M100 and NLLB: mBART's layers, with sinusoids for positions that pass over padding.

use lockstep_graph::{Dtype, Tensor, Unary};
use lockstep_interface::Task::Text2textGenerationWithPast;

use super::bart::{self, BART, Variant};
use crate::config::keys::Keys;
use crate::family::{Family, FamilyTokenizer, Kind, TensorLayout, task_head};
use crate::forward::Forward;
use crate::layers;
use crate::scope::Scope;

pub const M2M_100: Family = Family {
    name: "M2M100 and NLLB",
    model_type: "m2m_100",
    tokenizer: FamilyTokenizer::of_class("M2M100Tokenizer"),
    keys: &[layers::ENCODER_DECODER_KEYS, bart::KEYS, KEYS],
    layout: TensorLayout {
        optional: &[
            // Early versions saved the sinusoids, which transformers always computes.
            "encoder.embed_positions.weights",
            "decoder.embed_positions.weights",
            // Only generation has a decoder.
            "decoder.layers.",
            "decoder.embed_tokens",
            "decoder.layer_norm",
        ],
        heads: &[task_head(Text2textGenerationWithPast, &["lm_head"])],
        ..BART.layout
    },
    kind: Kind::EncoderDecoder { encoder, decoder: |scope, forward, encoder| VARIANT.decoder(scope, forward, encoder) },
    trunk: encoder,
    head: |scope, _, x, _| scope.lm_head("lm_head", x, None),
    ..BART
};

const KEYS: Keys = Keys { implemented: r#"{"activation_function": "relu", "scale_embedding": true}"#, ..Keys::NONE };

const VARIANT: Variant = Variant { is_pre_norm: true, add_positions };

fn encoder<'g>(scope: &Scope<'g>, forward: &Forward<'g>) -> Tensor<'g> {
    VARIANT.encoder(scope, forward)
}

/// `M2M100SinusoidalPositionalEmbedding`. Positions count on from the padding token's id, and that token has none.
fn add_positions<'g>(scope: &Scope<'g>, forward: &Forward<'g>, x: Tensor<'g>) -> Tensor<'g> {
    let (graph, config) = (scope.graph, scope.config());
    let (padding, half) = (i64::from(config.required_token("pad_token_id")), config.table_size("d_model") / 2);
    if half < 2 || 2 * half != x.width() {
        config.refuse("d_model", "is not an even number from 4 up");
        return x;
    }
    let counts = (!forward.input_ids.equals(padding)).cast(Dtype::Int);
    let positions = counts.cumsum(1) + forward.past_length() + padding;
    // In f32, as in transformers: a last bit here grows with the position.
    let step = -(1e4_f64.ln() / (half - 1) as f64) as f32;
    let frequencies = graph.floats((0..half).map(|index| f64::from((index as f32 * step).exp())), &[half]);
    let angles = positions.cast(Dtype::Float).unsqueeze(2) * frequencies;
    let waves = graph.concat(&[angles.unary(Unary::Sin), angles.unary(Unary::Cos)], 2);
    x + scope.name("embed_positions", waves * counts.cast(Dtype::Float).unsqueeze(2))
}
