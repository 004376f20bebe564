//! One ONNX file: its signature, and its graph or its two graphs under an `If`.

use std::borrow::Cow;
use std::collections::BTreeMap;

use lockstep_checkpoint::Weights;
use lockstep_error::{Error, Result};
use lockstep_graph::{Dim, Dtype, Graph, NamedType, Sizes, Symbol};
use lockstep_interface::{CacheKind, Interface, Meaning, Ports, Precision, Stage, names};
use lockstep_onnx::proto::{self, Attribute, Entry, OperatorSet};
use lockstep_onnx::{Axis, Element, Signature, Value};

use crate::lower::{Initializers, lower};
use crate::passes::quantize::{Choices, Target, WeightPlan};
use crate::payload::{Encoding, WeightInitializer};
use crate::{Extras, InputType, Options, passes, read_back, unwritable};

/// The branches of a merged decoder. The names of a branch's nodes and outputs start with the branch's.
const FIRST_STEP_BRANCH: &str = "first_step";
const NEXT_STEP_BRANCH: &str = "next_step";

pub struct OnnxFile<'a> {
    pub name: &'static str,
    /// Its only graph, or a decoder's first step.
    first: Part<'a>,
    /// A decoder's next steps share the file, and so the weights.
    next_step: Option<Part<'a>>,
}

/// One stage of a model.
#[derive(Clone, Copy)]
struct Part<'a> {
    graph: &'a Graph,
    ports: &'a Ports,
    /// Whether its logits are for the next token.
    generates: bool,
    /// Whether what it computes at padding is read.
    reads_padding: bool,
}

/// A file without its weights, and how to make those.
pub struct Assembled<'a> {
    pub model: proto::Model,
    pub initializers: Vec<WeightInitializer>,
    pub choices: Choices<'a>,
}

impl<'a> OnnxFile<'a> {
    pub fn all(interface: &'a Interface, graphs: &'a BTreeMap<Stage, Graph>) -> Result<Vec<Self>> {
        let mut files: Vec<Self> = Vec::new();
        for (&stage, graph) in graphs {
            let generates = interface.task.generates() && stage != Stage::Encoder;
            let part =
                Part { graph, ports: interface.ports(stage)?, generates, reads_padding: interface.facts.reads_padding };
            let name = match (stage, files.last_mut()) {
                (Stage::Whole, _) => names::MODEL_FILE,
                (Stage::Encoder, _) => names::ENCODER_FILE,
                (Stage::FirstStep, _) => names::MERGED_DECODER_FILE,
                (Stage::NextStep, Some(decoder)) if graphs.contains_key(&Stage::FirstStep) => {
                    decoder.next_step = Some(part);
                    continue;
                }
                (Stage::NextStep, _) => return Err(unwritable("its decoder has no first step")),
            };
            files.push(Self { name, first: part, next_step: None });
        }
        Ok(files)
    }

    pub fn signature(&self, options: &Options) -> Signature {
        let Some(next_step) = self.next_step else {
            let declare_all = |ports: Vec<NamedType>| ports.iter().map(|port| declare(port, options)).collect();
            let graph = self.first.graph;
            return Signature { inputs: declare_all(graph.input_ports()), outputs: declare_all(graph.output_ports()) };
        };

        // A merged decoder takes what its next steps take, and gives what its first step gives. The cross-attention's
        // cache is empty going into the first step and coming out of the next ones, so its length has labels of its
        // own.
        let mut inputs = Vec::new();
        for input in next_step.graph.input_ports() {
            let meaning = next_step.ports.input(&input.name).map(|port| &port.meaning);
            inputs.push(match meaning {
                Some(Meaning::Past(CacheKind::CrossAttention)) => {
                    declare_cross_attention(&input, options, "past_encoder_sequence_length")
                }
                _ => declare(&input, options),
            });
        }
        let name = options.rename(names::USE_CACHE_BRANCH).into();
        inputs.push(Value { name, element: Element::Bool, axes: Some(vec![Axis::Fixed(1)]) });

        let (mut outputs, next_outputs) = (Vec::new(), next_step.graph.output_ports());
        for output in self.first.graph.output_ports() {
            outputs.push(match next_outputs.iter().find(|next| next.name == output.name) {
                Some(next) => declare(next, options),
                None => declare_cross_attention(&output, options, "encoder_sequence_length_out"),
            });
        }
        Signature { inputs, outputs }
    }

