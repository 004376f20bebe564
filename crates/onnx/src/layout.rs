//! Writes all of a model but its weights' bytes, and says where those go, so that they can be streamed in any order.

use std::fs::{self, File};
use std::io::{self, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

use prost::Message;
use prost::encoding::{WireType, encode_key, encode_varint};

use crate::Element;
use crate::proto::{Graph, Model, Tensor};

/// Protobuf's limit.
pub(crate) const MAX_FILE_BYTES: u64 = i32::MAX as u64;
const CACHE_LINE: u64 = 64;
/// Windows maps files at multiples of this, and other systems at divisors of it.
const MAP_ALIGNMENT: u64 = 1 << 16;
/// In a data file, smaller tensors are not worth mapping.
const MIN_MAPPED_BYTES: u64 = 1 << 20;
/// Inside the model's own file, tensors from this size on are aligned, so that they can be used in place.
pub(crate) const MIN_IN_PLACE_BYTES: u64 = 1 << 16;
pub(crate) const IN_PLACE_ALIGNMENT: u64 = CACHE_LINE;

// The schema's numbers for the fields that are written by hand.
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
    lay_out_within(model, tensors, path, MAX_FILE_BYTES)
}

fn lay_out_within(mut model: Model, tensors: Vec<Tensor>, path: &Path, max_bytes: u64) -> io::Result<Placement> {
    let graph = model.graph.take().ok_or_else(|| io::Error::other("the model has no graph"))?;
    let weights = tensors.into_iter().map(Weight::new).collect::<io::Result<Vec<_>>>()?;

    // The graph is the model's last field, so that the weights can follow it as further fields of the graph.
    let (encoded_model, encoded_graph) = (model.encode_to_vec(), graph.encode_to_vec());
    let prefix_for = |weights_length: u64| {
        let graph_start = field_start(MODEL_GRAPH, encoded_graph.len() as u64 + weights_length);
        [&encoded_model[..], &graph_start, &encoded_graph].concat()
    };
    // Should padding lengthen the graph's own length by a byte, the tensors are merely not aligned.
    let unpadded_length = weights.iter().map(|weight| weight.header(0).len() as u64 + weight.size).sum();
    let weights_start = prefix_for(unpadded_length).len() as u64;
    let mut headers = Vec::new();
    let mut weights_length = 0;
    for weight in &weights {
        let header = weight.aligned_header(weights_start + weights_length)?;
        weights_length += header.len() as u64 + weight.size;
        headers.push(header);
    }
    let prefix = prefix_for(weights_length);
    if prefix.len() as u64 + weights_length > max_bytes {
        return lay_out_with_data_file(model, graph, weights, path);
    }

    let mut file = File::create(path)?;
    file.write_all(&prefix)?;
    let mut offsets = Vec::new();
    let mut end = prefix.len() as u64;
    for (header, weight) in headers.iter().zip(&weights) {
        file.seek(SeekFrom::Start(end))?;
        file.write_all(header)?;
        offsets.push(end + header.len() as u64);
        end += header.len() as u64 + weight.size;
    }
    file.set_len(end)?;
    Ok(Placement { file: path.to_owned(), offsets })
}

fn lay_out_with_data_file(model: Model, mut graph: Graph, weights: Vec<Weight>, path: &Path) -> io::Result<Placement> {
    let model_name = path.file_name().ok_or_else(|| io::Error::other("the path names no file"))?;
    let data_name = format!("{}_data", model_name.display());
    let mut offsets = Vec::new();
    let mut end = 0_u64;
    for Weight { mut tensor, size } in weights {
        let offset = end.next_multiple_of(if size < MIN_MAPPED_BYTES { CACHE_LINE } else { MAP_ALIGNMENT });
        tensor.refer_to(&data_name, offset, size);
        graph.initializer.push(tensor);
        offsets.push(offset);
        end = offset + size;
    }
    fs::write(path, Model { graph: Some(graph), ..model }.encode_to_vec())?;
    let data_path = path.with_file_name(data_name);
    File::create(&data_path)?.set_len(end)?;
    Ok(Placement { file: data_path, offsets })
}

