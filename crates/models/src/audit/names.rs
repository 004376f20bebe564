//! Matches stored names against the lists of a family's `TensorLayout`, whole module by whole module.

use crate::context::Context;

/// What a module's own parameters are called.
const PARAMETERS: [&str; 4] = ["weight", "bias", "gamma", "beta"];

/// A name from a family's lists, under the trunk's or the root's prefix.
pub struct Pattern<'a> {
    pub prefix: &'a str,
    pub name: &'a str,
}

impl Pattern<'_> {
    pub fn matches(&self, stored: &str) -> bool {
        let Some(stored) = stored.strip_prefix(self.prefix) else { return false };
        if self.name.ends_with('.') {
            return stored.starts_with(self.name);
        }
        let mut parts = stored.split('.');
        for wanted in self.name.split('.') {
            let Some(part) = parts.next() else { return false };
            let is_layer_index = wanted == "*" && part.parse::<usize>().is_ok();
            if part != wanted && !is_layer_index {
                return false;
            }
        }
        match (parts.next(), parts.next()) {
            (None, _) => true,
            (Some(parameter), None) => PARAMETERS.contains(&parameter),
            (Some(_), Some(_)) => false,
        }
    }
}

/// Whether the checkpoint has the module `name` beside the trunk.
pub fn is_stored(context: &Context<'_>, name: &str) -> bool {
    let pattern = Pattern { prefix: &context.prefixes.root, name };
    context.weights.iter().any(|(stored, _)| pattern.matches(stored))
}

/// Whether it has a head's modules. The one that may be tied to the token embeddings can be missing among others.
pub fn head_is_stored(context: &Context<'_>, modules: &[&str]) -> bool {
    let may_be_tied = |module: &str| modules.len() > 1 && module == context.family.layout.output_embeddings;
    modules.iter().all(|module| may_be_tied(module) || is_stored(context, module))
}

/// Whether `name` is `prefix` itself, or inside that module or folder.
pub fn is_under(name: &str, prefix: &str) -> bool {
    name.strip_prefix(prefix).is_some_and(|rest| rest.is_empty() || rest.starts_with(['.', '/']))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pattern_matches_whole_modules_only() {
        let matches = |name, stored| Pattern { prefix: "bert.", name }.matches(stored);
        assert!(matches("pooler.dense", "bert.pooler.dense.bias"));
        assert!(matches("h.*.attn.bias", "bert.h.11.attn.bias"));
        assert!(matches("decoder.block.", "bert.decoder.block.0.layer.0.q.weight"));
        for stored in ["pooler.dense.weight", "bert.pooler.dense2.weight", "bert.pooler.dense.0.weight", "bert.pooler"]
        {
            assert!(!matches("pooler.dense", stored), "{stored}");
        }
        assert!(!matches("h.*.attn.bias", "bert.h.x.attn.bias"));
        assert!(!matches("h.*.attn.bias", "bert.h.0.attn.c_attn.bias"));
    }
}