    pub fn assemble<'c>(
        &self,
        options: &Options,
        target: Target,
        weights: &Weights,
        extras: &'c Extras,
    ) -> Result<Assembled<'c>> {
        let signature = self.signature(options);
        let first = self.first.rewritten(options)?;
        let next_step = self.next_step.map(|part| part.rewritten(options)).transpose()?;
        let mut shared = Initializers::new([&*first].into_iter().chain(next_step.as_deref()), &signature);
        let target = Target { is_branch: next_step.is_some(), ..target };
        let choices = Choices::for_graph(&first, target, weights, &extras.calibration)?;
        let plan = |graph: &Graph| WeightPlan::new(graph, target, &choices);
        let node = match &next_step {
            None => lower(&first, &plan(&first), options, &mut shared, "", &[])?,
            Some(next_step) => vec![merged_decoder([&first, next_step], plan, &signature, options, &mut shared)?],
        };

        let mut metadata_props: Vec<_> = extras.metadata.iter().map(|(key, value)| Entry::new(key, value)).collect();
        if options.precision != Precision::Fp32 {
            metadata_props.push(Entry::new(read_back::METADATA_KEY, list_of_rounded(&shared.weights)?));
        }
        let graph = proto::Graph {
            node,
            name: "main".into(),
            initializer: shared.constants,
            input: signature.inputs.iter().map(Into::into).collect(),
            output: signature.outputs.iter().map(Into::into).collect(),
            ..Default::default()
        };
        let model = proto::Model {
            ir_version: lowest_ir_version(options.opset),
            producer_name: "lockstep".into(),
            producer_version: env!("CARGO_PKG_VERSION").into(),
            graph: Some(graph),
            opset_import: vec![OperatorSet { domain: Some(String::new()), version: options.opset }],
            metadata_props,
            ..Default::default()
        };
        Ok(Assembled { model, initializers: shared.weights, choices })
    }
}

fn list_of_rounded(initializers: &[WeightInitializer]) -> Result<String> {
    let rounded = initializers.iter().filter(|initializer| initializer.payload.encoding != Encoding::F32);
    serde_json::to_string(&rounded.collect::<Vec<_>>()).map_err(Error::environment)
}

impl<'a> Part<'a> {
    fn rewritten(self, options: &Options) -> Result<Cow<'a, Graph>> {
        let is_quantized = options.precision >= Precision::Int8;
        if options.optimize || is_quantized {
            // Looking for padding costs a decoder's step more than it is likely to save.
            let skips_padding = (options.optimize || !self.generates) && !self.reads_padding;
            passes::optimize(self.graph, skips_padding.then_some(self.ports), options.precision).map(Cow::Owned)
        } else {
            Ok(Cow::Borrowed(self.graph))
        }
    }
}

/// The `If` that chooses between a decoder's two graphs.
fn merged_decoder(
    [first_step, next_step]: [&Graph; 2],
    plan: impl Fn(&Graph) -> WeightPlan,
    signature: &Signature,
    options: &Options,
    shared: &mut Initializers,
) -> Result<proto::Node> {
    let all_outputs = first_step.output_ports();
    let mut branch = |graph: &Graph, name: &str| -> Result<proto::Graph> {
        let prefix = format!("{name}/");
        let node = lower(graph, &plan(graph), options, shared, &prefix, &all_outputs)?;
        let mut output = Vec::new();
        for value in &signature.outputs {
            let own = Value { name: format!("{prefix}{}", value.name), axes: None, ..value.clone() };
            output.push(proto::ValueInfo::from(&own));
        }
        Ok(proto::Graph { node, name: name.into(), output, ..Default::default() })
    };
    let (first_step, next_step) = (branch(first_step, FIRST_STEP_BRANCH)?, branch(next_step, NEXT_STEP_BRANCH)?);
    Ok(proto::Node {
        op_type: "If".into(),
        name: "/If".into(),
        input: vec![options.rename(names::USE_CACHE_BRANCH).into()],
        output: signature.outputs.iter().map(|value| value.name.clone()).collect(),
        attribute: vec![Attribute::graph("then_branch", next_step), Attribute::graph("else_branch", first_step)],
        ..Default::default()
    })
}

fn declare(port: &NamedType, options: &Options) -> Value {
    let sizes = Sizes::from_iter(options.sequence_length.map(|length| (Symbol::Sequence, length as i64)));
    let axis = |dim: &Dim| match dim.evaluate(&sizes) {
        Some(length) => Axis::Fixed(length as usize),
        None => Axis::Dynamic(dim.to_string()),
    };
    let element = match (port.ty.dtype, options.input_type) {
        (Dtype::Float, _) => Element::Float32,
        (Dtype::Int, InputType::Int64) => Element::Int64,
        (Dtype::Int, InputType::Int32) => Element::Int32,
        (Dtype::Bool, _) => Element::Bool,
    };
    Value { name: options.rename(&port.name).into(), element, axes: Some(port.ty.shape.iter().map(axis).collect()) }
}

/// The same, with `label` for the axis that runs over the encoder's tokens.
fn declare_cross_attention(port: &NamedType, options: &Options, label: &str) -> Value {
    let mut value = declare(port, options);
    for (axis, dim) in value.axes.iter_mut().flatten().zip(&port.ty.shape) {
        if dim.symbol() == Some(Symbol::Source) {
            *axis = Axis::Dynamic(label.into());
        }
    }
    value
}

fn lowest_ir_version(opset: i64) -> i64 {
    match opset {
        ..=11 => 6,
        12..=14 => 7,
        15..=18 => 8,
        19..=20 => 9,
        21..=22 => 10,
        23.. => 11,
    }
}
