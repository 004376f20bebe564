//! Plans how each weight is stored, and how each layer that reads it computes. Lowering only follows the plan.
//!
//! | Weight | fp16 | int8 |
//! |---|---|---|
//! | An embedding table | fp16 | 8 bits, with a scale for each row |
//! | An output layer that is tied to one | The table; an fp16 product | The table; an fp32 product |
//! | A layer over tokens | fp16, as is its product | 7 bits, with a scale for each output; an integer product |
//! | One that adds to a residual stream that no norm resets | fp16; an fp32 product | The same, and all layers multiply twice |
//! | A layer over one vector a row | fp16; an fp32 product | 8 bits; an fp32 product |
//! | Biases, norms, narrow tables and anything else | fp32 | fp32 |

use lockstep_graph::{Binary, Graph, Id, Layout, Op, Unary};
use lockstep_interface::Precision;

use crate::payload::{Encoding, Slice};

/// Without VNNI, x86 adds pairs of u8 × i8 products in 16 bits. Weights up to this size cannot saturate that.
const MAX_IN_INTEGER_PRODUCT: u8 = 64;
const MAX_INT8: u8 = 127;
/// A table with rows up to this wide, such as a position bias, would lose more than it saves.
const MAX_NARROW_TABLE_WIDTH: usize = 32;

/// What each node of a graph has to do with weights, by the node's id.
pub struct WeightPlan(Vec<Role>);

#[derive(Clone, Debug, PartialEq)]
pub enum Role {
    /// It is written into the file. It is in fp32 for every reader but a lookup or a linear layer.
    Stored(StoredWeight),
    /// It looks rows up in a stored table, which has this encoding.
    Lookup(Encoding),
    Linear(LinearPlan),
    Other,
}

/// A tensor of the checkpoint, a slice of one, or matrices stacked by their rows.
#[derive(Clone, Debug, PartialEq)]
pub struct StoredWeight {
    pub sources: Vec<String>,
    pub slice: Option<Slice>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LinearPlan {
    pub encoding: Encoding,
    pub orientation: Orientation,
    pub product: Product,
}

/// How a layer's matrix comes to be `[inputs, outputs]`, as ONNX's products take it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Orientation {
    /// It already is.
    Unchanged,
    /// It is transposed as it is written.
    TransposedInFile,
    /// It stays `[outputs, inputs]` in the file, since it is computed, or is also an embedding table.
    TransposedInGraph,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Product {
    /// In fp32, with the matrix widened to that if it is stored in less.
    Fp32,
    /// In fp32, by an operator that takes the matrix as `[outputs, inputs]`, so that no runtime holds a second copy.
    Gemm,
    Fp16,
    Int8(Activations),
}

/// How the input of an integer product is quantized, at run time.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Activations {
    /// With one range for the whole batch.
    PerTensor,
    /// Each token is first divided by its largest magnitude, so that a few tokens' outliers do not flatten the rest.
    PerToken,
    /// The same for an activation function's output, whose lowest value is known and need not be looked for.
    PerTokenAfterActivation,
    /// Twice: what the first quantization loses gets a second product. It is for a few channels that dwarf the rest.
    WithResidual,
}

impl WeightPlan {
    pub fn new(graph: &Graph, precision: Precision) -> Self {
        let mut planner = Planner { graph, users: graph.users(), precision, has_outlier_channels: false };
        planner.has_outlier_channels = (0..graph.nodes.len()).any(|id| planner.adds_to_unnormalised_stream(id));
        Self((0..graph.nodes.len()).map(|id| planner.role(id)).collect())
    }

    pub fn role(&self, id: Id) -> &Role {
        &self.0[id]
    }
}

struct Planner<'a> {
    graph: &'a Graph,
    users: Vec<Vec<Id>>,
    precision: Precision,
    has_outlier_channels: bool,
}

