//! Measures what each linear layer is fed, and how much the outputs depend on it, by one pass forward and one back.
//!
//! The pass back goes node by node. Left to itself, autograd would keep every weight in f32 until the end.

use std::collections::BTreeMap;

use lockstep_graph::{Binary, Dtype, Graph, Id, Layout, Node, Op};
use lockstep_interface::{Arithmetic, Calibration, LayerStatistics, Loss, Stage};
use lockstep_wire::Named;
use tch::{Kind, Tensor};

use crate::interpret::Batch;
use crate::run::Run;
use crate::weights::Weights;
use crate::{Result, linear};

/// All values of so many texts are in memory at once.
const TEXTS_AT_A_TIME: usize = 3;

pub fn calibrate(
    graph: &Graph,
    stage: Stage,
    weights: &Weights,
    texts: &[Named],
    losses: &[(String, Loss)],
) -> Result<Calibration> {
    tch::manual_seed(0);
    let mut sums = BTreeMap::new();
    for inputs in texts.chunks(TEXTS_AT_A_TIME) {
        let run = Run::keeping_values(graph, stage, weights, inputs)?;
        let gradients = graph.nodes.iter().map(|_| None).collect();
        let mut pass = Backward { graph, weights, inputs, run, gradients, follows_layer: follows_layer(graph) };
        for (name, loss) in losses {
            let (_, id) = graph.outputs.iter().find(|(own, _)| own == name).ok_or("no such output")?;
            let gradients =
                pass.run.value(*id)?.iter().map(|output| random_gradient(output, *loss)).collect::<Result<_>>();
            pass.add_gradients(*id, gradients?)?;
        }
        pass.go_back(&mut sums)?;
    }
    sums.into_iter().map(|(name, sums): (String, Sums)| Ok((name, sums.statistics(texts.len())?))).collect()
}

/// For each node, whether a gradient can lead from it to a linear layer.
fn follows_layer(graph: &Graph) -> Vec<bool> {
    let mut follows: Vec<bool> = Vec::new();
    for node in &graph.nodes {
        let reads_one = node.operands.iter().any(|&operand| follows[operand]);
        follows.push(node.ty.dtype == Dtype::Float && (reads_one || matches!(node.op, Op::Linear(_))));
    }
    follows
}

/// Its product with a change in `output`, squared, is on average that change's loss.
fn random_gradient(output: &Tensor, loss: Loss) -> Result<Tensor> {
    let centred = |x: &Tensor| x.f_sub(&x.f_mean_dim(-1, true, Kind::Float)?);
    let norm = |x: &Tensor| x.f_norm()?.f_double_value(&[]);
    let has_classes = output.size().last().is_some_and(|&classes| classes > 1);
    Ok(match loss {
        Loss::NextToken => {
            // The gradient of the cross entropy with a token that the model itself draws.
            let probabilities = output.f_softmax(-1, Kind::Float)?;
            let cumulative = probabilities.f_cumsum(-1, Kind::Float)?;
            let total = cumulative.f_amax(-1, true)?;
            let drawn = total.f_rand_like()?.f_mul(&total)?;
            let token = drawn.f_searchsorted(&cumulative, false, false, "left", None::<Tensor>)?;
            probabilities.f_scatter_value_reduce(-1, &token, -1.0, "add")?
        }
        Loss::Logits if has_classes => {
            // Logits near a tie are not small for that: a change well under 1 moves no probability far.
            let size = norm(&centred(output)?)?.max((output.numel() as f64).sqrt());
            centred(&output.f_randn_like()?)?.f_div_scalar(size)?
        }
        Loss::Logits | Loss::Values => output.f_randn_like()?.f_div_scalar(norm(output)?.max(1e-12))?,
    })
}

struct Backward<'a> {
    graph: &'a Graph,
    weights: &'a Weights,
    inputs: &'a [Named],
    run: Run<'a>,
    /// Each node's gradient in each batch, as far as its users have given it.
    gradients: Vec<Option<Vec<Tensor>>>,
    follows_layer: Vec<bool>,
}

