//! Follows values through an ONNX graph and its subgraphs.

use std::collections::{HashMap, HashSet};
use std::ptr;

use lockstep_onnx::proto::{Graph, Node, Tensor};

/// Operators that hand their first input's elements on as they are.
const REARRANGING: [&str; 3] = ["Identity", "Reshape", "Transpose"];

pub struct Dataflow<'g> {
    /// The nodes that an output depends on.
    pub nodes: Vec<&'g Node>,
    /// Sibling branches may use the same name, so a value can have several.
    producers: HashMap<&'g str, Vec<&'g Node>>,
    /// Initializers, and the values of `Constant` nodes.
    constants: HashMap<&'g str, &'g Tensor>,
}

impl<'g> Dataflow<'g> {
    pub fn of(graph: &'g Graph) -> Self {
        let (mut producers, mut constants) = (HashMap::<_, Vec<_>>::new(), HashMap::new());
        for graph in graph.with_subgraphs() {
            constants.extend(graph.initializer.iter().map(|tensor| (tensor.name.as_str(), tensor)));
            for node in &graph.node {
                for name in &node.output {
                    producers.entry(name.as_str()).or_default().push(node);
                    if node.op_type == "Constant" {
                        let value = node.attribute.iter().find_map(|attribute| attribute.t.as_deref());
                        constants.extend(value.map(|tensor| (name.as_str(), tensor)));
                    }
                }
            }
        }

        let (mut nodes, mut seen) = (Vec::new(), HashSet::new());
        let mut needed: Vec<&str> = graph.output.iter().map(|value| value.name.as_str()).collect();
        while let Some(name) = needed.pop() {
            for &node in producers.get(name).into_iter().flatten() {
                if seen.insert(ptr::from_ref(node)) {
                    nodes.push(node);
                    needed.extend(node.input.iter().map(String::as_str));
                    let branches = node.attribute.iter().filter_map(|attribute| attribute.g.as_ref());
                    needed.extend(branches.flat_map(|branch| &branch.output).map(|value| value.name.as_str()));
                }
            }
        }
        Self { nodes, producers, constants }
    }

    /// The node that gives a node's input number `input`.
    pub fn producer(&self, node: &Node, input: usize) -> Option<&'g Node> {
        self.producers.get(node.input.get(input)?.as_str())?.first().copied()
    }

    /// The constant that is a node's input number `input`.
    pub fn constant(&self, node: &Node, input: usize) -> Option<&'g Tensor> {
        self.constants.get(node.input.get(input)?.as_str()).copied()
    }

    /// The first node that reads a node's first output.
    pub fn consumer(&self, node: &Node) -> Option<&'g Node> {
        let output = node.output.first()?;
        self.nodes.iter().copied().find(|other| other.input.contains(output))
    }

    /// Goes back from a node's input past nodes that only rearrange it. Gives the node and the input that it ends at.
    pub fn before_rearranging(&self, mut node: &'g Node, mut input: usize) -> (&'g Node, usize) {
        // A damaged graph may have a cycle, and no real one has more in a row.
        for _ in 0..8 {
            match self.producer(node, input) {
                Some(earlier) if REARRANGING.contains(&earlier.op_type.as_str()) => (node, input) = (earlier, 0),
                _ => break,
            }
        }
        (node, input)
    }
}
