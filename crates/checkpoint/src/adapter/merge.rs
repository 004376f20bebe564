//! Gives each of an adapter's tensors its place in the base. One that has no place is an error.

use std::collections::BTreeMap;

use lockstep_error::{Error, Result};

use super::config::LoraConfig;
use super::{MERGE_FIRST, MISMATCHED_FILES, Update};
use crate::json::is_truthy;
use crate::weights::{Stored, Tie, Weights};

/// An adapter's tensors by what they do. Paths are those of the model that was trained, without PEFT's wrappers.
#[derive(Default)]
struct Changes<'a> {
    /// By tensor: values that are loaded over the base's own, such as trained biases and resized embeddings.
    overwritten: BTreeMap<String, &'a Stored>,
    /// By tensor: the trained copies of `modules_to_save`.
    copies: BTreeMap<String, &'a Stored>,
    /// By module: the rows of `trainable_token_indices`.
    token_rows: BTreeMap<String, &'a Stored>,
    /// By module.
    low_rank: BTreeMap<String, LowRank<'a>>,
}

#[derive(Default)]
struct LowRank<'a> {
    lora_a: Option<&'a Stored>,
    lora_b: Option<&'a Stored>,
    is_embedding: bool,
}

/// How the base's names differ from the adapter's, where only one of the two models has a head around its trunk.
enum Prefix {
    Same,
    OnlyInAdapter(String),
    OnlyInBase(String),
}

struct Base<'b> {
    weights: &'b mut Weights,
    prefix: Prefix,
    /// False if the config says that no tensors are tied.
    may_tie: bool,
}

pub fn merge(adapter: &Weights, config: &LoraConfig, weights: &mut Weights, may_tie: bool) -> Result<()> {
    let changes = Changes::of(adapter, config)?;
    let mut base = Base { prefix: Prefix::find(&changes, weights)?, weights, may_tie };
    // PEFT then shares the two matrices among the tied modules, of which its file names only some.
    if is_truthy(config.get("ensure_weight_tying")) && changes.low_rank.values().any(|each| each.is_embedding) {
        return Err(config.refuse("ensure_weight_tying", "is not implemented for LoRA on embeddings"));
    }

    // In PEFT's order, since a later change may be to what an earlier one loaded.
    for (name, tensor) in &changes.overwritten {
        base.replace(name, tensor.adapted(None, Tie::Kept))?;
    }
    // Where the adapter has its own values for two tensors that the base ties, each keeps its own.
    for (name, tensor) in &changes.overwritten {
        base.weights.0.insert(base.stored_name(name), tensor.adapted(None, Tie::Kept));
    }
    for (name, tensor) in &changes.copies {
        base.replace(name, tensor.adapted(None, if config.ties_saved_embeddings() { Tie::Kept } else { Tie::Broken }))?;
    }
    for (module, rows) in &changes.token_rows {
        let table = base.weight_of(module)?;
        let update = token_update(config, module, rows, table)?;
        // Tied modules share one set of rows, which the file may hold for each of them.
        for other in changes.token_rows.values() {
            if may_tie && !other.equals(rows)? {
                return Err(config.refuse("trainable_token_indices", "trains modules apart that may be tied"));
            }
        }
        base.replace(&format!("{module}.weight"), table.adapted(Some(update), Tie::Kept))?;
    }
    for (module, matrices) in &changes.low_rank {
        config.check_targeted(module)?;
        let weight = base.weight_of(module)?;
        let transposed = matrices.is_embedding || base.stores_inputs_first(module);
        let update = low_rank_update(config, module, matrices, weight, transposed)?;
        base.replace(&format!("{module}.weight"), weight.adapted(Some(update), Tie::Broken))?;
    }
    Ok(())
}

