//! Another export on ONNX Runtime, as a [`Reference`].

use std::collections::{BTreeSet, HashMap};

use lockstep_error::{Error, Result};
use lockstep_interface::{
    Abilities, Arithmetic, Array, Arrays, Backend, ModuleOutput, Port, Reference, Rerun, Stage, Table, TraceNames,
    WeightSummary,
};
use lockstep_session::{Export, ExportTable, Loaded, Part, Runtime};

/// Rows of a table that are read at a time.
const BLOCK_ROWS: usize = 512;

pub struct OtherExport {
    export: Export,
    /// As the user named it.
    name: String,
    runtime: Runtime,
    usual: Loaded,
    /// Loaded only when something is beyond the tolerance.
    reordered: Option<Loaded>,
    arithmetic: Arithmetic,
}

impl OtherExport {
    /// The export's names must have been matched.
    pub fn load(export: Export, name: String, runtime: Runtime) -> Result<Self> {
        let usual = export.load(&runtime).map_err(|error| error.within(&name))?;
        Ok(Self { export, name, runtime, usual, reordered: None, arithmetic: Arithmetic::default() })
    }
}

impl Backend for OtherExport {
    fn run(&mut self, stage: Stage, inputs: &Arrays) -> Result<Arrays> {
        let rejection = |error: Error| error.clone().within(&self.name).rejecting(error);
        if self.arithmetic != Arithmetic::Double {
            return self.usual.run(stage, inputs).map_err(rejection);
        }
        let reordered = match self.reordered.take() {
            Some(loaded) => loaded,
            None => self.export.load(&self.runtime.with_sums_reordered()).map_err(rejection)?,
        };
        let outputs = self.reordered.insert(reordered).run(stage, inputs).map_err(rejection)?;
        Ok(outputs.into_iter().map(|(name, array)| (name, Array::F64(array.to_f64()))).collect())
    }
}

impl Reference for OtherExport {
    fn abilities(&self) -> Abilities {
        Abilities { rerun: Some(Rerun::Reordered), trace_names: TraceNames::OnnxValues, cache: true, may_reject: true }
    }

    fn set_arithmetic(&mut self, arithmetic: Arithmetic) {
        self.arithmetic = arithmetic;
    }

    fn trace(&mut self, stage: Stage, inputs: &Arrays) -> Result<Vec<ModuleOutput>> {
        let part = self.export.part(stage);
        let probed = part.probe(&self.runtime.unoptimised(), inputs, |node| part.has_lasting_name(node));
        let mut values: Arrays = probed.map_err(|error| error.clone().rejecting(error))?.into_iter().collect();
        let mut modules = Vec::new();
        // For each of the graph's values, the places in `modules` of the nearest ones that it is, or is computed from.
        let mut nearest: HashMap<&str, BTreeSet<usize>> = HashMap::new();
        let graphs = part.model.graph.iter().flat_map(|graph| graph.with_subgraphs());
        for node in graphs.flat_map(|graph| &graph.node) {
            let operands = node.input.iter().filter_map(|name| nearest.get(name.as_str()));
            let sources: BTreeSet<usize> = operands.flatten().copied().collect();
            for name in &node.output {
                let Some(value) = values.remove(name) else {
                    nearest.insert(name, sources.clone());
                    continue;
                };
                nearest.insert(name, BTreeSet::from([modules.len()]));
                let port = Port::of_shape(name, value.shape(), stage, inputs);
                modules.push(ModuleOutput { port, value, output: None, sources: sources.iter().copied().collect() });
            }
        }
        Ok(modules)
    }

    fn tables(&self) -> Result<Vec<Box<dyn Table>>> {
        let stages: &[Stage] = match self.export.has_encoder() {
            true => &[Stage::Encoder, Stage::FirstStep],
            false => &[Stage::Whole],
        };
        let mut tables: Vec<Box<dyn Table>> = Vec::new();
        for &stage in stages {
            let part = self.export.part(stage);
            for (place, table) in part.tables().iter().enumerate().filter(|(_, table)| table.shape[1] > 0) {
                let (name, shape) = (table.name().into(), table.shape);
                tables.push(Box::new(TableOfPart { part: part.clone(), place, name, shape, stages: [stage] }));
            }
        }
        Ok(tables)
    }

    fn weights(&self) -> Result<Vec<WeightSummary>> {
        // A vector without a module's path for a name is a constant of the graph, and no weight.
        let is_trained = |weight: &WeightSummary| weight.shape.len() > 1 || weight.name.contains('.');
        let mut summaries = Vec::new();
        for part in &self.export.parts {
            // Against an export in fp32, the rounding to fp16 would look like other weights.
            let weights = part.weights()?.into_iter().filter(|weight| !weight.is_fp16).map(|weight| weight.summary);
            summaries.extend(weights.filter(|weight| weight.count > 1 && is_trained(weight)));
        }
        Ok(summaries)
    }

    fn describe(&self) -> String {
        match &self.usual.placement {
            Some(placement) => format!("{} on {} ({placement})", self.name, self.runtime.name),
            None => format!("{} on {}", self.name, self.runtime.name),
        }
    }

    /// Its sessions stay, since loading them again would take longer than most checks.
    fn release(&mut self) {}
}

struct TableOfPart {
    part: Part,
    /// Among the part's tables.
    place: usize,
    name: String,
    shape: [usize; 2],
    stages: [Stage; 1],
}

impl Table for TableOfPart {
    fn name(&self) -> &str {
        &self.name
    }

    fn shape(&self) -> [usize; 2] {
        self.shape
    }

    fn stages(&self) -> &[Stage] {
        &self.stages
    }

    fn read(&self, visit: &mut dyn FnMut(usize, &[f32]) -> Result<()>) -> Result<()> {
        let tables: Vec<ExportTable<'_>> = self.part.tables();
        let table = tables.get(self.place).ok_or_else(|| Error::environment(format!("{} is gone", self.name)))?;
        let rows = self.shape[0];
        for first in (0..rows).step_by(BLOCK_ROWS) {
            visit(first, &table.read(first..rows.min(first + BLOCK_ROWS))?)?;
        }
        Ok(())
    }
}
