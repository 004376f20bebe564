//! The manual stays true.

use lockstep::Task;
use lockstep_models::FAMILIES;

use crate::support::{Sandbox, expect, root, sentences, testdata};

fn page(name: &str) -> String {
    std::fs::read_to_string(root().join(name)).unwrap()
}

/// Of a command line, without its comment.
fn words(line: &str) -> impl Iterator<Item = &str> {
    let parts = line.split(" #").next().unwrap().split('"').enumerate();
    parts.flat_map(|(at, part)| if at % 2 == 1 { vec![part] } else { part.split_whitespace().collect() })
}

/// Tiny checkpoints stand in for the Hub's.
#[test]
fn the_readmes_commands_run() {
    let (sandbox, readme) = (Sandbox::new(), page("README.md"));
    sandbox.write("dev.tsv", "sentence\tlabel\nthe dog\t1\n");
    let commands: Vec<_> =
        readme.lines().filter_map(|line| line.trim_start_matches("$ ").strip_prefix("lockstep ")).collect();
    assert!(commands.len() >= 5);
    for line in commands {
        let stand_in = |word: &str| match word {
            "google-bert/bert-base-uncased" | "my-model/" => testdata("models/bert"),
            "openai-community/gpt2" => testdata("models/gpt2"),
            _ => word.into(),
        };
        expect(0, sandbox.command("").args(words(line).map(stand_in)));
    }
}

/// The tiny BERT stands in for the user's model, and its own predictions for the labels.
#[test]
fn the_walk_through_runs() {
    let (sandbox, text) = (Sandbox::with_model("models/bert"), page("docs/walkthrough.md"));
    sandbox.write("texts.txt", sentences(40).join("\n"));
    sandbox.run(0, "convert model labeller --no-verify");
    let mut labelled = "text,label\n".to_owned();
    for line in sandbox.run(0, "run labeller --samples texts.txt --json").stdout.lines() {
        let prediction: serde_json::Value = serde_json::from_str(line).unwrap();
        labelled += &format!("{},{}\n", prediction["text"], prediction["label"]);
    }
    sandbox.write("dev.csv", labelled);
    sandbox.write("lockstep.toml", text.split("```toml\n").nth(1).unwrap().split("```").next().unwrap());
    let retrained = Sandbox::with_model("models/bert");
    retrained.retrain(1.01, |_| true);

    let (mut failures, joined) = (0, text.replace("\\\n", ""));
    for line in joined.lines().filter_map(|line| line.strip_prefix("lockstep ")) {
        let stand_in = |word: &str| match word {
            "my-model/" => sandbox.path("model"),
            "retrained/" => retrained.path("model"),
            _ => word.into(),
        };
        let fails = line.contains("# fails");
        let outcome = expect(fails.into(), sandbox.command("").args(words(line).map(stand_in)));
        assert!(!fails || (outcome.stdout.contains("other weights") && outcome.stdout.contains("lockstep record")));
        failures += usize::from(fails);
    }
    assert_eq!(failures, 1);
    assert!(String::from_utf8(sandbox.read("signoff.html")).unwrap().contains("In parity"));
}

#[test]
fn the_table_of_models_lists_each_familys_tasks() {
    let (manual, readme) = (page("docs/models.md"), page("README.md"));
    for family in FAMILIES {
        let tasks: Vec<_> =
            family.tasks().filter(|&task| task != Task::FeatureExtraction).map(|task| task.to_string()).collect();
        let row = format!("| {} | `{}` | {} |", family.name, family.model_type, tasks.join(", "));
        assert!(manual.contains(&row), "docs/models.md lacks {row}");
        assert!(readme.contains(family.name.split([' ', '-']).next().unwrap()), "{}", family.name);
    }
}

#[test]
fn every_flag_is_in_the_manual() {
    let (sandbox, manual) = (Sandbox::new(), page("docs/commands.md"));
    for command in
        ["convert", "verify", "compare", "record", "check", "run", "tokenize", "generate", "inspect", "bench", "doctor"]
    {
        let help = sandbox.run(0, &format!("{command} --help")).stdout;
        for flag in help.lines().filter_map(|line| line.split_whitespace().next()).filter(|word| word.starts_with("--"))
        {
            assert!(manual.contains(flag.split('[').next().unwrap()), "docs/commands.md lacks {flag}");
        }
    }
}
