//! Activations, norms and rotary embeddings: as one operator where the opset has it, and otherwise spelled out.

use std::f64::consts::{FRAC_2_PI, SQRT_2};

use lockstep_error::Result;
use lockstep_graph::{Dim, Reduce, Unary};
use lockstep_onnx::proto::Attribute;

use super::{Lowering, Name, fixed};

impl Lowering<'_> {
    pub(super) fn unary(&mut self, kind: Unary, x: &Name) -> Name {
        let onnx = &mut self.onnx;
        let operator = match kind {
            Unary::Not => "Not",
            Unary::Abs => "Abs",
            Unary::Sqrt => "Sqrt",
            Unary::Exp => "Exp",
            Unary::Log1p => {
                let one_more = onnx.op_with_number("Add", x, 1.0);
                return onnx.op("Log", &[&one_more]);
            }
            Unary::Sin => "Sin",
            Unary::Cos => "Cos",
            Unary::Tanh => "Tanh",
            Unary::Sigmoid => "Sigmoid",
            Unary::Relu => "Relu",
            Unary::Silu => {
                let gate = onnx.op("Sigmoid", &[x]);
                return onnx.op("Mul", &[x, &gate]);
            }
            Unary::Gelu if onnx.opset >= 20 => "Gelu",
            Unary::GeluTanh if onnx.opset >= 20 => {
                return onnx.op_with("Gelu", &[x], [Attribute::string("approximate", "tanh")]);
            }
            Unary::Gelu => {
                let scaled = onnx.op_with_number("Div", x, SQRT_2);
                let erf = onnx.op("Erf", &[&scaled]);
                let gate = onnx.op_with_number("Add", &erf, 1.0);
                let doubled = onnx.op("Mul", &[x, &gate]);
                return onnx.op_with_number("Mul", &doubled, 0.5);
            }
            Unary::GeluTanh => {
                let (half, cube) = (onnx.op_with_number("Mul", x, 0.5), onnx.op_with_number("Pow", x, 3.0));
                let cubic = onnx.op_with_number("Mul", &cube, 0.044715);
                let sum = onnx.op("Add", &[x, &cubic]);
                let inner = onnx.op_with_number("Mul", &sum, FRAC_2_PI.sqrt());
                let tanh = onnx.op("Tanh", &[&inner]);
                let gate = onnx.op_with_number("Add", &tanh, 1.0);
                return onnx.op("Mul", &[&half, &gate]);
            }
        };
        onnx.op(operator, &[x])
    }

    /// `operands` are `x, weight, [bias]`.
    pub(super) fn layer_norm(&mut self, operands: &[&Name], epsilon: f64, width: Dim) -> Result<Name> {
        if self.onnx.opset >= 17 {
            let attributes = [Attribute::int("axis", -1), Attribute::float("epsilon", epsilon)];
            return Ok(self.onnx.op_with("LayerNormalization", operands, attributes));
        }
        let mean = self.onnx.reduce(Reduce::Mean, operands[0], -1);
        let centred = self.onnx.op("Sub", &[operands[0], &mean]);
        let normal = self.divide_by_rms(&centred, epsilon);
        let scaled = self.onnx.op("Mul", &[&normal, operands[1]]);
        let bias = match operands.get(2) {
            Some(&bias) => bias.clone(),
            // The pattern is fused only with a bias.
            None => {
                let width = fixed(width)?;
                self.onnx.floats(&vec![0.0; width], &[width])
            }
        };
        Ok(self.onnx.op("Add", &[&scaled, &bias]))
    }

    pub(super) fn rms_norm(&mut self, x: &Name, weight: &Name, epsilon: f64) -> Name {
        if self.onnx.opset >= 23 {
            return self.onnx.op_with(
                "RMSNormalization",
                &[x, weight],
                [Attribute::int("axis", -1), Attribute::float("epsilon", epsilon)],
            );
        }
        let normal = self.divide_by_rms(x, epsilon);
        self.onnx.op("Mul", &[&normal, weight])
    }

    fn divide_by_rms(&mut self, x: &Name, epsilon: f64) -> Name {
        let squares = self.onnx.op_with_number("Pow", x, 2.0);
        let mean = self.onnx.reduce(Reduce::Mean, &squares, -1);
        let safe = self.onnx.op_with_number("Add", &mean, epsilon);
        let root = self.onnx.op("Sqrt", &[&safe]);
        self.onnx.op("Div", &[x, &root])
    }

    /// As `RotaryEmbedding` takes them for heads of `shape`.
    pub(super) fn angles_for_each_row(&mut self, [cos, sin]: [&Name; 2], shape: &[Dim]) -> Result<[Name; 2]> {
        let shape = [shape[0], shape[2], shape[3].floor_div(2)];
        Ok([self.expand(cos, &shape)?, self.expand(sin, &shape)?])
    }

    pub(super) fn rotary(&mut self, x: &Name, cos: &Name, sin: &Name, shape: &[Dim]) -> Result<Name> {
        let half = (fixed(shape[3])? / 2) as i64;
        if self.onnx.opset >= 23 {
            let [cos, sin] = self.angles_for_each_row([cos, sin], shape)?;
            return Ok(self.onnx.op("RotaryEmbedding", &[x, &cos, &sin]));
        }
        let onnx = &mut self.onnx;
        let last = || [Attribute::int("axis", 3)];
        let [cos, sin] = [cos, sin].map(|wave| onnx.unsqueeze(wave, &[1]));
        // The sign goes into the sines, which all layers share.
        let negated = onnx.op("Neg", &[&sin]);
        let (cos, sin) =
            (onnx.op_with("Concat", &[&cos, &cos], last()), onnx.op_with("Concat", &[&negated, &sin], last()));
        let halves = onnx.split(x, 3, &[half, half]);
        let swapped = onnx.op_with("Concat", &[&halves[1], &halves[0]], last());
        let (straight, crossed) = (onnx.op("Mul", &[x, &cos]), onnx.op("Mul", &[&swapped, &sin]));
        Ok(onnx.op("Add", &[&straight, &crossed]))
    }
}