/// An initializer whose bytes are still to come.
struct Weight {
    tensor: Tensor,
    size: u64,
}

impl Weight {
    fn new(tensor: Tensor) -> io::Result<Self> {
        let unsized_tensor = || io::Error::other(format!("the type and shape of {} give it no size", tensor.name));
        let element = Element::of(tensor.data_type);
        let mut bits =
            if element == Element::Uint4 { 4 } else { 8 * element.size().ok_or_else(unsized_tensor)? as u64 };
        for &length in &tensor.dims {
            bits = u64::try_from(length).ok().and_then(|length| bits.checked_mul(length)).ok_or_else(unsized_tensor)?;
        }
        Ok(Self { tensor, size: bits.div_ceil(8) })
    }

    /// The initializer up to where its bytes start, with `padding` spaces as its description.
    fn header(&self, padding: usize) -> Vec<u8> {
        let tensor = Tensor { doc_string: " ".repeat(padding), ..self.tensor.clone() };
        let fields = [tensor.encode_to_vec(), field_start(TENSOR_RAW_DATA, self.size)].concat();
        [field_start(GRAPH_INITIALIZER, fields.len() as u64 + self.size), fields].concat()
    }

    /// The header to write at `position`. A large tensor's is padded, so that its bytes are aligned.
    fn aligned_header(&self, position: u64) -> io::Result<Vec<u8>> {
        if self.size < MIN_IN_PLACE_BYTES {
            return Ok(self.header(0));
        }
        // A header skips a length wherever one of its own length fields grows, so one round may not be enough.
        let mut headers = (0..3 * IN_PLACE_ALIGNMENT as usize).map(|padding| self.header(padding));
        headers
            .find(|header| (position + header.len() as u64).is_multiple_of(IN_PLACE_ALIGNMENT))
            .ok_or_else(|| io::Error::other(format!("no padding aligns {}", self.tensor.name)))
    }
}

/// How a field of `length` bytes starts.
fn field_start(tag: u32, length: u64) -> Vec<u8> {
    let mut bytes = Vec::new();
    encode_key(tag, WireType::LengthDelimited, &mut bytes);
    encode_varint(length, &mut bytes);
    bytes
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::proto::Entry;

    fn lay_out_two(max_bytes: u64) -> (tempfile::TempDir, Placement) {
        let folder = tempfile::tempdir().unwrap();
        let tensor = |length| Tensor { dims: vec![length], data_type: Element::Int8 as i32, ..Tensor::default() };
        let model = Model { ir_version: 6, graph: Some(Graph::default()), ..Model::default() };
        let placement =
            lay_out_within(model, vec![tensor(3), tensor(1 << 20)], &folder.path().join("m.onnx"), max_bytes);
        (folder, placement.unwrap())
    }

    #[test]
    fn bytes_written_at_an_offset_are_that_tensors() {
        let (_folder, placement) = lay_out_two(MAX_FILE_BYTES);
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
        assert_eq!((placement.file, placement.offsets), (folder.path().join("m.onnx_data"), vec![0, MAP_ALIGNMENT]));
        let tensors = crate::read(&folder.path().join("m.onnx")).unwrap().graph.unwrap().initializer;
        assert_eq!(tensors[1].external_data[0], Entry::new("location", "m.onnx_data"));
    }

    #[test]
    fn a_tensor_without_a_size_is_an_error() {
        for (element, length) in [(Element::Other, 1), (Element::Int8, -1), (Element::Int64, i64::MAX)] {
            let tensor = Tensor { dims: vec![length], data_type: element as i32, ..Tensor::default() };
            assert!(Weight::new(tensor).is_err(), "{element} {length}");
        }
    }
}
