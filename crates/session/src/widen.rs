//! Puts floats in the place of a graph's rounded activations, so that it computes exactly what its weights say.
//!
//! Each operator is replaced by what it would be without rounding, and nothing else is touched. So every scale, and all
//! else around a product, still has its effect. A form that is not known here stays, and then fails the check.

use std::collections::{HashMap, HashSet};

use lockstep_onnx::Element;
use lockstep_onnx::proto::{Attribute, Graph, Node};

use crate::Export;

impl Export {
    /// Blocks also need [`Runtime::with_float_activations`](crate::Runtime::with_float_activations).
    pub fn with_float_activations(&self) -> Self {
        let mut export = self.clone();
        for part in &mut export.parts {
            part.edit(|graph| graph.edit_with_subgraphs(&mut widen));
        }
        export
    }
}

fn widen(graph: &mut Graph) {
    // The values that were bytes, each with its zero point, and those that were in fp16.
    let (mut bytes, mut halves) = (HashMap::new(), HashSet::new());
    let mut widened_matrices = HashSet::new();
    for mut node in std::mem::take(&mut graph.node) {
        let is_cast_to_fp16 = node.attribute.iter().any(|to| to.name == "to" && to.i == Some(Element::Float16 as i64));
        let matrix = match (node.op_type.as_str(), &node.input[..], &node.output[..]) {
            ("QuantizeLinear", [_, _, zero_point], [output]) => {
                bytes.insert(output.clone(), zero_point.clone());
                (node.op_type, node.attribute) = ("Div".into(), Vec::new());
                node.input.truncate(2);
                None
            }
            ("Cast", [_], [output]) if is_cast_to_fp16 => {
                halves.insert(output.clone());
                node.attribute = to_fp32();
                None
            }
            ("MatMulInteger", [x, matrix, zero_point], _) if bytes.get(x) == Some(zero_point) => Some(matrix.clone()),
            ("MatMul", [x, matrix], _) if halves.contains(x) => Some(matrix.clone()),
            _ => None,
        };
        if let Some(matrix) = matrix {
            let floats = format!("/{}/{matrix}/widened", graph.name);
            if widened_matrices.insert(floats.clone()) {
                let (input, output) = (vec![matrix], vec![floats.clone()]);
                graph.node.push(Node {
                    op_type: "Cast".into(),
                    input,
                    output,
                    attribute: to_fp32(),
                    ..Node::default()
                });
            }
            (node.op_type, node.input) = ("MatMul".into(), vec![node.input[0].clone(), floats]);
        }
        graph.node.push(node);
    }
}

fn to_fp32() -> Vec<Attribute> {
    vec![Attribute::int("to", Element::Float32 as i64)]
}
