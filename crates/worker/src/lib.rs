//! Starts the libtorch worker and talks to it.
//!
//! A program that links libtorch starts slowly, and dies in the loader when the library is missing. So only
//! `lockstep-torch` links it, and this crate is the other end of its pipes.

mod process;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::slice;

use lockstep_checkpoint::{Element, Weights};
use lockstep_error::{Error, Result};
use lockstep_graph::{Arithmetic, Array, Arrays, Backend, Graph, Reference, Stage};
use lockstep_wire::{self as wire, Call, Float, Named};

use process::Process;
pub use process::{Launch, WORKER_VARIABLE, find_worker, reuse_processes};

/// A model's graphs on libtorch. The process starts when it is first needed.
pub struct Worker {
    launch: Launch,
    graphs: Vec<(Stage, Graph)>,
    weights: Weights,
    /// A TorchScript archive whose own `forward` runs in place of the graphs.
    archive: Option<PathBuf>,
    process: Option<Process>,
    loaded: bool,
    arithmetic: Arithmetic,
}

impl Worker {
    pub fn new(launch: Launch, graphs: Vec<(Stage, Graph)>, weights: Weights) -> Self {
        Self { launch, graphs, weights, archive: None, process: None, loaded: false, arithmetic: Arithmetic::default() }
    }

    /// Starts the process without waiting for it, so that libtorch loads while the caller does other work.
    pub fn warm_up(&mut self) -> Result<()> {
        self.process().map(drop)
    }

    /// Runs the archive's own `forward` from now on. Returns the names of the inputs that it is given.
    pub fn use_archive(&mut self, path: &Path) -> Result<Vec<String>> {
        let taken = self.process()?.call(&Call::Parameters(path.to_owned()), &[])?;
        self.archive = Some(path.to_owned());
        let inputs: Vec<_> =
            self.graphs.iter().flat_map(|(_, graph)| graph.input_ports()).map(|port| port.name).collect();
        Ok(wire::bind(&taken.into_iter().flatten().map(|(name, _)| name).collect::<Vec<_>>(), &inputs))
    }

    fn process(&mut self) -> Result<&mut Process> {
        let process = match self.process.take() {
            Some(process) => process,
            None => Process::start(&self.launch)?,
        };
        Ok(self.process.insert(process))
    }

    /// Weights that lie in a safetensors file are mapped by the worker. The others are sent.
    fn load(&mut self) -> Result<()> {
        let names: BTreeSet<String> =
            self.graphs.iter().flat_map(|(_, graph)| graph.weights()).map(|(name, _)| name.into()).collect();
        let (weights, graphs) = (self.weights.clone(), self.graphs.clone());
        let mut mapped = Vec::new();
        for name in names {
            let tensor = weights.require(&name)?;
            if let Some(((path, offset), float)) = tensor.place().zip(float(&tensor.element)) {
                mapped.push(wire::Mapped { name, path: path.to_owned(), offset, shape: tensor.shape.clone(), float });
            } else {
                let values = Array::F32(ndarray::Array::from(tensor.to_vec()?).into_dyn().into_shared());
                self.process()?.call(&Call::Keep, &[vec![(name, values)]])?;
            }
        }
        self.process()?.call(&Call::Load { graphs, mapped }, &[])?;
        self.loaded = true;
        Ok(())
    }

    fn call(&mut self, stage: Stage, trace: bool, batches: &[Arrays]) -> Result<Vec<Named>> {
        if !self.loaded {
            self.load()?;
        }
        let graph = self.graphs.iter().find(|(own, _)| *own == stage).map(|(_, graph)| graph);
        let ports = graph.ok_or_else(|| Error::input(format!("the model has no stage {stage:?}")))?.input_ports();
        let taken = |inputs: &Arrays| {
            ports.iter().filter_map(|port| Some((port.name.clone(), inputs.get(&port.name)?.clone()))).collect()
        };
        let batches: Vec<Named> = batches.iter().map(taken).collect();
        let call = match self.archive.clone().filter(|_| !trace) {
            Some(path) => Call::Forward(path),
            None => Call::Run { stage, arithmetic: self.arithmetic, trace },
        };
        self.process()?.call(&call, &batches)
    }
}

impl Backend for Worker {
    fn run(&mut self, stage: Stage, inputs: &Arrays) -> Result<Arrays> {
        Ok(self.call(stage, false, slice::from_ref(inputs))?.into_iter().flatten().collect())
    }

    fn run_each(&mut self, stage: Stage, batches: &[Arrays]) -> Result<Vec<Arrays>> {
        Ok(self.call(stage, false, batches)?.into_iter().map(Arrays::from_iter).collect())
    }
}

impl Reference for Worker {
    fn compute_in(&mut self, arithmetic: Arithmetic) -> bool {
        self.arithmetic = if self.archive.is_some() { Arithmetic::Single } else { arithmetic };
        self.arithmetic == arithmetic
    }

    fn trace(&mut self, stage: Stage, inputs: &Arrays) -> Result<Vec<(String, Array)>> {
        Ok(self.call(stage, true, slice::from_ref(inputs))?.concat())
    }

    fn describe(&self) -> String {
        format!("{}{}", self.launch.library, if self.archive.is_some() { ", the archive's own forward" } else { "" })
    }

    fn rest(&mut self) {
        self.loaded = false;
        self.process.take().into_iter().for_each(|process| process.release(&self.launch));
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.rest();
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

/// Writes the parameters of a TorchScript or `.ot` archive as a safetensors file.
pub fn unpack(launch: &Launch, archive: &Path, to: &Path) -> Result<()> {
    Process::start(launch)?.call(&Call::Unpack { archive: archive.to_owned(), to: to.to_owned() }, &[]).map(drop)
}

/// Starts the worker once, to show that it can load libtorch.
pub fn try_out(launch: &Launch) -> Result<()> {
    Process::start(launch)?.call(&Call::Keep, &[]).map(drop)
}
