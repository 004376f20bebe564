//! An export appears whole or not at all, and nobody's files are lost.

use std::collections::BTreeMap;
use std::fs;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use crate::support::{Sandbox, contents, expect};

const MANIFEST: &str = ".lockstep-manifest.json";

fn files(sandbox: &Sandbox, folder: &str) -> BTreeMap<String, Vec<u8>> {
    contents(&sandbox.path(folder))
}

fn copy_folder(sandbox: &Sandbox, from: &str, to: &str) {
    for (name, bytes) in files(sandbox, from) {
        if !name.ends_with('/') {
            sandbox.write(&format!("{to}/{name}"), bytes);
        }
    }
}

fn append(sandbox: &Sandbox, name: &str, bytes: &[u8]) {
    sandbox.write(name, [&sandbox.read(name), bytes].concat());
}

fn remove_tokenizer(sandbox: &Sandbox, folder: &str) {
    for name in files(sandbox, folder).keys() {
        if name.contains("token") || name.contains("vocab") {
            fs::remove_file(sandbox.path(folder).join(name)).unwrap();
        }
    }
}

/// Until `is_ready`, for which the child must keep running.
fn wait_until(child: &mut Child, is_ready: impl Fn() -> bool) {
    while !is_ready() {
        assert!(child.try_wait().unwrap().is_none(), "it ended too soon");
        std::thread::sleep(Duration::from_millis(2));
    }
}

fn has_staged_graph(sandbox: &Sandbox, out: &str, child_id: u32) -> bool {
    sandbox.path(&format!("{out}/.lockstep-unfinished-{child_id}/new/model.onnx")).exists()
}

#[cfg(unix)]
fn signal(child: &Child, name: &str) {
    expect(0, Command::new("sh").args(["-c", &format!("kill -{name} {}", child.id())]));
}

#[test]
fn a_failed_check_leaves_the_folder_as_it_was() {
    let sandbox = Sandbox::new();
    sandbox.run(1, "convert @models/gpt2 deep/out --rtol 0 --atol 0");
    assert!(!sandbox.path("deep").exists());
    sandbox.run(0, "convert @models/bert out --no-verify");
    let before = files(&sandbox, "out");
    sandbox.run(1, "convert @models/gpt2 out --rtol 0 --atol 0");
    assert!(files(&sandbox, "out") == before);
}

#[test]
fn a_new_export_replaces_all_of_the_last_and_nothing_else_even_in_a_copy() {
    let sandbox = Sandbox::new();
    sandbox.run(0, "convert @models/bert fresh --no-verify");
    sandbox.run(0, "convert @models/t5 original --no-verify --layout hub");
    copy_folder(&sandbox, "original", "out");
    sandbox.write("fresh/notes.txt", "mine");
    sandbox.write("out/notes.txt", "mine");
    for name in [".lockstep-unfinished-notes/new/mine.txt", ".lockstep-unfinished-2/mine.txt"] {
        sandbox.write(&format!("fresh/{name}"), "mine");
        sandbox.write(&format!("out/{name}"), "mine");
    }
    sandbox.write("out/.lockstep-unfinished-1/new/model.onnx", "left by a killed process");
    sandbox.run(0, "convert @models/bert out --no-verify");
    assert!(files(&sandbox, "out") == files(&sandbox, "fresh"));
}

#[test]
fn a_changed_or_foreign_file_is_in_the_way_until_it_is_forced() {
    let sandbox = Sandbox::new();
    sandbox.run(0, "convert @models/bert earlier --no-verify");
    sandbox.run(0, "convert @models/gpt2 fresh --no-verify");
    for name in [
        // Changed, and part of the new export or not.
        "config.json",
        "model.onnx",
        "vocab.txt",
        MANIFEST,
        // Never ours, and part of the new export or loaded in its place.
        "merges.txt",
        "onnx/model.onnx",
        "decoder_model.onnx",
    ] {
        copy_folder(&sandbox, "earlier", "out");
        let path = format!("out/{name}");
        let mut bytes = fs::read(sandbox.path(&path)).unwrap_or(vec![0]);
        // The size stays the same.
        *bytes.last_mut().unwrap() ^= 1;
        sandbox.write(&path, bytes);
        let before = files(&sandbox, "out");
        sandbox.refuses("convert @models/gpt2 out --no-verify", &[name, "--force"]);
        assert!(files(&sandbox, "out") == before, "{name}");

        sandbox.run(0, "convert @models/gpt2 out --no-verify --force");
        let mut after = files(&sandbox, "out");
        after.remove("onnx/");
        if name == MANIFEST {
            // With no list of the earlier export's files, those that are not in the way stay.
            after.retain(|name, _| sandbox.path("fresh").join(name).exists() && name != MANIFEST);
            after.insert(MANIFEST.into(), sandbox.read(&format!("fresh/{MANIFEST}")));
        }
        assert!(after == files(&sandbox, "fresh"), "{name}");
        fs::remove_dir_all(sandbox.path("out")).unwrap();
    }
}

