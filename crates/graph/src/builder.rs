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

impl Builder {
    pub fn push<'g>(&'g self, op: Op, operands: &[Tensor<'g>]) -> Tensor<'g> {
        let State { graph, recorded, problem, .. } = &mut *self.0.borrow_mut();
        let key = (op, operands.iter().map(|operand| operand.id).collect());
        let id = *recorded.entry(key).or_insert_with_key(|(op, operands)| {
            let types: Vec<_> = operands.iter().map(|&id| &graph.nodes[id].ty).collect();
            let ty = infer(op, &types).unwrap_or_else(|| {
                let module = graph.modules().last().map_or("the inputs", |(module, _)| module);
                problem.get_or_insert_with(|| format!("after {module}, {op:?} cannot take {types:?}"));
                Type { dtype: Dtype::Float, shape: vec![] }
            });
            graph.nodes.push(Node { op: op.clone(), operands: operands.clone(), ty, module: None });
            graph.nodes.len() - 1
        });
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
        state.problem.clone().map_or_else(|| Ok(state.graph.clone().pruned()), Err)
    }

    pub(crate) fn type_of(&self, id: Id) -> Type {
        self.0.borrow().graph.nodes[id].ty.clone()
    }

    pub(crate) fn name(&self, id: Id, module: &str) {
        let State { graph, calls, .. } = &mut *self.0.borrow_mut();
        graph.nodes[id].module.get_or_insert_with(|| {
            let call = calls.entry(module.into()).and_modify(|call| *call += 1).or_insert(1);
            if *call == 1 { module.into() } else { format!("{module}#{call}") }
        });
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
    fn a_module_that_runs_twice_gets_two_names() {
        let g = Builder::default();
        g.output("y", g.input("x", Dtype::Float, shape![3]).tanh().named("layer").tanh().named("layer"));
        assert_eq!(g.finish().unwrap().modules().collect::<Vec<_>>(), [("layer", 1), ("layer#2", 2)]);
    }
}
