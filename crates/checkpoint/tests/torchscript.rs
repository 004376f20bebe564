//! TorchScript archives whose pickle is not what libtorch writes.

#![allow(clippy::unwrap_used, reason = "a test's helpers fail by panicking")]

use std::fs::File;
use std::io::{Read, Write};

use lockstep_checkpoint::Weights;
use lockstep_error::ErrorKind;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use tempfile::NamedTempFile;
use zip::write::SimpleFileOptions;
use zip::{ZipArchive, ZipWriter};

const ARCHIVE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../testdata/checkpoints/traced.pt");
const PICKLE: &str = "archive/data.pkl";

/// A copy of the test data's archive, with its pickle edited.
fn edited_archive(edit: impl FnOnce(&mut Vec<u8>)) -> NamedTempFile {
    let mut original = ZipArchive::new(File::open(ARCHIVE).unwrap()).unwrap();
    let mut pickle = Vec::new();
    original.by_name(PICKLE).unwrap().read_to_end(&mut pickle).unwrap();
    edit(&mut pickle);

    let mut copy = ZipWriter::new(NamedTempFile::new().unwrap());
    copy.start_file(PICKLE, SimpleFileOptions::default()).unwrap();
    copy.write_all(&pickle).unwrap();
    let pickle_index = original.index_for_name(PICKLE).unwrap();
    for index in (0..original.len()).filter(|index| *index != pickle_index) {
        copy.raw_copy_file(original.by_index_raw(index).unwrap()).unwrap();
    }
    copy.finish().unwrap()
}

#[test]
fn a_pickle_that_is_endless_quantized_or_cut_short_is_named() {
    let pickles: [(&[u8], &str); 3] = [
        (b"\x80\x02]q\0(h\0h\0e.", "attributes"),
        (b"\x80\x02ctorch._utils\n_rebuild_qtensor\n)R.", "quantized"),
        (b"\x80\x02}", "ends early"),
    ];
    for (pickle, named) in pickles {
        let error = Weights::open(edited_archive(|own| *own = pickle.into()).path()).err().unwrap();
        assert!(error.kind() == ErrorKind::Input && error.to_string().contains(named), "{error}");
    }
}

proptest! {
    #![proptest_config(Config { cases: 400, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn any_damage_to_the_pickle_is_read_or_is_bad_input(at: prop::sample::Index, byte: u8) {
        let archive = edited_archive(|pickle| *at.get_mut(pickle) = byte);
        let read_all = |weights: Weights| weights.iter().map(|(_, tensor)| tensor.to_vec()).collect::<Vec<_>>();
        let errors = match Weights::open(archive.path()) {
            Ok(weights) => read_all(weights).into_iter().filter_map(Result::err).collect(),
            Err(error) => vec![error],
        };
        prop_assert!(errors.iter().all(|error| error.kind() == ErrorKind::Input), "{:?}", errors);
    }
}
