//! An export appears whole or not at all, and nobody's files are lost.

use crate::support::{Sandbox, contents, expect};

#[test]
fn a_failed_check_leaves_the_folder_as_it_was() {
    let sandbox = Sandbox::new();
    sandbox.run(1, "convert @models/gpt2 deep/out --rtol 0 --atol 0");
    assert!(!sandbox.path("deep").exists());
    sandbox.run(0, "convert @models/bert out --no-verify");
    let before = contents(&sandbox.path("out"));
    sandbox.run(1, "convert @models/gpt2 out --rtol 0 --atol 0");
    assert!(contents(&sandbox.path("out")) == before);
}

#[test]
fn a_new_export_replaces_all_of_the_last_and_nothing_else() {
    let sandbox = Sandbox::new();
    sandbox.run(0, "convert @models/bert fresh --no-verify");
    sandbox.run(0, "convert @models/t5 out --no-verify");
    ["fresh", "out"].into_iter().for_each(|folder| sandbox.write(&format!("{folder}/notes.txt"), "mine"));
    sandbox.write("out/.lockstep-unfinished-1/new/model.onnx", "left by a killed process");
    sandbox.run(0, "convert @models/bert out --no-verify");
    assert!(contents(&sandbox.path("out")) == contents(&sandbox.path("fresh")));
}

#[test]
fn a_checkpoints_own_files_are_never_overwritten() {
    let sandbox = Sandbox::with_model("models/bert");
    let before = contents(&sandbox.path("model"));
    assert!(
        sandbox
            .run(0, "convert model model --set layer_norm_eps=0.1")
            .stderr
            .contains("config.json is the checkpoint's own")
    );
    sandbox.refuses("convert @models/gpt2 model --no-verify", &["config.json", "overwritten"]);
    let after = contents(&sandbox.path("model"));
    assert!(before.iter().all(|(name, bytes)| after[name] == *bytes) && after.contains_key("model.onnx"));
}

#[test]
fn two_conversions_into_one_folder_do_not_mix() {
    let sandbox = Sandbox::new();
    let alone = ["bert", "t5"].map(|family| {
        sandbox.run(0, &format!("convert @models/{family} {family} --no-verify"));
        contents(&sandbox.path(family))
    });
    for _ in 0..5 {
        let children = ["bert", "t5"]
            .map(|family| sandbox.command(&format!("convert @models/{family} out --no-verify -q")).spawn().unwrap());
        assert!(children.map(|mut child| child.wait().unwrap().success()) == [true; 2]);
        assert!(alone.contains(&contents(&sandbox.path("out"))));
    }
}

#[test]
#[cfg(unix)]
fn ctrl_c_leaves_nothing() {
    let sandbox = Sandbox::new();
    sandbox.write("texts.txt", "a long night\n".repeat(500_000));
    let mut child = sandbox.command("convert @models/bert out --samples texts.txt").spawn().unwrap();
    while !sandbox.path("out").exists() {
        assert!(child.try_wait().unwrap().is_none());
        std::thread::sleep(std::time::Duration::from_millis(5));
    }
    expect(0, std::process::Command::new("sh").args(["-c", &format!("kill -INT {}", child.id())]));
    assert_eq!(child.wait().unwrap().code(), Some(130));
    assert!(!sandbox.path("out").exists());
}

#[test]
#[cfg(unix)]
fn a_disk_without_room_is_exit_3_and_leaves_no_partial_file() {
    let sandbox = Sandbox::with_model("models/bert");
    let mut limited = std::process::Command::new("sh");
    limited.args([
        "-c",
        "trap '' XFSZ; ulimit -f 32; exec \"$0\" convert model out --no-verify",
        env!("CARGO_BIN_EXE_lockstep"),
    ]);
    assert!(expect(3, limited.current_dir(sandbox.path(""))).stderr.contains("cannot write"));
    assert!(!sandbox.path("out").exists());
}
