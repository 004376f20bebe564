//! Finds the first module whose output diverges: by name where both sides share names, and otherwise by value.

use std::collections::HashSet;

use lockstep_error::Result;
use lockstep_interface::{Array, Call, ModuleOutput, Positions, Reference, TraceNames};
use lockstep_onnx::proto::Node;
use lockstep_session::Part;
use rayon::prelude::*;

use crate::Subject;
use crate::rejections::unless_rejected;
use crate::report::Layer;

/// The relative error up to which two values are the same but for rounding.
const SAME: f64 = 2e-5;
/// Beyond this, the nearest value of another tool's graph is not the module's at all.
const UNRELATED: f64 = 0.5;
/// The operators that a module can end in.
const ENDINGS: [&str; 25] = [
    "Conv",
    "ConvTranspose",
    "BatchNormalization",
    "InstanceNormalization",
    "MaxPool",
    "AveragePool",
    "GlobalAveragePool",
    "Sigmoid",
    "Clip",
    "Add",
    "Mul",
    "Div",
    "MatMul",
    "Gemm",
    "Gather",
    "Relu",
    "Gelu",
    "Tanh",
    "LayerNormalization",
    "RMSNormalization",
    "SimplifiedLayerNormalization",
    "SkipLayerNormalization",
    "EmbedLayerNormalization",
    "BiasGelu",
    "FastGelu",
];

#[derive(Default)]
pub struct Location {
    pub layers: Vec<Layer>,
    pub first_divergence: Option<FirstDivergence>,
}

pub struct FirstDivergence {
    pub module: String,
    /// In another tool's export, the value that comes nearest to the module's.
    pub value: Option<String>,
}

/// The value of the export that stands for a module's output.
struct Match<'a> {
    /// The module's place in the trace.
    module: usize,
    value: &'a str,
    error: f64,
}

pub fn compare_modules(reference: &mut dyn Reference, subject: Subject<'_>, call: &Call) -> Result<Location> {
    let Some(modules) = unless_rejected(reference.trace(call.stage, &call.inputs))? else {
        return Ok(Location::default());
    };
    let (part, trace_names) = (subject.export.part(call.stage), reference.abilities().trace_names);
    let matches_by_name = match trace_names {
        TraceNames::Definition => part.is_by_lockstep(),
        TraceNames::Modules => false,
        TraceNames::OnnxValues => true,
    };
    let names: Vec<&str> = modules.iter().map(|module| name_in_our_export(module, part)).collect();
    let known: HashSet<&str> = names.iter().copied().collect();
    let is_wanted = |node: &Node| match matches_by_name {
        true => node.output.iter().any(|name| known.contains(without_branch(name))),
        false => ENDINGS.contains(&node.op_type.as_str()),
    };
    // A graph that cannot be probed still has its verdict.
    let values = match part.probe(subject.runtime, &call.inputs, is_wanted) {
        Ok(values) => values,
        Err(cause) => {
            tracing::info!("the values inside the graph cannot be had: {cause}");
            return Ok(Location::default());
        }
    };

    let mut matches = Vec::new();
    for (place, module) in modules.iter().enumerate() {
        let Array::F32(expected) = &module.value else { continue };
        let positions = module.port.positions(&call.inputs, expected.shape())?;
        let candidates = values.par_iter().filter(|(name, _)| !matches_by_name || without_branch(name) == names[place]);
        let measured = candidates.filter_map(|(name, actual)| {
            Some(Match { module: place, value: name, error: relative_error(actual, expected.as_slice()?, &positions)? })
        });
        matches.extend(measured.min_by(|a, b| a.error.total_cmp(&b.error)));
    }
    // Only our own names are sure to mean the same on both sides.
    if !matches_by_name || trace_names != TraceNames::Definition {
        let is_right = known_to_be_right(&modules, &matches);
        matches.retain(|found| found.error <= SAME || !is_right[found.module]);
    }

    let name = |found: &Match<'_>| modules[found.module].port.name.clone();
    let first_divergence = matches.iter().find(|found| found.error > SAME).map(|found| FirstDivergence {
        module: name(found),
        value: (!matches_by_name && found.error < UNRELATED).then(|| found.value.into()),
    });
    let layers = matches.iter().map(|found| Layer { module: name(found), error: found.error }).collect();
    Ok(Location { layers, first_divergence })
}

/// A module that is also an output has the output's name.
fn name_in_our_export<'a>(module: &'a ModuleOutput, part: &'a Part) -> &'a str {
    let output = module.output.as_ref().and_then(|name| part.output(name));
    output.map_or(without_branch(&module.port.name), |value| &value.name)
}

/// Without the prefix that outputs have inside a merged decoder's branches. No module's path has a slash, and other
/// exporters start their names with one.
fn without_branch(name: &str) -> &str {
    name.split_once('/').map_or(name, |(_, inner)| inner)
}

/// Another tool's graph may have no value for a module. What a later, matching one was computed from is right.
fn known_to_be_right(modules: &[ModuleOutput], matches: &[Match<'_>]) -> Vec<bool> {
    let mut is_right = vec![false; modules.len()];
    for found in matches {
        is_right[found.module] = found.error <= SAME;
    }
    for (place, module) in modules.iter().enumerate().rev() {
        if is_right[place] {
            for &source in &module.sources {
                is_right[source] = true;
            }
        }
    }
    is_right
}

/// The norm of the difference over the norm of `expected`. Nothing if `actual` cannot be the same value: it must have
/// all of the elements, or only those at real tokens, as after `--optimize`.
fn relative_error(actual: &Array, expected: &[f32], positions: &Positions) -> Option<f64> {
    let Array::F32(actual) = actual else { return None };
    let (actual, counted) = (actual.as_slice()?, positions.count());
    let is_packed = actual.len() == counted;
    if counted == 0 || !(is_packed || actual.len() == expected.len()) {
        return None;
    }
    let (mut error_squares, mut squares) = (0.0, f64::MIN_POSITIVE);
    for (packed, index) in positions.array_indices().enumerate() {
        let (actual, expected) = (actual[if is_packed { packed } else { index }], expected[index]);
        if actual != expected {
            error_squares += (f64::from(actual) - f64::from(expected)).powi(2);
        }
        if expected.is_finite() {
            squares += f64::from(expected).powi(2);
        }
    }
    // `min` also turns NaN into the largest error.
    Some((error_squares / squares).sqrt().min(f32::MAX.into()))
}
