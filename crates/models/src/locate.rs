//! Finds the trunk among a file's tensors, whatever it was wrapped in.

use lockstep_checkpoint::Weights;
use lockstep_error::{Error, Result};

use crate::Family;

/// How stored names start. Each is empty or ends in a dot.
pub struct Prefixes {
    pub trunk: String,
    /// Of the module that holds the trunk and transformers' heads. It is the trunk's if that is stored on its own.
    pub root: String,
}

pub fn find_trunk(weights: &Weights, family: &Family, wanted: Option<&str>) -> Result<Prefixes> {
    let found: Vec<&str> = (weights.iter())
        .filter_map(|(name, _)| name.strip_suffix(family.anchor))
        .filter(|prefix| prefix.is_empty() || prefix.ends_with('.'))
        .collect();
    let wanted = wanted.map(|wanted| format!("{}.", wanted.trim_end_matches('.')));
    let is_wanted = |prefix: &&str| wanted.as_ref().is_none_or(|wanted| prefix.starts_with(wanted));
    let exact = found.iter().copied().find(|prefix| {
        Some(prefix.trim_end_matches('.')) == wanted.as_deref().map(|wanted| wanted.trim_end_matches('.'))
    });
    let chosen: Vec<&str> =
        exact.map_or_else(|| found.iter().copied().filter(is_wanted).collect(), |exact| vec![exact]);

    let [trunk] = chosen[..] else {
        if found.is_empty() {
            return Err(no_trunk(weights, family));
        }
        let listed: Vec<_> = found.iter().map(|prefix| format!("{:?}", prefix.trim_end_matches('.'))).collect();
        return Err(Error::input(format!(
            "the checkpoint has a {} trunk under each of {}",
            family.name,
            listed.join(", ")
        ))
        .with_hint("pick one with --prefix"));
    };
    let above = trunk.strip_suffix(&format!("{}.", family.base)).filter(|rest| rest.is_empty() || rest.ends_with('.'));
    Ok(Prefixes { trunk: trunk.into(), root: above.unwrap_or(trunk).into() })
}

fn no_trunk(weights: &Weights, family: &Family) -> Error {
    let mentions = |part: &str| weights.iter().any(|(name, _)| name.contains(part));
    if mentions("self_attn.linear_layers.0") {
        return Error::input("the checkpoint has TencentPretrain's (UER) layout")
            .with_hint("run that project's script that converts to Hugging Face's layout first");
    }
    if [".qweight", "_packed_params", ".SCB"].into_iter().any(mentions) {
        return Error::input("the checkpoint is quantized").with_hint("convert the original weights");
    }
    let example =
        weights.iter().next().map_or("it has no tensors".into(), |(name, _)| format!("it has such as {name}"));
    Error::input(format!("the checkpoint has no {} trunk: no tensor ends in {}; {example}", family.name, family.anchor))
        .with_hint("check that the config belongs to these weights")
}
