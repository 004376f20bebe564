//! The rotation's frequencies, and the ways to stretch them over longer texts: transformers' `modeling_rope_utils.py`.

use std::f64::consts::TAU;

use lockstep_checkpoint::Json;
use serde_json::Value;

#[derive(Clone, Debug, PartialEq)]
pub struct RopeParameters {
    theta: f64,
    scaling: Scaling,
    /// The share of each head that is rotated.
    partial_rotary_factor: f64,
}

/// What a family can have beyond a rotation of whole heads that is the same at every length.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Support {
    Plain,
    Long,
    /// Other families' attention in transformers ignores a `partial_rotary_factor`, or fails on it.
    LongAndPartial,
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
    /// LongRoPE: each frequency has a divisor of its own, and another one past the trained length.
    Long {
        trained_length: usize,
        short_factor: Vec<f64>,
        long_factor: Vec<f64>,
        attention_factor: f64,
    },
}

/// What is wrong with a parameter.
type Problem = String;

impl RopeParameters {
    pub const UNSCALED: Self = Self { theta: 10_000.0, scaling: Scaling::None, partial_rotary_factor: 1.0 };

    /// From a dict like transformers 5's `rope_parameters`. These are all the keys that it reads there for the types
    /// that are implemented.
    pub fn parse(dict: &Json, max_position_embeddings: f64, support: Support) -> Result<Self, Problem> {
        if let Some((key, _)) = dict.iter().find(|(_, value)| value.is_object()) {
            return Err(format!("parameters for {key} alone are not implemented"));
        }
        let partial_rotary_factor = positive(dict, "partial_rotary_factor")?.unwrap_or(1.0);
        if partial_rotary_factor != 1.0 && support != Support::LongAndPartial {
            return Err("a partial_rotary_factor other than 1 is not implemented".into());
        }
        if partial_rotary_factor > 1.0 {
            return Err("partial_rotary_factor is above 1".into());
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
            Some("longrope") if support != Support::Plain => {
                parse_long(dict, trained_length()?, max_position_embeddings)?
            }
            _ => {
                let long = if support == Support::Plain { "" } else { ", longrope" };
                return Err(format!(
                    "rope_type = {rope_type} is not implemented (only default, linear, llama3, yarn{long})"
                ));
            }
        };
        Ok(Self { theta, scaling, partial_rotary_factor })
    }

    pub fn theta(&self) -> f64 {
        self.theta
    }

    pub fn rotated_size(&self, head_dim: usize) -> usize {
        (head_dim as f64 * self.partial_rotary_factor) as usize
    }

    /// The first position with which the frequencies are others.
    pub fn long_positions_from(&self) -> Option<usize> {
        match self.scaling {
            Scaling::Long { trained_length, .. } => Some(trained_length),
            _ => None,
        }
    }

    /// The angle by which each pair of a head turns from one position to the next.
    /// LongRoPE gives one for each of its factors, and a graph that has too many or too few is refused.
    pub fn inverse_frequencies(&self, head_dim: usize, is_long: bool) -> Vec<f64> {
        // In f32, as in transformers: a last bit here grows with the position.
        let period = |pair: usize| (self.theta as f32).powf((2 * pair) as f32 / head_dim as f32);
        if let Scaling::Long { short_factor, long_factor, .. } = &self.scaling {
            let factors = if is_long { long_factor } else { short_factor }.iter().enumerate();
            return factors.map(|(pair, &factor)| f64::from(1.0 / (factor as f32 * period(pair)))).collect();
        }
        let frequency = |pair: usize| {
            let plain = f64::from(1.0 / period(pair));
            match self.scaling {
                Scaling::None | Scaling::Long { .. } => plain,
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
        (0..head_dim.div_ceil(2)).map(frequency).collect()
    }

    pub fn attention_factor(&self) -> f64 {
        match self.scaling {
            Scaling::Yarn { attention_factor, .. } | Scaling::Long { attention_factor, .. } => attention_factor,
            _ => 1.0,
        }
    }

    /// For a message.
    pub fn describe(&self) -> String {
        let share = match self.partial_rotary_factor {
            1.0 => String::new(),
            share => format!(" {share} of each head"),
        };
        format!("rotates{share} with rope_theta {} and the scaling {:?}", self.theta, self.scaling)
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

fn parse_long(dict: &Json, trained_length: f64, max_position_embeddings: f64) -> Result<Scaling, Problem> {
    let factors = |key: &str| -> Result<Vec<f64>, Problem> {
        let above_zero = |value: &Value| value.as_f64().filter(|factor| *factor > 0.0);
        let list = dict.get(key).and_then(Value::as_array).and_then(|list| list.iter().map(above_zero).collect());
        list.ok_or_else(|| format!("{key} is not a list of numbers above zero"))
    };
    let (short_factor, long_factor) = (factors("short_factor")?, factors("long_factor")?);
    if short_factor.len() != long_factor.len() || trained_length < 2.0 {
        return Err("short_factor and long_factor differ in length, or the trained length is under 2".into());
    }
    let factor = positive(dict, "factor")?.unwrap_or(max_position_embeddings / trained_length);
    let by_factor = if factor <= 1.0 { 1.0 } else { (1.0 + factor.ln() / trained_length.ln()).sqrt() };
    let attention_factor = number(dict, "attention_factor")?.unwrap_or(by_factor);
    Ok(Scaling::Long { trained_length: trained_length as usize, short_factor, long_factor, attention_factor })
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
