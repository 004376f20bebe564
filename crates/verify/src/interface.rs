//! What a check needs to know of a model, and how an export fits that.

use lockstep_error::{Error, Result};
use lockstep_graph::{Array, Arrays, Dim, Facts, Model, Stage, Symbol, Task, names};
use lockstep_session::Export;
use ndarray::ArcArray;
use serde::{Deserialize, Serialize};

/// Recordings store it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Interface {
    pub task: Task,
    pub facts: Facts,
    /// The first stage's, apart from its cache.
    pub inputs: Vec<String>,
    /// A lone decoder's cache inputs, each with its heads and their size.
    caches: Vec<(String, [usize; 2])>,
    pub(crate) outputs: Vec<Output>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Output {
    pub stage: Stage,
    pub name: String,
    pub axes: Vec<Role>,
}

/// What an axis runs over, which tells the elements that stand for padding.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Role {
    /// Rows of the batch. Two such axes in a row are its rows and their choices.
    Rows,
    /// The tokens of this step.
    Tokens,
    /// The cached tokens and those of this step.
    Keys,
    /// The encoder's tokens.
    Source,
    Other,
}

impl Role {
    pub fn of(dim: &Dim) -> Self {
        match dim.symbol() {
            _ if dim.depends_on(Symbol::Batch) || dim.depends_on(Symbol::Choices) => Self::Rows,
            Some(Symbol::Sequence) => Self::Tokens,
            Some(Symbol::Source) => Self::Source,
            _ if dim.depends_on(Symbol::Past) => Self::Keys,
            _ => Self::Other,
        }
    }
}

impl Interface {
    pub fn of(model: &Model) -> Self {
        let ports = model.graphs.first().map(|(_, graph)| graph.input_ports()).unwrap_or_default();
        let (caches, inputs): (Vec<_>, Vec<_>) = ports.into_iter().partition(|port| port.name.starts_with(names::PAST));
        let fixed = |dim: Dim| dim.constant().unwrap_or(0) as usize;
        let outputs = model.graphs.iter().flat_map(|(stage, graph)| {
            let output = |port: lockstep_graph::Port| Output {
                stage: *stage,
                axes: port.ty.shape.iter().map(Role::of).collect(),
                name: port.name,
            };
            graph.output_ports().into_iter().map(output)
        });
        Self {
            task: model.task,
            facts: model.facts.clone(),
            inputs: inputs.into_iter().map(|port| port.name).collect(),
            caches: caches.into_iter().map(|port| (port.name, [1, 3].map(|axis| fixed(port.ty.shape[axis])))).collect(),
            outputs: outputs.collect(),
        }
    }

    /// Whether it is safe to use, which one from a file may not be.
    pub(crate) fn is_sound(&self) -> bool {
        !self.outputs.is_empty()
            && self.caches.iter().all(|(_, lengths)| lengths.iter().all(|&length| length < 1 << 16))
    }

    pub fn takes(&self, input: &str) -> bool {
        self.inputs.iter().any(|own| own == input)
    }

    pub(crate) fn has_encoder(&self) -> bool {
        self.task == Task::Text2textGenerationWithPast
    }

    pub(crate) fn empty_cache(&self, rows: usize) -> Arrays {
        self.caches
            .iter()
            .map(|(name, [heads, size])| (name.clone(), Array::F32(ArcArray::zeros(vec![rows, *heads, 0, *size]))))
            .collect()
    }

    pub(crate) fn outputs_of(&self, stage: Stage) -> impl Iterator<Item = &Output> {
        self.outputs.iter().filter(move |output| output.stage == stage)
    }

    /// Gives the export's outputs that have no known name to the model's that are still free, in order. Returns notes
    /// on that, and on what cannot be compared.
    pub fn bind_outputs(&self, export: &mut Export) -> Result<Vec<String>> {
        let mut notes = Vec::new();
        let mut stages: Vec<_> = self.outputs.iter().map(|output| output.stage).collect();
        stages.dedup();
        for stage in stages {
            let (part, wanted): (_, Vec<_>) =
                (export.part_mut(stage), self.outputs_of(stage).map(|output| &output.name).collect());
            for (bound, value) in part.outputs.iter_mut().zip(&part.signature.outputs) {
                if bound.is_none() && wanted.contains(&&value.name) {
                    *bound = Some(value.name.clone());
                }
            }
            let free: Vec<_> = wanted.iter().filter(|name| part.output(name).is_none()).collect();
            let mut free = free.into_iter();
            let is_known = |name: &String| self.outputs.iter().any(|output| output.name == *name);
            for (bound, value) in part
                .outputs
                .iter_mut()
                .zip(&part.signature.outputs)
                .filter(|(bound, _)| !bound.as_ref().is_some_and(is_known))
            {
                *bound = if bound.is_none() { free.next().map(|name| name.to_string()) } else { None };
                notes.push(match bound {
                    Some(name) => format!("the output {:?} is taken to be {name}, by its place", value.name),
                    None => {
                        format!("the output {:?} is not compared, since the model has nothing of that name", value.name)
                    }
                });
            }
            if free.len() == wanted.len() {
                return Err(Error::input(format!("no output of {} matches one of {} ({})", part.file_name(), self.task, wanted[0]))
                    .with_hint("pass --task, or --rename with the conventional name and the export's, as in --rename logits=scores"));
            }
            notes.extend(free.map(|name| format!("the export has no output {name}")));
        }
        notes.dedup();
        Ok(notes)
    }
}
