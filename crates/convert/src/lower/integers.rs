//! Products of 8-bit activations with a matrix of integers that has a scale for each output.

use lockstep_error::Result;
use lockstep_graph::{Reduce, Symbol, Unary};
use lockstep_onnx::Element;
use lockstep_onnx::proto::Attribute;

use super::weights::Weight;
use super::{Lowering, Name};
use crate::passes::quantize::Activations;
use crate::payload::{Bits, Encoding};
use crate::unwritable;

/// Keeps a vector of zeros from being divided by zero.
const MIN_MAGNITUDE: f32 = 1e-12;

/// How activations become unsigned bytes.
pub struct Quantizer {
    zero_point: u8,
    /// From the zero point to the largest byte.
    pub steps: f32,
    /// The least that a token is divided by.
    pub least_magnitude: f32,
}

impl Quantizer {
    /// For a product with weights of `bits`.
    pub fn of(activations: Activations, bits: Bits) -> Self {
        let largest: u8 = if bits == Bits::Eight { 127 } else { 255 };
        let Activations::PerTokenAfter(function) = activations else {
            return Self { zero_point: largest / 2 + 1, steps: (largest / 2).into(), least_magnitude: MIN_MAGNITUDE };
        };
        let zero_point = largest / 8 + 1;
        let steps = f32::from(largest - zero_point);
        let furthest_below_zero = match function {
            Unary::Relu => MIN_MAGNITUDE,
            Unary::Silu => 0.28,
            _ => 0.171,
        };
        Self { zero_point, steps, least_magnitude: furthest_below_zero * steps / f32::from(zero_point) }
    }
}

impl Lowering<'_> {
    /// `x` has `rank` axes, and the weight is `[inputs, outputs]`.
    pub(super) fn integer_product(
        &mut self,
        x: &Name,
        rank: usize,
        weight: Weight,
        encoding: Encoding,
        activations: Activations,
    ) -> Result<Name> {
        let Encoding::Integers(integers) = encoding else { return Err(unwritable("an integer product has floats")) };
        let quantizer = Quantizer::of(activations, integers.bits);
        if activations == Activations::Calibrated {
            let scales = weight.input_scales.as_ref().ok_or_else(|| unwritable("a layer has no input scales"))?;
            let in_steps = self.onnx.op("Mul", &[x, scales]);
            return self.quantize_and_multiply(&in_steps, 1.0, &quantizer, &weight);
        }

        let onnx = &mut self.onnx;
        let (highest, least) = (onnx.reduce(Reduce::Max, x, -1), onnx.float(quantizer.least_magnitude.into()));
        let magnitudes = if matches!(activations, Activations::PerTokenAfter(_)) {
            onnx.op("Max", &[&highest, &least])
        } else {
            // Two reductions are faster than a copy without signs.
            let lowest = onnx.reduce_min(x, -1);
            let negated_lowest = onnx.op("Neg", &[&lowest]);
            onnx.op("Max", &[&highest, &negated_lowest, &least])
        };
        if activations == Activations::WithResidual {
            return self.multiply_twice(x, rank, &magnitudes, &quantizer, &weight);
        }
        // A division of every element would be slower.
        let factors = onnx.op("Reciprocal", &[&magnitudes]);
        let normalised = onnx.op("Mul", &[x, &factors]);
        let product = self.quantize_and_multiply(&normalised, quantizer.steps.recip(), &quantizer, &weight)?;
        Ok(self.onnx.op("Mul", &[&product, &magnitudes]))
    }

    /// The whole steps and what they leave are stacked, so that the matrix is read once.
    fn multiply_twice(
        &mut self,
        x: &Name,
        rank: usize,
        magnitudes: &Name,
        quantizer: &Quantizer,
        weight: &Weight,
    ) -> Result<Name> {
        let (onnx, fine_steps) = (&mut self.onnx, 2.0 * quantizer.steps);
        let step = onnx.op_with_number("Div", magnitudes, quantizer.steps.into());
        let in_steps = onnx.op("Div", &[x, &step]);
        let in_steps = onnx.unsqueeze(&in_steps, &[0]);
        let whole = onnx.op("Round", &[&in_steps]);
        let left = onnx.op("Sub", &[&in_steps, &whole]);
        let fine = onnx.op_with_number("Mul", &left, fine_steps.into());
        let both = onnx.op_with("Concat", &[&whole, &fine], [Attribute::int("axis", 0)]);
        let products = self.quantize_and_multiply(&both, 1.0, quantizer, weight)?;

        let onnx = &mut self.onnx;
        let shares = onnx.floats(&[1.0, fine_steps.recip()], &[vec![2], vec![1; rank]].concat());
        let factors = onnx.op("Mul", &[&shares, &step]);
        let parts = onnx.op("Mul", &[&products, &factors]);
        let sum = onnx.reduce(Reduce::Sum, &parts, 0);
        Ok(onnx.squeeze(&sum, &[0]))
    }

    /// ONNX Runtime fuses the last four operators, and a bias after them.
    fn quantize_and_multiply(&mut self, x: &Name, step: f32, quantizer: &Quantizer, weight: &Weight) -> Result<Name> {
        let scales = weight.scales.as_ref().ok_or_else(|| unwritable("integers have no scales"))?;
        let one = self.one_at_run_time()?;
        let onnx = &mut self.onnx;
        let (step, zero_point) = (onnx.float(step.into()), onnx.byte(quantizer.zero_point));
        let bytes = onnx.op("QuantizeLinear", &[x, &step, &zero_point]);
        let sums = onnx.op("MatMulInteger", &[&bytes, &weight.values, &zero_point]);
        let step = onnx.op("Mul", &[&one, &step]);
        let (sums, scales) = (onnx.cast(&sums, Element::Float32), onnx.op("Mul", &[&step, scales]));
        Ok(onnx.op("Mul", &[&sums, &scales]))
    }

    /// A constant in its place would be folded into the scales, and leave nothing of the pattern that is fused.
    fn one_at_run_time(&mut self) -> Result<Name> {
        let (rows, below_zero) = (self.scalar(Symbol::Batch.into())?, self.onnx.int(-1));
        let is_true = self.onnx.op("Less", &[&below_zero, &rows]);
        Ok(self.onnx.cast(&is_true, Element::Float32))
    }
}
