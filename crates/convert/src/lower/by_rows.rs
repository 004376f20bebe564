//! Attention that goes through a ragged batch row by row, each cut to its own length, where that pays.

use lockstep_error::Result;
use lockstep_graph::{Attention, Dim, Reduce, Symbol};
use lockstep_interface::MIN_COLUMNS_FOR_ROWS;
use lockstep_onnx::proto::{Attribute, ValueInfo};
use lockstep_onnx::{Element, Value};

use super::attention::AttentionOp;
use super::{AxisOfValue, Lowering, Name};

/// A turn of the loop costs about as much as this many pairs of a query and a key.
const PAIRS_FOR_A_TURN: f64 = 6000.0;

/// `[rows, 1]` each: a row's first kept column, and the one after its last. A row that keeps none gets its first.
struct Spans {
    first: Name,
    end: Name,
}

impl Lowering<'_> {
    /// `operands` and their `shapes` are those of [`Op::AttentionByRows`](lockstep_graph::Op::AttentionByRows).
    pub(super) fn attention_by_rows(
        &mut self,
        settings: &Attention,
        operands: &[Name],
        shapes: &[&[Dim]],
    ) -> Result<Name> {
        let (kept, columns) = (&operands[0], shapes[0][1]);
        let is_loop_faster = self.is_loop_faster(kept, columns)?;
        let (operands, shapes) = (&operands[1..], &shapes[1..]);
        let mut whole = AttentionOp::new(settings, operands, shapes);
        whole.only_unmasked_queries_matter = settings.mask(operands) == Some(kept);
        self.emit_masks(&whole)?;

        let with_padding = |lowering: &mut Self| {
            lowering.branch(
                &is_loop_faster,
                |lowering| lowering.loop_over_rows(settings, operands, shapes, kept),
                |lowering| lowering.attention(&whole),
            )
        };
        let hides_only_padding = !settings.causal && settings.window.is_none();
        let Some(mask) = settings.mask(operands).filter(|_| hides_only_padding) else { return with_padding(self) };
        // Adding a mask of zeros would cost a pass over all the scores.
        let is_unpadded = self.is_all_true(mask);
        self.branch(&is_unpadded, |lowering| lowering.attention(&whole.without_mask()), with_padding)
    }

    /// An `If` with one output of floats.
    fn branch(
        &mut self,
        condition: &Name,
        if_true: impl FnOnce(&mut Self) -> Result<Name>,
        if_false: impl FnOnce(&mut Self) -> Result<Name>,
    ) -> Result<Name> {
        let branches = [self.subgraph("then_branch", if_true)?, self.subgraph("else_branch", if_false)?];
        Ok(self.onnx.op_with("If", &[condition], branches))
    }

    fn subgraph(&mut self, name: &str, emit: impl FnOnce(&mut Self) -> Result<Name>) -> Result<Attribute> {
        let start = self.onnx.start_subgraph();
        let outputs = vec![declare(&emit(self)?, Element::Float32, false)];
        Ok(Attribute::graph(name, self.onnx.end_subgraph(start, Vec::new(), outputs)))
    }

    /// Of a matrix.
    fn is_all_true(&mut self, mask: &Name) -> Name {
        let ones = self.onnx.cast(mask, Element::Float32);
        let least = self.onnx.op("ReduceMin", &[&ones]);
        self.onnx.cast(&least, Element::Bool)
    }

    fn spans(&mut self, kept: &Name, columns: Dim) -> Result<Spans> {
        let columns = self.range(columns)?;
        let onnx = &mut self.onnx;
        let (kept, columns) = (onnx.cast(kept, Element::Float32), onnx.cast(&columns, Element::Float32));
        let first = onnx.op_with("ArgMax", &[&kept], [Attribute::int("axis", 1)]);
        let kept_columns = onnx.op("Mul", &[&kept, &columns]);
        let last = onnx.reduce(Reduce::Max, &kept_columns, 1);
        let (last, one) = (onnx.cast(&last, Element::Int64), onnx.int(1));
        Ok(Spans { first, end: onnx.op("Add", &[&last, &one]) })
    }

    fn is_loop_faster(&mut self, kept: &Name, columns: Dim) -> Result<Name> {
        let width = self.scalar(columns)?;
        let onnx = &mut self.onnx;
        let (kept, width) = (onnx.cast(kept, Element::Float32), onnx.cast(&width, Element::Float32));
        let lengths = onnx.reduce(Reduce::Sum, &kept, 1);
        let (own_pairs, all_pairs) = (onnx.op("Mul", &[&lengths, &lengths]), onnx.op("Mul", &[&width, &width]));
        let mean_pairs = onnx.reduce(Reduce::Mean, &own_pairs, 0);
        let saved_pairs = onnx.op("Sub", &[&all_pairs, &mean_pairs]);
        let saves_enough = onnx.op_with_number("Greater", &saved_pairs, PAIRS_FOR_A_TURN);
        let is_wide = onnx.op_with_number("Greater", &width, (MIN_COLUMNS_FOR_ROWS - 1) as f64);
        Ok(onnx.op("And", &[&saves_enough, &is_wide]))
    }

    /// For each row: where `Slice` starts and ends along the rows and the columns, and what `Pad` then takes.
    fn bounds(&mut self, spans: &Spans, rows: Dim, columns: Dim) -> Result<[Name; 3]> {
        let (Spans { first, end }, rows, columns) = (spans, self.range(rows)?, self.scalar(columns)?);
        let onnx = &mut self.onnx;
        let (row, zero, one) = (onnx.unsqueeze(&rows, &[1]), onnx.int(0), onnx.int(1));
        let (next_row, none) = (onnx.op("Add", &[&row, &one]), onnx.op("Mul", &[&row, &zero]));
        let after = onnx.op("Sub", &[&columns, end]);
        let tables: [&[&Name]; 3] =
            [&[&row, first], &[&next_row, end], &[&none, &none, first, &none, &none, &none, &after, &none]];
        Ok(tables.map(|columns| onnx.op_with("Concat", columns, [Attribute::int("axis", 1)])))
    }

    fn loop_over_rows(
        &mut self,
        settings: &Attention,
        operands: &[Name],
        shapes: &[&[Dim]],
        kept: &Name,
    ) -> Result<Name> {
        let spans = self.spans(kept, shapes[0][2])?;
        let (rows, bounds) = (self.scalar(shapes[0][0])?, self.bounds(&spans, shapes[0][0], shapes[0][2])?);
        let body = self.onnx.start_subgraph();
        let (row, goes_on) = (self.onnx.new_name("row"), self.onnx.new_name("goes_on"));
        let onnx = &mut self.onnx;
        let [start, end, pads] = bounds.map(|table| onnx.op("Gather", &[&table, &row]));

        let (mut own, mut own_shapes) = (Vec::new(), Vec::new());
        for (place, (operand, shape)) in operands.iter().zip(shapes).enumerate() {
            let (mut start, mut end, mut shape) = (start.clone(), end.clone(), shape.to_vec());
            let is_bias = place == 4;
            let axes = if is_bias { [2, 3] } else { [0, shape.len() / 2] };
            if is_bias {
                let column_twice = onnx.ints(&[1, 1]);
                (start, end) = (onnx.op("Gather", &[&start, &column_twice]), onnx.op("Gather", &[&end, &column_twice]));
            }
            for axis in axes {
                shape[axis] = if axis == 0 { 1.into() } else { Symbol::RowLength.into() };
            }
            let axes = onnx.ints(&axes.map(|axis| axis as i64));
            own.push(onnx.op("Slice", &[operand, &start, &end, &axes]));
            own_shapes.push(shape);
        }
        self.symbols.insert(Symbol::RowLength, AxisOfValue { value: own[0].clone(), axis: 2 });
        let own_shapes: Vec<&[Dim]> = own_shapes.iter().map(Vec::as_slice).collect();
        let output = self.attention(&AttentionOp::new(settings, &own, &own_shapes))?;

        let onnx = &mut self.onnx;
        let output = onnx.op("Pad", &[&output, &pads]);
        let (output, still_goes_on) = (onnx.squeeze(&output, &[0]), onnx.op("Identity", &[&goes_on]));
        let inputs = vec![declare(&row, Element::Int64, true), declare(&goes_on, Element::Bool, true)];
        let outputs = vec![declare(&still_goes_on, Element::Bool, true), declare(&output, Element::Float32, false)];
        let body = onnx.end_subgraph(body, inputs, outputs);
        Ok(onnx.op_with("Loop", &[&rows, &Name::from("")], [Attribute::graph("body", body)]))
    }
}

fn declare(name: &Name, element: Element, is_scalar: bool) -> ValueInfo {
    ValueInfo::from(&Value { name: name.to_string(), element, axes: is_scalar.then(Vec::new) })
}
