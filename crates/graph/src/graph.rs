//! A finished graph.

use serde::{Deserialize, Serialize};

use crate::{Dim, Op};

/// Nodes in an order in which they can run.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Graph {
    pub nodes: Vec<Node>,
    pub outputs: Vec<(String, Id)>,
}

/// A node's place in [`Graph::nodes`], and so the value that it gives.
pub type Id = usize;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Node {
    pub op: Op,
    pub operands: Vec<Id>,
    pub ty: Type,
    /// transformers' path of the module that gives this value. No two nodes have the same.
    pub module: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Type {
    pub dtype: Dtype,
    pub shape: Vec<Dim>,
}

/// A kind of element. How wide a float is, is up to the back end.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Dtype {
    Float,
    Int,
    Bool,
}

/// The name and type of an input or an output.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct NamedType {
    pub name: String,
    pub ty: Type,
}

impl Graph {
    /// The inputs, in the order in which they were declared.
    pub fn input_ports(&self) -> Vec<NamedType> {
        let port = |node: &Node| match &node.op {
            Op::Input { name, ty } => Some(NamedType { name: name.clone(), ty: ty.clone() }),
            _ => None,
        };
        self.nodes.iter().filter_map(port).collect()
    }

    pub fn output_ports(&self) -> Vec<NamedType> {
        self.outputs.iter().map(|(name, id)| NamedType { name: name.clone(), ty: self.nodes[*id].ty.clone() }).collect()
    }

    /// The values at module boundaries, in the order in which they are computed.
    pub fn modules(&self) -> impl Iterator<Item = (&str, Id)> {
        self.nodes.iter().enumerate().filter_map(|(id, node)| Some((node.module.as_deref()?, id)))
    }

    /// The name and shape of each checkpoint tensor that is read.
    pub fn weights(&self) -> impl Iterator<Item = (&str, &[usize])> {
        self.nodes.iter().filter_map(|node| match &node.op {
            Op::Weight { name, shape } => Some((name.as_str(), shape.as_slice())),
            _ => None,
        })
    }

    /// For each node, whether any of `roots` is computed from it. A root counts.
    pub fn ancestry(&self, roots: impl IntoIterator<Item = Id>) -> Vec<bool> {
        let mut needed = vec![false; self.nodes.len()];
        for id in roots {
            needed[id] = true;
        }
        for (id, node) in self.nodes.iter().enumerate().rev() {
            if needed[id] {
                for &operand in &node.operands {
                    needed[operand] = true;
                }
            }
        }
        needed
    }

    /// For each node, the nodes that read it.
    pub fn users(&self) -> Vec<Vec<Id>> {
        let mut users = vec![Vec::new(); self.nodes.len()];
        for (id, node) in self.nodes.iter().enumerate() {
            for &operand in &node.operands {
                users[operand].push(id);
            }
        }
        users
    }

    /// Drops what no output needs. Inputs stay, since they are part of the signature.
    pub(crate) fn pruned(self) -> Self {
        let needed = self.ancestry(self.outputs.iter().map(|(_, id)| *id));
        let (mut nodes, mut new_ids) = (Vec::new(), Vec::new());
        for (mut node, needed) in self.nodes.into_iter().zip(needed) {
            new_ids.push(nodes.len());
            if needed || matches!(node.op, Op::Input { .. }) {
                for operand in &mut node.operands {
                    *operand = new_ids[*operand];
                }
                nodes.push(node);
            }
        }
        Self { nodes, outputs: self.outputs.into_iter().map(|(name, id)| (name, new_ids[id])).collect() }
    }
}
