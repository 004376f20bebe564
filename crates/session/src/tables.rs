//! The embedding tables in an ONNX graph, read as the floats that a lookup gives.

use std::ops::Range;
use std::path::Path;
use std::ptr;

use lockstep_error::Result;
use lockstep_onnx::proto::{Node, Tensor};
use lockstep_onnx::{Element, dequantize, elements};

use crate::Part;
use crate::dataflow::Dataflow;

/// The inputs of ONNX Runtime's fused embedding layer that are tables.
const FUSED_TABLES: Range<usize> = 2..5;

pub struct ExportTable<'p> {
    /// Rows and columns.
    pub shape: [usize; 2],
    file: &'p Path,
    values: &'p Tensor,
    /// For a table of integers: one for the whole table, or one for each block of each row.
    scales: Option<&'p Tensor>,
    /// How many columns a block has.
    block: usize,
    zero_points: Option<&'p Tensor>,
}

impl Part {
    /// The matrices whose rows the graph looks up, as far as their form is a known one.
    pub fn tables(&self) -> Vec<ExportTable<'_>> {
        let Some(graph) = &self.model.graph else { return Vec::new() };
        let flow = Dataflow::of(graph);
        let mut tables: Vec<ExportTable<'_>> = Vec::new();
        for &node in &flow.nodes {
            let inputs = match node.op_type.as_str() {
                "Gather" if axis(node).unwrap_or(0) == 0 => 0..1,
                "EmbedLayerNormalization" => FUSED_TABLES,
                _ => continue,
            };
            for table in inputs.filter_map(|input| ExportTable::find(&flow, node, input, &self.path)) {
                if !tables.iter().any(|known| ptr::eq(known.values, table.values)) {
                    tables.push(table);
                }
            }
        }
        tables
    }
}

impl<'p> ExportTable<'p> {
    fn find(flow: &Dataflow<'p>, lookup: &'p Node, input: usize, file: &'p Path) -> Option<Self> {
        // The table may be widened before the lookup or after it.
        let before = flow
            .producer(lookup, input)
            .filter(|node| ["Identity", "Cast", "DequantizeLinear"].contains(&node.op_type.as_str()));
        let values = flow.constant(lookup, input).or_else(|| flow.constant(before?, 0))?;
        let [rows, columns] = values.dims[..] else { return None };
        let shape = [usize::try_from(rows).ok()?, usize::try_from(columns).ok()?];
        let mut table = Self { shape, file, values, scales: None, block: shape[1].max(1), zero_points: None };
        match Element::of(values.data_type) {
            Element::Float32 | Element::Float16 => return Some(table),
            Element::Int8 | Element::Uint8 => {}
            _ => return None,
        }

        let widening = before.or_else(|| flow.consumer(lookup))?;
        if let Some(block) = attribute(widening, "block_size").filter(|_| before.is_none() && widening.input.len() == 2)
        {
            // Lockstep's form for blocks: their scales are looked up too, and cast.
            let scales_lookup = flow.producer(flow.producer(widening, 1)?, 0)?;
            (table.scales, table.block) =
                (flow.constant(scales_lookup, 0), usize::try_from(block).ok().filter(|block| *block > 0)?);
            return (table.scales?.dims == [rows, shape[1].div_ceil(table.block) as i64]).then_some(table);
        } else if widening.op_type == "DequantizeLinear" {
            (table.scales, table.zero_points) = (flow.constant(widening, 1), flow.constant(widening, 2));
        } else {
            // Lockstep's form: the rows are cast, and multiplied by scales that are looked up too.
            let product = flow.consumer(widening).filter(|node| node.op_type == "Mul")?;
            let scales_lookup = flow.producer(flow.producer(product, 1)?, 0)?;
            table.scales = flow.constant(scales_lookup, 0);
        }
        let is_per_row =
            table.scales?.dims == [rows] && (widening.op_type != "DequantizeLinear" || axis(widening) == Some(0));
        (is_per_row || is_scalar(table.scales?)).then_some(table)
    }

    pub fn name(&self) -> &str {
        &self.values.name
    }

    pub fn read(&self, rows: Range<usize>) -> Result<Vec<f32>> {
        let columns = self.shape[1];
        let mut values = elements(self.file, self.values, rows.start * columns..rows.end * columns)?;
        let Some(scales) = self.scales else { return Ok(values) };
        let blocks = columns.div_ceil(self.block);
        let for_each_block = |tensor: &Tensor| match is_scalar(tensor) {
            true => Ok(elements(self.file, tensor, 0..1)?.repeat(rows.len())),
            false => elements(self.file, tensor, rows.start * blocks..rows.end * blocks),
        };
        let zero_points = self.zero_points.map(for_each_block).transpose()?;
        dequantize(&mut values, columns, self.block, &for_each_block(scales)?, zero_points.as_deref());
        Ok(values)
    }
}

fn axis(node: &Node) -> Option<i64> {
    attribute(node, "axis")
}

fn attribute(node: &Node, name: &str) -> Option<i64> {
    node.attribute.iter().find(|attribute| attribute.name == name)?.i
}

fn is_scalar(tensor: &Tensor) -> bool {
    tensor.dims.iter().all(|&length| length == 1)
}
