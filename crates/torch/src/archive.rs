//! Runs the `forward` of a TorchScript archive.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::path::{Path, PathBuf};

use lockstep_graph::Graph;
use lockstep_wire::{self as wire, Named};
use tch::{CModule, Device, IValue, Tensor};

use crate::{Result, arrays};

/// The archives that have been loaded.
#[derive(Default)]
pub struct Archives(HashMap<PathBuf, Archive>);

struct Archive {
    module: CModule,
    /// The names of the tensors that its `forward` takes.
    parameters: Vec<String>,
}

/// One of the tensors that a `forward` returned.
struct Returned {
    /// If it was in a dict.
    key: Option<String>,
    tensor: Tensor,
}

impl Archives {
    /// A placeholder under the name of each of the `forward`'s parameters.
    pub fn parameters(&mut self, path: &Path) -> Result<Named<Tensor>> {
        Ok(self.open(path)?.parameters.iter().map(|name| (name.clone(), Tensor::from(0_i64))).collect())
    }

    /// The results are named like the outputs of `graph`: by their keys where they have those, and else in order.
    pub fn forward(&mut self, path: &Path, inputs: &Named, graph: &Graph) -> Result<Named<Tensor>> {
        let archive = self.open(path)?;
        let input_names: Vec<_> = inputs.iter().map(|(name, _)| name.clone()).collect();
        let mut arguments = Vec::new();
        for name in wire::bind(&archive.parameters, &input_names) {
            let (_, array) =
                inputs.iter().find(|(own, _)| *own == name).ok_or_else(|| format!("there is no {name}"))?;
            arguments.push(IValue::Tensor(arrays::to_tensor(array)?));
        }
        let result = archive.module.forward_is(&arguments);
        let result = result.map_err(|cause| format!("the forward of {} failed: {cause}", path.display()))?;

        let mut returned = Vec::new();
        flatten(result, None, &mut returned);
        let mut outputs = Vec::new();
        for (index, (name, _)) in graph.outputs.iter().enumerate() {
            let by_key = returned.iter().find(|each| each.key.as_ref() == Some(name));
            let Some(output) = by_key.or(returned.get(index)) else {
                return Err(format!("the forward of {} gives no {name}", path.display()).into());
            };
            outputs.push((name.clone(), output.tensor.shallow_clone()));
        }
        Ok(outputs)
    }

    fn open(&mut self, path: &Path) -> Result<&Archive> {
        Ok(match self.0.entry(path.to_owned()) {
            Entry::Occupied(loaded) => loaded.into_mut(),
            Entry::Vacant(slot) => slot.insert(Archive::load(path)?),
        })
    }
}

impl Archive {
    fn load(path: &Path) -> Result<Self> {
        let mut module = CModule::load_on_device(path, Device::Cpu)
            .map_err(|cause| format!("libtorch cannot read {}: {cause}", path.display()))?;
        module.f_set_eval()?;
        let parameters = declared_parameters(&module)
            .ok_or_else(|| format!("{} has no forward that takes tensors", path.display()))?;
        Ok(Self { module, parameters })
    }
}

/// tch gives no schema, but libtorch quotes it when arguments are missing: `Declaration: forward(M self, Tensor a) ->`.
fn declared_parameters(module: &CModule) -> Option<Vec<String>> {
    let complaint = module.forward_is::<IValue>(&[]).err()?.to_string();
    let (_, declaration) = complaint.split_once("Declaration: forward(")?;
    let (list, _) = declaration.split_once(") ->")?;
    Some(list.split(", ").filter_map(|parameter| parameter.strip_prefix("Tensor ")).map(String::from).collect())
}

fn flatten(value: IValue, key: Option<String>, returned: &mut Vec<Returned>) {
    match value {
        IValue::Tensor(tensor) => returned.push(Returned { key, tensor }),
        IValue::TensorList(tensors) => {
            returned.extend(tensors.into_iter().map(|tensor| Returned { key: None, tensor }))
        }
        IValue::Tuple(items) | IValue::GenericList(items) => {
            for item in items {
                flatten(item, None, returned);
            }
        }
        IValue::GenericDict(entries) => {
            for (key, item) in entries {
                flatten(item, key.try_into().ok(), returned);
            }
        }
        _ => {}
    }
}
