//! Reads a recording of version 1. It has rows of tokens for cases, no meanings, no precision, and no summaries.

use std::collections::BTreeMap;
use std::ops::Range;

use lockstep_error::Result;
use lockstep_interface::{
    Axis, Dtype, Facts, Interface, Meaning, Port, Ports, Stage, Task, TokenBatch, TokenRow, names,
};
use lockstep_onnx::Signature;
use safetensors::SafeTensors;
use serde::Deserialize;
use serde_json::{Value, json};

use super::file::{damaged, elements};
use super::{Header, Pinned, RecordedCase, RecordedOutput, Recording};
use crate::cases::TokenCase;
use crate::{Case, CaseKind};

#[derive(Deserialize)]
struct HeaderV1 {
    reference: String,
    interface: InterfaceV1,
    signatures: Vec<Signature>,
    renames: BTreeMap<String, String>,
    tokenizer: Value,
    skipped: Vec<CaseKind>,
    cases: Vec<(CaseV1, Vec<EntryV1>)>,
}

#[derive(Deserialize)]
struct InterfaceV1 {
    task: Task,
    facts: Facts,
    /// The first stage's, apart from its cache.
    inputs: Vec<String>,
    /// A lone decoder's cache inputs, each with its heads and their size.
    caches: Vec<(String, [usize; 2])>,
    outputs: Vec<OutputV1>,
}

#[derive(Deserialize)]
struct OutputV1 {
    stage: Stage,
    name: String,
    axes: Vec<RoleV1>,
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum RoleV1 {
    /// Two in a row are the rows and their choices.
    Rows,
    Tokens,
    Keys,
    Source,
    Other,
}

#[derive(Deserialize)]
struct CaseV1 {
    name: String,
    kind: CaseKind,
    text: Option<String>,
    rows: Vec<TokenRow>,
    choices: usize,
    /// What an encoder-decoder's decoder is fed.
    targets: Vec<TokenRow>,
    /// The columns of each call: of `targets` if there are any, else of `rows`.
    steps: Vec<Range<usize>>,
}

#[derive(Deserialize)]
struct EntryV1 {
    step: usize,
    output: String,
    shape: Vec<usize>,
    kept: Range<usize>,
    /// The largest distance of f32 from f64, over all rows.
    floor: f64,
}

pub fn migrate(header: Value, tensors: &SafeTensors<'_>) -> Result<Recording> {
    let old: HeaderV1 = serde_json::from_value(header).map_err(damaged)?;
    let task = old.interface.task;
    let cases = old.cases.into_iter().map(|(case, entries)| migrate_case(case, entries, task));
    let header = Header {
        reference: old.reference,
        interface: migrate_interface(old.interface),
        pinned: Pinned {
            signatures: old.signatures,
            renames: old.renames,
            precision: None,
            companions: json!({"tokenizer": old.tokenizer}),
        },
        skipped: old.skipped,
        weights: Vec::new(),
        samples_file: None,
        notes: vec![
            "this recording has format version 1: it pins no precision, and holds too little to notice a fault in one \
             class or one row of a table; `lockstep record` makes a new one"
                .into(),
        ],
        untried: Vec::new(),
        rerun: Default::default(),
        left_out: Vec::new(),
        tables: Vec::new(),
        cases: cases.collect::<Result<_>>()?,
    };
    let (indices, values, exact) = (elements(tensors, "index")?, elements(tensors, "f32")?, elements(tensors, "f64")?);
    Ok(Recording { header, indices, values, exact, summaries: Vec::new(), chunks: Vec::new(), decisions: Vec::new() })
}

fn migrate_interface(InterfaceV1 { task, facts, inputs, caches, outputs }: InterfaceV1) -> Interface {
    let port = |stage, name: &str, dtype, axes: &[Axis]| {
        Port::new(name, dtype, axes.into(), Meaning::by_convention(name, task, &facts), stage, &facts)
    };
    let mut stages = BTreeMap::<Stage, Ports>::new();
    for OutputV1 { stage, name, axes } in &outputs {
        let axis = |(at, role): (usize, &RoleV1)| match role {
            RoleV1::Rows if at == 0 => Axis::Batch,
            RoleV1::Rows => Axis::Choices,
            RoleV1::Tokens => Axis::Tokens,
            RoleV1::Keys => Axis::Keys,
            RoleV1::Source => Axis::Source,
            RoleV1::Other => Axis::Dynamic,
        };
        let axes: Vec<_> = axes.iter().enumerate().map(axis).collect();
        stages.entry(*stage).or_default().outputs.push(port(*stage, name, Dtype::Float, &axes));
    }

    let token_axes: &[Axis] = match task {
        Task::MultipleChoice => &[Axis::Batch, Axis::Choices, Axis::Tokens],
        _ => &[Axis::Batch, Axis::Tokens],
    };
    for (&stage, ports) in &mut stages {
        if matches!(stage, Stage::Whole | Stage::Encoder) {
            ports.inputs.extend(inputs.iter().map(|name| port(stage, name, Dtype::Int, token_axes)));
            for (name, [heads, size]) in &caches {
                let axes = [Axis::Batch, Axis::Fixed(*heads), Axis::Past, Axis::Fixed(*size)];
                ports.inputs.push(port(stage, name, Dtype::Float, &axes));
            }
            continue;
        }
        ports.inputs = vec![
            port(stage, names::ENCODER_ATTENTION_MASK, Dtype::Int, &[Axis::Batch, Axis::Source]),
            port(stage, names::INPUT_IDS, Dtype::Int, token_axes),
            port(stage, names::ENCODER_HIDDEN_STATES, Dtype::Float, &[Axis::Batch, Axis::Source, Axis::Dynamic]),
        ];
    }
    // The next steps take each cache that the first step gives.
    let mut decoder_caches = Vec::new();
    for present in stages.get(&Stage::FirstStep).iter().flat_map(|ports| &ports.outputs) {
        if let Meaning::Present { feeds, .. } = &present.meaning {
            decoder_caches.push(port(Stage::NextStep, feeds, Dtype::Float, &present.axes));
        }
    }
    if let Some(ports) = stages.get_mut(&Stage::NextStep) {
        ports.inputs.extend(decoder_caches);
    }
    Interface { task, facts, stages }
}

fn migrate_case(old: CaseV1, entries: Vec<EntryV1>, task: Task) -> Result<RecordedCase> {
    let rows = old.rows.len();
    let mut batch = TokenBatch::new(old.rows).map_err(damaged)?;
    if task == Task::MultipleChoice {
        batch = batch.with_choices(old.choices).map_err(damaged)?;
    }
    let mut tokens = match old.targets.is_empty() {
        true => TokenCase::new(None, batch),
        false => TokenCase::new(Some(batch), TokenBatch::new(old.targets).map_err(damaged)?),
    };
    if old.steps.iter().any(|step| step.is_empty() || step.end > tokens.batch.columns()) {
        return Err(damaged("a case's steps do not fit its rows"));
    }
    tokens.steps = old.steps;
    let name = match old.name.as_str() {
        "masks with holes" => "gaps in the mask",
        "the longest" => "the longest text",
        name => name,
    };
    let mut case = Case::of_tokens(name, old.kind, tokens);
    case.text = old.text;

    let output = |entry: EntryV1| RecordedOutput {
        step: entry.step,
        name: entry.output,
        shape: entry.shape,
        kept: entry.kept,
        summaries: 0..0,
        rounding: vec![entry.floor as f32; rows],
        infinities: None,
    };
    Ok(RecordedCase { case, outputs: entries.into_iter().map(output).collect() })
}
