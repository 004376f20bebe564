//! Where a config keeps the rotation's parameters. transformers 4 has `rope_theta` and `rope_scaling`. transformers 5
//! has `rope_parameters`, and reads the older keys too, but not in the same way.

use lockstep_checkpoint::Json;
use lockstep_error::Error;
use serde_json::Value;

use super::{RopeParameters, Support};
use crate::config::Config;
use crate::config::keys::{Keys, refuse};
use crate::config::version::Readings;

/// What every family with rotary positions reads. `RopeParameters::parse` has the keys inside the two dicts.
pub const KEYS: Keys = Keys {
    implemented: r#"{"rope_parameters": null, "rope_scaling": null}"#,
    new_in_5: &["rope_parameters"],
    refused: &[refuse("partial_rotary_factor", "[null, 1, 1.0]")],
    ..Keys::NONE
};

/// The same for a family that can rotate part of each head.
pub const PARTIAL_KEYS: Keys = Keys {
    implemented: r#"{"rope_parameters": null, "rope_scaling": null, "partial_rotary_factor": 1}"#,
    refused: &[],
    ..KEYS
};

const TRAINED_LENGTH: &str = "original_max_position_embeddings";
/// The keys that [`decoder_dicts`] reads.
pub const DECODER_SPELLINGS: &[&str] = &["rope_parameters", "rope_scaling", "rope_theta", TRAINED_LENGTH];

/// What [`of_decoder`] and [`of_encoder`] add to [`KEYS`].
pub const DECODER_KEYS: Keys =
    Keys { implemented: r#"{"rope_theta": 10000, "original_max_position_embeddings": null}"#, ..Keys::NONE };

/// The key of `rope_scaling` that names the type in transformers 4, where it has both.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum TypeKey {
    Type,
    RopeType,
}

/// For a decoder whose layers all rotate alike.
pub fn of_decoder(config: &Config<'_>, type_key: TypeKey) -> RopeParameters {
    resolve(config, DECODER_SPELLINGS, decoder_dicts(config, type_key), Support::Long)
}

/// The same for an encoder that only transformers 5 has. `theta_key` holds its base, unless a dict does.
pub fn of_encoder(config: &Config<'_>, theta_key: &str) -> RopeParameters {
    let dict = dict_in_5(config, theta_key);
    resolve(config, DECODER_SPELLINGS, Readings { in_4: dict.clone(), in_5: dict }, Support::Plain)
}

pub fn decoder_dicts(config: &Config<'_>, type_key: TypeKey) -> Readings<Json> {
    let mut in_4 = object(config, "rope_scaling");
    in_4.insert("rope_theta".into(), config.get("rope_theta").clone());
    if let Some(name) = in_4.get("type").filter(|_| type_key == TypeKey::Type) {
        in_4.insert("rope_type".into(), name.clone());
    }
    // LongRoPE alone takes its trained length from beside the dict, and then works its factor out from that.
    if in_4.contains_key("long_factor") {
        in_4.insert(TRAINED_LENGTH.into(), config.get(TRAINED_LENGTH).clone());
        if config.has(TRAINED_LENGTH) {
            in_4.remove("factor");
        }
    }
    Readings { in_4, in_5: dict_in_5(config, "rope_theta") }
}

fn dict_in_5(config: &Config<'_>, theta_key: &str) -> Json {
    // `rope_scaling` replaces `rope_parameters` whole, with its base.
    let rope_scaling = object(config, "rope_scaling");
    let mut dict = if rope_scaling.is_empty() { object(config, "rope_parameters") } else { rope_scaling };
    dict.entry("rope_theta").or_insert_with(|| config.get(theta_key).clone());
    if config.has(TRAINED_LENGTH) {
        dict.insert(TRAINED_LENGTH.into(), config.get(TRAINED_LENGTH).clone());
    }
    dict
}

/// For a model whose sliding and global layers each have their own. `rope_scaling` is what applies to this type.
pub fn of_layer_type(config: &Config<'_>, is_sliding: bool, theta_key: &str, rope_scaling: Json) -> RopeParameters {
    let mut in_4 = rope_scaling.clone();
    in_4.insert("rope_theta".into(), config.get(theta_key).clone());

    let by_layer_type = object(config, "rope_parameters");
    let own = by_layer_type.get(if is_sliding { "sliding_attention" } else { "full_attention" });
    let unscaled = || Json::from_iter([("rope_type".into(), "default".into())]);
    let mut in_5 = own.and_then(Value::as_object).cloned().unwrap_or_else(unscaled);
    in_5.extend(rope_scaling);
    in_5.entry("rope_theta").or_insert_with(|| config.get(theta_key).clone());
    // transformers 5 looks for this one beside the layer types, not inside them.
    in_5.insert("truncate".into(), by_layer_type.get("truncate").cloned().unwrap_or(true.into()));

    resolve(config, &["rope_parameters", "rope_scaling", theta_key], Readings { in_4, in_5 }, Support::Plain)
}

/// The parameters in the dict that the config's version makes of `keys`.
pub fn resolve(config: &Config<'_>, keys: &[&str], dicts: Readings<Json>, support: Support) -> RopeParameters {
    let parse = |dict| RopeParameters::parse(dict, config.size("max_position_embeddings") as f64, support);
    let readings = Readings { in_4: parse(&dicts.in_4), in_5: parse(&dicts.in_5) };
    let chosen = config.by_version(keys, readings, |reading| match reading {
        Ok(parameters) => parameters.describe(),
        Err(problem) => format!("has a rotation that is refused ({problem})"),
    });
    chosen.unwrap_or_else(|problem| {
        let hint = "if the config is wrong, correct it or pass --set KEY=VALUE";
        config.fail_here(Error::input(format!("with {}: {problem}", config.quote(keys))).with_hint(hint));
        RopeParameters::UNSCALED
    })
}

/// The dict under `key`, which is empty for null.
pub fn object(config: &Config<'_>, key: &str) -> Json {
    let dict = config.get(key).as_object();
    if dict.is_none() && config.has(key) {
        config.refuse(key, "is not an object");
    }
    dict.cloned().unwrap_or_default()
}
