//! The heads that a user describes with `--head`: chains of linear layers, norms and activations.

use lockstep_error::{Error, Result};
use lockstep_graph::{Reduce, Tensor};

use crate::activation::Activation;
use crate::forward::Forward;
use crate::scope::Scope;
use crate::{Head, HeadInput};

/// That of `torch.nn.LayerNorm` and `BatchNorm1d`, unless they are given another.
const DEFAULT_EPSILON: f64 = 1e-5;
/// That of `torch.nn.functional.normalize`.
const NORMALIZE_EPSILON: f64 = 1e-12;

/// One link of a chain, written `NAME[@KIND][@EPSILON]`.
#[derive(Debug, PartialEq)]
pub struct HeadStep<'h> {
    /// A module of the checkpoint, or else a function.
    pub name: &'h str,
    norm: Option<NormKind>,
    epsilon: Option<f64>,
}

#[derive(Clone, Copy, Debug, PartialEq, strum::EnumString)]
#[strum(serialize_all = "snake_case")]
enum NormKind {
    Layer,
    Rms,
    Batch,
}

/// The steps of a chain, which has commas between them.
pub fn steps(chain: &str) -> Result<Vec<HeadStep<'_>>> {
    chain.split(',').map(HeadStep::parse).collect()
}

impl<'h> HeadStep<'h> {
    fn parse(text: &'h str) -> Result<Self> {
        let mut parts = text.trim().split('@');
        let name = parts.next().unwrap_or_default().trim_end_matches(".weight").trim_end_matches('.');
        if name.is_empty() {
            return Err(Error::input("a step of a --head has no name"));
        }
        let mut step = Self { name, norm: None, epsilon: None };
        for option in parts {
            match (option.parse::<NormKind>(), option.parse::<f64>()) {
                (Ok(kind), _) => step.norm = Some(kind),
                (_, Ok(epsilon)) if (0.0..1.0).contains(&epsilon) => step.epsilon = Some(epsilon),
                _ => {
                    return Err(Error::input(format!("in {text}, {option:?} is not layer, rms, batch or an epsilon")));
                }
            }
        }
        Ok(step)
    }

    fn has_norm_options(&self) -> bool {
        self.norm.is_some() || self.epsilon.is_some()
    }
}

pub fn output<'g>(trunk: &Scope<'g>, forward: &Forward<'g>, hidden: Tensor<'g>, head: &Head) -> Result<Tensor<'g>> {
    let mut x = match head.input {
        HeadInput::Cls => hidden.pick(0),
        HeadInput::Pooler => super::pooled(trunk, hidden),
        HeadInput::Mean => super::mean(hidden, forward.real_tokens()),
        HeadInput::Tokens => hidden,
    };
    for step in steps(&head.prefix)? {
        x = apply(trunk, &step, x)?;
    }
    Ok(x)
}

fn apply<'g>(trunk: &Scope<'g>, step: &HeadStep<'_>, x: Tensor<'g>) -> Result<Tensor<'g>> {
    let name = step.name;
    // The module is beside the trunk, or beside one of the modules that wrap it.
    let stored = trunk.context.prefixes.wrappers().find_map(|wrapper| {
        let owner = Scope::new(trunk.context, trunk.graph, wrapper, "");
        let module = owner.at(name);
        let shape = ["weight", "gamma", "running_mean"].into_iter().find_map(|tensor| module.shape_of(tensor))?;
        Some((owner, shape))
    });
    match stored {
        Some((owner, [_])) => norm(&owner, step, x),
        _ if step.has_norm_options() => {
            Err(Error::input(format!("--head gives {name} an @, and it is no stored norm")))
        }
        Some((owner, _)) => Ok(owner.project(name, x, owner.at(name).has("bias"))),
        None => function(name, x),
    }
}

fn function<'g>(name: &str, x: Tensor<'g>) -> Result<Tensor<'g>> {
    match name.to_lowercase().as_str() {
        "dropout" => Ok(x),
        "normalize" => {
            let last_axis = x.shape().len().saturating_sub(1);
            Ok(x / (x * x).reduce(Reduce::Sum, last_axis).sqrt().max(NORMALIZE_EPSILON))
        }
        other => other.parse().map(|activation: Activation| activation.of(x)).map_err(|_| {
            Error::input(format!(
                "--head names {name}, which is no activation, and the checkpoint has no {name}.weight"
            ))
            .with_hint(
                "`lockstep inspect` lists the tensors; a step without tensors is one of gelu, \
                     gelu_new, relu, leaky_relu, silu, sigmoid, tanh, normalize and dropout",
            )
        }),
    }
}

fn norm<'g>(owner: &Scope<'g>, step: &HeadStep<'_>, x: Tensor<'g>) -> Result<Tensor<'g>> {
    let (name, module) = (step.name, owner.at(step.name));
    let has_bias = module.has("bias") || module.has("beta");
    let kind = match step.norm {
        Some(kind) => kind,
        None if module.has("running_mean") => NormKind::Batch,
        None if has_bias => NormKind::Layer,
        None => {
            return Err(Error::input(format!("{name} has one vector, which does not show what kind of norm it is"))
                .with_hint(format!("write {name}@layer or {name}@rms, and add its epsilon as in {name}@rms@1e-6")));
        }
    };
    let epsilon = step.epsilon.unwrap_or(DEFAULT_EPSILON);
    Ok(match kind {
        NormKind::Layer => owner.layer_norm_with(name, x, epsilon, has_bias),
        NormKind::Rms => owner.rms_norm(name, x, epsilon),
        NormKind::Batch => {
            let vector = |tensor| module.weight(tensor, &[x.width()]);
            let mut normed = (x - vector("running_mean")) / (vector("running_var") + epsilon).sqrt();
            if module.has("weight") {
                normed = normed * vector("weight") + vector("bias");
            }
            owner.name(name, normed)
        }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_step_takes_a_kind_of_norm_and_an_epsilon_in_any_order() {
        let parsed = steps("head.0.weight, gelu,norm@1e-6@rms").unwrap();
        assert_eq!(parsed.iter().map(|step| step.name).collect::<Vec<_>>(), ["head.0", "gelu", "norm"]);
        assert_eq!(parsed[2], HeadStep { name: "norm", norm: Some(NormKind::Rms), epsilon: Some(1e-6) });
        for bad in ["", "a,,b", "norm@group", "norm@-1", "norm@NaN", "@rms"] {
            assert!(steps(bad).is_err(), "{bad}");
        }
    }
}