impl Planner<'_> {
    fn role(&self, id: Id) -> Role {
        if let Some(weight) = self.stored(id) {
            return Role::Stored(weight);
        }
        let node = &self.graph.nodes[id];
        match (&node.op, &node.operands[..]) {
            (Op::Gather { axis: 0 }, &[table, _]) if self.stored(table).is_some() => Role::Lookup(self.table(table)),
            (Op::Linear(layout), &[input, weight, ..]) => Role::Linear(self.linear(id, *layout, input, weight)),
            _ => Role::Other,
        }
    }

    /// Nothing if the node has to be computed at run time.
    fn stored(&self, id: Id) -> Option<StoredWeight> {
        let node = &self.graph.nodes[id];
        match &node.op {
            Op::Weight { name, .. } => Some(StoredWeight { sources: vec![name.clone()], slice: None }),
            Op::Concat { axis: 0 } if node.ty.shape.len() == 2 => {
                let mut sources = Vec::new();
                for &operand in &node.operands {
                    let part = self.stored(operand).filter(|part| part.slice.is_none())?;
                    sources.extend(part.sources);
                }
                Some(StoredWeight { sources, slice: None })
            }
            Op::Narrow { axis, start, length } => {
                let Op::Weight { name, .. } = &self.graph.nodes[node.operands[0]].op else { return None };
                let multiplies_by_it = |&user: &Id| {
                    let user = &self.graph.nodes[user];
                    matches!(user.op, Op::Linear(_)) && user.operands[1] == id
                };
                if length.fixed().is_none() || !self.users[id].iter().all(multiplies_by_it) {
                    return None;
                }
                let slice = Slice { axis: *axis, start: start.fixed()? };
                Some(StoredWeight { sources: vec![name.clone()], slice: Some(slice) })
            }
            _ => None,
        }
    }

    fn table(&self, table: Id) -> Encoding {
        let is_wide = match self.graph.nodes[table].ty.shape[..] {
            [_, width] => width.fixed().is_some_and(|width| width > MAX_NARROW_TABLE_WIDTH),
            _ => false,
        };
        if is_wide || self.is_tied(table) { self.encoding(MAX_INT8, 0) } else { Encoding::F32 }
    }

    fn linear(&self, id: Id, layout: Layout, input: Id, weight: Id) -> LinearPlan {
        let is_stored = self.stored(weight).is_some();
        let is_tied = layout == Layout::OutputsFirst && self.is_tied(weight);
        // A layer over one vector a row costs nothing in fp32, and is often the one that decides.
        let may_lose_precision = is_stored && self.graph.nodes[id].ty.shape.len() > 2;

        let product = match self.precision {
            Precision::Fp16 if may_lose_precision && !self.adds_to_unnormalised_stream(id) => Product::Fp16,
            // A tied matrix is also the embeddings, which cannot spare the bit that an integer product takes.
            Precision::Int8 if may_lose_precision && !is_tied => Product::Int8(self.activations(id, input)),
            Precision::Fp32 if is_tied => Product::Gemm,
            _ => Product::Fp32,
        };
        let encoding = match product {
            _ if !is_stored => Encoding::F32,
            Product::Int8(_) => self.encoding(MAX_IN_INTEGER_PRODUCT, layout.outputs_axis()),
            _ => self.encoding(MAX_INT8, layout.outputs_axis()),
        };
        let orientation = match layout {
            Layout::InputsFirst => Orientation::Unchanged,
            Layout::OutputsFirst if is_stored && !is_tied => Orientation::TransposedInFile,
            Layout::OutputsFirst => Orientation::TransposedInGraph,
        };
        LinearPlan { encoding, orientation, product }
    }

    fn activations(&self, layer: Id, input: Id) -> Activations {
        let (layer, input) = (&self.graph.nodes[layer], &self.graph.nodes[input]);
        // A few tokens have outliers around a feed-forward block and before the merged projections.
        let changes_width = input.ty.shape.last() != layer.ty.shape.last();
        let is_activated = matches!(input.op, Op::Unary(Unary::Gelu | Unary::GeluTanh | Unary::Relu | Unary::Silu));
        match (self.has_outlier_channels, changes_width, is_activated) {
            (true, _, _) => Activations::WithResidual,
            (false, true, true) => Activations::PerTokenAfterActivation,
            (false, true, false) => Activations::PerToken,
            (false, false, _) => Activations::PerTensor,
        }
    }

    /// The export's own encoding. `limit` and `axis` are for integers.
    fn encoding(&self, limit: u8, axis: usize) -> Encoding {
        match self.precision {
            Precision::Fp32 => Encoding::F32,
            Precision::Fp16 => Encoding::F16,
            Precision::Int8 => Encoding::Int8 { limit, axis },
        }
    }

    /// Whether a matrix is both looked up in and multiplied by. It is then stored once, as a table.
    fn is_tied(&self, weight: Id) -> bool {
        let readers = || self.users[weight].iter().map(|&user| &self.graph.nodes[user].op);
        readers().any(|op| matches!(op, Op::Gather { .. }))
            && readers().any(|op| *op == Op::Linear(Layout::OutputsFirst))
    }

    /// Whether a node is a linear layer that adds to a residual stream which no norm resets. Such a stream outgrows fp16,
    /// as in T5, and has outliers.
    fn adds_to_unnormalised_stream(&self, id: Id) -> bool {
        let nodes = &self.graph.nodes;
        let is_residual_sum = |&sum: &Id| {
            let is_stream =
                |&other: &Id| other != id && nodes[other].ty.shape == nodes[sum].ty.shape && !self.is_normalised(other);
            nodes[sum].op == Op::Binary(Binary::Add) && nodes[sum].operands.iter().any(is_stream)
        };
        matches!(nodes[id].op, Op::Linear(_)) && self.users[id].iter().any(is_residual_sum)
    }

    /// Whether a node is a norm's output, or tokens that were taken from one.
    fn is_normalised(&self, id: Id) -> bool {
        let node = &self.graph.nodes[id];
        match node.op {
            Op::Reshape(_) | Op::Pick | Op::Gather { .. } => self.is_normalised(node.operands[0]),
            _ => matches!(node.op, Op::LayerNorm { .. } | Op::RmsNorm { .. }),
        }
    }
}

