//! A model's graphs on libtorch, as a [`Reference`].
//!
//! A program that links libtorch starts slowly, and dies in the loader when the library is missing. So only the worker,
//! `lockstep-torch`, links it, and this is the other end of its pipes.

mod process;
mod tables;

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::slice;

use lockstep_checkpoint::{Element, Weights};
use lockstep_error::{Error, Result};
use lockstep_graph::Graph;
use lockstep_interface::{
    Abilities, Arithmetic, Array, Arrays, Backend, Calibration, Facts, Loss, Meaning, ModuleOutput, Port, Reference,
    Rerun, Stage, Table, TraceNames, WeightSummary,
};
use lockstep_wire::{self as wire, Call, Float, Named};

use process::Process;
pub use process::{Launch, WORKER_VARIABLE, find_worker, keep_workers};

/// Starts the worker once, to show that it can load libtorch.
pub fn try_out(launch: &Launch) -> Result<()> {
    Process::start(launch)?.call(&Call::Keep, &[]).map(drop)
}

/// The worker's process starts when it is first needed.
pub struct Libtorch {
    launch: Launch,
    graphs: BTreeMap<Stage, Graph>,
    facts: Facts,
    weights: Weights,
    /// What it computes with in their place.
    substitutes: Option<Weights>,
    /// A TorchScript archive whose own `forward` runs in place of the graphs.
    archive: Option<PathBuf>,
    process: Option<Process>,
    is_loaded: bool,
    arithmetic: Arithmetic,
}

impl Libtorch {
    pub fn new(launch: Launch, graphs: BTreeMap<Stage, Graph>, facts: Facts, weights: Weights) -> Self {
        let arithmetic = Arithmetic::default();
        Self {
            launch,
            graphs,
            facts,
            weights,
            substitutes: None,
            archive: None,
            process: None,
            is_loaded: false,
            arithmetic,
        }
    }

    /// The same graphs in a process of their own, which is not started yet.
    pub fn duplicate(&self) -> Self {
        Self::new(self.launch.clone(), self.graphs.clone(), self.facts.clone(), self.weights.clone())
    }

    /// The checkpoint's.
    pub fn own_weights(&self) -> &Weights {
        &self.weights
    }

    /// Computes with other values of the same tensors from now on. It still gives the checkpoint's as its weights.
    pub fn substitute(&mut self, weights: Weights) {
        self.release();
        self.substitutes = Some(weights);
    }

    /// Measures the linear layers of a stage on `texts`, each an unpadded batch.
    pub fn calibrate(&mut self, stage: Stage, losses: Vec<(String, Loss)>, texts: &[Arrays]) -> Result<Calibration> {
        let batches = self.prepare(stage, texts)?;
        Ok(self.process()?.exchange(&Call::Calibrate { stage, losses }, &batches)?.0.calibration)
    }

    /// Starts the process without waiting for it, so that libtorch loads while the caller does other work.
    pub fn warm_up(&mut self) -> Result<()> {
        self.process().map(drop)
    }

    /// Runs the archive's own `forward` from now on. Returns the names of the inputs that it is given.
    pub fn use_archive(&mut self, path: &Path) -> Result<Vec<String>> {
        let placeholders = self.process()?.call(&Call::Parameters(path.to_owned()), &[])?;
        self.archive = Some(path.to_owned());
        let parameters: Vec<_> = placeholders.into_iter().flatten().map(|(name, _)| name).collect();
        let inputs: Vec<_> = self.graphs.values().flat_map(Graph::input_ports).map(|input| input.name).collect();
        Ok(wire::bind(&parameters, &inputs))
    }

    fn process(&mut self) -> Result<&mut Process> {
        let process = match self.process.take() {
            Some(process) => process,
            None => Process::start(&self.launch)?,
        };
        Ok(self.process.insert(process))
    }

    fn graph(&self, stage: Stage) -> Result<&Graph> {
        self.graphs.get(&stage).ok_or_else(|| Error::input(format!("the model has no stage {stage:?}")))
    }

    /// Weights that lie in a safetensors file are mapped by the worker. The others are sent.
    fn load(&mut self) -> Result<()> {
        let names: BTreeSet<String> =
            self.graphs.values().flat_map(Graph::weights).map(|(name, _)| name.into()).collect();
        let weights = self.substitutes.as_ref().unwrap_or(&self.weights).clone();
        let (graphs, count) = (self.graphs.clone(), names.len());
        let mut mapped = Vec::new();
        for name in names {
            let tensor = weights.require(&name)?;
            if let Some((path, offset)) = tensor.place()
                && let Some(float) = float(&tensor.element)
            {
                mapped.push(wire::Mapped { name, path: path.to_owned(), offset, shape: tensor.shape.clone(), float });
            } else {
                let values = Array::F32(ndarray::Array::from(tensor.to_vec()?).into_dyn().into_shared());
                self.process()?.call(&Call::Keep, &[vec![(name, values)]])?;
            }
        }
        tracing::info!("libtorch maps {} of {count} weights from the checkpoint, and is sent the others", mapped.len());
        self.process()?.call(&Call::Load { graphs, mapped }, &[])?;
        self.is_loaded = true;
        Ok(())
    }