impl<'a> Changes<'a> {
    fn of(adapter: &'a Weights, config: &LoraConfig) -> Result<Self> {
        // A head that `ensure_weight_tying` made a copy of is not in `modules_to_save`.
        let has_original = |name: &str| {
            let (module, parameter) = name.rsplit_once('.').unwrap_or_default();
            adapter.get(&format!("{module}.original_module.{parameter}")).is_some()
        };
        let mut changes = Self::default();
        for (stored_name, tensor) in adapter.iter() {
            let name = stored_name.strip_prefix("base_model.model.").unwrap_or(stored_name);
            let unknown = || {
                Error::input(format!("the adapter's tensor {stored_name} is not part of plain LoRA"))
                    .with_hint(MERGE_FIRST)
            };
            if let Some((module, part)) = name.split_once(".lora_") {
                let matrices = changes.low_rank.entry(module.into()).or_default();
                matrices.is_embedding = part.starts_with("embedding");
                match part {
                    "A.weight" | "embedding_A" => matrices.lora_a = Some(tensor),
                    "B.weight" | "embedding_B" => matrices.lora_b = Some(tensor),
                    _ => return Err(unknown()),
                }
            } else if let Some((module, part)) = name.split_once(".token_adapter.") {
                match part.strip_prefix("base_layer.") {
                    Some(parameter) => add(&mut changes.overwritten, format!("{module}.{parameter}"), tensor)?,
                    None if part == "trainable_tokens_delta" => add(&mut changes.token_rows, module.into(), tensor)?,
                    None => return Err(unknown()),
                }
            } else if name.contains(".modules_to_save.") {
                let name = name.replace(".modules_to_save.default.", ".").replace(".modules_to_save.", ".");
                add(&mut changes.copies, name, tensor)?;
            } else if (config.is_saved_whole(name) || has_original(stored_name)) && !name.contains(".original_module.")
            {
                add(&mut changes.copies, name.into(), tensor)?;
            } else {
                let name = name.replace(".original_module.", ".").replace(".base_layer.", ".");
                add(&mut changes.overwritten, name, tensor)?;
            }
        }
        Ok(changes)
    }
}

/// PEFT saves some tensors under two names. Both must then hold the same values.
fn add<'a>(tensors: &mut BTreeMap<String, &'a Stored>, name: String, tensor: &'a Stored) -> Result<()> {
    if let Some(earlier) = tensors.get(&name)
        && !earlier.equals(tensor)?
    {
        return Err(Error::input(format!("the adapter has two different values for {name}")).with_hint(MERGE_FIRST));
    }
    tensors.insert(name, tensor);
    Ok(())
}

fn token_update(config: &LoraConfig, module: &str, rows: &Stored, table: &Stored) -> Result<Update> {
    let indices = config.token_indices(module)?;
    let &[tokens, width] = &table.shape[..] else { return Err(misfit(module)) };
    if rows.shape != [indices.len(), width] {
        let problem =
            format!("does not fit the rows of {module} in the adapter, which have the shape {:?}", rows.shape);
        return Err(config.refuse("trainable_token_indices", problem).with_hint(MISMATCHED_FILES));
    }
    if indices.iter().any(|&index| index >= tokens) {
        return Err(config.refuse("trainable_token_indices", format!("goes past the {tokens} rows of {module}")));
    }
    Ok(Update::Rows { rows: rows.clone(), indices })
}

fn low_rank_update(
    config: &LoraConfig,
    module: &str,
    matrices: &LowRank<'_>,
    weight: &Stored,
    transposed: bool,
) -> Result<Update> {
    let (Some(lora_a), Some(lora_b)) = (matrices.lora_a, matrices.lora_b) else {
        return Err(Error::input(format!("the adapter has only one of lora_A and lora_B for {module}")));
    };
    let (&[rank, inputs], &[outputs, rank_of_b]) = (&lora_a.shape[..], &lora_b.shape[..]) else {
        return Err(misfit(module));
    };
    let shape = if transposed { [inputs, outputs] } else { [outputs, inputs] };
    if rank == 0 || rank != rank_of_b || weight.shape != shape {
        return Err(misfit(module));
    }
    let scale = config.scale(module, rank)?;
    Ok(Update::LowRank { lora_a: lora_a.clone(), lora_b: lora_b.clone(), scale, transposed })
}

fn misfit(module: &str) -> Error {
    Error::input(format!("the adapter changes {module}, and the base has no such weight of that shape"))
        .with_hint(format!("pass --base with the model that it was trained on, or {MERGE_FIRST}"))
}

