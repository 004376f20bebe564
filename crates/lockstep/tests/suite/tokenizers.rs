//! Tokenizers give transformers' ids.

use serde_json::{Value, json};

use crate::support::{Sandbox, folders_in};

fn lines(text: &str) -> Vec<Value> {
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

#[test]
fn every_family_gives_transformers_ids_from_its_vocabulary_and_from_its_export() {
    for folder in folders_in("models") {
        let (sandbox, family) = (Sandbox::new(), folder.file_name().unwrap().to_str().unwrap());
        sandbox.run(0, &format!("convert @models/{family} out --no-verify"));
        for golden in lines(&std::fs::read_to_string(folder.join("golden-tokens.jsonl")).unwrap()) {
            for source in [&format!("@models/{family}"), "out"] {
                let mut command = sandbox.command(&format!("tokenize {source}"));
                command.args(["--text", golden["text"].as_str().unwrap()]);
                command
                    .args(golden["pair"].as_str().into_iter().flat_map(|pair| ["--pair", pair, "--max-length", "21"]));
                let found = &lines(&crate::support::expect(0, &mut command).stdout)[0];
                assert_eq!(found["input_ids"], golden["input_ids"], "{family} from {source}: {}", golden["text"]);
                if ["bert", "albert", "xlnet", "deberta-v2"].contains(&family) && golden["pair"].is_string() {
                    assert_eq!(found["token_type_ids"], golden["segments"], "{family}");
                }
            }
        }
    }
}

#[test]
fn a_vocabulary_shows_whether_it_is_cased_and_a_flag_overrides_that() {
    let sandbox = Sandbox::new();
    sandbox.write("words/vocab.txt", "[PAD]\r\n[UNK]\r\n[CLS]\r\n[SEP]\r\n[MASK]\r\ndog\r\nDog\r\n");
    sandbox.write("words/added_tokens.json", r#"{"<cat>": 7}"#);
    let ids = |flags| {
        lines(&sandbox.run(0, &format!("tokenize words --text Dog<cat> {flags}")).stdout)[0]["input_ids"].clone()
    };
    assert_eq!([ids(""), ids("--lowercase")], [json!([2, 6, 7, 3]), json!([2, 5, 7, 3])]);
}

#[test]
fn openais_file_names_are_read_too() {
    let sandbox = Sandbox::with_model("models/gpt2");
    let usual = sandbox.run(0, "tokenize model --text the~harbour").stdout;
    for (from, to) in [("vocab.json", "encoder.json"), ("merges.txt", "vocab.bpe")] {
        std::fs::rename(sandbox.path("model").join(from), sandbox.path("model").join(to)).unwrap();
    }
    assert_eq!(sandbox.run(0, "tokenize model --text the~harbour").stdout, usual);
}

#[test]
fn masked_positions_are_seeded_and_never_special_or_padding() {
    let sandbox = Sandbox::new();
    sandbox.write("texts.txt", "a b [SEP] c d e f\n".repeat(50));
    let run = |seed| {
        sandbox.run(0, &format!("tokenize @models/bert --samples texts.txt --max-length 12 --pad --pad-side left --mask-ratio 0.5 --seed {seed}")).stdout
    };
    assert!(run(1) == run(1) && run(1) != run(2));
    for line in lines(&run(1)) {
        let positions: Vec<usize> = serde_json::from_value(line["masked_positions"].clone()).unwrap();
        assert!(positions.len() == 3 && positions.iter().all(|at| [4, 5, 7, 8, 9, 10].contains(at)), "{line}");
    }
}
