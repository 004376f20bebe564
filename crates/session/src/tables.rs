//! The embedding tables in an ONNX graph, read as the floats that a lookup gives.

use std::borrow::Cow;
use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::ops::Range;
use std::path::Path;
use std::ptr;

use half::f16;
use lockstep_error::{Error, Result};
use lockstep_onnx::Element;
use lockstep_onnx::proto::{Node, Tensor};

use crate::Part;
use crate::dataflow::Dataflow;

/// The inputs of ONNX Runtime's fused embedding layer that are tables.
const FUSED_TABLES: Range<usize> = 2..5;

pub struct ExportTable<'p> {
    /// Rows and columns.
    pub shape: [usize; 2],
    file: &'p Path,
    values: &'p Tensor,
    /// For a table of integers: one for the whole table, or one for each row.
    scales: Option<&'p Tensor>,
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
        let mut table = Self { shape, file, values, scales: None, zero_points: None };
        match Element::of(values.data_type) {
            Element::Float32 | Element::Float16 => return Some(table),
            Element::Int8 | Element::Uint8 => {}
            _ => return None,
        }

        let widening = before.or_else(|| flow.consumer(lookup))?;
        if widening.op_type == "DequantizeLinear" {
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
        let mut values = self.elements(self.values, rows.start * columns..rows.end * columns)?;
        let Some(scales) = self.scales else { return Ok(values) };
        let for_each_row = |tensor: &Tensor| match is_scalar(tensor) {
            true => Ok(self.elements(tensor, 0..1)?.repeat(rows.len())),
            false => self.elements(tensor, rows.clone()),
        };
        let scales = for_each_row(scales)?;
        let zero_points = self.zero_points.map_or_else(|| Ok(vec![0.0; rows.len()]), for_each_row)?;
        for ((row, scale), zero_point) in values.chunks_exact_mut(columns).zip(scales).zip(zero_points) {
            for value in row {
                *value = (*value - zero_point) * scale;
            }
        }
        Ok(values)
    }

    fn elements(&self, tensor: &Tensor, range: Range<usize>) -> Result<Vec<f32>> {
        let element = Element::of(tensor.data_type);
        if !tensor.float_data.is_empty() {
            return tensor.float_data.get(range).map(Vec::from).ok_or_else(|| too_short(tensor));
        }
        if !tensor.int32_data.is_empty() {
            let numbers = tensor.int32_data.get(range).ok_or_else(|| too_short(tensor))?.iter();
            return Ok(match element {
                Element::Float16 => numbers.map(|&bits| f16::from_bits(bits as u16).to_f32()).collect(),
                _ => numbers.map(|&number| number as f32).collect(),
            });
        }
        let size = match element {
            Element::Float32 => size_of::<f32>(),
            Element::Float16 => size_of::<f16>(),
            Element::Int8 | Element::Uint8 => 1,
            _ => return Err(Error::input(format!("{} is of a type that cannot be read", tensor.name))),
        };
        let bytes = self.bytes(tensor, range.start * size..range.end * size)?;
        Ok(match element {
            Element::Float32 => bytemuck::pod_collect_to_vec(&bytes),
            Element::Float16 => bytemuck::pod_collect_to_vec(&bytes).into_iter().map(f16::to_f32).collect(),
            Element::Int8 => bytes.iter().map(|&byte| byte.cast_signed().into()).collect(),
            _ => bytes.iter().map(|&byte| byte.into()).collect(),
        })
    }

    fn bytes<'t>(&self, tensor: &'t Tensor, range: Range<usize>) -> Result<Cow<'t, [u8]>> {
        let field = |key| tensor.external_data.iter().find(|entry| entry.key == key).map(|entry| entry.value.as_str());
        let Some(location) = field("location") else {
            let bytes = tensor.raw_data.as_ref().and_then(|bytes| bytes.get(range));
            return bytes.map(Cow::Borrowed).ok_or_else(|| too_short(tensor));
        };
        let offset: u64 = field("offset").map_or(Ok(0), str::parse).map_err(|_| too_short(tensor))?;
        let (path, mut bytes) = (self.file.with_file_name(location), vec![0; range.len()]);
        let mut read = || {
            let mut file = File::open(&path)?;
            file.seek(SeekFrom::Start(offset.saturating_add(range.start as u64)))?;
            file.read_exact(&mut bytes)
        };
        read().map_err(|cause| Error::reading(&path, cause))?;
        Ok(Cow::Owned(bytes))
    }
}

fn axis(node: &Node) -> Option<i64> {
    node.attribute.iter().find(|attribute| attribute.name == "axis")?.i
}

fn is_scalar(tensor: &Tensor) -> bool {
    tensor.dims.iter().all(|&length| length == 1)
}

fn too_short(tensor: &Tensor) -> Error {
    Error::input(format!("{} has fewer elements than its shape needs", tensor.name))
}