    /// Loads the model, and gives the inputs of each batch that the stage takes.
    fn prepare(&mut self, stage: Stage, batches: &[Arrays]) -> Result<Vec<Named>> {
        if !self.is_loaded {
            self.load()?;
        }
        let wanted = self.graph(stage)?.input_ports();
        let taken = |inputs: &Arrays| {
            wanted.iter().filter_map(|input| Some((input.name.clone(), inputs.get(&input.name)?.clone()))).collect()
        };
        Ok(batches.iter().map(taken).collect())
    }

    fn call(&mut self, stage: Stage, trace: bool, batches: &[Arrays]) -> Result<Vec<Named>> {
        let batches = self.prepare(stage, batches)?;
        let call = match &self.archive {
            Some(path) if !trace => Call::Forward(path.clone()),
            _ => Call::Run { stage, arithmetic: self.arithmetic, trace },
        };
        self.process()?.call(&call, &batches)
    }
}

impl Backend for Libtorch {
    fn run(&mut self, stage: Stage, inputs: &Arrays) -> Result<Arrays> {
        Ok(self.call(stage, false, slice::from_ref(inputs))?.into_iter().flatten().collect())
    }

    fn run_each(&mut self, stage: Stage, batches: &[Arrays]) -> Result<Vec<Arrays>> {
        Ok(self.call(stage, false, batches)?.into_iter().map(Arrays::from_iter).collect())
    }
}

impl Reference for Libtorch {
    fn abilities(&self) -> Abilities {
        let runs_graphs = self.archive.is_none();
        Abilities {
            rerun: runs_graphs.then_some(Rerun::F64),
            trace_names: TraceNames::Definition,
            cache: runs_graphs,
            may_reject: false,
        }
    }

    fn set_arithmetic(&mut self, arithmetic: Arithmetic) {
        self.arithmetic = arithmetic;
    }

    fn trace(&mut self, stage: Stage, inputs: &Arrays) -> Result<Vec<ModuleOutput>> {
        let mut values: Arrays = self.call(stage, true, slice::from_ref(inputs))?.into_iter().flatten().collect();
        let graph = self.graph(stage)?;
        let mut modules = Vec::new();
        // For each node, the places in `modules` of the nearest ones that it is, or is computed from.
        let mut nearest: Vec<BTreeSet<usize>> = Vec::new();
        for (id, node) in graph.nodes.iter().enumerate() {
            let sources: BTreeSet<_> = node.operands.iter().flat_map(|&operand| &nearest[operand]).copied().collect();
            let Some(name) = &node.module else {
                nearest.push(sources);
                continue;
            };
            nearest.push(BTreeSet::from([modules.len()]));
            modules.push(ModuleOutput {
                port: Port::of_type(name, &node.ty, Meaning::Opaque, stage, &self.facts),
                value: values.remove(name).ok_or_else(|| Error::environment(format!("libtorch gave no {name}")))?,
                output: graph.outputs.iter().find(|(_, output)| *output == id).map(|(name, _)| name.clone()),
                sources: sources.into_iter().collect(),
            });
        }
        Ok(modules)
    }

    fn tables(&self) -> Result<Vec<Box<dyn Table>>> {
        Ok(tables::of(&self.graphs, &self.weights).into_iter().map(|table| Box::new(table) as Box<dyn Table>).collect())
    }

    fn weights(&self) -> Result<Vec<WeightSummary>> {
        self.weights.summaries(self.graphs.values().flat_map(Graph::weights).map(|(name, _)| name))
    }

    fn describe(&self) -> String {
        format!("{}{}", self.launch.library, if self.archive.is_some() { ", the archive's own forward" } else { "" })
    }

    fn release(&mut self) {
        self.is_loaded = false;
        if let Some(process) = self.process.take() {
            process.release(&self.launch);
        }
    }
}

impl Drop for Libtorch {
    fn drop(&mut self) {
        self.release();
    }
}

fn float(element: &Element) -> Option<Float> {
    match element {
        Element::F16 => Some(Float::F16),
        Element::Bf16 => Some(Float::Bf16),
        Element::F32 => Some(Float::F32),
        Element::F64 => Some(Float::F64),
        Element::Other(_) => None,
    }
}
