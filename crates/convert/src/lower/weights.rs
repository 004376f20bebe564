//! The ops that read stored weights, spelled as the [`WeightPlan`](crate::passes::quantize::WeightPlan) says.

use lockstep_error::Result;
use lockstep_graph::{Dim, Id};
use lockstep_onnx::Element;
use lockstep_onnx::proto::Attribute;

use super::{Lowering, Name, fixed};
use crate::passes::quantize::{LinearPlan, Orientation, Product, Role};
use crate::payload::{Encoding, Parts, Payload};
use crate::unwritable;

/// A weight in the form that the file has it in.
pub type Weight = Parts<Name>;

/// How many weights share a scale, if they have blocks.
fn block_of(encoding: Encoding) -> Option<usize> {
    match encoding {
        Encoding::Integers(integers) if integers.has_blocks => Some(integers.bits.block()),
        _ => None,
    }
}

fn in_blocks(block: usize, axis: usize) -> [Attribute; 2] {
    [Attribute::int("axis", axis as i64), Attribute::int("block_size", block as i64)]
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
        self.onnx.shared.weight(payload).tensors().try_map(|tensor| Ok(tensor.name.into()))
    }

    pub(super) fn lookup(&mut self, table: Id, indices: Id, encoding: Encoding) -> Result<Name> {
        let table = self.store(table, encoding, false)?;
        let (indices_rank, indices) = (self.ty(indices).shape.len(), self.value(indices)?);
        let onnx = &mut self.onnx;
        let rows = onnx.op("Gather", &[&table.values, &indices]);
        let Some(scales) = &table.scales else {
            return Ok(if encoding == Encoding::F32 { rows } else { onnx.cast(&rows, Element::Float32) });
        };
        let scales = onnx.op("Gather", &[scales, &indices]);
        if let Some(block) = block_of(encoding) {
            let scales = onnx.cast(&scales, Element::Float32);
            return Ok(onnx.op_with("DequantizeLinear", &[&rows, &scales], in_blocks(block, indices_rank)));
        }
        let (rows, scales) = (onnx.cast(&rows, Element::Float32), onnx.unsqueeze(&scales, &[indices_rank as i64]));
        Ok(onnx.op("Mul", &[&rows, &scales]))
    }

    pub(super) fn linear(&mut self, id: Id, plan: LinearPlan) -> Result<Name> {
        let operands = &self.graph.nodes[id].operands;
        let (x, input_shape) = (self.value(operands[0])?, &self.ty(operands[0]).shape);
        let bias = operands.get(2).map(|&bias| self.value(bias)).transpose()?;
        let weight = match self.plan.role(operands[1]) {
            Role::Stored(_) => {
                self.store(operands[1], plan.encoding, plan.orientation == Orientation::TransposedInFile)?
            }
            _ => Weight::only(self.value(operands[1])?),
        };
        let product = match plan.product {
            Product::Gemm => return self.gemm(id, &x, &weight.values, bias),
            Product::Fp32 => {
                let weight = self.inputs_first(weight, plan);
                let matrix = self.widen(weight, plan.encoding, input_shape[input_shape.len() - 1])?;
                self.onnx.op("MatMul", &[&x, &matrix])
            }
            Product::Fp16 => {
                let weight = self.inputs_first(weight, plan);
                let x = self.onnx.cast(&x, Element::Float16);
                let product = self.onnx.op("MatMul", &[&x, &weight.values]);
                self.onnx.cast(&product, Element::Float32)
            }
            Product::Integer(activations) => {
                let weight = self.inputs_first(weight, plan);
                self.integer_product(&x, input_shape.len(), weight, plan.encoding, activations)?
            }
            Product::Blocks => {
                let Weight { values, scales, zero_points, .. } = self.inputs_first(weight, plan);
                let (scales, block) =
                    scales.zip(block_of(plan.encoding)).ok_or_else(|| unwritable("a matrix has no blocks"))?;
                let scales = self.onnx.cast(&scales, Element::Float32);
                let inputs: Vec<_> = [&values, &scales].into_iter().chain(&zero_points).collect();
                let matrix = self.onnx.op_with("DequantizeLinear", &inputs, in_blocks(block, 0));
                self.onnx.op("MatMul", &[&x, &matrix])
            }
        };
        Ok(match bias {
            Some(bias) => self.onnx.op("Add", &[&product, &bias]),
            None => product,
        })
    }

    /// Runtimes fold what is done to a constant when they load it.
    fn inputs_first(&mut self, mut weight: Weight, plan: LinearPlan) -> Weight {
        if plan.orientation == Orientation::TransposedInGraph {
            let of_blocks =
                weight.scales.iter_mut().chain(&mut weight.zero_points).filter(|_| block_of(plan.encoding).is_some());
            for matrix in [&mut weight.values].into_iter().chain(of_blocks) {
                *matrix = self.onnx.transpose(matrix, &[1, 0]);
            }
        }
        weight
    }

    /// An `[inputs, outputs]` matrix in fp32, by operators that runtimes fold, which `DequantizeLinear` is not.
    fn widen(&mut self, weight: Weight, encoding: Encoding, inputs: Dim) -> Result<Name> {
        if encoding == Encoding::F32 {
            return Ok(weight.values);
        }
        let (onnx, inputs) = (&mut self.onnx, fixed(inputs)?);
        let mut matrix = onnx.cast(&weight.values, Element::Float32);
        for (operator, operand) in [("Sub", weight.zero_points), ("Mul", weight.scales)] {
            let Some(mut operand) = operand else { continue };
            if let Some(block) = block_of(encoding) {
                let blocks = onnx.ints(&(0..inputs).map(|input| (input / block) as i64).collect::<Vec<_>>());
                let floats = onnx.cast(&operand, Element::Float32);
                operand = onnx.op("Gather", &[&floats, &blocks]);
            }
            matrix = onnx.op(operator, &[&matrix, &operand]);
        }
        if let Some(input_scales) = &weight.input_scales {
            let column = onnx.unsqueeze(input_scales, &[1]);
            matrix = onnx.op("Mul", &[&matrix, &column]);
        }
        Ok(matrix)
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
