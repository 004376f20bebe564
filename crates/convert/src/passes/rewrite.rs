//! The loop that every rewrite shares: it copies a graph node by node, and lets the rewrite replace any of them.

use lockstep_graph::{Builder, Graph, Id, Node, Tensor};

/// What takes a node's place in the new graph.
pub enum Rewritten<'g> {
    /// The same op, on the copies of its operands.
    Unchanged,
    To(Tensor<'g>),
    /// The same, but without the name of the node's module, which the rewrite gives to another value.
    ToUnnamed(Tensor<'g>),
}

/// The new graph, as far as it has come.
pub struct Copies<'g> {
    pub original: &'g Graph,
    pub builder: &'g Builder,
    /// By the original's ids.
    values: Vec<Tensor<'g>>,
}

/// Calls `rewrite` for each node of `original`, after its operands.
pub fn copy_graph<'g>(
    original: &'g Graph,
    builder: &'g Builder,
    mut rewrite: impl FnMut(&Copies<'g>, Id) -> Rewritten<'g>,
) -> Copies<'g> {
    let mut copies = Copies { original, builder, values: Vec::new() };
    for (id, node) in original.nodes.iter().enumerate() {
        let value = match rewrite(&copies, id) {
            Rewritten::Unchanged => name_after(copies.repeat(node), node),
            Rewritten::To(value) => name_after(value, node),
            Rewritten::ToUnnamed(value) => value,
        };
        copies.values.push(value);
    }
    copies
}

impl<'g> Copies<'g> {
    /// What took the place of an earlier node.
    pub fn of(&self, id: Id) -> Tensor<'g> {
        self.values[id]
    }

    /// A node's op on the copies of its operands.
    pub fn repeat(&self, node: &Node) -> Tensor<'g> {
        self.repeat_on(node, |operand| self.of(operand))
    }

    /// A node's op on what `operand` gives for each of its operands.
    pub fn repeat_on(&self, node: &Node, operand: impl FnMut(Id) -> Tensor<'g>) -> Tensor<'g> {
        let operands: Vec<_> = node.operands.iter().copied().map(operand).collect();
        self.builder.push(node.op.clone(), &operands)
    }

    /// The new graph, with the original's outputs and without what those do not need.
    pub fn finish(self) -> Result<Graph, String> {
        self.finish_with(|_, value| value)
    }

    /// The same, where `edit` has the last word on each output.
    pub fn finish_with(self, edit: impl Fn(&str, Tensor<'g>) -> Tensor<'g>) -> Result<Graph, String> {
        for (name, id) in &self.original.outputs {
            self.builder.output(name, edit(name, self.of(*id)));
        }
        self.builder.finish()
    }
}

/// Marks `value` as the output of the module that `node` is the output of, if any.
pub fn name_after<'g>(value: Tensor<'g>, node: &Node) -> Tensor<'g> {
    match &node.module {
        Some(module) => value.named(module),
        None => value,
    }
}