#[test]
fn files_that_the_user_added_are_never_taken_over() {
    let sandbox = Sandbox::with_model("models/bert");
    remove_tokenizer(&sandbox, "model");
    sandbox.run(0, "convert model out --no-verify");
    sandbox.write("out/tokenizer.json", "mine");
    sandbox.write("out/model_quantized.onnx", "mine");
    assert!(sandbox.run(0, "convert model out --no-verify").stderr.contains("model_quantized.onnx"));
    assert_eq!([sandbox.read("out/tokenizer.json"), sandbox.read("out/model_quantized.onnx")], [b"mine"; 2]);

    // A copy of what would be written is not in the way, but it stays the user's.
    sandbox.write("copy/config.json", sandbox.read("out/config.json"));
    sandbox.run(0, "convert model copy --no-verify");
    sandbox.refuses("convert @models/gpt2 copy --no-verify", &["config.json"]);
}

#[test]
fn a_folder_in_the_way_stays_even_when_forced() {
    let sandbox = Sandbox::new();
    sandbox.write("out/model.onnx/mine", "mine");
    sandbox.write("out/onnx", "mine");
    sandbox.refuses("convert @models/bert out --no-verify --force", &["model.onnx is a folder"]);
    sandbox.refuses("convert @models/bert out --no-verify --force --layout hub", &["onnx is a file"]);
    assert_eq!(files(&sandbox, "out").len(), 3);
}

#[test]
fn a_manifest_cannot_reach_outside_its_folder_and_a_later_one_asks_for_an_upgrade() {
    let sandbox = Sandbox::new();
    sandbox.run(0, "convert @models/bert out --no-verify");
    sandbox.write("config.json", sandbox.read("out/config.json"));
    let manifest = format!("out/{MANIFEST}");
    sandbox.edit_json(&manifest, |list| list["files"]["../config.json"] = list["files"]["config.json"].clone());
    sandbox.refuses("convert @models/bert out --no-verify", &["outside its folder"]);
    sandbox.edit_json(&manifest, |list| list["version"] = 2.into());
    sandbox.refuses("convert @models/bert out --no-verify", &["version 2", "upgrade"]);
    sandbox.run(0, "convert @models/bert out --no-verify --force");
    assert!(sandbox.path("config.json").exists());
}

#[test]
fn a_checkpoints_own_files_are_never_overwritten() {
    let sandbox = Sandbox::with_model("models/bert");
    let before = files(&sandbox, "model");
    for flags in ["", "--no-verify --force"] {
        let outcome = sandbox.run(0, &format!("convert model model --set layer_norm_eps=0.1 {flags}"));
        assert!(outcome.stderr.contains("config.json is the checkpoint's own"));
    }
    sandbox.run(0, "convert model model --no-verify --force --config @models/bert --tokenizer @models/gpt2");
    sandbox.refuses("convert @models/gpt2 model --no-verify", &["config.json", "overwritten"]);
    let after = files(&sandbox, "model");
    assert!(before.iter().all(|(name, bytes)| after[name] == *bytes) && after.contains_key("model.onnx"));
}

/// The stored graph, with the files that its metadata lists.
fn with_version_1_export() -> Sandbox {
    let sandbox = Sandbox::with_model("stored/v1");
    sandbox.write("out/model.onnx", sandbox.read("model/model.onnx"));
    for name in ["config.json", "vocab.txt"] {
        sandbox.write(&format!("out/{name}"), sandbox.read(&format!("model/model/{name}")));
    }
    sandbox.write("out/tokenizer.json", "perhaps mine");
    sandbox
}

