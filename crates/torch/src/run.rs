//! Takes several batches through a graph side by side, node by node, so that each weight is read once for all of them.

use lockstep_graph::{Dtype, Graph, Id, Layout, Node, Op};
use lockstep_interface::{Arithmetic, Stage};
use lockstep_wire::Named;
use tch::Tensor;

use crate::interpret::{self, Batch};
use crate::padding::{self, RealTokens};
use crate::weights::{WeightBytes, Weights};
use crate::{Result, linear};

/// For each of `inputs`, the graph's outputs, or with `trace` each module's.
pub fn run(
    graph: &Graph,
    stage: Stage,
    weights: &Weights,
    arithmetic: Arithmetic,
    inputs: &[Named],
    trace: bool,
) -> Result<Vec<Named<Tensor>>> {
    let wanted: Vec<_> = if trace {
        graph.modules().collect()
    } else {
        graph.outputs.iter().map(|(name, id)| (name.as_str(), *id)).collect()
    };
    let mut last_use: Vec<_> = graph.users().iter().map(|users| users.last().copied()).collect();
    wanted.iter().for_each(|(_, id)| last_use[*id] = None);

    let mut batches = inputs.iter().map(|inputs| Batch::new(graph, inputs, arithmetic)).collect::<Result<Vec<_>>>()?;
    let skips_padding = arithmetic == Arithmetic::FastAtRealTokens && !padding::is_attended_to(graph, stage);
    let mut run = Run { graph, weights, arithmetic, skips_padding, stage, inputs, values: Vec::new() };
    for (id, node) in graph.nodes.iter().enumerate() {
        let values = run.node(node, &mut batches)?;
        run.values.push(values);
        let spent = node.operands.iter().filter(|&&operand| last_use[operand] == Some(id));
        spent.for_each(|&operand| run.values[operand].clear());
    }
    let mut outputs: Vec<_> = inputs.iter().map(|_| Vec::new()).collect();
    for (name, id) in wanted {
        for (outputs, value) in outputs.iter_mut().zip(run.value(id)?) {
            // Indices are compared as floats, like all else.
            outputs.push((name.into(), value.f_to_kind(interpret::kind(Dtype::Float, arithmetic))?));
        }
    }
    Ok(outputs)
}

pub struct Run<'a> {
    graph: &'a Graph,
    weights: &'a Weights,
    arithmetic: Arithmetic,
    skips_padding: bool,
    stage: Stage,
    /// Of each batch.
    inputs: &'a [Named],
    /// Each node's value in each batch. A weight has none, since how much of it is needed depends on what reads it.
    pub values: Vec<Vec<Tensor>>,
}

impl<'a> Run<'a> {
    /// Computes every node on the fastest kernels, and keeps all their values.
    pub fn keeping_values(graph: &'a Graph, stage: Stage, weights: &'a Weights, inputs: &'a [Named]) -> Result<Self> {
        let arithmetic = Arithmetic::Fast;
        let mut batches =
            inputs.iter().map(|inputs| Batch::new(graph, inputs, arithmetic)).collect::<Result<Vec<_>>>()?;
        let mut run = Self { graph, weights, arithmetic, skips_padding: false, stage, inputs, values: Vec::new() };
        for node in &graph.nodes {
            let values = run.node(node, &mut batches)?;
            run.values.push(values);
        }
        Ok(run)
    }

    pub fn value(&self, id: Id) -> Result<Vec<Tensor>> {
        let Some(weight) = self.weights.of(&self.graph.nodes[id])? else {
            return Ok(self.values[id].iter().map(Tensor::shallow_clone).collect());
        };
        let floats = weight.floats(interpret::kind(Dtype::Float, self.arithmetic))?;
        Ok(self.inputs.iter().map(|_| floats.shallow_clone()).collect())
    }

    fn linear(&self, x: Id, weight: &WeightBytes, bias: Option<&WeightBytes>, layout: Layout) -> Result<Vec<Tensor>> {
        let (mut vectors, mut packings) = (Vec::new(), Vec::new());
        for (value, inputs) in self.values[x].iter().zip(self.inputs) {
            let real = match self.skips_padding {
                true => RealTokens::of(&self.graph.nodes[x].ty, &value.size(), self.stage, inputs)?,
                false => None,
            };
            vectors.push(real.as_ref().map_or_else(|| Ok(value.shallow_clone()), |real| real.pack(value))?);
            packings.push(real);
        }
        let results = linear::of_batches(&vectors, weight, bias, layout, self.arithmetic)?;
        let unpacked = |(y, real): (Tensor, Option<RealTokens>)| match real {
            Some(real) => real.unpack(&y),
            None => Ok(y),
        };
        results.into_iter().zip(packings).map(unpacked).collect()
    }

    fn node(&self, node: &Node, batches: &mut [Batch<'_>]) -> Result<Vec<Tensor>> {
        let stored = node.operands.iter().map(|&operand| self.weights.of(&self.graph.nodes[operand]));
        let flat = match (&node.op, &stored.collect::<Result<Vec<_>>>()?[..]) {
            (Op::Weight { .. }, _) => return Ok(Vec::new()),
            (Op::Linear(layout), [None, Some(weight), bias @ ..]) if bias.iter().all(Option::is_some) => {
                self.linear(node.operands[0], weight, bias.iter().flatten().next(), *layout)?
            }
            (Op::Gather { axis: 0 }, [Some(table), None]) => {
                let rows = |indices| table.rows_at(indices)?.floats(interpret::kind(Dtype::Float, self.arithmetic));
                self.values[node.operands[1]].iter().map(rows).collect::<Result<_>>()?
            }
            _ => {
                let operands = node.operands.iter().map(|&operand| self.value(operand)).collect::<Result<Vec<_>>>()?;
                let alone = |(at, batch): (usize, &mut Batch<'_>)| {
                    let own: Option<Vec<_>> = operands.iter().map(|values| values.get(at)).collect();
                    batch.node(node, &own.ok_or("a value was freed too early")?)
                };
                return batches.iter_mut().enumerate().map(alone).collect();
            }
        };
        flat.iter().zip(batches).map(|(flat, batch)| Ok(flat.f_reshape(batch.shape(node)?)?)).collect()
    }
}
