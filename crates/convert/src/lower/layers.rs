//! Activations, norms and rotary embeddings: as one operator where the opset has it, and otherwise spelled out.

use std::f64::consts::{FRAC_2_PI, SQRT_2};

use lockstep_graph::{Dim, Reduce, Unary};
use lockstep_onnx::proto::Attribute;

use super::{Lowering, Name};

impl Lowering<'_> {
    pub(super) fn unary(&mut self, kind: Unary, x: &Name) -> Name {
        let e = &mut self.e;
        let operator = match kind {
            Unary::Not => "Not",
            Unary::Abs => "Abs",
            Unary::Sqrt => "Sqrt",
            Unary::Sin => "Sin",
            Unary::Cos => "Cos",
            Unary::Tanh => "Tanh",
            Unary::Sigmoid => "Sigmoid",
            Unary::Relu => "Relu",
            Unary::Silu => {
                let gate = e.op("Sigmoid", &[x]);
                return e.op("Mul", &[x, &gate]);
            }
            Unary::Gelu if e.opset >= 20 => "Gelu",
            Unary::GeluTanh if e.opset >= 20 => {
                return e.with("Gelu", &[x], [Attribute::string("approximate", "tanh")]);
            }
            Unary::Gelu => {
                let scaled = e.by("Div", x, SQRT_2);
                let erf = e.op("Erf", &[&scaled]);
                let gate = e.by("Add", &erf, 1.0);
                let doubled = e.op("Mul", &[x, &gate]);
                return e.by("Mul", &doubled, 0.5);
            }
            Unary::GeluTanh => {
                let (half, cube) = (e.by("Mul", x, 0.5), e.by("Pow", x, 3.0));
                let cubic = e.by("Mul", &cube, 0.044715);
                let sum = e.op("Add", &[x, &cubic]);
                let inner = e.by("Mul", &sum, FRAC_2_PI.sqrt());
                let tanh = e.op("Tanh", &[&inner]);
                let gate = e.by("Add", &tanh, 1.0);
                return e.op("Mul", &[&half, &gate]);
            }
        };
        e.op(operator, &[x])
    }

    /// `operands` are `x, weight, [bias]`.
    pub(super) fn layer_norm(&mut self, operands: &[&Name], epsilon: f64, shape: &[Dim]) -> Name {
        if self.e.opset >= 17 {
            return self.e.with(
                "LayerNormalization",
                operands,
                [Attribute::int("axis", -1), Attribute::float("epsilon", epsilon)],
            );
        }
        let mean = self.e.reduce(Reduce::Mean, operands[0], -1);
        let centred = self.e.op("Sub", &[operands[0], &mean]);
        let normal = self.divide_by_rms(&centred, epsilon);
        let scaled = self.e.op("Mul", &[&normal, operands[1]]);
        // The pattern is fused only with a bias.
        let width = shape.last().and_then(|dim| dim.constant()).unwrap_or(1) as usize;
        let bias = operands.get(2).map_or_else(|| self.e.floats(&vec![0.0; width], &[width]), |&bias| bias.clone());
        self.e.op("Add", &[&scaled, &bias])
    }

    pub(super) fn rms_norm(&mut self, x: &Name, weight: &Name, epsilon: f64) -> Name {
        if self.e.opset >= 23 {
            return self.e.with(
                "RMSNormalization",
                &[x, weight],
                [Attribute::int("axis", -1), Attribute::float("epsilon", epsilon)],
            );
        }
        let normal = self.divide_by_rms(x, epsilon);
        self.e.op("Mul", &[&normal, weight])
    }

    fn divide_by_rms(&mut self, x: &Name, epsilon: f64) -> Name {
        let squares = self.e.by("Pow", x, 2.0);
        let mean = self.e.reduce(Reduce::Mean, &squares, -1);
        let safe = self.e.by("Add", &mean, epsilon);
        let root = self.e.op("Sqrt", &[&safe]);
        self.e.op("Div", &[x, &root])
    }

    pub(super) fn rotary(&mut self, x: &Name, cos: &Name, sin: &Name, shape: &[Dim]) -> Name {
        let half = shape[3].constant().unwrap_or(0) / 2;
        if self.e.opset >= 23 {
            let [cos, sin] = [cos, sin].map(|wave| self.expand(wave, &[shape[0], shape[2], half.into()]));
            return self.e.op("RotaryEmbedding", &[x, &cos, &sin]);
        }
        let e = &mut self.e;
        let last = || [Attribute::int("axis", 3)];
        let [cos, sin] = [cos, sin].map(|wave| e.unsqueeze(wave, &[1]));
        // The sign goes into the sines, which all layers share.
        let negated = e.op("Neg", &[&sin]);
        let (cos, sin) = (e.with("Concat", &[&cos, &cos], last()), e.with("Concat", &[&negated, &sin], last()));
        let halves = e.split(x, 3, &[half, half]);
        let swapped = e.with("Concat", &[&halves[1], &halves[0]], last());
        let (straight, crossed) = (e.op("Mul", &[x, &cos]), e.op("Mul", &[&swapped, &sin]));
        e.op("Add", &[&straight, &crossed])
    }
}
