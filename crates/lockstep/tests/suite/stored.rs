//! What users stored with a release still opens. Add files for each new format version, and never rewrite the old.

use crate::support::Sandbox;

#[test]
fn a_version_1_export_recording_and_matrix_still_work() {
    let sandbox = Sandbox::new();
    assert!(sandbox.run(0, "check @stored/v1/lockstep.toml").stdout.contains("4 passed"));
    // The renamed input can be matched only through the export's metadata.
    sandbox.run(0, "verify @stored/v1/model @stored/v1/model.onnx");
}

#[test]
fn version_1_recordings_of_each_layout_pass_a_right_export_and_fail_a_wrong_one() {
    for (source, wrong) in [
        ("models/gpt2", "layer_norm_epsilon=0.01"),
        ("models/t5", "layer_norm_epsilon=0.01"),
        ("variants/bert-multiple-choice", "layer_norm_eps=0.01"),
        ("variants/bert-question-answering", "layer_norm_eps=0.01"),
    ] {
        let sandbox = Sandbox::with_model(source);
        let verify = format!("verify @stored/v1/recordings/{}.safetensors out", source.split_once('/').unwrap().1);
        for dtype in ["fp32", "int8"] {
            sandbox.run(0, &format!("convert model out --no-verify --dtype {dtype}"));
            assert!(sandbox.run(0, &verify).stdout.contains("pins no precision"));
        }
        sandbox.run(0, &format!("convert model out --no-verify --set {wrong}"));
        assert!(sandbox.run(1, &verify).stdout.contains("is beyond rtol"));
    }
}

#[test]
fn a_later_version_asks_for_an_upgrade() {
    let sandbox = Sandbox::with_model("stored/v1");
    for (name, version) in [("model.onnx", &br#""version":1"#[..]), ("recording.safetensors", br#"\"version\":1"#)] {
        let mut bytes = sandbox.read(&format!("model/{name}"));
        let at = bytes.windows(version.len()).position(|window| window == version).unwrap();
        bytes[at + version.len() - 1] = b'9';
        sandbox.write(name, bytes);
    }
    sandbox.refuses("verify model/model model.onnx", &["version 9", "upgrade"]);
    sandbox.refuses("verify recording.safetensors model/model.onnx", &["version 9", "upgrade"]);
}
