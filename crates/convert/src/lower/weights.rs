//! The ops that read matrices, and the form in which each precision stores those.

use lockstep_graph::{Binary, Dim, Id, Layout, Op, Reduce, Unary, shape};
use lockstep_onnx::Element;
use lockstep_onnx::proto::Attribute;

use super::{Emitter, Lowering, Name};
use crate::Precision;
use crate::payload::{Encoding, Payload};

/// Without VNNI, x86 adds pairs of u8 × i8 products in 16 bits. Weights up to this size cannot saturate that.
const SAFE_IN_PRODUCTS: u8 = 64;
const FULL_RANGE: u8 = 127;
/// No GELU, ReLU or SiLU goes further below zero.
const DEEPEST_ACTIVATION: f64 = 0.28;

/// A stored matrix, with its scales if it is quantized.
struct Matrix {
    values: Name,
    scales: Name,
    encoding: Encoding,
}

impl Lowering<'_> {
    /// A weight as it is stored, in fp32.
    pub(super) fn float_weight(&mut self, id: Id) -> Name {
        self.store(id, false, Encoding::F32).values
    }

    /// The checkpoint's tensors that a node is: one, a part of one, or matrices stacked by their rows.
    pub(super) fn sources(&self, id: Id) -> Option<Vec<String>> {
        let node = &self.graph.nodes[id];
        match &node.op {
            Op::Weight { name, .. } => Some(vec![name.clone()]),
            Op::Concat { axis: 0 } if node.ty.shape.len() == 2 => {
                Some(node.operands.iter().map(|&part| self.sources(part)).collect::<Option<Vec<_>>>()?.concat())
            }
            _ => self.part(id).and_then(|_| self.sources(node.operands[0])),
        }
    }

    /// The axis and the start, if a node is a part of a stored matrix that is only multiplied by.
    fn part(&self, id: Id) -> Option<(usize, usize)> {
        let (nodes, Op::Narrow { axis, start, length }) = (&self.graph.nodes, &self.graph.nodes[id].op) else {
            return None;
        };
        let is_factor = |&user: &Id| matches!(nodes[user].op, Op::Linear(_)) && nodes[user].operands[1] == id;
        let is_stored = matches!(nodes[nodes[id].operands[0]].op, Op::Weight { .. }) && length.constant().is_some();
        (is_stored && self.users[id].iter().all(is_factor)).then_some((*axis, start.constant()? as usize))
    }

    fn store(&mut self, id: Id, transposed: bool, encoding: Encoding) -> Matrix {
        let Some(sources) = self.sources(id) else {
            let computed = self.value(id);
            let values = if transposed { self.e.transpose(&computed, &[1, 0]) } else { computed };
            return Matrix { scales: values.clone(), values, encoding: Encoding::F32 };
        };
        let shape = self.ty(id).shape.iter().map(|dim| dim.constant().unwrap_or(0) as usize).collect();
        let unnamed = Payload { name: String::new(), sources, part: self.part(id), shape, transposed, encoding };
        let payload = self.e.shared.payload(unnamed);
        Matrix { values: payload.name.as_str().into(), scales: payload.scales_name().into(), encoding }
    }

    fn encoding(&self, limit: u8, axis: usize) -> Encoding {
        match self.options.precision {
            Precision::Fp32 => Encoding::F32,
            Precision::Fp16 => Encoding::F16,
            Precision::Int8 => Encoding::Int8 { limit, axis },
        }
    }

    /// Whether a matrix is both looked up in and multiplied by. It is then stored once, as a table.
    fn is_tied(&self, weight: Id) -> bool {
        let is_used_by =
            |wanted: fn(&Op) -> bool| self.users[weight].iter().any(|&user| wanted(&self.graph.nodes[user].op));
        is_used_by(|op| matches!(op, Op::Gather { .. }))
            && is_used_by(|op| matches!(op, Op::Linear(Layout::OutputsFirst)))
    }

    pub(super) fn embedding(&mut self, table: Id, indices: Id) -> Name {
        // A table of a few numbers a row, such as a position bias, would lose more than it saves.
        let is_wide = matches!(self.ty(table).shape[..], [_, width] if width.constant() > Some(32));
        let encoding = if is_wide || self.is_tied(table) { self.encoding(FULL_RANGE, 0) } else { Encoding::F32 };
        let (table, at) = (self.store(table, false, encoding), self.value(indices));
        let rows = self.e.op("Gather", &[&table.values, &at]);
        if table.encoding == Encoding::F32 {
            return rows;
        }
        let rows = self.e.cast(&rows, Element::Float32);
        if table.encoding == Encoding::F16 {
            return rows;
        }
        let scales = self.e.op("Gather", &[&table.scales, &at]);
        let scales = self.e.unsqueeze(&scales, &[self.ty(indices).shape.len() as i64]);
        self.e.op("Mul", &[&rows, &scales])
    }

    pub(super) fn linear(&mut self, id: Id, layout: Layout) -> Name {
        let operands = &self.graph.nodes[id].operands;
        let (x, weight, bias) = (self.value(operands[0]), operands[1], operands.get(2).map(|&bias| self.value(bias)));
        let outputs_first = layout == Layout::OutputsFirst;
        let tied = outputs_first && self.is_tied(weight);
        // A layer over one vector a row costs nothing in fp32, and is often the one that decides.
        let needs_fp32 = match self.options.precision {
            Precision::Fp32 => true,
            Precision::Fp16 => self.grows_stream(id),
            // Embeddings cannot spare a bit.
            Precision::Int8 => tied,
        };
        let narrow = self.ty(id).shape.len() > 2 && !needs_fp32;
        let limit = if narrow { SAFE_IN_PRODUCTS } else { FULL_RANGE };
        let matrix = self.store(weight, outputs_first && !tied, self.encoding(limit, usize::from(!outputs_first)));
        if tied && matrix.encoding == Encoding::F32 {
            return self.gemm(id, &x, &matrix.values, bias);
        }
        // Runtimes fold what is done to a constant when they load it.
        let values = if tied { self.e.transpose(&matrix.values, &[1, 0]) } else { matrix.values };

        let changes_width = self.ty(operands[0]).shape.last() != self.ty(id).shape.last();
        let is_activated = matches!(
            self.graph.nodes[operands[0]].op,
            Op::Unary(Unary::Gelu | Unary::GeluTanh | Unary::Relu | Unary::Silu)
        );
        let has_outliers =
            self.options.precision == Precision::Int8 && (0..self.graph.nodes.len()).any(|id| self.grows_stream(id));
        let e = &mut self.e;
        let product = match matrix.encoding {
            Encoding::F32 => e.op("MatMul", &[&x, &values]),
            Encoding::F16 if narrow => {
                let x = e.cast(&x, Element::Float16);
                let product = e.op("MatMul", &[&x, &values]);
                e.cast(&product, Element::Float32)
            }
            // In such a model a few channels dwarf the rest, so what quantizing loses gets a second product.
            Encoding::Int8 { .. } if narrow && has_outliers => {
                let parts = quantize(e, &x);
                let kept = e.op("DequantizeLinear", &parts.iter().collect::<Vec<_>>());
                let lost = e.op("Sub", &[&x, &kept]);
                let [coarse, fine] = [x, lost].map(|part| integer_product(e, &part, &values, &matrix.scales));
                e.op("Add", &[&coarse, &fine])
            }
            // A few tokens have outliers around a feed-forward block and before the merged projections. One range for the
            // batch would flatten the rest.
            Encoding::Int8 { .. } if narrow && changes_width => {
                let size = if is_activated { largest_activation(e, &x) } else { largest_size(e, &x) };
                let levelled = e.op("Div", &[&x, &size]);
                let product = integer_product(e, &levelled, &values, &matrix.scales);
                e.op("Mul", &[&product, &size])
            }
            Encoding::Int8 { .. } if narrow => integer_product(e, &x, &values, &matrix.scales),
            encoding => {
                let mut wide = e.cast(&values, Element::Float32);
                if encoding != Encoding::F16 {
                    wide = e.op("Mul", &[&wide, &matrix.scales]);
                }
                e.op("MatMul", &[&x, &wide])
            }
        };
        bias.map_or(product.clone(), |bias| e.op("Add", &[&product, &bias]))
    }

    /// Multiplies by a matrix that is stored as `[outputs, inputs]`.
    fn gemm(&mut self, id: Id, x: &Name, matrix: &Name, bias: Option<Name>) -> Name {
        let flat = |shape: &[Dim]| shape![Dim::product(&shape[..shape.len() - 1]), shape[shape.len() - 1]];
        let (from, to) = (&self.ty(self.graph.nodes[id].operands[0]).shape, &self.ty(id).shape);
        let x = self.reshape(x, from, &flat(from));
        let inputs: Vec<_> = [&x, matrix].into_iter().chain(&bias).collect();
        let product = self.e.with("Gemm", &inputs, [Attribute::int("transB", 1)]);
        self.reshape(&product, &flat(to), to)
    }

    /// Whether a node is a norm's output, or tokens that were taken from one.
    fn is_normalised(&self, id: Id) -> bool {
        let node = &self.graph.nodes[id];
        match node.op {
            Op::Reshape(_) | Op::Pick | Op::Gather { .. } => self.is_normalised(node.operands[0]),
            _ => matches!(node.op, Op::LayerNorm { .. } | Op::RmsNorm { .. }),
        }
    }

    /// Whether a node is a linear layer that adds to a residual stream which no norm resets. Such a stream outgrows fp16,
    /// as in T5, and has outliers.
    fn grows_stream(&self, id: Id) -> bool {
        let adds_to_stream = |&user: &Id| {
            let node = &self.graph.nodes[user];
            let is_stream =
                |&other: &Id| other != id && self.ty(other).shape == node.ty.shape && !self.is_normalised(other);
            node.op == Op::Binary(Binary::Add) && node.operands.iter().any(is_stream)
        };
        matches!(self.graph.nodes[id].op, Op::Linear(_)) && self.users[id].iter().any(adds_to_stream)
    }
}

