//! tch's own `.ot` files, which only this crate can write.

use lockstep_reference::Launch;
use lockstep_runtimes::Runtime;
use tch::Tensor;

#[test]
fn an_ot_file_is_unpacked_with_its_dotted_names() {
    let folder = tempfile::tempdir().unwrap();
    let (archive, unpacked) = (folder.path().join("rust_model.ot"), folder.path().join("unpacked.safetensors"));
    let weight = Tensor::from_slice(&[1.0_f32, 2.0, 3.0, 4.0, 5.0, 6.0]).reshape([2, 3]);
    Tensor::save_multi(&[("bert.pooler|dense.weight", &weight)], &archive).unwrap();

    let launch = Launch::new(env!("CARGO_BIN_EXE_lockstep-torch").into(), Runtime::Libtorch.find().unwrap(), None);
    lockstep_reference::unpack(&launch, &archive, &unpacked).unwrap();
    let tensors = Tensor::read_safetensors(&unpacked).unwrap();
    assert_eq!(tensors, [("bert.pooler.dense.weight".to_owned(), weight)]);
}
