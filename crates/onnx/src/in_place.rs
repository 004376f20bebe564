//! Restates a file so that a runtime maps its weights where they lie, and does not first copy them into memory.

use std::ffi::OsStr;
use std::path::Path;

use prost::Message;

use crate::layout::{IN_PLACE_ALIGNMENT, MAX_FILE_BYTES, MIN_IN_PLACE_BYTES};
use crate::proto::Model;
use crate::read::map;

/// The encoded model, whose large initializers are external data in the file itself. Its folder must be given with it.
///
/// Nothing unless that is sure to be the same model, and a short one, as it is for the files that Lockstep writes.
pub fn with_weights_in_place(path: &Path) -> Option<Vec<u8>> {
    restate(path).inspect_err(|reason| tracing::debug!("{} is loaded plainly: {reason}", path.display())).ok()
}

/// The error is the reason to leave the file as it is.
fn restate(path: &Path) -> Result<Vec<u8>, &'static str> {
    let name = path.file_name().and_then(OsStr::to_str).ok_or("its name is not UTF-8")?;
    let bytes = map(path).map_err(|_| "it cannot be mapped")?;
    if bytes.len() as u64 > MAX_FILE_BYTES {
        return Err("it is past protobuf's limit, so it must be seen to fail");
    }
    let mut model = Model::decode(bytes.clone()).map_err(|_| "it cannot be decoded")?;
    // Fields from a later schema would be lost.
    if model.encoded_len() != bytes.len() {
        return Err("it would not be written as it was read");
    }
    let mut has_large_weights = false;
    for tensor in &mut model.graph.as_mut().ok_or("it has no graph")?.initializer {
        let Some(data) = tensor.raw_data.take_if(|data| data.len() as u64 >= MIN_IN_PLACE_BYTES) else { continue };
        let offset = data.as_ptr().addr().checked_sub(bytes.as_ptr().addr()).ok_or("a weight is a copy")? as u64;
        if !offset.is_multiple_of(IN_PLACE_ALIGNMENT) || tensor.data_location != 0 {
            return Err("a weight is not aligned, or is external too");
        }
        tensor.refer_to(name, offset, data.len() as u64);
        has_large_weights = true;
    }
    if has_large_weights { Ok(model.encode_to_vec()) } else { Err("it holds no large weight") }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::proto::{Entry, Graph, Tensor};
    use crate::{Element, lay_out};

    fn write(path: &Path, tensors: &[(usize, i64)]) -> Vec<u64> {
        let tensor = |&(letters, length): &(usize, i64)| Tensor {
            name: "w".repeat(letters),
            dims: vec![length],
            data_type: Element::Int8 as i32,
            ..Tensor::default()
        };
        let model = Model { ir_version: 6, graph: Some(Graph::default()), ..Model::default() };
        lay_out(model, tensors.iter().map(tensor).collect(), path).unwrap().offsets
    }

    #[test]
    fn a_file_with_unknown_fields_or_shifted_weights_is_left_to_the_runtime() {
        let file = tempfile::NamedTempFile::new().unwrap();
        write(file.path(), &[(1, 1 << 17)]);
        let bytes = fs::read(&file).unwrap();
        let with_field_99 = [&bytes[..], b"\x9a\x06\x01x"].concat();
        let shifted = Model { producer_name: "x".into(), ..Model::decode(&bytes[..]).unwrap() }.encode_to_vec();
        for (bytes, is_restated) in [(bytes, true), (with_field_99, false), (shifted, false)] {
            fs::write(&file, bytes).unwrap();
            assert_eq!(with_weights_in_place(file.path()).is_some(), is_restated);
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn each_large_tensor_refers_to_its_own_bytes(more in prop::collection::vec((0..200_usize, 1..200_000_i64), 0..6)) {
            let (folder, tensors) = (tempfile::tempdir().unwrap(), [&more[..], &[(1, 1 << 17)]].concat());
            let path = folder.path().join("m.onnx");
            let offsets = write(&path, &tensors);
            let graph = Model::decode(&with_weights_in_place(&path).unwrap()[..]).unwrap().graph.unwrap();
            for ((tensor, (_, length)), offset) in graph.initializer.iter().zip(tensors).zip(offsets) {
                let place = [Entry::new("location", "m.onnx"), Entry::new("offset", offset), Entry::new("length", length)];
                let is_large = length as u64 >= MIN_IN_PLACE_BYTES;
                prop_assert_eq!((tensor.external_data == place, tensor.raw_data.is_none()), (is_large, is_large));
            }
        }
    }
}
