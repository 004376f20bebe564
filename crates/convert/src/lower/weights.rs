//! The ops that read stored weights, spelled as the [`WeightPlan`](crate::passes::quantize::WeightPlan) says.

use lockstep_error::Result;
use lockstep_graph::{Dim, Id, Reduce};
use lockstep_onnx::Element;
use lockstep_onnx::proto::Attribute;

use super::{Emitter, Lowering, Name, fixed};
use crate::passes::quantize::{Activations, LinearPlan, Orientation, Product, Role};
use crate::payload::{Encoding, Payload};
use crate::unwritable;

/// No GELU, ReLU or SiLU goes further below zero.
const MAX_NEGATIVE_ACTIVATION: f64 = 0.28;
/// Keeps a vector of zeros from being divided by zero.
const MIN_MAGNITUDE: f64 = 1e-12;

/// A weight in the form that the file has it in.
struct Weight {
    values: Name,
    /// Only integers have them.
    scales: Option<Name>,
}

impl Lowering<'_> {
    /// A stored weight, for an op that takes it as it is.
    pub(super) fn float_weight(&mut self, id: Id) -> Result<Name> {
        Ok(self.store(id, Encoding::F32, false)?.values)
    }

    fn store(&mut self, id: Id, encoding: Encoding, transposed: bool) -> Result<Weight> {
        let Role::Stored(stored) = self.plan.role(id) else { return Err(unwritable("a computed value is no weight")) };
        let shape = self.ty(id).shape.iter().map(|&dim| fixed(dim)).collect::<Result<_>>()?;
        let payload = Payload { sources: stored.sources.clone(), slice: stored.slice, shape, transposed, encoding };
        let initializer = self.onnx.shared.weight(payload);
        Ok(Weight { values: initializer.name.as_str().into(), scales: initializer.scales_name().map(Name::from) })
    }

    pub(super) fn lookup(&mut self, table: Id, indices: Id, encoding: Encoding) -> Result<Name> {
        let table = self.store(table, encoding, false)?;
        let (indices_rank, indices) = (self.ty(indices).shape.len(), self.value(indices)?);
        let onnx = &mut self.onnx;
        let mut rows = onnx.op("Gather", &[&table.values, &indices]);
        if encoding != Encoding::F32 {
            rows = onnx.cast(&rows, Element::Float32);
        }
        if let Some(scales) = &table.scales {
            let scales = onnx.op("Gather", &[scales, &indices]);
            let scales = onnx.unsqueeze(&scales, &[indices_rank as i64]);
            rows = onnx.op("Mul", &[&rows, &scales]);
        }
        Ok(rows)
    }

    pub(super) fn linear(&mut self, id: Id, plan: LinearPlan) -> Result<Name> {
        let operands = &self.graph.nodes[id].operands;
        let x = self.value(operands[0])?;
        let bias = operands.get(2).map(|&bias| self.value(bias)).transpose()?;
        let weight = match self.plan.role(operands[1]) {
            Role::Stored(_) => {
                self.store(operands[1], plan.encoding, plan.orientation == Orientation::TransposedInFile)?
            }
            _ => Weight { values: self.value(operands[1])?, scales: None },
        };
        let product = match plan.product {
            Product::Gemm => return self.gemm(id, &x, &weight.values, bias),
            Product::Fp32 => {
                let weight = self.inputs_first(weight, plan.orientation);
                let matrix = widen(&mut self.onnx, weight, plan.encoding);
                self.onnx.op("MatMul", &[&x, &matrix])
            }
            Product::Fp16 => {
                let weight = self.inputs_first(weight, plan.orientation);
                let x = self.onnx.cast(&x, Element::Float16);
                let product = self.onnx.op("MatMul", &[&x, &weight.values]);
                self.onnx.cast(&product, Element::Float32)
            }
            Product::Int8(activations) => {
                let Weight { values, scales } = self.inputs_first(weight, plan.orientation);
                let scales = scales.ok_or_else(|| unwritable("an integer product has a matrix of floats"))?;
                IntegerMatrix { values, scales }.multiply(&mut self.onnx, &x, activations)
            }
        };
        Ok(match bias {
            Some(bias) => self.onnx.op("Add", &[&product, &bias]),
            None => product,
        })
    }

    /// Runtimes fold what is done to a constant when they load it.
    fn inputs_first(&mut self, weight: Weight, orientation: Orientation) -> Weight {
        match orientation {
            Orientation::TransposedInGraph => Weight { values: self.onnx.transpose(&weight.values, &[1, 0]), ..weight },
            Orientation::Unchanged | Orientation::TransposedInFile => weight,
        }
    }

    /// Multiplies by a matrix that is stored as `[outputs, inputs]`.
    fn gemm(&mut self, id: Id, x: &Name, matrix: &Name, bias: Option<Name>) -> Result<Name> {
        let as_matrix = |shape: &[Dim]| {
            let (leading, last) = shape.split_at(shape.len() - 1);
            [Dim::product(leading), last[0]]
        };
        let (input_shape, output_shape) = (&self.ty(self.graph.nodes[id].operands[0]).shape, &self.ty(id).shape);
        let x = self.reshape(x, input_shape, &as_matrix(input_shape))?;
        let inputs: Vec<_> = [&x, matrix].into_iter().chain(&bias).collect();
        let product = self.onnx.op_with("Gemm", &inputs, [Attribute::int("transB", 1)]);
        self.reshape(&product, &as_matrix(output_shape), output_shape)
    }
}

