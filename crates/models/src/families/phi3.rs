//! Phi-3 and Phi-4: Llama with fused projections, LongRoPE, and a rotation that may leave part of each head alone.

use lockstep_checkpoint::{Json, setting};
use lockstep_graph::Tensor;
use serde_json::Value;

use super::llama::{self, LLAMA, Variant};
use crate::config::Config;
use crate::config::keys::Keys;
use crate::family::{Family, RemoteCode, TensorLayout};
use crate::forward::Forward;
use crate::layers::rope::{self, RopeParameters, Support, TypeKey};
use crate::layers::{CAUSAL_KEYS, Linear, Projections, UpProjection};
use crate::scope::Scope;

pub const PHI3: Family = Family {
    name: "Phi-3 and Phi-4",
    model_type: "phi3",
    tokenizer: LLAMA.tokenizer.imposing("TokenizersBackend"),
    keys: &[CAUSAL_KEYS, rope::PARTIAL_KEYS, rope::DECODER_KEYS, llama::SHARED_KEYS, KEYS],
    remote_code: Some(RemoteCode { classes: &["Phi3"], other_name: None }),
    layout: TensorLayout { anchor: "layers.0.self_attn.qkv_proj.weight", ..LLAMA.layout },
    facts: |context, _| variant(&context.config).facts(&context.config),
    trunk,
    ..LLAMA
};

const KEYS: Keys = Keys {
    implemented: r#"{"hidden_size": 3072, "intermediate_size": 8192, "num_key_value_heads": null, "rms_norm_eps": 1e-5,
        "max_position_embeddings": 4096, "original_max_position_embeddings": 4096, "sliding_window": null,
        "pad_token_id": 32000}"#,
    harmless: &["embd_pdrop", "resid_pdrop"],
    ..Keys::NONE
};
const DEFAULT_TRAINED_LENGTH: u64 = 4096;

/// The length past which generation computes the cache anew, since LongRoPE then rotates all keys another way.
/// transformers does so for this family alone.
pub fn cache_restart_length(config: &Json) -> Option<usize> {
    let length = setting(config, "original_max_position_embeddings").as_u64().unwrap_or(DEFAULT_TRAINED_LENGTH);
    usize::try_from(length).ok().filter(|_| setting(config, "model_type") == PHI3.model_type)
}

fn variant(config: &Config<'_>) -> Variant {
    let windows = vec![llama::sliding_window(config); config.layers("num_hidden_layers")];
    Variant { windows, ..Variant::with_rope(config, rope_parameters(config)) }
}

fn rope_parameters(config: &Config<'_>) -> RopeParameters {
    const SHARE: &str = "partial_rotary_factor";
    let mut dicts = rope::decoder_dicts(config, TypeKey::RopeType);
    dicts.in_4.insert(SHARE.into(), config.get(SHARE).clone());
    dicts.in_5.entry(SHARE).or_insert_with(|| config.get(SHARE).clone());
    for dict in [&mut dicts.in_4, &mut dicts.in_5] {
        // The first checkpoints have other names for it.
        let stated = dict.get("rope_type").or(dict.get("type")).and_then(Value::as_str);
        if matches!(stated, Some("su" | "yarn")) {
            dict.insert("rope_type".into(), "longrope".into());
        }
    }
    rope::resolve(config, &[rope::DECODER_SPELLINGS, &[SHARE]].concat(), dicts, Support::LongAndPartial)
}

/// `Phi3Model`
fn trunk<'g>(scope: &Scope<'g>, forward: &Forward<'g>) -> Tensor<'g> {
    let variant = variant(scope.config());
    let mut layer = llama::decoder_layer(scope.config(), &variant);
    layer.attention.projections = Projections::Fused(Linear::with_bias("qkv_proj", false));
    layer.mlp.up_projection = UpProjection::GateThenUp(Linear::with_bias("gate_up_proj", false));
    layer.mlp.activation_module = Some("activation_fn");
    llama::stack(scope, forward, &layer, &variant)
}