#[test]
fn a_version_1_export_is_converted_over_and_what_may_be_the_users_is_kept() {
    let sandbox = with_version_1_export();
    let before = files(&sandbox, "out");
    sandbox.run(0, "convert @models/gpt2 fresh --no-verify");
    assert!(sandbox.run(0, "convert @models/gpt2 out --no-verify").stderr.contains(".lockstep-replaced"));
    let kept = files(&sandbox, "out/.lockstep-replaced");
    assert!(kept.iter().eq(before.iter().filter(|(name, _)| *name != "model.onnx")));
    fs::remove_dir_all(sandbox.path("out/.lockstep-replaced")).unwrap();
    assert!(files(&sandbox, "out") == files(&sandbox, "fresh"));

    let sandbox = with_version_1_export();
    sandbox.write("out/model.onnx_data", "mine, since the graph does not use it");
    sandbox.refuses("convert model/model out --no-verify", &["model.onnx_data"]);

    let sandbox = with_version_1_export();
    remove_tokenizer(&sandbox, "model/model");
    sandbox.run(0, "convert model/model out --no-verify");
    assert_eq!(sandbox.read("out/tokenizer.json"), b"perhaps mine");
}

#[test]
fn a_graph_without_a_manifest_is_ours_only_if_it_is_of_version_1_or_what_would_be_written() {
    let sandbox = Sandbox::new();
    sandbox.run(0, "convert @models/bert out --no-verify");
    fs::remove_file(sandbox.path("out").join(MANIFEST)).unwrap();
    sandbox.refuses("convert @models/bert out --no-verify --opset 17", &["model.onnx"]);
    sandbox.run(0, "convert @models/bert out --no-verify");

    // As a quantizer leaves it: with our metadata, and its own name in the field `producer_name`.
    let sandbox = with_version_1_export();
    append(&sandbox, "out/model.onnx", b"\x12\x05other");
    sandbox.refuses("convert @models/gpt2 out --no-verify", &["model.onnx", "config.json"]);
}

