//! mBART: BART with pre-norm layers, and a norm after the last of them.

use lockstep_graph::{Dtype, Reduce, Tensor};

use super::bart::{self, BART, Variant};
use crate::config::keys::Keys;
use crate::family::{Family, FamilyTokenizer, Kind};
use crate::forward::Forward;
use crate::layers;
use crate::scope::Scope;

pub const MBART: Family = Family {
    name: "mBART",
    model_type: "mbart",
    tokenizer: FamilyTokenizer::of_class("MBartTokenizer"),
    keys: &[layers::ENCODER_DECODER_KEYS, bart::KEYS, KEYS],
    kind: Kind::EncoderDecoder {
        encoder: |scope, forward| VARIANT.encoder(scope, forward),
        decoder: |scope, forward, encoder| VARIANT.decoder(scope, forward, encoder),
    },
    trunk,
    ..BART
};

/// The decoder starts with a language's token.
const KEYS: Keys = Keys { implemented: r#"{"decoder_start_token_id": null}"#, ..Keys::NONE };

const VARIANT: Variant = Variant { is_pre_norm: true, add_positions: bart::add_learned_positions };

/// `MBartModel`. Outside generation, the decoder starts with the text's last token, which names its language.
fn trunk<'g>(scope: &Scope<'g>, forward: &Forward<'g>) -> Tensor<'g> {
    let is_padding = forward.input_ids.equals(i64::from(scope.config().required_token("pad_token_id")));
    let last = ((!is_padding).cast(Dtype::Int).reduce(Reduce::Sum, 1) - 1).max(0);
    VARIANT.on_own_text(scope, forward, forward.input_ids.take_along(last))
}
