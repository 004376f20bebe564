//! The feed-forward block, plain or gated.

use lockstep_graph::Tensor;

use super::Linear;
use crate::activation::Activation;
use crate::scope::Scope;

#[derive(Clone, Copy)]
pub struct Mlp {
    /// The module, inside the layer, that holds the projections. Empty if the layer holds them itself.
    pub module: &'static str,
    pub up_projection: UpProjection,
    pub activation: Activation,
    /// The module whose output the activation gives, by which a fault there is located.
    pub activation_module: Option<&'static str>,
    pub down_projection: Linear,
    pub intermediate_size: usize,
}

#[derive(Clone, Copy)]
pub enum UpProjection {
    /// `activation(up(x))`
    Plain(Linear),
    /// `activation(gate(x)) * up(x)`
    Gated {
        gate: Linear,
        up: Linear,
    },
    /// The same, where one layer gives both side by side.
    GateThenUp(Linear),
    UpThenGate(Linear),
}

impl Mlp {
    /// `scope` is the layer's.
    pub fn forward<'g>(&self, scope: &Scope<'g>, x: Tensor<'g>) -> Tensor<'g> {
        let (scope, size) = (scope.at(self.module), self.intermediate_size);
        let activate = |x| match self.activation_module {
            Some(name) => scope.name(name, self.activation.of(x)),
            None => self.activation.of(x),
        };
        let intermediate = match self.up_projection {
            UpProjection::Plain(up) => activate(up.forward(&scope, x, size)),
            UpProjection::Gated { gate, up } => activate(gate.forward(&scope, x, size)) * up.forward(&scope, x, size),
            UpProjection::UpThenGate(both) => {
                let both = both.forward(&scope, x, 2 * size);
                activate(both.narrow(2, size, size)) * both.narrow(2, 0, size)
            }
            UpProjection::GateThenUp(both) => {
                let both = both.forward(&scope, x, 2 * size);
                activate(both.narrow(2, 0, size)) * both.narrow(2, size, size)
            }
        };
        self.down_projection.forward(&scope, intermediate, x.width())
    }
}