#[cfg(test)]
mod tests {
    use lockstep_graph::{Builder, Dtype, Symbol, shape};

    use super::*;

    /// The plans of an up and a down projection, a classifier and a tied output layer, and the encoding of the table.
    fn plans(precision: Precision, normalises_stream: bool) -> (Vec<LinearPlan>, Vec<Encoding>) {
        let g = Builder::default();
        let table = g.weight("table", &[50, 8]);
        let embedded = table.gather(0, g.input("ids", Dtype::Int, shape![Symbol::Batch, Symbol::Sequence]));
        let normalised = embedded.rms_norm(g.weight("norm", &[8]), 1e-6);
        let up = normalised.linear(Layout::InputsFirst, g.weight("up", &[8, 16]), None);
        let down = up.unary(Unary::Gelu).linear(Layout::OutputsFirst, g.weight("down", &[8, 16]), None);
        let stream = down + if normalises_stream { normalised } else { embedded };
        g.output("classes", stream.pick(0).linear(Layout::OutputsFirst, g.weight("classifier", &[3, 8]), None));
        g.output("logits", stream.linear(Layout::OutputsFirst, table, None));

        let (mut layers, mut tables) = (Vec::new(), Vec::new());
        for role in WeightPlan::new(&g.finish().unwrap(), precision).0 {
            match role {
                Role::Linear(plan) => layers.push(plan),
                Role::Lookup(encoding) => tables.push(encoding),
                Role::Stored(_) | Role::Other => {}
            }
        }
        (layers, tables)
    }

    fn products(precision: Precision, normalises_stream: bool) -> Vec<Product> {
        plans(precision, normalises_stream).0.iter().map(|plan| plan.product).collect()
    }

    #[test]
    fn each_layer_computes_as_its_place_in_the_model_allows() {
        use Activations::{PerToken, PerTokenAfterActivation, WithResidual};
        use Product::{Fp16, Fp32, Gemm, Int8};
        assert_eq!(products(Precision::Fp32, true), [Fp32, Fp32, Fp32, Gemm]);
        assert_eq!(products(Precision::Fp16, true), [Fp16, Fp16, Fp32, Fp16]);
        assert_eq!(products(Precision::Fp16, false), [Fp16, Fp32, Fp32, Fp16]);
        assert_eq!(products(Precision::Int8, true), [Int8(PerToken), Int8(PerTokenAfterActivation), Fp32, Fp32]);
        assert_eq!(products(Precision::Int8, false), [Int8(WithResidual), Int8(WithResidual), Fp32, Fp32]);
    }

    #[test]
    fn only_an_integer_product_gives_up_a_bit_and_a_tied_matrix_is_stored_as_its_table() {
        let (layers, tables) = plans(Precision::Int8, true);
        let int8 = |limit, axis| Encoding::Int8 { limit, axis };
        let encodings: Vec<_> = layers.iter().map(|plan| plan.encoding).collect();
        assert_eq!(encodings, [int8(64, 1), int8(64, 0), int8(127, 0), int8(127, 0)]);
        assert_eq!((tables, layers[3].orientation), (vec![int8(127, 0)], Orientation::TransposedInGraph));
    }
}