#[test]
fn reports_and_recordings_replace_only_their_own_kind() {
    let sandbox = Sandbox::new();
    let reports = "--report r.json --report r.xml --report r.md --report r.html";
    sandbox.write("r.json", "");
    sandbox.write("lockstep.toml", "[[check]]\nmodel = 'baseline.json'\nexport = 'out'");
    sandbox.run(0, &format!("convert @models/bert out {reports}"));
    sandbox.run(0, "record @models/bert baseline.json");
    sandbox.run(0, "record @models/bert baseline.json");
    sandbox.run(0, &format!("check {reports}"));
    sandbox.run(0, &format!("verify baseline.json out {reports}"));

    sandbox.write("README.md", "# Mine");
    sandbox.write("pom.xml", "<?xml version=\"1.0\"?><project/>");
    sandbox.write("index.html", "<!doctype html><title>Mine</title>");
    sandbox.write("notes.md", "## Lockstep: my notes\n\nAll parity checks passed.");
    sandbox.write("mine.json", r#"{"version": 1, "passed": true, "rows": [{"mine": 1}]}"#);
    let before = files(&sandbox, "");
    for name in ["out/config.json", "baseline.json", "README.md", "pom.xml", "index.html", "notes.md", "mine.json"] {
        sandbox.refuses(&format!("verify baseline.json out --report {name}"), &[name, "not a report"]);
    }
    sandbox.refuses("record @models/bert r.json", &["r.json", "not a recording"]);
    assert!(files(&sandbox, "") == before);

    // This one is in the way only once the check is over.
    sandbox.refuses("convert @models/bert new --report new/config.json", &["not a report"]);
    assert!(files(&sandbox, "new") == files(&sandbox, "out"));
}

#[test]
fn two_conversions_into_one_folder_do_not_mix() {
    let sandbox = Sandbox::new();
    let alone = ["bert", "t5"].map(|family| {
        sandbox.run(0, &format!("convert @models/{family} {family} --no-verify"));
        files(&sandbox, family)
    });
    for _ in 0..5 {
        let children = ["bert", "t5"]
            .map(|family| sandbox.command(&format!("convert @models/{family} out --no-verify -q")).spawn().unwrap());
        assert!(children.map(|mut child| child.wait().unwrap().success()) == [true; 2]);
        assert!(alone.contains(&files(&sandbox, "out")));
    }
}

/// A conversion into `out` whose check is under way, and stopped.
#[cfg(unix)]
fn stopped_conversion(sandbox: &Sandbox, flags: &str) -> Child {
    let mut command = sandbox.command(&format!("convert @models/bert out -q {flags}"));
    let mut child = command.stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
    let id = child.id();
    wait_until(&mut child, || has_staged_graph(sandbox, "out", id));
    signal(&child, "STOP");
    child
}

#[test]
#[cfg(unix)]
fn a_file_that_is_made_or_changed_during_the_check_survives() {
    let sandbox = Sandbox::new();
    sandbox.write("texts.txt", "a long night\n".repeat(500));
    for has_earlier_export in [false, true] {
        if has_earlier_export {
            sandbox.run(0, "convert @models/gpt2 out --no-verify --force");
        }
        let child = stopped_conversion(&sandbox, "--samples texts.txt");
        sandbox.write("out/config.json", "mine");
        signal(&child, "CONT");
        assert_eq!(child.wait_with_output().unwrap().status.code(), Some(2));
        assert_eq!(sandbox.read("out/config.json"), b"mine");
    }
}

#[test]
#[cfg(unix)]
fn a_waiting_conversion_locks_the_folder_anew_after_the_first_one_failed_and_removed_it() {
    use std::io::{BufRead, BufReader};

    let sandbox = Sandbox::new();
    sandbox.write("texts.txt", "a long night\n".repeat(500));
    let first = stopped_conversion(&sandbox, "--rtol 0 --atol 0");
    let mut command = sandbox.command("convert @models/bert out --samples texts.txt --verbose");
    let mut second = command.stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
    let mut log = BufReader::new(second.stderr.take().unwrap()).lines().map(Result::unwrap);
    assert!(log.any(|line| line.contains("waiting for another conversion")));
    signal(&first, "CONT");
    assert_eq!(first.wait_with_output().unwrap().status.code(), Some(1));

    assert!(log.any(|line| line.contains("writing the graphs")));
    assert!(fs::File::open(sandbox.path("out")).unwrap().try_lock().is_err());
    log.for_each(drop);
    assert!(second.wait().unwrap().success());
}

#[test]
#[cfg(unix)]
fn an_interrupt_at_any_moment_leaves_nothing() {
    let sandbox = Sandbox::with_model("models/bert");
    sandbox.write("texts.txt", "a long night\n".repeat(500_000));
    sandbox.write("lockstep.toml", "[[check]]\nmodel = 'model'\nsamples = 'texts.txt'");
    let entries = || fs::read_dir(sandbox.path("")).unwrap().count();
    let before = entries();
    for (line, name, delay_ms) in [
        ("convert model deep/out --samples texts.txt", "INT", 0),
        ("convert model out --samples texts.txt", "TERM", 100),
        ("convert model out --samples texts.txt", "INT", 1500),
        ("check", "INT", 0),
        ("check", "TERM", 500),
    ] {
        // The sandbox is also the temporary folder.
        let mut child = sandbox.command(line).spawn().unwrap();
        wait_until(&mut child, || entries() > before);
        std::thread::sleep(Duration::from_millis(delay_ms));
        signal(&child, name);
        assert_eq!(child.wait().unwrap().code(), Some(130), "{line}");
        assert_eq!(entries(), before, "{line}");
    }
}

#[test]
#[cfg(unix)]
fn a_disk_without_room_is_exit_3_and_leaves_no_partial_file() {
    let sandbox = Sandbox::with_model("models/bert");
    let mut limited = Command::new("sh");
    limited.args([
        "-c",
        "trap '' XFSZ; ulimit -f 32; exec \"$0\" convert model out --no-verify",
        env!("CARGO_BIN_EXE_lockstep"),
    ]);
    assert!(expect(3, limited.current_dir(sandbox.path(""))).stderr.contains("cannot write"));
    assert!(!sandbox.path("out").exists());
}

#[test]
fn a_checkpoints_config_stays_when_its_weights_file_is_named() {
    let sandbox = Sandbox::with_model("models/bert");
    let original = sandbox.read("model/config.json");
    sandbox.write("other/config.json", [&original[..], b"\n\n"].concat());
    sandbox.run(0, "convert model/model.safetensors model --config other --force --no-verify");
    assert_eq!(sandbox.read("model/config.json"), original);
}

#[test]
fn a_config_that_stays_beside_the_graph_is_checked() {
    let sandbox = Sandbox::with_model("models/bert");
    sandbox.write("out/onnx/config.json", sandbox.read("model/config.json"));
    sandbox.edit_json("out/onnx/config.json", |config| config["id2label"]["0"] = "another".into());
    assert!(sandbox.run(1, "convert model out --layout hub --longest 8").stdout.contains("id2label"));
}