impl Backward<'_> {
    fn go_back(mut self, sums: &mut BTreeMap<String, Sums>) -> Result<()> {
        let graph = self.graph;
        for (id, node) in graph.nodes.iter().enumerate().rev() {
            let Some(gradients) = self.gradients[id].take() else { continue };
            let matrix = node.operands.get(1).map(|&operand| &graph.nodes[operand].op);
            let has_own_shape = |&operand: &Id| graph.nodes[operand].ty.shape == node.ty.shape;
            match (&node.op, matrix) {
                (Op::Linear(layout), Some(Op::Weight { name, .. })) => {
                    let found = self.through_layer(node, *layout, &gradients)?;
                    let all = match sums.remove(name) {
                        Some(earlier) => earlier.with(&found)?,
                        None => found,
                    };
                    sums.insert(name.clone(), all);
                }
                (Op::Binary(Binary::Add), _) if node.operands.iter().all(has_own_shape) => {
                    for &operand in &node.operands {
                        self.add_gradients(operand, gradients.iter().map(Tensor::shallow_clone).collect())?;
                    }
                }
                _ => self.through_autograd(node, &gradients)?,
            }
            self.run.values[id].clear();
        }
        Ok(())
    }

    fn add_gradients(&mut self, id: Id, mut gradients: Vec<Tensor>) -> Result<()> {
        if self.follows_layer[id] {
            for (gradient, earlier) in gradients.iter_mut().zip(self.gradients[id].iter().flatten()) {
                *gradient = gradient.f_add(earlier)?;
            }
            self.gradients[id] = Some(gradients);
        }
        Ok(())
    }

    fn through_layer(&mut self, layer: &Node, layout: Layout, gradients: &[Tensor]) -> Result<Sums> {
        let matrix = self.weights.of(&self.graph.nodes[layer.operands[1]])?.ok_or("a layer has no matrix")?;
        let transposed = if layout == Layout::OutputsFirst { Layout::InputsFirst } else { Layout::OutputsFirst };
        let inputs = self.run.value(layer.operands[0])?;
        let flat = linear::of_batches(gradients, &matrix, None, transposed, Arithmetic::Fast)?;
        let sums = Sums::of(&stacked(&inputs)?, &stacked(&flat)?, &stacked(gradients)?)?;
        let shaped = flat.iter().zip(&inputs).map(|(gradient, input)| Ok(gradient.f_reshape(input.size())?));
        self.add_gradients(layer.operands[0], shaped.collect::<Result<_>>()?)?;
        Ok(sums)
    }

    /// Computes the node again, this time with a record of how.
    fn through_autograd(&mut self, node: &Node, gradients: &[Tensor]) -> Result<()> {
        let values = node.operands.iter().map(|&operand| self.run.value(operand)).collect::<Result<Vec<_>>>()?;
        let mut found: Vec<Vec<Tensor>> = node.operands.iter().map(|_| Vec::new()).collect();
        for (batch, (inputs, gradient)) in self.inputs.iter().zip(gradients).enumerate() {
            let mut leaves = Vec::new();
            for (values, &operand) in values.iter().zip(&node.operands) {
                leaves.push(values[batch].f_detach()?.f_set_requires_grad(self.follows_layer[operand])?);
            }
            tch::with_grad(|| -> Result<()> {
                let output =
                    Batch::new(self.graph, inputs, Arithmetic::Single)?.node(node, &Vec::from_iter(&leaves))?;
                Ok(output.f_mul(gradient)?.f_sum(Kind::Float)?.f_backward()?)
            })?;
            for (found, leaf) in found.iter_mut().zip(&leaves) {
                found.extend(Some(leaf.f_grad()?).filter(Tensor::defined));
            }
        }
        for (&operand, gradients) in node.operands.iter().zip(found).filter(|(_, gradients)| !gradients.is_empty()) {
            self.add_gradients(operand, gradients)?;
        }
        Ok(())
    }
}

/// `[vectors of all batches, width]`
fn stacked(batches: &[Tensor]) -> Result<Tensor> {
    let flat = batches.iter().map(|x| Ok(x.f_flatten(0, -2)?)).collect::<Result<Vec<_>>>()?;
    Ok(Tensor::f_cat(&flat, 0)?)
}

/// [`LayerStatistics`] while they are being added up.
struct Sums {
    vectors: usize,
    input_range: Tensor,
    input_importance: Tensor,
    output_sensitivity: Tensor,
    input_sensitivity: Tensor,
    token_sensitivity: Tensor,
}

impl Sums {
    fn of(input: &Tensor, input_gradient: &Tensor, output_gradient: &Tensor) -> Result<Self> {
        let sum = |x: &Tensor, axis: i64| x.f_sum_dim_intlist(axis, false, Kind::Float);
        let (squares, at_input, at_output) =
            (input.f_square()?, input_gradient.f_square()?, output_gradient.f_square()?);
        Ok(Self {
            vectors: input.size2()?.0 as usize,
            input_range: squares.f_amax(0, false)?.f_sqrt()?,
            input_importance: sum(&at_output, 1)?.f_matmul(&squares)?,
            output_sensitivity: sum(&at_output, 0)?,
            input_sensitivity: sum(&at_input, 0)?,
            token_sensitivity: sum(&at_input, 1)?.f_dot(&squares.f_amax(1, false)?)?,
        })
    }

    fn with(&self, other: &Self) -> Result<Self> {
        Ok(Self {
            vectors: self.vectors + other.vectors,
            input_range: self.input_range.f_maximum(&other.input_range)?,
            input_importance: self.input_importance.f_add(&other.input_importance)?,
            output_sensitivity: self.output_sensitivity.f_add(&other.output_sensitivity)?,
            input_sensitivity: self.input_sensitivity.f_add(&other.input_sensitivity)?,
            token_sensitivity: self.token_sensitivity.f_add(&other.token_sensitivity)?,
        })
    }

    fn statistics(&self, texts: usize) -> Result<LayerStatistics> {
        // In 8 bits of precision, they seldom depend on the order of a sum.
        let coarse = |x: &Tensor| -> Result<Vec<f32>> {
            Ok(Vec::try_from(x.f_to_kind(Kind::BFloat16)?.f_to_kind(Kind::Float)?.f_reshape([-1])?)?)
        };
        let mean = |x: &Tensor| coarse(&x.f_div_scalar(texts as f64)?);
        Ok(LayerStatistics {
            vectors: self.vectors,
            input_range: coarse(&self.input_range)?,
            input_importance: mean(&self.input_importance)?,
            output_sensitivity: mean(&self.output_sensitivity)?,
            input_sensitivity: mean(&self.input_sensitivity)?,
            token_sensitivity: mean(&self.token_sensitivity)?.iter().sum(),
        })
    }
}