impl Prefix {
    /// From the first weight that the adapter updates and the base has only under another name.
    fn find(changes: &Changes<'_>, base: &Weights) -> Result<Self> {
        for module in changes.low_rank.keys().chain(changes.token_rows.keys()) {
            let name = format!("{module}.weight");
            if base.get(&name).is_some() {
                continue;
            }
            if let Some((first, inner)) = name.split_once('.')
                && base.get(inner).is_some()
            {
                return Ok(Self::OnlyInAdapter(format!("{first}.")));
            }
            let dotted = format!(".{name}");
            match base.iter().filter_map(|(stored, _)| stored.strip_suffix(&dotted)).collect::<Vec<_>>()[..] {
                [] => {}
                [prefix] => return Ok(Self::OnlyInBase(format!("{prefix}."))),
                [first, second, ..] => {
                    return Err(Error::input(format!("the base has {module} under both {first} and {second}"))
                        .with_hint("pass --base with a checkpoint of one model"));
                }
            }
        }
        Ok(Self::Same)
    }
}

impl Base<'_> {
    /// What the base calls the adapter's tensor `name`, or would call it.
    fn stored_name(&self, name: &str) -> String {
        let name = match &self.prefix {
            Prefix::Same => name.to_owned(),
            Prefix::OnlyInAdapter(prefix) => name.strip_prefix(prefix).unwrap_or(name).to_owned(),
            Prefix::OnlyInBase(prefix) => format!("{prefix}{name}"),
        };
        // transformers renames the norms of checkpoints from TensorFlow as it loads them.
        for (new, old) in [(".weight", ".gamma"), (".bias", ".beta")] {
            if let Some(old_name) = name.strip_suffix(new).map(|module| format!("{module}{old}"))
                && self.weights.get(&name).is_none()
                && self.weights.get(&old_name).is_some()
            {
                return old_name;
            }
        }
        name
    }

    fn weight_of(&self, module: &str) -> Result<&Stored> {
        match self.weights.get(&self.stored_name(&format!("{module}.weight"))) {
            Some(weight) => Ok(weight),
            None if self.may_tie && !is_in_layer(module) => Err(misfit(&format!("{module}, which may be tied"))),
            None => Err(misfit(module)),
        }
    }

    /// Where the change keeps ties, it also replaces the copies that a file may store of a tied matrix.
    fn replace(&mut self, name: &str, tensor: Stored) -> Result<()> {
        let name = self.stored_name(name);
        let is_shared = self.may_tie && !tensor.is_untied_by_adapter();
        let Some(old) = self.weights.0.insert(name.clone(), tensor.clone()) else { return Ok(()) };
        if !is_shared || old.shape.len() != 2 || is_in_layer(&name) {
            return Ok(());
        }
        for (_, other) in self.weights.0.iter_mut().filter(|(other, _)| **other != name && !is_in_layer(other)) {
            if !other.is_untied_by_adapter() && other.equals(&old)? {
                *other = tensor.clone();
            }
        }
        Ok(())
    }

    /// Whether a module is one of transformers' `Conv1D` layers, whose weights are `[inputs, outputs]`.
    ///
    /// PEFT asks the module's class, and overrules `fan_in_fan_out`. A checkpoint has no classes, but the projections of
    /// one layer share theirs, and a `Conv1D` that is not square shows itself by a bias as long as its second axis.
    fn stores_inputs_first(&self, module: &str) -> bool {
        let name = self.stored_name(&format!("{module}.weight"));
        let Some(layer) = layer_of(&name) else { return false };
        let mut in_layer = self.weights.0.range(layer.to_owned()..).take_while(|(name, _)| name.starts_with(layer));
        in_layer.any(|(name, weight)| {
            let bias = name.strip_suffix(".weight").and_then(|module| self.weights.get(&format!("{module}.bias")));
            match weight.shape[..] {
                [rows, columns] => rows != columns && bias.is_some_and(|bias| bias.shape == [columns]),
                _ => false,
            }
        })
    }
}

/// The path of the numbered layer that a tensor is in, with the dot after it.
fn layer_of(name: &str) -> Option<&str> {
    let mut end = 0;
    for part in name.split_inclusive('.') {
        end += part.len();
        if part.trim_end_matches('.').parse::<usize>().is_ok() {
            return Some(&name[..end]);
        }
    }
    None
}

fn is_in_layer(name: &str) -> bool {
    layer_of(name).is_some()
}
