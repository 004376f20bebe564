//! Ways to make a right export wrong.

use std::path::Path;

use lockstep_checkpoint::Checkpoint;
use lockstep_convert::Options;
use lockstep_graph::Symbol::Sequence;
use lockstep_graph::{Attention, Binary, Builder, Dtype, Graph, Layout, Node, Op, Reduce, Tensor, Unary};
use lockstep_interface::names;
use lockstep_onnx::proto;

/// From a node and its operands, what takes its place.
pub type Edit = for<'g> fn(&'g Builder, &Node, &[Tensor<'g>]) -> Option<Tensor<'g>>;

#[derive(Clone, Copy)]
pub enum Fault {
    /// At every node that the edit applies to.
    Everywhere(Edit),
    /// At the first such node only.
    Once(Edit),
    /// Edits the ONNX graph of the first file, and says whether it could.
    File(fn(&mut proto::Graph) -> bool),
}
use Fault::{Everywhere, File, Once};

/// `docs/verdict.md` lists them by these names.
pub const FAULTS: &[(&str, Fault)] = &[
    (
        "Another activation",
        Everywhere(|_, node, x| match node.op {
            Op::Unary(Unary::Gelu | Unary::GeluTanh) => Some(x[0].unary(Unary::Silu)),
            Op::Unary(Unary::Relu | Unary::Silu) => Some(x[0].unary(Unary::Gelu)),
            _ => None,
        }),
    ),
    (
        "Another epsilon",
        Everywhere(|g, node, x| match node.op {
            Op::LayerNorm { .. } => Some(g.push(Op::LayerNorm { epsilon: 1e-3.into() }, x)),
            Op::RmsNorm { .. } => Some(x[0].rms_norm(x[1], 1e-3)),
            _ => None,
        }),
    ),
    (
        "A dropped bias",
        Once(|g, node, x| (matches!(node.op, Op::Linear(_)) && x.len() == 3).then(|| g.push(node.op.clone(), &x[..2]))),
    ),
    (
        "A norm without its gain",
        Once(|g, node, x| {
            let is_norm = matches!(node.op, Op::LayerNorm { .. } | Op::RmsNorm { .. });
            is_norm.then(|| g.push(node.op.clone(), &[&[x[0], x[1] * 0.0 + 1.0], &x[2..]].concat()))
        }),
    ),
    (
        "A transposed weight",
        Once(|g, node, x| {
            let Op::Linear(layout) = node.op else { return None };
            let other = if layout == Layout::InputsFirst { Layout::OutputsFirst } else { Layout::InputsFirst };
            (x[1].dim(0) == x[1].dim(1)).then(|| g.push(Op::Linear(other), x))
        }),
    ),
    (
        "A weight that is 2% off",
        Once(|g, node, x| {
            let is_wide =
                matches!(node.op, Op::Linear(_)) && x[0].width() != node.ty.shape.last()?.constant()? as usize;
            is_wide.then(|| g.push(node.op.clone(), &[&[x[0], x[1] + x[1].abs() * 0.02], &x[2..]].concat()))
        }),
    ),
    (
        "A dropped residual",
        Once(|_, node, x| {
            (node.op == Op::Binary(Binary::Add)
                && x[0].dtype() == Dtype::Float
                && x[0].shape().len() == 3
                && x[0].shape() == x[1].shape())
            .then(|| x[0])
        }),
    ),
    (
        "Another attention scale",
        Everywhere(|g, node, x| attention(g, node, x, |old| Some(Attention { scale: old.scale * 1.1, ..old }))),
    ),
    (
        "Keys and values swapped",
        Once(|g, node, x| {
            matches!(node.op, Op::Attention(_))
                .then(|| g.push(node.op.clone(), &[&[x[0], x[2], x[1]], &x[3..]].concat()))
        }),
    ),
    (
        "Causality dropped or added",
        Everywhere(|g, node, x| attention(g, node, x, |old| Some(Attention { causal: !old.causal, ..old }))),
    ),
    (
        "A window that is one too wide",
        Everywhere(|g, node, x| attention(g, node, x, |old| Some(Attention { window: Some(old.window? + 1), ..old }))),
    ),
    (
        "A dropped position bias",
        Everywhere(|g, node, x| {
            let Op::Attention(old @ Attention { biased: true, .. }) = node.op else { return None };
            Some(g.push(Op::Attention(Attention { biased: false, ..old }), &x[..x.len() - 1]))
        }),
    ),
    (
        "Rotation the wrong way",
        Everywhere(|_, node, x| (node.op == Op::Rotary).then(|| x[0].rotary(x[1], x[2] * -1.0))),
    ),
    (
        "Another token pooled",
        Everywhere(|_, node, x| {
            (node.op == Op::Pick).then(|| x[0].pick(x[1].equals(0).select(x[0].dim(1) - 1, x[1] - 1)))
        }),
    ),
    ("The mask ignored", Everywhere(|g, node, _| Some(input(g, node, names::ATTENTION_MASK)?.max(1)))),
    (
        "The encoder's mask ignored by the decoder",
        Everywhere(|g, node, _| Some(input(g, node, names::ENCODER_ATTENTION_MASK)?.max(1))),
    ),
    (
        "The first row's mask for all rows",
        Everywhere(|g, node, _| {
            let mask = input(g, node, names::ATTENTION_MASK)?;
            Some(mask.narrow(0, 0, 1).expand(mask.shape()))
        }),
    ),
    (
        "Right padding assumed",
        Everywhere(|g, node, _| {
            let mask = input(g, node, names::ATTENTION_MASK)?;
            Some(g.range(mask.dim(1)).less(mask.reduce(Reduce::Sum, 1)).cast(Dtype::Int))
        }),
    ),
    (
        "Holes in the mask filled",
        Everywhere(|g, node, _| {
            let mask = input(g, node, names::ATTENTION_MASK)?;
            Some(
                (mask.cumsum(1).greater(0) & (mask.cumsum(1) - mask).less(mask.reduce(Reduce::Sum, 1)))
                    .cast(Dtype::Int),
            )
        }),
    ),
    ("Segments ignored", Everywhere(|g, node, _| Some(input(g, node, names::TOKEN_TYPE_IDS)?.min(0)))),
    (
        "Positions worked out, not read",
        Everywhere(|g, node, _| {
            let positions = input(g, node, names::POSITION_IDS)?;
            Some(positions.narrow(1, 0, 1) + g.range(Sequence))
        }),
    ),
    (
        "Wrong past 128 tokens",
        Everywhere(|g, node, _| Some(input(g, node, names::INPUT_IDS)? * g.range(Sequence).less(128).cast(Dtype::Int))),
    ),
    (
        "Wrong for a single token",
        Everywhere(|g, node, _| Some(input(g, node, names::INPUT_IDS)? * g.int(Sequence).greater(1).cast(Dtype::Int))),
    ),
    (
        "A cache in the wrong order",
        Everywhere(|g, node, x| {
            (node.op == Op::Concat { axis: 2 } && x[0].shape().len() == 4).then(|| g.concat(&[x[1], x[0]], 2))
        }),
    ),
    ("A cache that is ignored", Everywhere(|g, node, _| Some(input(g, node, names::PAST)? * 0.0))),
    (
        "NaN",
        Once(|g, node, x| matches!(node.op, Op::Linear(_)).then(|| g.push(node.op.clone(), x) + g.float(-1.0).sqrt())),
    ),
    (
        "NaN in a row of padding",
        Everywhere(|g, node, x| {
            let Op::Attention(Attention { masked: true, .. }) = node.op else { return None };
            let count = x[3].cast(Dtype::Float).reduce(Reduce::Sum, 1).unsqueeze(2).unsqueeze(3);
            Some(g.push(node.op.clone(), x) * (count / count.abs()))
        }),
    ),
    (
        "Two inputs' names swapped",
        File(|graph| {
            let [a, b] = [0, 1].map(|at| graph.input[at].name.clone());
            graph.node.iter_mut().flat_map(|node| &mut node.input).for_each(|name| {
                *name = if *name == a {
                    b.clone()
                } else if *name == b {
                    a.clone()
                } else {
                    name.clone()
                }
            });
            true
        }),
    ),
    ("A baked length", File(|graph| bake(graph, [1, 16]))),
    ("A baked batch size", File(|graph| bake(graph, [2, 1]))),
    (
        "Weights rounded to bf16",
        File(|graph| {
            let floats =
                graph.initializer.iter_mut().filter(|tensor| tensor.data_type == 1 && !tensor.name.starts_with('/'));
            for data in floats.filter_map(|tensor| tensor.raw_data.as_mut()) {
                let values = bytemuck::pod_collect_to_vec::<u8, f32>(data).into_iter();
                *data = values.flat_map(|value| half::bf16::from_f32(value).to_f32().to_le_bytes()).collect();
            }
            true
        }),
    ),
];

fn attention<'g>(
    g: &'g Builder,
    node: &Node,
    x: &[Tensor<'g>],
    edit: fn(Attention) -> Option<Attention>,
) -> Option<Tensor<'g>> {
    let Op::Attention(old) = node.op else { return None };
    Some(g.push(Op::Attention(edit(old)?), x))
}

