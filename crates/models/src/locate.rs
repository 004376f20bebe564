//! Finds the trunk among a file's tensors, whatever it was wrapped in.

use lockstep_checkpoint::Weights;
use lockstep_error::{Error, Result};

use crate::Family;

/// How stored names start. Each is empty or ends in a dot.
pub struct Prefixes {
    pub trunk: String,
    /// Of the module that holds the trunk and transformers' heads. It is the trunk's if that is stored on its own.
    pub root: String,
    /// Of the trunks that `--prefix` did not pick.
    pub other_trunks: Vec<String>,
}

impl Prefixes {
    /// The trunk's prefix, then that of each module that wraps it, and last the empty one. A name that a user gives
    /// is looked for under each.
    pub fn wrappers(&self) -> impl Iterator<Item = &str> {
        self.trunk.rmatch_indices('.').map(|(dot, _)| &self.trunk[..=dot]).chain([""])
    }
}

pub fn find_trunk(weights: &Weights, family: &Family, wanted: Option<&str>) -> Result<Prefixes> {
    let found: Vec<&str> = weights.iter().filter_map(|(name, _)| strip_path(name, family.layout.anchor)).collect();
    if found.is_empty() {
        return Err(no_trunk(weights, family));
    }
    let [trunk] = candidates(&found, wanted)[..] else {
        let listed: Vec<_> = found.iter().map(|prefix| format!("{:?}", prefix.trim_end_matches('.'))).collect();
        let problem = format!("the checkpoint has a {} trunk under each of {}", family.name, listed.join(", "));
        return Err(Error::input(problem).with_hint("pick one with --prefix"));
    };
    let mut root = trunk;
    for name in [family.layout.base_model_prefix].into_iter().chain(family.other_name()) {
        root = strip_path(root, &format!("{name}.")).unwrap_or(root);
    }
    let other_trunks = found.iter().filter(|other| **other != trunk).map(|other| other.to_string()).collect();
    Ok(Prefixes { trunk: trunk.into(), root: root.into(), other_trunks })
}

/// What comes before `ending` in `name`, if that is whole modules.
fn strip_path<'n>(name: &'n str, ending: &str) -> Option<&'n str> {
    name.strip_suffix(ending).filter(|prefix| prefix.is_empty() || prefix.ends_with('.'))
}

/// The trunk whose prefix is `wanted`, or else all that are inside that module.
fn candidates<'w>(found: &[&'w str], wanted: Option<&str>) -> Vec<&'w str> {
    let Some(wanted) = wanted.map(|wanted| wanted.trim_end_matches('.')) else { return found.to_vec() };
    if let Some(exact) = found.iter().find(|prefix| prefix.trim_end_matches('.') == wanted) {
        return vec![exact];
    }
    found.iter().copied().filter(|prefix| prefix.starts_with(&format!("{wanted}."))).collect()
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
    let example = match weights.iter().next() {
        Some((name, _)) => format!("it has such as {name}"),
        None => "it has no tensors".into(),
    };
    let (family, anchor) = (family.name, family.layout.anchor);
    Error::input(format!("the checkpoint has no {family} trunk: no tensor ends in {anchor}; {example}"))
        .with_hint("check that the config belongs to these weights")
}
