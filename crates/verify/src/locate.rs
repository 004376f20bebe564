//! Finds the first module whose output diverges: by name in our exports, and by value in others'.

use std::collections::{HashMap, HashSet};
use std::ops::Range;

use lockstep_error::Result;
use lockstep_graph::Array;
use lockstep_onnx::proto::Node;
use lockstep_session::Feed;
use rayon::prelude::*;

use crate::frame::Frame;
use crate::interface::Role;
use crate::report::Layer;
use crate::{Live, Subject};

/// The relative error up to which two values are the same but for rounding.
const SAME: f64 = 2e-5;
/// Beyond this, the nearest value of another tool's graph is not the module's at all.
const UNRELATED: f64 = 0.5;
/// The operators that a module can end in.
const ENDINGS: [&str; 16] = [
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
pub struct Found {
    pub layers: Vec<Layer>,
    /// The module, and the value of the export that comes nearest to it.
    pub first_divergence: Option<(String, Option<String>)>,
}

pub fn compare_modules(live: &mut Live<'_>, subject: &Subject<'_>, feed: &Feed) -> Result<Found> {
    let Some((_, graph)) = live.model.graphs.iter().find(|(stage, _)| *stage == feed.stage) else {
        return Ok(Found::default());
    };
    let modules: HashMap<_, _> = graph.modules().collect();
    let part = subject.export.part(feed.stage);
    let is_ours = part.model.producer_name == "lockstep";
    // A module that is also an output has the output's name.
    let mut aliases: HashMap<&str, String> = modules.keys().map(|module| (*module, module.to_string())).collect();
    for (name, id) in graph.outputs.iter().rev() {
        aliases.extend(graph.nodes[*id].module.as_deref().zip(part.output(name).map(|value| value.name.clone())));
    }
    let names: HashSet<_> = aliases.values().map(String::as_str).collect();
    let wanted = |node: &Node| {
        if is_ours {
            node.output.iter().any(|name| names.contains(plain(name)))
        } else {
            ENDINGS.contains(&node.op_type.as_str())
        }
    };
    // A graph that cannot be probed still has its verdict.
    let Ok(values) = part.probe(subject.runtime, &feed.inputs, wanted) else { return Ok(Found::default()) };

    let frame = Frame::of(feed, live.plan.interface.facts.blind_padding);
    let mut measured = Vec::new();
    for (module, expected) in live.reference.trace(feed.stage, &feed.inputs)? {
        let (Some(&id), Array::F32(expected)) = (modules.get(module.as_str()), expected) else { continue };
        let axes: Vec<_> = graph.nodes[id].ty.shape.iter().map(Role::of).collect();
        // What all rows share, such as a position embedding, has no padding.
        let blocks = if axes.first() == Some(&Role::Rows) {
            frame.blocks(&axes, expected.shape())
        } else {
            Vec::from_iter(Some(0..expected.len()))
        };
        let candidates = values.par_iter().filter(|(name, _)| !is_ours || plain(name) == aliases[module.as_str()]);
        let errors =
            candidates.filter_map(|(name, actual)| Some((error(actual, expected.as_slice()?, &blocks)?, name)));
        if let Some((error, name)) = errors.min_by(|a, b| a.0.total_cmp(&b.0)) {
            measured.push((id, Layer { module, error }, name));
        }
    }

    // Another tool's graph may have no value for a module. What a later, matching one was computed from is right.
    let vouched =
        graph.ancestry(measured.iter().filter(|(_, layer, _)| layer.error <= SAME && !is_ours).map(|(id, ..)| *id));
    let first = measured.iter().find(|(id, layer, _)| layer.error > SAME && !vouched[*id]);
    let first_divergence = first.map(|(_, layer, name)| {
        (layer.module.clone(), (!is_ours && layer.error < UNRELATED).then(|| name.to_string()))
    });
    let layers = measured
        .into_iter()
        .filter(|(id, layer, _)| layer.error <= SAME || !vouched[*id])
        .map(|(_, layer, _)| layer)
        .collect();
    Ok(Found { layers, first_divergence })
}

/// Without the prefix that outputs have inside a merged decoder's branches.
fn plain(name: &str) -> &str {
    name.trim_start_matches("first_step/").trim_start_matches("next_step/")
}

/// The length of the difference over the length of `expected`. Nothing if `actual` cannot be the same value: it must
/// have all of the elements, or only those at real tokens, as after `--optimize`.
fn error(actual: &Array, expected: &[f32], blocks: &[Range<usize>]) -> Option<f64> {
    let Array::F32(actual) = actual else { return None };
    let (actual, real) = (actual.as_slice()?, blocks.iter().map(Range::len).sum());
    if real == 0 || ![expected.len(), real].contains(&actual.len()) {
        return None;
    }
    let (mut gap, mut size) = (0.0, f64::MIN_POSITIVE);
    for (packed, at) in blocks.iter().cloned().flatten().enumerate() {
        let (ours, theirs) =
            (f64::from(actual[if actual.len() == real { packed } else { at }]), f64::from(expected[at]));
        (gap, size) = (gap + (ours - theirs).powi(2), size + theirs * theirs);
    }
    Some(if gap.is_finite() { (gap / size).sqrt().min(f64::from(f32::MAX)) } else { f32::MAX.into() })
}
