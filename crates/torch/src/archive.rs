//! The archives that only libtorch reads: TorchScript modules, and tch's `.ot` files, which are modules too.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::path::{Path, PathBuf};

use lockstep_graph::Graph;
use lockstep_wire::{self as wire, Named};
use tch::{CModule, Device, IValue, Tensor};

use crate::{Result, arrays};

pub fn unpack(archive: &Path, to: &Path) -> Result<()> {
    let tensors = load(archive)?.named_parameters()?.into_iter();
    // tch writes `|` for the dots in a name, since libtorch allows none.
    let tensors = tensors
        .map(|(name, tensor)| Ok((name.replace('|', "."), tensor.f_contiguous()?)))
        .collect::<Result<Vec<_>>>()?;
    Ok(Tensor::write_safetensors(&tensors, to)?)
}

fn load(path: &Path) -> Result<CModule> {
    let mut module = CModule::load_on_device(path, Device::Cpu)
        .map_err(|cause| format!("libtorch cannot read {}: {cause}", path.display()))?;
    module.f_set_eval()?;
    Ok(module)
}

/// Loaded modules, each with the names of its `forward`'s parameters.
#[derive(Default)]
pub struct Archives(HashMap<PathBuf, (CModule, Vec<String>)>);

impl Archives {
    pub fn parameters(&mut self, path: &Path) -> Result<Named<Tensor>> {
        Ok(self.open(path)?.1.iter().map(|name| (name.clone(), Tensor::from(0_i64))).collect())
    }

    pub fn forward(&mut self, path: &Path, inputs: &Named, graph: &Graph) -> Result<Named<Tensor>> {
        let (module, parameters) = self.open(path)?;
        let order = wire::bind(parameters, &inputs.iter().map(|(name, _)| name.clone()).collect::<Vec<_>>());
        let arguments = order.iter().filter_map(|name| inputs.iter().find(|(own, _)| own == name));
        let arguments =
            arguments.map(|(_, array)| arrays::to_tensor(array).map(IValue::Tensor)).collect::<Result<Vec<_>>>()?;
        let result = module
            .forward_is(&arguments)
            .map_err(|cause| format!("the forward of {} failed: {cause}", path.display()))?;

        let mut results = Vec::new();
        flatten(result, None, &mut results);
        let output = |(at, (name, _)): (usize, &(String, usize))| {
            let by_key = results.iter().find(|(key, _)| key.as_ref() == Some(name));
            let (_, tensor) = by_key
                .or(results.get(at))
                .ok_or_else(|| format!("the forward of {} gives no {name}", path.display()))?;
            Ok((name.clone(), tensor.shallow_clone()))
        };
        graph.outputs.iter().enumerate().map(output).collect()
    }

    fn open(&mut self, path: &Path) -> Result<&(CModule, Vec<String>)> {
        Ok(match self.0.entry(path.to_owned()) {
            Entry::Occupied(open) => open.into_mut(),
            Entry::Vacant(slot) => {
                let module = load(path)?;
                let parameters = declared_parameters(&module)
                    .ok_or_else(|| format!("{} has no forward that takes tensors", path.display()))?;
                slot.insert((module, parameters))
            }
        })
    }
}

/// tch gives no schema, but libtorch quotes it when arguments are missing: `Declaration: forward(M self, Tensor a) ->`.
fn declared_parameters(module: &CModule) -> Option<Vec<String>> {
    let complaint = module.forward_is::<IValue>(&[]).err()?.to_string();
    let list = complaint.split_once("Declaration: forward(")?.1.split_once(") ->")?.0;
    Some(list.split(", ").filter_map(|parameter| parameter.strip_prefix("Tensor ")).map(String::from).collect())
}

fn flatten(value: IValue, key: Option<String>, into: &mut Vec<(Option<String>, Tensor)>) {
    match value {
        IValue::Tensor(tensor) => into.push((key, tensor)),
        IValue::TensorList(tensors) => into.extend(tensors.into_iter().map(|tensor| (None, tensor))),
        IValue::Tuple(items) | IValue::GenericList(items) => {
            items.into_iter().for_each(|item| flatten(item, None, into))
        }
        IValue::GenericDict(entries) => {
            entries.into_iter().for_each(|(key, item)| flatten(item, key.try_into().ok(), into))
        }
        _ => {}
    }
}
