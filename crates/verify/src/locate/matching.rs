//! Matches each module's output with a value of the export: by name where both sides share names, or else by value.

use std::collections::HashSet;

use lockstep_error::Result;
use lockstep_interface::{Array, Call, ModuleOutput, Positions, Reference, TraceNames};
use lockstep_onnx::proto::Node;
use lockstep_session::Part;
use rayon::prelude::*;

use crate::Subject;
use crate::rejections::unless_rejected;

/// The operators that a module can end in.
const ENDINGS: [&str; 27] = [
    "Attention",
    "MultiHeadAttention",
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

pub struct Module {
    pub name: String,
    /// The nearest modules that it is computed from, by their places.
    pub sources: Vec<usize>,
    /// Nothing if no value of the export could be its output.
    pub nearest: Option<Match>,
}

pub struct Match {
    /// The name of the export's value.
    pub value: String,
    /// The norm of the difference over the norm of the module's output.
    pub error: f64,
    pub is_by_name: bool,
    /// Only our own names are sure to mean the same on both sides.
    pub is_certain: bool,
}

/// In the order in which they are computed. There are none if either side cannot show its values.
pub fn match_modules(reference: &mut dyn Reference, subject: Subject<'_>, call: &Call) -> Result<Vec<Module>> {
    let Some(modules) = unless_rejected(reference.trace(call.stage, &call.inputs))? else { return Ok(Vec::new()) };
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
            return Ok(Vec::new());
        }
    };

    let is_certain = matches_by_name && trace_names == TraceNames::Definition;
    let mut matched = Vec::new();
    for (module, &own_name) in modules.iter().zip(&names) {
        let mut nearest = None;
        if let Array::F32(expected) = &module.value {
            let positions = module.port.positions(&call.inputs, expected.shape())?;
            let candidates = values.par_iter().filter(|(name, _)| !matches_by_name || without_branch(name) == own_name);
            let measured = candidates.filter_map(|(name, actual)| {
                let error = relative_error(actual, expected.as_slice()?, &positions)?;
                Some(Match { value: name.clone(), error, is_by_name: matches_by_name, is_certain })
            });
            nearest = measured.min_by(|a, b| a.error.total_cmp(&b.error));
        }
        matched.push(Module { name: module.port.name.clone(), sources: module.sources.clone(), nearest });
    }
    Ok(matched)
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