/// An `[inputs, outputs]` matrix in fp32.
fn widen(onnx: &mut Emitter<'_>, weight: Weight, encoding: Encoding) -> Name {
    if encoding == Encoding::F32 {
        return weight.values;
    }
    let floats = onnx.cast(&weight.values, Element::Float32);
    match weight.scales {
        Some(scales) => onnx.op("Mul", &[&floats, &scales]),
        None => floats,
    }
}

/// `[inputs, outputs]`, with a scale for each output.
struct IntegerMatrix {
    values: Name,
    scales: Name,
}

impl IntegerMatrix {
    fn multiply(&self, onnx: &mut Emitter<'_>, x: &Name, activations: Activations) -> Name {
        match activations {
            Activations::PerTensor => self.per_tensor(onnx, x),
            Activations::PerToken => {
                // Two reductions are faster than a copy without signs.
                let (highest, lowest) = (onnx.reduce(Reduce::Max, x, -1), onnx.reduce_min(x, -1));
                let (negated_lowest, least) = (onnx.op("Neg", &[&lowest]), onnx.float(MIN_MAGNITUDE));
                let magnitudes = onnx.op("Max", &[&highest, &negated_lowest, &least]);
                self.per_token(onnx, x, &magnitudes)
            }
            Activations::PerTokenAfterActivation => {
                let highest = onnx.reduce(Reduce::Max, x, -1);
                let magnitudes = onnx.op_with_number("Max", &highest, MAX_NEGATIVE_ACTIVATION);
                self.per_token(onnx, x, &magnitudes)
            }
            Activations::WithResidual => {
                let Quantized { integers, scale, zero_point } = Quantized::of(onnx, x);
                let rounded = onnx.op("DequantizeLinear", &[&integers, &scale, &zero_point]);
                let residual = onnx.op("Sub", &[x, &rounded]);
                let (coarse, fine) = (self.per_tensor(onnx, x), self.per_tensor(onnx, &residual));
                onnx.op("Add", &[&coarse, &fine])
            }
        }
    }

    fn per_tensor(&self, onnx: &mut Emitter<'_>, x: &Name) -> Name {
        let x = Quantized::of(onnx, x);
        let sums = onnx.op("MatMulInteger", &[&x.integers, &self.values, &x.zero_point]);
        let (sums, scales) = (onnx.cast(&sums, Element::Float32), onnx.op("Mul", &[&x.scale, &self.scales]));
        onnx.op("Mul", &[&sums, &scales])
    }

    fn per_token(&self, onnx: &mut Emitter<'_>, x: &Name, magnitudes: &Name) -> Name {
        let normalised = onnx.op("Div", &[x, magnitudes]);
        let product = self.per_tensor(onnx, &normalised);
        onnx.op("Mul", &[&product, magnitudes])
    }
}

/// Activations in 8 bits.
struct Quantized {
    integers: Name,
    scale: Name,
    zero_point: Name,
}

impl Quantized {
    fn of(onnx: &mut Emitter<'_>, x: &Name) -> Self {
        let outputs = onnx.op_with_outputs("DynamicQuantizeLinear", &[x], Vec::new(), 3);
        Self { integers: outputs[0].clone(), scale: outputs[1].clone(), zero_point: outputs[2].clone() }
    }
}