fn input<'g>(g: &'g Builder, node: &Node, start: &str) -> Option<Tensor<'g>> {
    matches!(&node.op, Op::Input { name, .. } if name.starts_with(start)).then(|| g.push(node.op.clone(), &[]))
}

/// Adds zeros of a fixed shape to the ids, as a tracer's constant would.
fn bake(graph: &mut proto::Graph, dims: [i64; 2]) -> bool {
    let zeros = proto::Tensor {
        name: "zeros".into(),
        data_type: 7,
        dims: dims.into(),
        int64_data: vec![0; (dims[0] * dims[1]) as usize],
        ..Default::default()
    };
    graph
        .node
        .iter_mut()
        .flat_map(|node| &mut node.input)
        .filter(|name| *name == names::INPUT_IDS)
        .for_each(|name| *name = "baked".into());
    let input = vec![names::INPUT_IDS.into(), "zeros".into()];
    graph
        .node
        .insert(0, proto::Node { op_type: "Add".into(), input, output: vec!["baked".into()], ..Default::default() });
    graph.initializer.push(zeros);
    true
}

pub fn named(name: &str) -> Fault {
    FAULTS.iter().find(|(own, _)| *own == name).unwrap().1
}

/// Writes the model's export with the fault, and without metadata. Returns whether the fault applies to the model.
pub fn export(
    checkpoint: &Checkpoint,
    definition: &lockstep_models::Definition,
    fault: Fault,
    options: &Options,
    out: &Path,
) -> bool {
    let mut applied = false;
    let graphs = definition.graphs.iter().map(|(stage, graph)| (*stage, rewrite(graph, fault, &mut applied))).collect();
    lockstep_convert::write(&definition.interface, &graphs, &checkpoint.weights, options, &Default::default(), out)
        .unwrap();
    if let File(edit) = fault {
        edit_file(out, |model| applied = edit(model.graph.as_mut().unwrap()));
    }
    applied
}

pub fn edit_file(export: &Path, edit: impl FnOnce(&mut proto::Model)) {
    let path = lockstep_session::Export::open(export).unwrap().first().path.clone();
    crate::patch::edit_model(&path, edit);
}

fn rewrite(graph: &Graph, fault: Fault, applied: &mut bool) -> Graph {
    let (g, mut values) = (Builder::default(), Vec::<Tensor<'_>>::new());
    for node in &graph.nodes {
        let operands: Vec<_> = node.operands.iter().map(|&operand| values[operand]).collect();
        let edited = match fault {
            Everywhere(edit) => edit(&g, node, &operands),
            Once(edit) if !*applied => edit(&g, node, &operands),
            _ => None,
        };
        *applied |= edited.is_some();
        let value = edited.unwrap_or_else(|| g.push(node.op.clone(), &operands));
        values.push(node.module.as_ref().map_or(value, |module| value.named(module)));
    }
    graph.outputs.iter().for_each(|(name, id)| g.output(name, values[*id]));
    g.finish().unwrap()
}
