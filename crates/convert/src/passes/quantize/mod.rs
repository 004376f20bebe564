//! Plans how each weight is stored, and how each layer that reads it computes. Lowering only follows the plan.
//!
//! A tensor has one encoding for all its readers, so that a reference can compute with exactly what the export has.
//!
//! | Weight | fp16 | int8 | In blocks: int4, and int8 for generation from opset 21 |
//! |---|---|---|---|
//! | The tokens' table, and a head that is tied to it | fp16 | 8 bits | 8 bits |
//! | The positions' table | fp16 | fp16 | fp16 |
//! | A layer over tokens | fp16, as is its product | 7 or 8 bits; the product that [`Choices`] has for it | 4 or 8 bits, as chosen |
//! | One that adds to a residual stream that no norm resets | fp16; an fp32 product | The same; in generation, all layers multiply twice | The same |
//! | A layer over one vector a row | fp16; an fp32 product | 8 bits; an fp32 product | As in int8 |
//! | Biases, norms, short tables and anything else | fp32 | fp32 | fp32 |

mod choose;

use lockstep_graph::{Binary, Graph, Id, Layout, Op, Unary};
use lockstep_interface::{Precision, Task};

use crate::payload::{Bits, Encoding, Integers, Slice};
pub use choose::Choices;

/// The first with blocks in `DequantizeLinear`, and with 4-bit types.
pub const BLOCKS_OPSET: i64 = 21;
/// A table with up to so many rows, such as the segments' or a position bias, would lose more than it saves.
const MAX_SHORT_TABLE_ROWS: usize = 64;

/// What the plan is for.
#[derive(Clone, Copy)]
pub struct Target {
    pub precision: Precision,
    /// Blocks are faster a token at a time, and integer products on whole texts.
    pub has_blocks: bool,
    pub task: Task,
    /// Rows of the token embedding table.
    pub vocabulary: usize,
    /// Whether the graph is a branch of an `If`, whose weights are outside it.
    pub is_branch: bool,
}

impl Target {
    pub fn new(precision: Precision, opset: i64, task: Task, vocabulary: usize) -> Self {
        let has_blocks =
            precision == Precision::Int4 || (precision == Precision::Int8 && task.generates() && opset >= BLOCKS_OPSET);
        Self { precision, has_blocks, task, vocabulary, is_branch: false }
    }

    /// Whether measurements have a say in the plan.
    pub fn is_calibrated(self) -> bool {
        self.precision == Precision::Int4 || (self.precision == Precision::Int8 && !self.task.generates())
    }
}

/// What each node of a graph has to do with weights, by the node's id.
pub struct WeightPlan(Vec<Role>);

#[derive(Clone, Debug, PartialEq)]
pub enum Role {
    /// It is written into the file. It is in fp32 unless only lookups and linear layers read it.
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
    /// It stays `[outputs, inputs]` in the file: it is computed, or is also an embedding table, or has blocks and is
    /// read in a branch. ONNX Runtime fuses only blocks that have one reader in their own graph, as a folded copy has.
    TransposedInGraph,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Product {
    /// In fp32. A matrix that is stored in less is widened once, as the runtime loads it.
    Fp32,
    /// In fp32, by an operator that takes the matrix as `[outputs, inputs]`, so that no runtime holds a second copy.
    Gemm,
    Fp16,
    Integer(Activations),
    /// `DequantizeLinear` and `MatMul`, which ONNX Runtime fuses into a product on the blocks themselves.
    Blocks,
}

/// How the input of an integer product is quantized. No token has a say in another's range.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Activations {
    /// Each channel is multiplied by its input scale, which calibration has fitted to its range.
    Calibrated,
    /// Each token is divided by its largest magnitude.
    PerToken,
    /// The same for this function's output, which is never far below zero, so that most integers can stand for
    /// positives.
    PerTokenAfter(Unary),
    /// Per token, and what that loses gets a second product. It is for a few channels that dwarf the rest.
    WithResidual,
}

impl WeightPlan {
    pub fn new(graph: &Graph, target: Target, choices: &Choices<'_>) -> Self {
        let planner = Planner::new(graph, target);
        Self((0..graph.nodes.len()).map(|id| planner.role(id, choices)).collect())
    }

