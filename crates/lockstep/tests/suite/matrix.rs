//! `lockstep check`, and the Action's script around it.

use lockstep::report::Status;

use crate::support::{self, Sandbox, expect};

fn with_matrix(text: &str) -> Sandbox {
    let sandbox = Sandbox::with_model("models/bert");
    sandbox.write("ci/lockstep.toml", text);
    sandbox
}

fn names(stdout: &str) -> Vec<&str> {
    stdout.lines().take_while(|line| !line.is_empty()).filter_map(|line| line.split("  ").next()).collect()
}

const CROSSED: &str = r#"
[defaults]
model = "../model"
[[check]]
tasks = ["feature-extraction", "sequence-classification"]
options = [{}, { optimize = true, opset = 17 }]
[[check]]
name = "far"
model = "org/absent"
optional = true
tags = ["real"]
"#;

#[test]
fn lists_are_crossed_and_shards_split_the_rows() {
    let sandbox = with_matrix(CROSSED);
    let [first, second] =
        [1, 2].map(|shard| sandbox.run(0, &format!("check ci/lockstep.toml --shard {shard}/2")).stdout);
    assert_eq!(names(&first), ["model feature-extraction", "model sequence-classification"]);
    assert_eq!(
        names(&second),
        ["model feature-extraction opset=17 optimize", "model sequence-classification opset=17 optimize"]
    );
}

#[test]
fn a_model_that_cannot_be_fetched_is_skipped_and_never_passed() {
    let sandbox = with_matrix(CROSSED);
    assert!(
        sandbox
            .run(0, "check ci/lockstep.toml --tag real --only far --only feature")
            .stdout
            .contains("2 passed, 1 skipped")
    );
    sandbox.run(3, "check ci/lockstep.toml --tag real --only far");
    sandbox.refuses("check ci/lockstep.toml --only far", &["no row"]);
}

#[test]
fn one_failing_row_does_not_stop_the_others() {
    let sandbox = with_matrix(
        r#"check = [
            { name = "strict", model = "../model", tolerance = { logits = { rtol = 0, atol = 0 } } },
            { name = "broken", model = "../model", set = { hidden_act = "xielu" } },
            { name = "existing", model = "../model", export = "../out", samples = "a.csv", min_share = 0.99 },
        ]"#,
    );
    sandbox.write("ci/a.csv", "text,label\nthe dog,good\n");
    sandbox.run(0, "convert model out --no-verify");
    sandbox.run(1, "check ci/lockstep.toml --report r.json --report r.html");
    let statuses: Vec<_> =
        sandbox.json("r.json")["rows"].as_array().unwrap().iter().map(|row| row["status"].clone()).collect();
    assert_eq!(statuses, ["failed", "error", "passed"]);
    sandbox.run(2, "check ci/lockstep.toml --only broken --only existing");
}

#[test]
fn unknown_keys_and_versions_are_errors() {
    for (text, named) in [
        ("[[check]]\nmodel = 'm'\nopest = 12", "opest"),
        ("[[check]]\nmodel = 'm'\noptimise = false", "optimise"),
        ("[[check]]\nmodel = 'm'\ntolerance.logits.tol = 1", "tol"),
        ("[[check]]\nmodel = 'm'\nopset = 'new'", "opset"),
        ("[[checks]]\nmodel = 'm'", "checks"),
        ("version = 2", "upgrade"),
    ] {
        with_matrix(text).refuses("check ci/lockstep.toml", &["lockstep.toml", named]);
    }
}

#[test]
fn the_library_runs_a_matrix_and_an_empty_shard_passes() {
    let sandbox = with_matrix("check = [{ model = '../model', threads = 1 }, { model = '../absent' }]");
    let run = |shard: &str| {
        let options = lockstep::MatrixOptions { shard: Some(shard.parse().unwrap()), ..Default::default() };
        lockstep::check(sandbox.path("ci/lockstep.toml"), &options).unwrap()
    };
    let whole = run("1/1");
    assert_eq!(whole.rows.iter().map(|row| row.status).collect::<Vec<_>>(), [Status::Passed, Status::Error]);
    assert!(!whole.passed() && !whole.has_failure() && whole.has_bad_input());
    let empty = run("3/3");
    assert!(empty.rows.is_empty() && empty.passed());
}

#[test]
fn a_temporary_folder_that_cannot_be_used_is_exit_3() {
    let sandbox = with_matrix("[[check]]\nmodel = '../model'");
    let outcome = expect(3, sandbox.command("check ci/lockstep.toml").env("TMPDIR", sandbox.path("absent")));
    assert!(outcome.stdout.contains("temporary folder") && outcome.stdout.contains("TMPDIR"), "{}", outcome.stdout);
}

#[test]
fn the_projects_own_matrix_covers_every_family_and_task() {
    let sandbox = Sandbox::new();
    expect(0, sandbox.command("check --report r.json").arg(support::root().join("lockstep.toml")));
    let rows = sandbox.json("r.json")["rows"].as_array().unwrap().clone();
    for family in lockstep_models::FAMILIES {
        for task in family.tasks() {
            let covers = |row: &serde_json::Value| {
                row["name"].as_str().unwrap().starts_with(family.model_type)
                    && row["report"]["task"] == task.to_string()
            };
            assert!(rows.iter().any(covers), "{} {task}", family.model_type);
        }
    }
}

#[test]
#[cfg(unix)]
fn the_actions_script_takes_its_inputs_as_data_and_keeps_the_verdict() {
    let sandbox = with_matrix(
        "[[check]]\nname = 'a $(touch pwned) b'\nmodel = '../model'\n[[check]]\nmodel = '../model'\natol = 0\nrtol = 0",
    );
    let run = |code, only: &str| {
        let mut script = std::process::Command::new(support::root().join("action/check.sh"));
        script
            .current_dir(sandbox.path(""))
            .env("LOCKSTEP", env!("CARGO_BIN_EXE_lockstep"))
            .env("TMPDIR", sandbox.path(""));
        script
            .env("INPUT_CONFIG", "ci/lockstep.toml")
            .env("INPUT_ONLY", only)
            .env("REPORTS", "reports")
            .env("GITHUB_STEP_SUMMARY", "summary.md");
        expect(code, &mut script);
        String::from_utf8(sandbox.read("summary.md")).unwrap()
    };
    assert!(run(0, "$(touch pwned)").contains("Lockstep: in parity") && !sandbox.path("pwned").exists());
    assert!(run(1, "").contains("Lockstep: not in parity") && sandbox.path("reports/report.html").exists());
}
