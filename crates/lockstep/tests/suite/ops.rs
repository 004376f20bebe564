//! Runs each op through both back ends, on random shapes and opsets.

use std::collections::BTreeMap;

use lockstep_checkpoint::Weights;
use lockstep_convert::Options;
use lockstep_graph::Symbol::{Batch, KeptTokens, Numbered, Past, Sequence};
use lockstep_graph::{AttentionMask, Binary, Builder, Dim, Dtype, Layout, Op, Reduce, Sizes, Tensor, Unary, shape};
use lockstep_interface::{Array, Arrays, Backend, Facts, Stage, Task};
use lockstep_interface::{Interface, Meaning};
use lockstep_session::Export;
use ndarray::ArcArray;
use proptest::prelude::*;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use strum::VariantArray;

use crate::support;

const NUMBERED_SYMBOLS: u32 = 12;

/// Integer inputs are from 0 to 2, so that as masks they have holes and now and then an empty row.
fn both_agree(lengths: [i64; 3], opset: i64, seed: u64, build: impl for<'g> FnOnce(&'g Builder) -> Vec<Tensor<'g>>) {
    let g = Builder::default();
    build(&g).into_iter().enumerate().for_each(|(at, value)| g.output(&format!("y{at}"), value.cast(Dtype::Float)));
    let graph = g.finish().unwrap();

    let mut sizes = Sizes::from_iter([Batch, Sequence, Past].into_iter().zip(lengths));
    sizes.extend((0..NUMBERED_SYMBOLS).map(Numbered).zip(1..));
    let mut random = ChaCha8Rng::seed_from_u64(seed);
    let input = |port: lockstep_graph::NamedType| {
        let shape: Vec<_> = port.ty.shape.iter().map(|dim| dim.evaluate(&sizes).unwrap() as usize).collect();
        let array = match port.ty.dtype {
            Dtype::Float => Array::F32(ArcArray::from_shape_simple_fn(shape, || random.random_range(-2.0..2.0))),
            _ => Array::I64(ArcArray::from_shape_simple_fn(shape, || random.random_range(0..3))),
        };
        (port.name, array)
    };
    let inputs: Arrays = graph.input_ports().into_iter().map(input).collect();
    let graphs = BTreeMap::from([(Stage::Whole, graph)]);
    let interface = Interface::of_graphs(Task::FeatureExtraction, Facts::default(), &graphs, |_| Meaning::Opaque);
    let expected = support::libtorch(&graphs, &Weights::default()).run(Stage::Whole, &inputs).unwrap();

    let out = tempfile::tempdir().unwrap();
    lockstep_convert::write(
        &interface,
        &graphs,
        &Weights::default(),
        &Options { opset, ..Options::default() },
        &Default::default(),
        out.path(),
    )
    .unwrap();
    let mut export = Export::open(out.path()).unwrap();
    export
        .match_names(&inputs.keys().chain(expected.keys()).map(|name| (name.clone(), name.clone())).collect())
        .unwrap();
    let actual = export.load(&support::onnx_runtime()).unwrap().run(Stage::Whole, &inputs).unwrap();
    for (name, expected) in &expected {
        let (actual, expected) = (actual[name].to_f32(), expected.to_f32());
        assert_eq!(actual.shape(), expected.shape(), "{name}");
        assert!(
            actual.iter().zip(&expected).all(|(ours, theirs)| (ours - theirs).abs() <= 2e-5 * (1.0 + theirs.abs())),
            "{name}: {actual} and {expected}"
        );
    }
}

fn floats<'g>(g: &'g Builder, name: &str, shape: Vec<Dim>) -> Tensor<'g> {
    g.input(name, Dtype::Float, shape)
}

fn lengths() -> impl Strategy<Value = [i64; 3]> {
    (1..4_i64, 1..20_i64, 0..6_i64).prop_map(Into::into)
}