    pub fn role(&self, id: Id) -> &Role {
        &self.0[id]
    }
}

struct Planner<'a> {
    graph: &'a Graph,
    users: Vec<Vec<Id>>,
    target: Target,
    has_outlier_channels: bool,
}

/// A stored matrix that nothing reads but lookups and linear layers.
struct Matrix {
    sources: Vec<String>,
    layout: Layout,
    outputs: usize,
    inputs: usize,
    is_table: bool,
    /// The linear layers that multiply by it.
    layers: Vec<Id>,
}

impl<'a> Planner<'a> {
    fn new(graph: &'a Graph, target: Target) -> Self {
        let mut planner = Self { graph, users: graph.users(), target, has_outlier_channels: false };
        planner.has_outlier_channels = (0..graph.nodes.len()).any(|id| planner.adds_to_unnormalised_stream(id));
        planner
    }

    fn role(&self, id: Id, choices: &Choices<'_>) -> Role {
        if let Some(weight) = self.stored(id) {
            return Role::Stored(weight);
        }
        let node = &self.graph.nodes[id];
        match (&node.op, &node.operands[..]) {
            (Op::Gather { axis: 0 }, &[table, _]) if self.stored(table).is_some() => {
                Role::Lookup(self.matrix(table).map_or(Encoding::F32, |table| self.encoding(&table, choices)))
            }
            (Op::Linear(layout), &[_, weight, ..]) => Role::Linear(self.linear(id, *layout, weight, choices)),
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
            Op::Narrow { axis, start, length } if self.target.precision == Precision::Fp32 => {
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

    fn matrix(&self, id: Id) -> Option<Matrix> {
        let [rows, columns] = self.graph.nodes[id].ty.shape[..] else { return None };
        let (mut layouts, mut layers, mut is_table) = (Vec::new(), Vec::new(), false);
        for &user in &self.users[id] {
            match (&self.graph.nodes[user].op, &self.graph.nodes[user].operands[..]) {
                (Op::Gather { axis: 0 }, _) => {
                    layouts.push(Layout::OutputsFirst);
                    is_table = true;
                }
                (Op::Linear(layout), &[input, ..]) if input != id => {
                    layouts.push(*layout);
                    layers.push(user);
                }
                _ => return None,
            }
        }
        let layout = *layouts.first().filter(|first| layouts.iter().all(|layout| layout == *first))?;
        let lengths = [rows.fixed()?, columns.fixed()?];
        let (outputs, inputs) = (lengths[layout.outputs_axis()], lengths[layout.inputs_axis()]);
        let matrix = Matrix { sources: self.stored(id)?.sources, layout, outputs, inputs, is_table, layers };
        (outputs > 0 && inputs > 0).then_some(matrix)
    }

    fn encoding(&self, matrix: &Matrix, choices: &Choices<'_>) -> Encoding {
        let Target { precision, has_blocks, .. } = self.target;
        if precision == Precision::Fp32 || (matrix.is_table && matrix.outputs <= MAX_SHORT_TABLE_ROWS) {
            return Encoding::F32;
        }
        // The error of a position's row would be in every text, and such a table is small.
        if precision == Precision::Fp16 || (matrix.is_table && matrix.outputs != self.target.vocabulary) {
            return Encoding::F16;
        }
        let works_on_tokens = matrix.layers.iter().any(|&layer| self.works_on_tokens(layer));
        let choice = choices.of(matrix);
        let bits = match choice {
            _ if matrix.is_table || !works_on_tokens => Bits::Eight,
            Some(choice) => choice.bits,
            None if precision == Precision::Int4 => Bits::Four,
            None if has_blocks || self.multiplies_twice(matrix) => Bits::Eight,
            None => Bits::Seven,
        };
        Encoding::Integers(Integers {
            bits,
            has_blocks: has_blocks && (matrix.is_table || works_on_tokens),
            has_input_scales: choice.is_some_and(|choice| choice.input_scales.is_some()),
            source_has_inputs_first: matrix.layout == Layout::InputsFirst,
        })
    }

    fn linear(&self, id: Id, layout: Layout, weight: Id, choices: &Choices<'_>) -> LinearPlan {
        let matrix = self.matrix(weight);
        let encoding = matrix.as_ref().map_or(Encoding::F32, |matrix| self.encoding(matrix, choices));
        let product = matrix.as_ref().map_or(Product::Fp32, |matrix| self.product(id, matrix, encoding, choices));
        let needs_own_copy = self.target.is_branch && self.target.has_blocks;
        let stays_as_stored = matrix.is_some_and(|matrix| matrix.is_table) || needs_own_copy;
        let orientation = match layout {
            Layout::InputsFirst => Orientation::Unchanged,
            Layout::OutputsFirst if self.stored(weight).is_some() && !stays_as_stored => Orientation::TransposedInFile,
            Layout::OutputsFirst => Orientation::TransposedInGraph,
        };
        LinearPlan { encoding, orientation, product }
    }

    fn product(&self, layer: Id, matrix: &Matrix, encoding: Encoding, choices: &Choices<'_>) -> Product {
        match encoding {
            Encoding::F32 if matrix.is_table => Product::Gemm,
            Encoding::F32 => Product::Fp32,
            _ if !self.works_on_tokens(layer) => Product::Fp32,
            Encoding::F16 if self.adds_to_unnormalised_stream(layer) => Product::Fp32,
            Encoding::F16 => Product::Fp16,
            Encoding::Integers(integers) if integers.has_blocks => {
                // What is not fused would be expanded on every run.
                let is_fused =
                    matrix.layers.len() == 1 && !(self.target.is_branch && matrix.layout == Layout::InputsFirst);
                if is_fused { Product::Blocks } else { Product::Fp32 }
            }
            Encoding::Integers(_) => match choices.of(matrix) {
                Some(choice) => choice.product,
                None if self.multiplies_twice(matrix) => Product::Integer(Activations::WithResidual),
                None => Product::Integer(self.per_token(matrix)),
            },
        }
    }

    /// A layer over one vector a row costs nothing in fp32, and is often the one that decides.
    fn works_on_tokens(&self, layer: Id) -> bool {
        self.graph.nodes[layer].ty.shape.len() > 2
    }

    /// For a matrix that was not measured.
    fn multiplies_twice(&self, matrix: &Matrix) -> bool {
        self.has_outlier_channels || matrix.is_table
    }

    fn inputs_of(&self, matrix: &Matrix) -> Vec<Id> {
        let layers = matrix.layers.iter().filter(|&&layer| self.works_on_tokens(layer));
        layers.map(|&layer| self.graph.nodes[layer].operands[0]).collect()
    }

    fn per_token(&self, matrix: &Matrix) -> Activations {
        let inputs = self.inputs_of(matrix);
        let is_after =
            |function: &Unary| inputs.iter().all(|&input| self.graph.nodes[input].op == Op::Unary(*function));
        let functions = [Unary::Gelu, Unary::GeluTanh, Unary::Relu, Unary::Silu];
        functions.into_iter().find(is_after).map_or(Activations::PerToken, Activations::PerTokenAfter)
    }

    /// Whether a node is a linear layer that adds to a residual stream which no norm resets. Such a stream outgrows
    /// fp16, as in T5, and has outliers.
    fn adds_to_unnormalised_stream(&self, id: Id) -> bool {
        let nodes = &self.graph.nodes;
        if !matches!(nodes[id].op, Op::Linear(_)) {
            return false;
        }
        // In Gemma, a norm comes between the layer and the sum, and the layer's outputs are larger still.
        let id = match self.users[id][..] {
            [norm] if matches!(nodes[norm].op, Op::RmsNorm { .. }) => norm,
            _ => id,
        };
        let is_residual_sum = |&sum: &Id| {
            let is_stream =
                |&other: &Id| other != id && nodes[other].ty.shape == nodes[sum].ty.shape && !self.is_normalised(other);
            nodes[sum].op == Op::Binary(Binary::Add) && nodes[sum].operands.iter().any(is_stream)
        };
        self.users[id].iter().any(is_residual_sum)
    }

    /// Whether a node's range on some texts holds for others. A norm's does, and so does attention's, which averages a
    /// projection of one. An activation function has channels that only rare tokens reach.
    fn has_steady_range(&self, id: Id) -> bool {
        let node = &self.graph.nodes[id];
        match node.op {
            Op::Reshape(_) | Op::MergeHeads | Op::Gather { .. } => self.has_steady_range(node.operands[0]),
            Op::Attention(_) | Op::AttentionByRows(_) => true,
            _ => self.is_normalised(id),
        }
    }

    /// Whether a node is a norm's output, or tokens that were taken from one.
    fn is_normalised(&self, id: Id) -> bool {
        let node = &self.graph.nodes[id];
        match node.op {
            Op::Reshape(_) | Op::Pick | Op::Gather { .. } | Op::Keep { .. } => self.is_normalised(node.operands[0]),
            _ => matches!(node.op, Op::LayerNorm { .. } | Op::RmsNorm { .. }),
        }
    }
}

#[cfg(test)]
mod tests {
    use lockstep_graph::{Builder, Dtype, Symbol, shape};
    use lockstep_interface::Calibration;

    use super::*;

    /// The plans of an up and a down projection, a classifier and a tied output layer, and the encoding of the table.
    fn plans(precision: Precision, opset: i64, normalises_stream: bool) -> (Vec<LinearPlan>, Vec<Encoding>) {
        let g = Builder::default();
        let table = g.weight("table", &[100, 8]);
        let embedded = table.gather(0, g.input("ids", Dtype::Int, shape![Symbol::Batch, Symbol::Sequence]));
        let normalised = embedded.rms_norm(g.weight("norm", &[8]), 1e-6);
        let up = normalised.linear(Layout::InputsFirst, g.weight("up", &[8, 16]), None);
        let down = up.unary(Unary::Gelu).linear(Layout::OutputsFirst, g.weight("down", &[8, 16]), None);
        let stream = down + if normalises_stream { normalised } else { embedded };
        g.output("classes", stream.pick(0).linear(Layout::OutputsFirst, g.weight("classifier", &[3, 8]), None));
        g.output("logits", stream.linear(Layout::OutputsFirst, table, None));

        let (mut layers, mut tables) = (Vec::new(), Vec::new());
        let (target, nothing) = (Target::new(precision, opset, Task::TextGeneration, 100), Calibration::new());
        for role in WeightPlan::new(&g.finish().unwrap(), target, &Choices::none(&nothing)).0 {
            match role {
                Role::Linear(plan) => layers.push(plan),
                Role::Lookup(encoding) => tables.push(encoding),
                Role::Stored(_) | Role::Other => {}
            }
        }
        (layers, tables)
    }

    fn products(precision: Precision, opset: i64, normalises_stream: bool) -> Vec<Product> {
        plans(precision, opset, normalises_stream).0.iter().map(|plan| plan.product).collect()
    }

    #[test]
    fn each_layer_computes_as_its_place_in_the_model_allows() {
        use Activations::{PerToken, PerTokenAfter, WithResidual};
        use Product::{Blocks, Fp16, Fp32, Gemm, Integer};
        let twice = Integer(WithResidual);
        assert_eq!(products(Precision::Fp32, 11, true), [Fp32, Fp32, Fp32, Gemm]);
        assert_eq!(products(Precision::Fp16, 11, true), [Fp16, Fp16, Fp32, Fp16]);
        assert_eq!(products(Precision::Fp16, 11, false), [Fp16, Fp32, Fp32, Fp16]);
        assert_eq!(
            products(Precision::Int8, 11, true),
            [Integer(PerToken), Integer(PerTokenAfter(Unary::Gelu)), Fp32, twice]
        );
        assert_eq!(products(Precision::Int8, 11, false), [twice, twice, Fp32, twice]);
        assert_eq!(products(Precision::Int8, 21, false), [Blocks, Blocks, Fp32, Blocks]);
    }

    #[test]
    fn a_tied_matrix_is_stored_as_its_table_and_a_classifier_keeps_eight_bits() {
        use Bits::{Eight, Four, Seven};
        for (precision, opset, expected) in
            [(Precision::Int8, 11, [Seven, Seven, Eight, Eight]), (Precision::Int4, 21, [Four, Four, Eight, Eight])]
        {
            let (layers, tables) = plans(precision, opset, true);
            for (plan, bits) in layers.iter().zip(expected) {
                assert!(matches!(plan.encoding, Encoding::Integers(integers) if integers.bits == bits), "{plan:?}");
            }
            assert_eq!((tables, layers[3].orientation), (vec![layers[3].encoding], Orientation::TransposedInGraph));
        }
    }
}
