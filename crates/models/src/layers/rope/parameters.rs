//! The rotation's frequencies, and the ways to stretch them over longer texts: transformers' `modeling_rope_utils.py`.

use std::f64::consts::TAU;

use lockstep_checkpoint::Json;
use serde_json::Value;

#[derive(Clone, Debug, PartialEq)]
pub struct RopeParameters {
    theta: f64,
    scaling: Scaling,
}

#[derive(Clone, Debug, PartialEq)]
enum Scaling {
    None,
    /// Every frequency is divided by `factor`.
    Linear {
        factor: f64,
    },
    /// Low frequencies are divided, high ones kept, and those between blended by their turns in the trained length.
    Llama3 {
        factor: f64,
        trained_length: f64,
        low_freq_factor: f64,
        high_freq_factor: f64,
    },
    /// The same idea, with a blend that is linear in the frequency's index, and a factor on the cosines and sines.
    Yarn {
        factor: f64,
        trained_length: f64,
        beta_fast: f64,
        beta_slow: f64,
        truncate: bool,
        attention_factor: f64,
    },
}

/// What is wrong with a parameter.
type Problem = String;

impl RopeParameters {
    pub const UNSCALED: Self = Self { theta: 10_000.0, scaling: Scaling::None };

    /// From a dict like transformers 5's `rope_parameters`. These are all the keys that it reads there for the types
    /// that are implemented.
    pub fn parse(dict: &Json, max_position_embeddings: f64) -> Result<Self, Problem> {
        if let Some((key, _)) = dict.iter().find(|(_, value)| value.is_object()) {
            return Err(format!("parameters for {key} alone are not implemented"));
        }
        if positive(dict, "partial_rotary_factor")?.is_some_and(|factor| factor != 1.0) {
            return Err("a partial_rotary_factor other than 1 is not implemented".into());
        }
        let required = |key: &str| positive(dict, key)?.ok_or_else(|| format!("{key} is missing"));
        let trained_length = || -> Result<f64, Problem> {
            Ok(positive(dict, "original_max_position_embeddings")?.unwrap_or(max_position_embeddings))
        };
        let theta = required("rope_theta")?;
        if theta <= 1.0 || (theta as f32).is_infinite() {
            return Err(format!("rope_theta = {theta:e} is not an f32 above 1"));
        }
        let default_type = Value::from("default");
        let rope_type = dict.get("rope_type").or(dict.get("type")).unwrap_or(&default_type);
        let scaling = match rope_type.as_str() {
            Some("default") => Scaling::None,
            Some("linear") => Scaling::Linear { factor: required("factor")? },
            Some("llama3") => {
                let (low_freq_factor, high_freq_factor) = (required("low_freq_factor")?, required("high_freq_factor")?);
                if high_freq_factor <= low_freq_factor {
                    return Err("high_freq_factor is not above low_freq_factor".into());
                }
                let (factor, trained_length) = (required("factor")?, trained_length()?);
                Scaling::Llama3 { factor, trained_length, low_freq_factor, high_freq_factor }
            }
            Some("yarn") => parse_yarn(dict, trained_length()?, max_position_embeddings)?,
            _ => {
                return Err(format!("rope_type = {rope_type} is not implemented (only default, linear, llama3, yarn)"));
            }
        };
        Ok(Self { theta, scaling })
    }

    /// The angle by which each pair of a head turns from one position to the next.
    pub fn inverse_frequencies(&self, head_dim: usize) -> Vec<f64> {
        let frequency = |pair: usize| {
            // In f32, as in transformers: a last bit here grows with the position.
            let plain = f64::from(1.0 / (self.theta as f32).powf((2 * pair) as f32 / head_dim as f32));
            match self.scaling {
                Scaling::None => plain,
                Scaling::Linear { factor } => plain / factor,
                Scaling::Llama3 { factor, trained_length, low_freq_factor, high_freq_factor } => {
                    let turns = trained_length * plain / TAU;
                    blend(plain, factor, 1.0 - (turns - low_freq_factor) / (high_freq_factor - low_freq_factor))
                }
                Scaling::Yarn { factor, trained_length, beta_fast, beta_slow, truncate, .. } => {
                    let dim = head_dim as f64;
                    let pair_with = |turns: f64| dim * (trained_length / (turns * TAU)).ln() / (2.0 * self.theta.ln());
                    let (mut low, mut high) = (pair_with(beta_fast), pair_with(beta_slow));
                    if truncate {
                        (low, high) = (low.floor(), high.ceil());
                    }
                    let (low, high) = (low.max(0.0), high.min(dim - 1.0));
                    let ramp_length = if low == high { 0.001 } else { high - low };
                    blend(plain, factor, (pair as f64 - low) / ramp_length)
                }
            }
        };
        (0..head_dim / 2).map(frequency).collect()
    }

    pub fn attention_factor(&self) -> f64 {
        match self.scaling {
            Scaling::Yarn { attention_factor, .. } => attention_factor,
            _ => 1.0,
        }
    }

    /// For a message.
    pub fn describe(&self) -> String {
        format!("rotates with rope_theta {} and the scaling {:?}", self.theta, self.scaling)
    }
}

fn parse_yarn(dict: &Json, trained_length: f64, max_position_embeddings: f64) -> Result<Scaling, Problem> {
    // transformers takes zero for unset in these.
    let nonzero = |key: &str| -> Result<Option<f64>, Problem> { Ok(number(dict, key)?.filter(|value| *value != 0.0)) };
    let factor = positive(dict, "factor")?.unwrap_or(max_position_embeddings / trained_length);
    let mscale = |weight: f64| if factor <= 1.0 { 1.0 } else { 0.1 * weight * factor.ln() + 1.0 };
    let attention_factor = match (number(dict, "attention_factor")?, nonzero("mscale")?, nonzero("mscale_all_dim")?) {
        (Some(stated), _, _) => stated,
        (None, Some(own), Some(all_dim)) => mscale(own) / mscale(all_dim),
        (None, _, _) => mscale(1.0),
    };
    let truncate = match dict.get("truncate") {
        None => true,
        Some(Value::Null) => false,
        Some(value) => value.as_bool().ok_or_else(|| format!("truncate = {value} is not true or false"))?,
    };
    let (beta_fast, beta_slow) = (nonzero("beta_fast")?.unwrap_or(32.0), nonzero("beta_slow")?.unwrap_or(1.0));
    Ok(Scaling::Yarn { factor, trained_length, beta_fast, beta_slow, truncate, attention_factor })
}

/// Nothing if the key is absent or null.
fn number(dict: &Json, key: &str) -> Result<Option<f64>, Problem> {
    let Some(value) = dict.get(key).filter(|value| !value.is_null()) else { return Ok(None) };
    match value.as_f64() {
        Some(number) if number >= 0.0 => Ok(Some(number)),
        _ => Err(format!("{key} = {value} is not a number from zero up")),
    }
}

fn positive(dict: &Json, key: &str) -> Result<Option<f64>, Problem> {
    match number(dict, key)? {
        Some(0.0) => Err(format!("{key} is zero")),
        other => Ok(other),
    }
}

/// A frequency of which the share `scaled`, cut to lie between 0 and 1, is divided by `factor`.
fn blend(frequency: f64, factor: f64, scaled: f64) -> f64 {
    let scaled = scaled.clamp(0.0, 1.0);
    frequency * (scaled / factor + 1.0 - scaled)
}
