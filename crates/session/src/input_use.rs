//! What a graph does with an input, which shows the sizes and the values that the input can have.

use std::collections::HashSet;

use lockstep_onnx::proto::Node;

use crate::Part;
use crate::dataflow::Dataflow;

/// Operators whose output holds elements of their first input, or those within bounds.
const SELECTING: [&str; 11] =
    ["Cast", "Clip", "Expand", "Flatten", "Gather", "Identity", "Reshape", "Slice", "Split", "Squeeze", "Unsqueeze"];

impl Part {
    /// The rows of the smallest table in which the graph looks up this input's values.
    pub fn rows_looked_up_by(&self, input: &str) -> Option<usize> {
        let graph = self.model.graph.as_ref()?;
        let flow = Dataflow::of(graph);
        let mut holding = HashSet::from([input]);
        let mut rows = Vec::new();
        for node in graph.with_subgraphs().into_iter().flat_map(|graph| &graph.node) {
            let reads = |place: usize| node.input.get(place).is_some_and(|name| holding.contains(name.as_str()));
            if node.op_type == "Gather" && reads(1) {
                rows.extend(flow.constant(node, 0).and_then(|table| length(&table.dims, 0)));
            } else if SELECTING.contains(&node.op_type.as_str()) && reads(0) {
                holding.extend(node.output.iter().map(String::as_str));
            }
        }
        rows.into_iter().min()
    }

    /// An axis of this input, of `rank` axes, and the length that the weights of its first layer need it to have.
    pub fn length_needed_of(&self, input: &str, rank: usize) -> Option<(usize, usize)> {
        let flow = Dataflow::of(self.model.graph.as_ref()?);
        let number = |node: &Node, name| node.attribute.iter().find(|attribute| attribute.name == name)?.i;
        let mut readers = flow.nodes.iter().filter(|node| node.input.first().is_some_and(|first| first == input));
        readers.find_map(|node| {
            let weight = &flow.constant(node, 1)?.dims;
            match node.op_type.as_str() {
                "Conv" => {
                    let groups = usize::try_from(number(node, "group").unwrap_or(1)).ok()?;
                    Some((1, length(weight, 1)?.checked_mul(groups)?))
                }
                "MatMul" if weight.len() == 2 => Some((rank.checked_sub(1)?, length(weight, 0)?)),
                "Gemm" => Some((1, length(weight, usize::from(number(node, "transB") == Some(1)))?)),
                _ => None,
            }
        })
    }
}

fn length(dims: &[i64], axis: usize) -> Option<usize> {
    usize::try_from(*dims.get(axis)?).ok().filter(|&length| length > 0)
}
