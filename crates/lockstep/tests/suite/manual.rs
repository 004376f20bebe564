//! The manual stays true.

use lockstep::Task;
use lockstep_models::FAMILIES;

use crate::support::{Sandbox, expect, root, testdata};

fn page(name: &str) -> String {
    std::fs::read_to_string(root().join(name)).unwrap()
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
        let line = line.split(" #").next().unwrap();
        let words = line
            .split('"')
            .enumerate()
            .flat_map(|(at, part)| if at % 2 == 1 { vec![part] } else { part.split_whitespace().collect() });
        let stand_in = |word: &str| match word {
            "google-bert/bert-base-uncased" | "my-model/" => testdata("models/bert"),
            "openai-community/gpt2" => testdata("models/gpt2"),
            _ => word.into(),
        };
        expect(0, sandbox.command("").args(words.map(stand_in)));
    }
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
        ["convert", "verify", "compare", "record", "check", "tokenize", "generate", "inspect", "bench", "doctor"]
    {
        let help = sandbox.run(0, &format!("{command} --help")).stdout;
        for flag in help.lines().filter_map(|line| line.split_whitespace().next()).filter(|word| word.starts_with("--"))
        {
            assert!(manual.contains(flag.split('[').next().unwrap()), "docs/commands.md lacks {flag}");
        }
    }
}
