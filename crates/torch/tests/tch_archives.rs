//! tch's own `.ot` files, which only this crate can write, read by `lockstep-checkpoint`.

use lockstep_checkpoint::{Source, Weights};
use tch::{Kind, Tensor};

#[test]
fn every_view_of_a_storage_is_read_as_libtorch_sees_it() {
    let folder = tempfile::tempdir().unwrap();
    let archive = folder.path().join("rust_model.ot");
    for kind in [Kind::Half, Kind::BFloat16, Kind::Float, Kind::Double] {
        let storage = Tensor::arange(24, (kind, tch::Device::Cpu)).reshape([4, 6]);
        let views = [
            ("bert.pooler|dense.weight", storage.shallow_clone()),
            ("later_rows", storage.narrow(0, 1, 2)),
            ("columns", storage.narrow(1, 2, 3)),
            ("transposed", storage.tr()),
            ("expanded", storage.get(2).expand([3, 6], false)),
            ("scalar", storage.get(1).get(1)),
        ];
        Tensor::save_multi(&views, &archive).unwrap();

        let weights = Weights::open(&archive).unwrap();
        assert_eq!(weights.iter().count(), views.len());
        for (name, view) in views {
            let stored = weights.require(&name.replace('|', ".")).unwrap();
            let expected = Vec::<f32>::try_from(view.to_kind(Kind::Float).reshape([-1])).unwrap();
            assert_eq!(stored.to_vec().unwrap(), expected, "{name} in {kind:?}");
            assert!(stored.shape.iter().map(|&length| length as i64).eq(view.size()), "{name}");
        }
        assert!(weights.require("later_rows").unwrap().place().is_some(), "a contiguous tensor is read in place");
    }
}

#[test]
fn each_module_of_a_sentence_model_may_have_an_archive() {
    let folder = tempfile::tempdir().unwrap();
    let path = |name: &str| folder.path().join(name);
    std::fs::create_dir(path("dense")).unwrap();
    std::fs::write(path("config.json"), "{}").unwrap();
    let modules = r#"[{"type": "sentence_transformers.models.Transformer", "path": ""},
                      {"type": "sentence_transformers.models.Dense", "path": "dense"}]"#;
    std::fs::write(path("modules.json"), modules).unwrap();
    Tensor::save_multi(&[("weight", Tensor::from_slice(&[1.0_f32]))], path("rust_model.ot")).unwrap();
    Tensor::save_multi(&[("weight", Tensor::from_slice(&[2.0_f32]))], path("dense/rust_model.ot")).unwrap();

    let checkpoint = Source { model: folder.path().display().to_string(), ..Source::default() }.open().unwrap();
    let values = ["weight", "dense/weight"].map(|name| checkpoint.weights.require(name).unwrap().to_vec().unwrap());
    assert_eq!(values, [[1.0], [2.0]]);
    assert_eq!(checkpoint.archive, Some(path("rust_model.ot")));
}
