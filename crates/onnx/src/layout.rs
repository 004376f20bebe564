//! Writes all of a model but its weights' bytes, and says where those go, so that they can be streamed in any order.

use std::fs::File;
use std::io::{self, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

use prost::Message;
use prost::encoding::{WireType, encode_key, encode_varint};

use crate::Element;
use crate::proto::{Model, Tensor};

/// Protobuf's limit.
pub(crate) const MOST_BYTES: u64 = i32::MAX as u64;
/// Windows maps files at multiples of this, and other systems at divisors of it.
const ALIGNMENT: u64 = 1 << 16;
/// Smaller tensors are not worth mapping.
const ALIGNED_FROM: u64 = 1 << 20;
/// Inside the model's own file, tensors from this size on start at a cache line, so that they can be used in place.
pub(crate) const IN_PLACE_FROM: u64 = 1 << 16;
pub(crate) const IN_PLACE_ALIGNMENT: u64 = 64;
const MODEL_GRAPH: u32 = 7;
const GRAPH_INITIALIZER: u32 = 5;
const TENSOR_RAW_DATA: u32 = 9;

/// Where the bytes of each tensor belong.
pub struct Placement {
    pub file: PathBuf,
    pub offsets: Vec<u64>,
}

/// Writes `model` to `path` with `tensors`, which have no data yet, as further initializers. Beyond 2 GB their bytes
/// belong in a second file, named like the first with `_data` added.
pub fn lay_out(model: Model, tensors: Vec<Tensor>, path: &Path) -> io::Result<Placement> {
    lay_out_within(model, tensors, path, MOST_BYTES)
}

fn lay_out_within(mut model: Model, tensors: Vec<Tensor>, path: &Path, most_bytes: u64) -> io::Result<Placement> {
    let mut graph = model.graph.take().unwrap_or_default();
    let start_before = |weights: u64| {
        [model.encode_to_vec(), field(MODEL_GRAPH, graph.encoded_len() as u64 + weights), graph.encode_to_vec()]
            .concat()
    };
    // Should padding lengthen the graph's own length by a byte, the tensors are merely not aligned.
    let first =
        start_before(tensors.iter().map(|tensor| header(tensor).len() as u64 + size(tensor)).sum()).len() as u64;
    let (mut headers, mut weights) = (Vec::new(), 0);
    for tensor in &tensors {
        let header = aligned_header(tensor, first + weights);
        weights += header.len() as u64 + size(tensor);
        headers.push(header);
    }
    let start = start_before(weights);
    let mut file = File::create(path)?;
    let mut offsets = Vec::new();

    if start.len() as u64 + weights <= most_bytes {
        file.write_all(&start)?;
        let mut end = start.len() as u64;
        for (header, tensor) in headers.iter().zip(&tensors) {
            file.seek(SeekFrom::Start(end))?;
            file.write_all(header)?;
            offsets.push(end + header.len() as u64);
            end += header.len() as u64 + size(tensor);
        }
        file.set_len(end)?;
        return Ok(Placement { file: path.to_owned(), offsets });
    }

    let name = format!("{}_data", path.file_name().unwrap_or_default().display());
    let mut end = 0_u64;
    for mut tensor in tensors {
        let length = size(&tensor);
        let offset = end.next_multiple_of(if length < ALIGNED_FROM { 64 } else { ALIGNMENT });
        tensor.refer_to(&name, offset, length);
        graph.initializer.push(tensor);
        offsets.push(offset);
        end = offset + length;
    }
    file.write_all(&Model { graph: Some(graph), ..model }.encode_to_vec())?;
    let data = path.with_file_name(name);
    File::create(&data)?.set_len(end)?;
    Ok(Placement { file: data, offsets })
}

fn size(tensor: &Tensor) -> u64 {
    tensor.dims.iter().product::<i64>() as u64 * Element::of(tensor.data_type).size() as u64
}

/// An initializer, up to where its bytes start.
fn header(tensor: &Tensor) -> Vec<u8> {
    let inner = [tensor.encode_to_vec(), field(TENSOR_RAW_DATA, size(tensor))].concat();
    [field(GRAPH_INITIALIZER, inner.len() as u64 + size(tensor)), inner].concat()
}

/// The same for one that starts at `at`. A large one's description is padded, so that its bytes are aligned.
fn aligned_header(tensor: &Tensor, at: u64) -> Vec<u8> {
    let padded = |spaces| header(&Tensor { doc_string: " ".repeat(spaces), ..tensor.clone() });
    let fits = |header: &Vec<u8>| {
        size(tensor) < IN_PLACE_FROM || (at + header.len() as u64).is_multiple_of(IN_PLACE_ALIGNMENT)
    };
    (0..3 * IN_PLACE_ALIGNMENT as usize).map(padded).find(fits).unwrap_or_else(|| header(tensor))
}

/// How a field of `length` bytes starts.
fn field(tag: u32, length: u64) -> Vec<u8> {
    let mut bytes = Vec::new();
    encode_key(tag, WireType::LengthDelimited, &mut bytes);
    encode_varint(length, &mut bytes);
    bytes
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::proto::Entry;

    fn lay_out_two(most_bytes: u64) -> (tempfile::TempDir, Placement) {
        let folder = tempfile::tempdir().unwrap();
        let tensor = |length| Tensor { dims: vec![length], data_type: Element::Int8 as i32, ..Tensor::default() };
        let model = Model { ir_version: 6, ..Model::default() };
        let placement =
            lay_out_within(model, vec![tensor(3), tensor(1 << 20)], &folder.path().join("m.onnx"), most_bytes);
        (folder, placement.unwrap())
    }

    #[test]
    fn bytes_written_at_an_offset_are_that_tensors() {
        let (_folder, placement) = lay_out_two(MOST_BYTES);
        let mut file = File::options().write(true).open(&placement.file).unwrap();
        file.seek(SeekFrom::Start(placement.offsets[0])).unwrap();
        file.write_all(b"abc").unwrap();
        let tensors = crate::read(&placement.file).unwrap().graph.unwrap().initializer;
        assert_eq!(tensors[0].raw_data.as_deref(), Some(&b"abc"[..]));
        assert_eq!(tensors[1].raw_data.as_ref().unwrap().len(), 1 << 20);
    }

    #[test]
    fn past_the_limit_weights_are_aligned_in_a_second_file() {
        let (folder, placement) = lay_out_two(1000);
        assert_eq!((placement.file, placement.offsets), (folder.path().join("m.onnx_data"), vec![0, ALIGNMENT]));
        let tensors = crate::read(&folder.path().join("m.onnx")).unwrap().graph.unwrap().initializer;
        assert_eq!(tensors[1].external_data[0], Entry::new("location", "m.onnx_data"));
    }
}
