//! Where a config keeps the rotation's parameters. transformers 4 has `rope_theta` and `rope_scaling`. transformers 5
//! has `rope_parameters`, and reads the older keys too, but not in the same way.

use lockstep_checkpoint::Json;
use lockstep_error::Error;

use super::RopeParameters;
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

/// What [`decoder_parameters`] adds to that.
pub const DECODER_KEYS: Keys =
    Keys { implemented: r#"{"rope_theta": 10000, "original_max_position_embeddings": null}"#, ..Keys::NONE };

/// The key of `rope_scaling` that names the type in transformers 4, where it has both.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum TypeKey {
    Type,
    RopeType,
}

/// For a model whose layers all rotate alike.
pub fn decoder_parameters(config: &Config<'_>, type_key: TypeKey) -> RopeParameters {
    const TRAINED_LENGTH: &str = "original_max_position_embeddings";
    let (rope_scaling, theta) = (object(config, "rope_scaling"), config.get("rope_theta"));

    let mut in_4 = rope_scaling.clone();
    in_4.insert("rope_theta".into(), theta.clone());
    if let Some(name) = rope_scaling.get("type").filter(|_| type_key == TypeKey::Type) {
        in_4.insert("rope_type".into(), name.clone());
    }

    // `rope_scaling` replaces `rope_parameters` whole, with its base.
    let mut in_5 = if rope_scaling.is_empty() { object(config, "rope_parameters") } else { rope_scaling };
    in_5.entry("rope_theta").or_insert_with(|| theta.clone());
    if config.has(TRAINED_LENGTH) {
        in_5.insert(TRAINED_LENGTH.into(), config.get(TRAINED_LENGTH).clone());
    }
    resolve(config, &["rope_parameters", "rope_scaling", "rope_theta", TRAINED_LENGTH], Readings { in_4, in_5 })
}

/// The parameters in the dict that the config's version makes of `keys`.
pub fn resolve(config: &Config<'_>, keys: &[&str], dicts: Readings<Json>) -> RopeParameters {
    let parse = |dict| RopeParameters::parse(dict, config.size("max_position_embeddings") as f64);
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
