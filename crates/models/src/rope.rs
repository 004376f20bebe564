//! Rotary position embeddings, and the ways to stretch them over longer texts.

use std::f64::consts::TAU;

use lockstep_graph::{Dtype, Tensor, Unary};

use crate::config::Config;
use crate::pass::Pass;

/// The cosines and sines of each token's angles.
#[derive(Clone, Copy)]
pub struct Rope<'g>(Tensor<'g>, Tensor<'g>);

impl<'g> Rope<'g> {
    /// transformers 5 keeps all settings under `key`. transformers 4 has `rope_scaling`, and the base under `theta_key`.
    pub fn new(config: &Config<'_>, pass: &Pass<'g>, size: usize, key: &str, theta_key: &str) -> Self {
        let theta = config.number_or(&format!("{key}.rope_theta"), config.number(theta_key));
        let settings = Settings { config, key: if config.has("rope_scaling") { "rope_scaling" } else { key } };
        let theta = settings.number("rope_theta", theta);
        for key in ["partial_rotary_factor".into(), settings.key("partial_rotary_factor")] {
            if config.number_or(&key, 1.0) != 1.0 {
                config.refuse(&key, "is not implemented", ());
            }
        }

        // In f32, as in transformers: a last bit here grows with the position.
        let plain = (0..size / 2).map(|pair| f64::from(1.0 / (theta as f32).powf((2 * pair) as f32 / size as f32)));
        let spelling = if config.has(&settings.key("rope_type")) { "rope_type" } else { "type" };
        let (frequencies, gain) = match config.choice(&settings.key(spelling), &["default", "linear", "llama3", "yarn"])
        {
            "linear" => (plain.map(|frequency| frequency / settings.required("factor")).collect(), 1.0),
            "llama3" => (plain.map(|frequency| settings.llama3(frequency)).collect(), 1.0),
            "yarn" => settings.yarn(plain, size as f64, theta),
            _ => (plain.collect(), 1.0),
        };
        let angles =
            pass.positions().cast(Dtype::Float).unsqueeze(2) * pass.ids.builder().floats(frequencies, &[size / 2]);
        let [cos, sin] = [Unary::Cos, Unary::Sin]
            .map(|wave| if gain == 1.0 { angles.unary(wave) } else { angles.unary(wave) * gain });
        Self(cos, sin)
    }

    pub fn turn(self, heads: Tensor<'g>) -> Tensor<'g> {
        heads.rotary(self.0, self.1)
    }
}

struct Settings<'a> {
    config: &'a Config<'a>,
    key: &'a str,
}

impl Settings<'_> {
    fn key(&self, name: &str) -> String {
        format!("{}.{name}", self.key)
    }

    fn number(&self, name: &str, default: f64) -> f64 {
        self.config.number_or(&self.key(name), default)
    }

    fn required(&self, name: &str) -> f64 {
        self.config.number(&self.key(name))
    }

    fn trained_length(&self) -> f64 {
        let key = "original_max_position_embeddings";
        self.config.number_or(key, self.number(key, self.config.number("max_position_embeddings")))
    }

    /// Slow waves are stretched, fast ones kept, and those between blended.
    fn llama3(&self, frequency: f64) -> f64 {
        let (low, high) = (self.required("low_freq_factor"), self.required("high_freq_factor"));
        let turns = self.trained_length() * frequency / TAU;
        blend(frequency, self.required("factor"), 1.0 - (turns - low) / (high - low))
    }

    /// The same idea, with a blend that is linear in the pair's index, and a gain on the attention scores.
    fn yarn(&self, plain: impl Iterator<Item = f64>, size: f64, theta: f64) -> (Vec<f64>, f64) {
        let factor = self.number("factor", self.config.number("max_position_embeddings") / self.trained_length());
        let gain = |weight: f64| if factor <= 1.0 { 1.0 } else { 0.1 * weight * factor.ln() + 1.0 };
        let (own, all) = (self.number("mscale", 0.0), self.number("mscale_all_dim", 0.0));
        let gain = self.number("attention_factor", if own * all == 0.0 { gain(1.0) } else { gain(own) / gain(all) });

        let pair_with = |turns: f64| size * (self.trained_length() / (turns * TAU)).ln() / (2.0 * theta.ln());
        let (mut low, mut high) = (pair_with(self.number("beta_fast", 32.0)), pair_with(self.number("beta_slow", 1.0)));
        if self.config.get(&self.key("truncate")) != false {
            (low, high) = (low.floor(), high.ceil());
        }
        let (low, high) = (low.max(0.0), high.min(size - 1.0));
        let span = if low == high { 0.001 } else { high - low };
        (
            plain.enumerate().map(|(pair, frequency)| blend(frequency, factor, (pair as f64 - low) / span)).collect(),
            gain,
        )
    }
}

/// A frequency of which the share `stretched`, cut to lie between 0 and 1, is slowed by `factor`.
fn blend(frequency: f64, factor: f64, stretched: f64) -> f64 {
    let stretched = stretched.clamp(0.0, 1.0);
    frequency * (stretched / factor + 1.0 - stretched)
}
