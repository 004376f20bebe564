//! Reads a model without touching its weights.

use std::collections::BTreeMap;
use std::fs::File;
use std::path::Path;

use lockstep_error::{Error, Result};
use lockstep_files::{LFS_POINTER, check_inside, lfs_pointer};
use memmap2::Mmap;
use prost::Message;
use prost::bytes::Bytes;

use crate::proto::Model;

/// The model, which has a graph. Its weights are views of a map of the file, and their pages are never read.
pub fn read(path: &Path) -> Result<Model> {
    let bytes = map(path)?;
    if bytes.starts_with(LFS_POINTER.as_bytes()) {
        return Err(lfs_pointer(path));
    }
    let model = Model::decode(bytes).ok().filter(|model| model.graph.is_some() && model.ir_version > 0);
    let model =
        model.ok_or_else(|| Error::input(format!("{} is not an ONNX model, or is cut short", path.display())))?;
    check_external_data(&model, path)?;
    Ok(model)
}

pub(crate) fn map(path: &Path) -> Result<Bytes> {
    #[expect(unsafe_code, reason = "memmap2 has no safe way to map a file")]
    // SAFETY: The map is only read. Lockstep replaces an export by renaming, which leaves a mapped file as it was.
    let map = File::open(path).and_then(|file| unsafe { Mmap::map(&file) });
    Ok(Bytes::from_owner(map.map_err(|cause| Error::reading(path, cause))?))
}

fn check_external_data(model: &Model, path: &Path) -> Result<()> {
    let mut ends = BTreeMap::<&str, u64>::new();
    for tensor in model.tensors() {
        let field = |key| tensor.external_data.iter().find(|entry| entry.key == key).map(|entry| entry.value.as_str());
        // Without an offset the data starts the file, and without a length it runs to the end.
        let number = |key| match field(key) {
            None => Ok(0),
            Some(text) => text.parse::<u64>().map_err(|_| {
                Error::input(format!("{}: the data of {} has the {key} {text:?}", path.display(), tensor.name))
            }),
        };
        if let Some(location) = field("location") {
            let end = ends.entry(location).or_default();
            *end = number("offset")?.saturating_add(number("length")?).max(*end);
        }
    }
    for (location, end) in ends {
        check_inside(location, path)?;
        let file = path.with_file_name(location);
        let size = file.metadata().map_err(|cause| Error::reading(&file, cause))?.len();
        if size < end {
            return Err(Error::input(format!("{} is cut short: it has {size} bytes of {end}", file.display())));
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::proto::{Entry, Graph, Tensor};

    fn model_with_data_in(location: &str) -> Vec<u8> {
        model_with_data(location, "8")
    }

    fn model_with_data(location: &str, length: &str) -> Vec<u8> {
        let external_data = vec![Entry::new("location", location), Entry::new("length", length)];
        let graph = Graph { initializer: vec![Tensor { external_data, ..Tensor::default() }], ..Graph::default() };
        Model { ir_version: 6, graph: Some(graph), ..Model::default() }.encode_to_vec()
    }

    fn read_bytes(bytes: &[u8], data: &[u8]) -> Result<Model> {
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join("model.onnx"), bytes).unwrap();
        std::fs::write(folder.path().join("data"), data).unwrap();
        read(&folder.path().join("model.onnx"))
    }

    #[test]
    fn external_data_must_be_whole_and_inside_the_folder() {
        let message = |location, data: &[u8]| read_bytes(&model_with_data_in(location), data).unwrap_err().to_string();
        assert!(read_bytes(&model_with_data_in("data"), &[0; 8]).is_ok());
        assert!(message("data", &[0; 7]).contains("7 bytes of 8"));
        assert!(message("../data", &[0; 8]).contains("outside its folder"));
        assert!(message("gone", &[]).contains("gone"));
        assert!(read_bytes(&model_with_data("data", "-8"), &[0; 8]).unwrap_err().to_string().contains("length \"-8\""));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn a_damaged_file_is_bad_input_or_has_a_graph(at in 0_usize..40, byte: u8, length in 0_usize..60) {
            let mut bytes = model_with_data_in("data");
            bytes.truncate(length);
            if let Some(old) = bytes.get_mut(at) {
                *old = byte;
            }
            match read_bytes(&bytes, &[0; 8]) {
                Ok(model) => prop_assert!(model.graph.is_some()),
                Err(error) => prop_assert_eq!(error.kind(), lockstep_error::ErrorKind::Input),
            }
        }
    }
}
