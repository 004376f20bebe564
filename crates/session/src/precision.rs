//! The type that a graph's products compute in. How its weights are stored has no say in that.

use lockstep_interface::Precision;
use lockstep_onnx::Element;
use lockstep_onnx::proto::Node;

use crate::Part;
use crate::dataflow::Dataflow;

/// Standard operators, and ONNX Runtime's own.
const INTEGER_PRODUCTS: [&str; 8] = [
    "MatMulInteger",
    "QLinearMatMul",
    "DynamicQuantizeMatMul",
    "MatMulIntegerToFloat",
    "MatMulNBits",
    "MatMulBnb4",
    "QGemm",
    "QAttention",
];
const FLOAT_PRODUCTS: [&str; 4] = ["MatMul", "Gemm", "FusedMatMul", "Attention"];

impl Part {
    /// The smallest type in which over a quarter of the products with a weight are done. Converters keep delicate
    /// layers in fp32, so it need not be most; but a stray product must not loosen the rule for a whole graph.
    pub fn computes_in(&self) -> Precision {
        let Some(graph) = &self.model.graph else { return Precision::Fp32 };
        let flow = Dataflow::of(graph);
        let products: Vec<_> = flow.nodes.iter().filter_map(|node| product_type(&flow, node)).collect();
        let is_common = |precision: &Precision| {
            4 * products.iter().filter(|product| *product >= precision).count() > products.len()
        };
        [Precision::Int8, Precision::Fp16].into_iter().find(is_common).unwrap_or(Precision::Fp32)
    }

    /// The smallest type that any matrix is stored in. This only explains a failure.
    pub fn stores_in(&self) -> Precision {
        let matrices =
            self.model.graph.iter().flat_map(|graph| graph.tensors()).filter(|tensor| tensor.dims.len() == 2);
        let types = matrices.map(|matrix| match Element::of(matrix.data_type) {
            Element::Int4 | Element::Uint4 => Precision::Int4,
            Element::Int8 | Element::Uint8 => Precision::Int8,
            _ => of_element(matrix.data_type.into()),
        });
        types.max().unwrap_or_default()
    }
}

/// Nothing unless the node multiplies by a weight.
fn product_type<'g>(flow: &Dataflow<'g>, node: &'g Node) -> Option<Precision> {
    if INTEGER_PRODUCTS.contains(&node.op_type.as_str()) {
        return Some(Precision::Int8);
    }
    if !FLOAT_PRODUCTS.contains(&node.op_type.as_str()) {
        return None;
    }
    let (reader, input) = flow.before_rearranging(node, 1);
    if let Some(weight) = flow.constant(reader, input) {
        return Some(of_element(weight.data_type.into()));
    }
    let source = flow.producer(reader, input)?;
    let (stored, input) = flow.before_rearranging(source, 0);
    match source.op_type.as_str() {
        "Cast" => {
            flow.constant(stored, input)?;
            Some(of_element(source.attribute.iter().find(|attribute| attribute.name == "to")?.i?))
        }
        // A static quantizer leaves float products between quantizing nodes, which a runtime turns into integer ones.
        "DequantizeLinear" => {
            let (reader, input) = flow.before_rearranging(node, 0);
            let has_integer_input = flow.producer(reader, input).is_some_and(|node| node.op_type == "DequantizeLinear");
            Some(if has_integer_input { Precision::Int8 } else { Precision::Fp32 })
        }
        _ => None,
    }
}

fn of_element(number: i64) -> Precision {
    if number == Element::Float16 as i64 { Precision::Fp16 } else { Precision::Fp32 }
}