#[test]
fn a_length_that_no_input_gives_is_an_error_and_no_file() {
    let g = Builder::default();
    g.output("y", floats(&g, "x", shape![Batch]) + g.int(Past).cast(Dtype::Float));
    let graphs = BTreeMap::from([(Stage::Whole, g.finish().unwrap())]);
    let interface = Interface::of_graphs(Task::FeatureExtraction, Facts::default(), &graphs, |_| Meaning::Opaque);
    let out = tempfile::tempdir().unwrap();
    let written = lockstep_convert::write(
        &interface,
        &graphs,
        &Weights::default(),
        &Options::default(),
        &Default::default(),
        out.path(),
    );
    assert!(written.unwrap_err().to_string().contains("no input gives past_sequence_length"));
    assert!(support::contents(out.path()).is_empty());
}

proptest! {
    #![proptest_config(support::seeded(24))]

    #[test]
    fn elementwise_ops(lengths in lengths(), width in 1..9_usize, opset in 11..=23_i64, seed: u64) {
        both_agree(lengths, opset, seed, |g| {
            let (x, y) = (floats(g, "x", shape![Batch, Sequence, width]), floats(g, "y", shape![width]).abs() + 0.5);
            let (i, j) = (g.input("i", Dtype::Int, shape![Batch, Sequence]), g.range(Sequence) - 1);
            let unary = Unary::VARIANTS.iter().map(|&kind| match kind {
                Unary::Not => !i.equals(j),
                Unary::Sqrt | Unary::Log1p => y.unary(kind),
                _ => x.unary(kind),
            });
            let binary = Binary::VARIANTS.iter().flat_map(|&kind| {
                let pairs = match kind {
                    Binary::And | Binary::Or => vec![[i.cast(Dtype::Bool), i.less(j)]],
                    Binary::Div => vec![[x, y]],
                    _ => vec![[x, y], [i, j]],
                };
                pairs.into_iter().map(move |pair| g.push(Op::Binary(kind), &pair))
            });
            unary.chain(binary).chain([j.abs(), i.greater(0).unsqueeze(2).select(x, y), i.equals(1).select(j, 7)]).collect()
        });
    }

    #[test]
    fn layout_and_indexing_ops(lengths in lengths(), heads in 1..4_usize, opset in 11..=23_i64, seed: u64) {
        both_agree(lengths, opset, seed, |g| {
            let (x, i) = (floats(g, "x", shape![Batch, Sequence, 3 * heads]), g.input("i", Dtype::Int, shape![Batch, Sequence]));
            let (tokens, split) = (Dim::from(Sequence), x.split_heads(heads));
            let reduced = Reduce::VARIANTS.iter().flat_map(|&kind| (0..3).map(move |axis| x.reduce(kind, axis)));
            reduced.chain([
                (split * 2.0).merge_heads(),
                split.permute(&[3, 0, 2, 1]),
                x.reshape(shape![tokens * 3, Dim::from(Batch) * heads]),
                g.concat(&[x, x.tanh()], 1).narrow(1, tokens - 1, tokens),
                x.narrow(2, 0, heads) + x.narrow(2, heads, 2 * heads).narrow(2, 1, 1),
                i.unsqueeze(0).expand(shape![2, Batch, Sequence]),
                x.gather(2, i),
                split.take_along(i.unsqueeze(1).unsqueeze(3)),
                x.pick(tokens - 1),
                x.pick(i.reduce(Reduce::Max, 1).squeeze(1).min(tokens - 1)),
                x.keep(i.cast(Dtype::Bool), -3.0),
                i.reshape(shape![tokens * Batch]).equals(1).nonzero(KeptTokens),
                i.cumsum(1) + i.reduce(Reduce::Sum, 0) + g.ints([5], &[1]),
            ]).collect()
        });
    }

    #[test]
    fn lengths_with_floor_division(
        lengths in lengths(),
        (offset, divisor) in (-30..9_i64, 1..7_usize),
        opset in 11..=23_i64,
        seed: u64,
    ) {
        both_agree(lengths, opset, seed, |g| {
            let x = floats(g, "x", shape![Batch, Sequence]);
            floats(g, "past", shape![Past]);
            let (rows, tokens) = (Dim::from(Batch), Dim::from(Sequence));
            // As a convolution's output has it: never zero, and never more than the input.
            let strided = (tokens - 1).floor_div(divisor) + 1;
            let may_be_negative = (rows * tokens - Dim::from(Past) * 5 + offset).floor_div(divisor);
            vec![
                x.gather(1, g.range(strided) * divisor).reshape(shape![strided, rows]),
                x.narrow(1, tokens.floor_div(2), (tokens + 1).floor_div(2)),
                g.int(may_be_negative).unsqueeze(0),
                g.int((may_be_negative * may_be_negative - tokens).floor_div(3)).unsqueeze(0),
            ]
        });
    }

    #[test]
    fn any_number_of_symbols_and_terms(lengths in lengths(), opset in 11..=23_i64, seed: u64) {
        both_agree(lengths, opset, seed, |g| {
            let parts: Vec<_> =
                (0..NUMBERED_SYMBOLS).map(|number| floats(g, &format!("x{number}"), shape![Batch, Numbered(number)])).collect();
            let all = g.concat(&parts, 1);
            vec![all + g.range(all.dim(1)).cast(Dtype::Float), all.narrow(1, Numbered(9), Numbered(11))]
        });
    }

    #[test]
    fn layer_ops(lengths in lengths(), half in 1..6_usize, opset in 11..=23_i64, seed: u64) {
        both_agree(lengths, opset, seed, |g| {
            let width = 4 * half;
            let (x, matrix) = (floats(g, "x", shape![Batch, Sequence, width]), floats(g, "matrix", shape![5, width]));
            let (gain, bias) = (floats(g, "gain", shape![width]), floats(g, "bias", shape![width]));
            let angles = floats(g, "angles", shape![1, Sequence, half]);
            let up = x.linear(Layout::OutputsFirst, matrix, None);
            vec![
                up.linear(Layout::InputsFirst, matrix * 0.1, Some(bias)),
                x.matmul(x.permute(&[0, 2, 1])),
                x.layer_norm(gain, Some(bias), 1e-2),
                x.layer_norm(gain, None, 1e-5),
                x.rms_norm(gain, 1e-3),
                x.softmax(2),
                x.top_k(2),
                x.split_heads(2).rotary(angles.unary(Unary::Cos), angles.unary(Unary::Sin)),
            ]
        });
    }
}

proptest! {
    #![proptest_config(support::seeded(150))]

    #[test]
    fn attention(
        lengths in lengths(),
        (groups, per_group) in (1..3_usize, 1..4_usize),
        [masked, causal, sees_self, biased] in any::<[bool; 4]>(),
        window in prop::option::of(0..5_usize),
        opset in prop::sample::select(&[11, 13, 18, 23][..]),
        seed: u64,
    ) {
        both_agree(lengths, opset, seed, |g| {
            let (heads, keys) = (groups * per_group, Dim::from(Past) + Sequence);
            let query = floats(g, "query", shape![Batch, heads, Sequence, 4]);
            let [key, value] = ["key", "value"].map(|name| {
                g.concat(&[floats(g, &format!("old_{name}"), shape![Batch, groups, Past, 4]), floats(g, name, shape![Batch, groups, Sequence, 4])], 2)
            });
            let mask = masked.then(|| g.input("real", Dtype::Int, shape![Batch, keys]).equals(1));
            let bias = biased.then(|| floats(g, "bias", shape![1, heads, Sequence, keys]));
            let (mixed, probabilities) = query.attend(key, value, 0.7, AttentionMask { keys: mask, causal, window, sees_self, bias });
            vec![mixed, probabilities]
        });
    }
}