/// The integers, their scale and their zero point.
fn quantize(e: &mut Emitter<'_>, x: &Name) -> Vec<Name> {
    e.several("DynamicQuantizeLinear", &[x], Vec::new(), 3)
}

fn integer_product(e: &mut Emitter<'_>, x: &Name, matrix: &Name, scales: &Name) -> Name {
    let parts = quantize(e, x);
    let sums = e.op("MatMulInteger", &[&parts[0], matrix, &parts[2]]);
    let (sums, scales) = (e.cast(&sums, Element::Float32), e.op("Mul", &[&parts[1], scales]));
    e.op("Mul", &[&sums, &scales])
}

/// Of each vector, and never zero. Two reductions are faster than a copy without signs.
fn largest_size(e: &mut Emitter<'_>, x: &Name) -> Name {
    let (highest, lowest) = (e.reduce(Reduce::Max, x, -1), e.along("ReduceMin", x, &[-1], 18));
    let (deepest, least) = (e.op("Neg", &[&lowest]), e.float(1e-12));
    e.op("Max", &[&highest, &deepest, &least])
}

/// The same for an activation's output, which spares the widest vectors one reduction.
fn largest_activation(e: &mut Emitter<'_>, x: &Name) -> Name {
    let highest = e.reduce(Reduce::Max, x, -1);
    e.by("Max", &highest, DEEPEST_ACTIVATION)
}
