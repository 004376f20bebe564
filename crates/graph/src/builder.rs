//! Records ops as model code calls them.

use std::cell::RefCell;
use std::collections::HashMap;

use crate::infer::infer;
use crate::{Dim, Dtype, Graph, Id, Literal, Node, Op, Tensor, Type};

/// A graph under construction.
///
/// The same op on the same operands is recorded once, so a layer can rebuild a mask or a position bias for free.
/// A shape that does not fit is kept for [`Builder::finish`] to report, so model code needs no `?` on each line.
#[derive(Default)]
pub struct Builder(RefCell<State>);

#[derive(Default)]
struct State {
    graph: Graph,
    recorded: HashMap<(Op, Vec<Id>), Id>,
    calls: HashMap<String, usize>,
    /// Only the first: the rest follow from it.
    problem: Option<String>,
}

impl State {
    fn note(&mut self, problem: String) {
        if self.problem.is_none() {
            let module = self.graph.modules().last().map_or("the inputs", |(module, _)| module);
            self.problem = Some(format!("after {module}, {problem}"));
        }
    }
}

impl Builder {
    pub fn push<'g>(&'g self, op: Op, operands: &[Tensor<'g>]) -> Tensor<'g> {
        let state = &mut *self.0.borrow_mut();
        let key = (op, operands.iter().map(|operand| operand.id).collect());
        if let Some(&id) = state.recorded.get(&key) {
            return Tensor { builder: self, id };
        }
        let (op, operands) = key.clone();
        let types: Vec<_> = operands.iter().map(|&id| &state.graph.nodes[id].ty).collect();
        let ty = match infer(&op, &types) {
            Some(ty) => ty,
            None => {
                state.note(format!("{op:?} cannot take {types:?}"));
                // Model code goes on to its end, but no graph comes of it.
                Type { dtype: Dtype::Float, shape: vec![] }
            }
        };
        let id = state.graph.nodes.len();
        state.graph.nodes.push(Node { op, operands, ty, module: None });
        state.recorded.insert(key, id);
        Tensor { builder: self, id }
    }

    /// Inputs appear in the signature in the order of these calls, used or not.
    pub fn input(&self, name: &str, dtype: Dtype, shape: Vec<Dim>) -> Tensor<'_> {
        self.push(Op::Input { name: name.into(), ty: Type { dtype, shape } }, &[])
    }

    /// The checkpoint's tensor `name`, in any shape with as many elements as it has.
    pub fn weight(&self, name: &str, shape: &[usize]) -> Tensor<'_> {
        self.push(Op::Weight { name: name.into(), shape: shape.into() }, &[])
    }

    pub fn floats(&self, values: impl IntoIterator<Item = f64>, shape: &[usize]) -> Tensor<'_> {
        let values = Literal::Floats(values.into_iter().map(Into::into).collect());
        self.push(Op::Constant { values, shape: shape.into() }, &[])
    }

    pub fn ints(&self, values: impl IntoIterator<Item = i64>, shape: &[usize]) -> Tensor<'_> {
        self.push(Op::Constant { values: Literal::Ints(values.into_iter().collect()), shape: shape.into() }, &[])
    }

    pub fn float(&self, value: f64) -> Tensor<'_> {
        self.floats([value], &[])
    }

    /// An integer scalar: a number, or the length of an axis at run time.
    pub fn int(&self, value: impl Into<Dim>) -> Tensor<'_> {
        self.push(Op::Size(value.into()), &[])
    }

    /// `0..length`
    pub fn range(&self, length: impl Into<Dim>) -> Tensor<'_> {
        self.push(Op::Range(length.into()), &[])
    }

    pub fn concat<'g>(&'g self, parts: &[Tensor<'g>], axis: usize) -> Tensor<'g> {
        match parts {
            [only] => *only,
            _ => self.push(Op::Concat { axis }, parts),
        }
    }

    /// Outputs appear in the signature in the order of these calls.
    pub fn output(&self, name: &str, value: Tensor<'_>) {
        self.0.borrow_mut().graph.outputs.push((name.into(), value.id));
    }

    /// The graph, without what no output needs; or the first op whose operands did not fit.
    pub fn finish(&self) -> Result<Graph, String> {
        let state = self.0.borrow();
        match &state.problem {
            Some(problem) => Err(problem.clone()),
            None => Ok(state.graph.clone().pruned()),
        }
    }

    /// Makes [`Builder::finish`] fail.
    pub(crate) fn note(&self, problem: String) {
        self.0.borrow_mut().note(problem);
    }

    pub(crate) fn type_of(&self, id: Id) -> Type {
        self.0.borrow().graph.nodes[id].ty.clone()
    }

    pub(crate) fn name(&self, id: Id, module: &str) {
        let State { graph, calls, .. } = &mut *self.0.borrow_mut();
        if graph.nodes[id].module.is_some() {
            return;
        }
        let call = calls.entry(module.into()).or_default();
        *call += 1;
        graph.nodes[id].module = Some(if *call == 1 { module.into() } else { format!("{module}#{call}") });
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Symbol, shape};

    #[test]
    fn repeated_and_unused_ops_are_dropped() {
        let g = Builder::default();
        let x = g.input("x", Dtype::Float, shape![Symbol::Batch, 3]);
        let _unused = x.sqrt();
        g.output("y", x.tanh() + x.tanh());
        assert_eq!(g.finish().unwrap().nodes.len(), 3);
    }

    #[test]
    fn a_shape_that_does_not_fit_is_reported_with_its_place() {
        let g = Builder::default();
        let x = g.input("x", Dtype::Float, shape![Symbol::Batch, 3]).tanh().named("pooler");
        g.output("y", (x + g.weight("w", &[4])).split_heads(0).narrow(7, 0, 1));
        assert!(g.finish().unwrap_err().starts_with("after pooler, Binary(Add)"));
    }

    #[test]
    fn a_length_that_is_not_there_gives_no_graph() {
        let mistakes: [fn(Tensor<'_>) -> Tensor<'_>; 5] =
            [|x| x + x.dim(2), |x| x + x.width(), |x| x.squeeze(2), |x| x.unsqueeze(3), |x| x + x.dim(0).floor_div(0)];
        for mistake in mistakes {
            let g = Builder::default();
            g.output("y", mistake(g.input("x", Dtype::Int, shape![3, Symbol::Sequence])));
            assert!(g.finish().is_err());
        }
    }

    #[test]
    fn a_module_that_runs_twice_gets_two_names() {
        let g = Builder::default();
        g.output("y", g.input("x", Dtype::Float, shape![3]).tanh().named("layer").tanh().named("layer"));
        assert_eq!(g.finish().unwrap().modules().collect::<Vec<_>>(), [("layer", 1), ("layer#2", 2)]);
    }
}
