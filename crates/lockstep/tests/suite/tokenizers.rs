//! Tokenizers give transformers' ids.

use lockstep_text::{Text, Tokenizer};
use proptest::prelude::*;
use serde_json::{Value, json};

use crate::support::{Sandbox, expect, folders_in, seeded};

fn lines(text: &str) -> Vec<Value> {
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

/// What `tokenize model` gives for one text.
fn ids(sandbox: &Sandbox, text: &str, flags: &str) -> Value {
    let mut command = sandbox.command(&format!("tokenize model {flags}"));
    lines(&expect(0, command.args(["--text", text])).stdout)[0]["input_ids"].clone()
}

fn set(sandbox: &Sandbox, file: &str, settings: Value) {
    let name = format!("model/{file}");
    let mut json = if sandbox.path(&name).exists() { sandbox.json(&name) } else { json!({}) };
    json.as_object_mut().unwrap().extend(settings.as_object().unwrap().clone());
    sandbox.write(&name, json.to_string());
}

/// A family's model with a `tokenizer.json`, as that version of transformers would have saved it.
fn saved_by(version: &str, family: &str) -> Sandbox {
    let sandbox = Sandbox::with_model(&format!("models/{family}"));
    sandbox.run(0, "convert model first --no-verify");
    for name in ["tokenizer.json", "tokenizer_config.json"] {
        sandbox.write(&format!("model/{name}"), sandbox.read(&format!("first/{name}")));
    }
    set(&sandbox, "config.json", json!({"transformers_version": version}));
    sandbox
}

/// What the export's `tokenizer.json` gives with no other file.
fn exported_ids(sandbox: &Sandbox, text: &str) -> Value {
    sandbox.run(0, "convert model out --no-verify");
    let alone = Tokenizer::from_file(&sandbox.path("out/tokenizer.json")).unwrap();
    alone.encode(&Text::single(text), None).unwrap().ids.into()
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
                let found = &lines(&expect(0, &mut command).stdout)[0];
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

#[test]
fn settings_over_a_tokenizer_json_reach_tokenize_and_the_exported_file() {
    let covid = json!({"102": {"content": "covid", "special": false}});
    for (settings, text, expected) in [
        (json!({"do_lower_case": false}), "Dog", json!([2, 1, 3])),
        (json!({"strip_accents": false}), "é", json!([2, 1, 3])),
        (json!({"tokenize_chinese_chars": false}), "東京", json!([2, 1, 3])),
        (json!({"added_tokens_decoder": covid}), "COVID dog", json!([2, 102, 77, 3])),
        (json!({"additional_special_tokens": ["[E1]"]}), "[E1] dog", json!([2, 102, 77, 3])),
        (json!({"extra_special_tokens": {"image_token": "<i>"}}), "<i>", json!([2, 102, 3])),
        (json!({"split_special_tokens": true}), "[SEP]", json!([2, 1, 39, 51, 62, 1, 3])),
    ] {
        for version in ["4.57.0", "5.0.0"] {
            let sandbox = saved_by(version, "bert");
            assert_ne!(ids(&sandbox, text, ""), expected, "{settings}");
            set(&sandbox, "tokenizer_config.json", settings.clone());
            assert_eq!(ids(&sandbox, text, ""), expected, "{version}: {settings}");
            assert_eq!(exported_ids(&sandbox, text), expected, "{version}: {settings}");
        }
    }
}

#[test]
fn the_version_that_saved_the_checkpoint_decides() {
    // Version 5 has the class put the special tokens in, and version 4 leaves that to the file.
    for (version, expected) in [("4.57.0", json!([77])), ("5.0.0", json!([2, 77, 3]))] {
        let sandbox = saved_by(version, "bert");
        sandbox.edit_json("model/tokenizer.json", |file| file["post_processor"] = Value::Null);
        assert_eq!(ids(&sandbox, "dog", ""), expected, "{version}");
    }
    // For Llama it is the other way round.
    for (version, expected) in [("4.57.0", json!([2])), ("5.0.0", json!([1]))] {
        let sandbox = saved_by(version, "llama");
        set(&sandbox, "tokenizer_config.json", json!({"add_bos_token": false, "add_eos_token": true}));
        assert_eq!(ids(&sandbox, "", ""), expected, "{version}");
    }
    // Only version 5's XLM-RoBERTa reads this key.
    for (version, is_read) in [("4.57.0", false), ("5.0.0", true)] {
        let sandbox = Sandbox::with_model("models/xlm-roberta");
        set(&sandbox, "config.json", json!({"transformers_version": version}));
        let usual = ids(&sandbox, "the soup", "");
        set(&sandbox, "tokenizer_config.json", json!({"add_prefix_space": false}));
        assert_eq!(ids(&sandbox, "the soup", "") != usual, is_read, "{version}");
    }
}

#[test]
fn settings_that_are_not_implemented_are_refused_by_name() {
    for (file, settings, named) in [
        ("tokenizer_config.json", json!({"fast_tokenizer_files": ["tokenizer.4.0.0.json"]}), "fast_tokenizer_files"),
        ("tokenizer_config.json", json!({"padding_side": "middle"}), "padding_side"),
        ("tokenizer_config.json", json!({"tokenizer_class": "T5Tokenizer"}), "transformers 4 would follow the file"),
        ("sentence_bert_config.json", json!({"processing_kwargs": {"text": {"truncation": false}}}), "text.truncation"),
    ] {
        let sandbox = Sandbox::with_model("variants/bert-sentence-old");
        set(&sandbox, file, settings);
        sandbox.refuses("tokenize model --text dog", &[named]);
    }
}

fn with_chat_template(template: &str) -> Sandbox {
    let sandbox = Sandbox::with_model("variants/bert-sentence-old");
    sandbox.write("model/chat_template.jinja", template);
    sandbox.edit_json("model/sentence_bert_config.json", |config| {
        config["modality_config"]["message"] = config["modality_config"]["text"].clone();
    });
    sandbox
}

#[test]
fn a_saved_chat_template_is_applied_and_keeps_its_end_under_truncation() {
    let sandbox = with_chat_template(
        "{% for m in messages if m.role == 'user' %}\nthe {{ m['content'] }} ? {{ sep_token }}{% endfor %}",
    );
    assert_eq!(ids(&sandbox, "dog", ""), json!([101, 77, 7, 3]));
    assert_eq!(ids(&sandbox, "a b c d", "--max-length 5"), json!([101, 21, 22, 7, 3]));
    sandbox.refuses("tokenize model --text a --pair b", &["chat template"]);
    assert!(sandbox.run(0, "convert model out").stderr.contains("chat template"));

    // Without the message modality, sentence-transformers leaves the template alone.
    sandbox.write("model/sentence_bert_config.json", "{}");
    assert_eq!(ids(&sandbox, "dog", ""), json!([2, 77, 3]));
}

#[test]
fn a_default_prompt_is_left_to_the_consumer_who_is_told() {
    let sandbox = Sandbox::with_model("variants/bert-sentence-old");
    let prompt = json!({"prompts": {"query": "a "}, "default_prompt_name": "query"});
    set(&sandbox, "config_sentence_transformers.json", prompt);
    assert_eq!(ids(&sandbox, "dog", ""), json!([2, 77, 3]));
    assert!(sandbox.run(0, "convert model out --no-verify").stderr.contains("default prompt \"a \""));
}

#[test]
fn an_unknown_text_gets_the_id_that_version_5s_class_gives_it() {
    // CamemBERT's class looks its unknown token up, where the file has a fixed id.
    for (version, unknown_id) in [("4.57.0", 3), ("5.0.0", 5)] {
        let sandbox = saved_by(version, "camembert");
        set(&sandbox, "tokenizer_config.json", json!({"unk_token": "<s>"}));
        assert_eq!(ids(&sandbox, "🙂", "")[2], unknown_id, "{version}");
    }
    // DeBERTa's looks it up too, and XLNet's does not.
    for (family, token, expected) in [("deberta-v2", "[CLS]", [1, 4, 1, 2]), ("xlnet", "<s>", [8, 0, 4, 3])] {
        let sandbox = saved_by("5.0.0", family);
        set(&sandbox, "tokenizer_config.json", json!({"unk_token": token}));
        assert_eq!(ids(&sandbox, "🙂", ""), json!(expected), "{family}");
    }
}

#[test]
fn version_5s_qwen2_keeps_the_spaces_around_a_special_token() {
    let sandbox = saved_by("5.0.0", "qwen2");
    let token = json!({"__type": "AddedToken", "content": "<new>", "lstrip": true, "rstrip": true, "special": true});
    set(&sandbox, "tokenizer_config.json", json!({"pad_token": token}));
    assert_eq!(ids(&sandbox, "a <new> b", ""), json!([65, 221, 290, 221, 66]));
}

#[test]
fn from_slow_adds_a_space_by_default_only_without_a_tokenizer_json() {
    for (family, spaced, unspaced) in [
        ("llama", json!([1, 261, 284, 289, 288, 305]), json!([1, 286, 260, 284, 289, 288, 305])),
        ("t5", json!([8, 49, 33, 1]), json!([6, 79, 49, 33, 1])),
    ] {
        for (settings, has_tokenizer_json, expected) in [
            (json!({"from_slow": true}), true, &unspaced),
            (json!({"from_slow": true}), false, &spaced),
            (json!({"from_slow": true, "add_prefix_space": null}), true, &unspaced),
            (json!({"from_slow": true, "add_prefix_space": true}), true, &spaced),
        ] {
            let sandbox = saved_by("4.57.0", family);
            set(&sandbox, "tokenizer_config.json", settings.clone());
            if !has_tokenizer_json {
                std::fs::remove_file(sandbox.path("model/tokenizer.json")).unwrap();
            }
            let case = format!("{family} with {settings}, and a tokenizer.json: {has_tokenizer_json}");
            assert_eq!(&ids(&sandbox, "the dog", ""), expected, "{case}");
            assert_eq!(&exported_ids(&sandbox, "the dog"), expected, "{case}");
            let from_folder = sandbox.run(0, "tokenize out --text the~dog").stdout;
            assert_eq!(&lines(&from_folder)[0]["input_ids"], expected, "{case}");
        }
    }
}

#[test]
fn a_chat_template_that_never_ends_is_refused() {
    let sandbox = with_chat_template("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}");
    sandbox.refuses("tokenize model --text dog", &["chat template", "runs too long"]);
}

#[test]
fn a_tokenizer_that_exists_only_in_python_does_not_block_the_graph() {
    let sandbox = Sandbox::with_model("models/bert");
    sandbox.write("model/bpe.codes", "n g 5\n");
    set(&sandbox, "tokenizer_config.json", json!({"tokenizer_class": "PhobertTokenizer"}));
    let stderr = sandbox.run(0, "convert model out").stderr;
    assert!(stderr.contains("PhobertTokenizer") && stderr.contains("random tokens"), "{stderr}");
    assert!(!sandbox.path("out/tokenizer.json").exists());
    for name in ["vocab.txt", "bpe.codes", "tokenizer_config.json"] {
        assert_eq!(sandbox.read(&format!("out/{name}")), sandbox.read(&format!("model/{name}")));
    }
    sandbox.refuses("tokenize model --text dog", &["PhobertTokenizer"]);
}

#[test]
fn the_class_picks_its_vocabulary_file() {
    let sandbox = Sandbox::with_model("models/bert");
    sandbox.write("model/vocab.json", r#"{"a": 0}"#);
    assert_eq!(ids(&sandbox, "dog", ""), json!([2, 77, 3]));
}

#[test]
fn an_empty_merges_file_is_refused() {
    let sandbox = Sandbox::with_model("models/gpt2");
    for contents in ["", "#version: 0.2\n"] {
        sandbox.write("model/merges.txt", contents);
        sandbox.refuses("convert model out", &["merges.txt has no merges"]);
    }
}

#[test]
fn a_huge_text_is_refused() {
    let sandbox = Sandbox::with_model("variants/bert-sentence-old");
    let tokenizer = Tokenizer::from_file(&sandbox.path("model/tokenizer.json")).unwrap();
    let error = tokenizer.encode(&Text::pair("a", "a ".repeat(300_000)), Some(8)).unwrap_err();
    assert!(error.to_string().contains("512 KiB"), "{error}");
}

#[test]
fn truncation_cuts_the_longer_text_first_and_on_the_stated_side() {
    let sandbox = Sandbox::with_model("models/bert");
    for (side, expected) in [("right", json!([2, 21, 22, 3, 77, 3])), ("left", json!([2, 23, 24, 3, 77, 3]))] {
        set(&sandbox, "tokenizer_config.json", json!({"truncation_side": side}));
        assert_eq!(ids(&sandbox, "a b c d", "--pair dog --max-length 6"), expected);
    }
}

#[test]
fn streamed_text_is_the_text_of_all_its_tokens() {
    for family in ["gpt2", "llama"] {
        let sandbox = saved_by("5.0.0", family);
        let tokenizer = Tokenizer::from_file(&sandbox.path("model/tokenizer.json")).unwrap();
        let prompt = tokenizer.encode(&Text::single("the"), None).unwrap().ids;
        proptest!(seeded(64), |(text in "[a-e é東🙂]{0,12}")| {
            let all = tokenizer.encode(&Text::single(format!("the {text}")), None).unwrap().ids;
            let mut stream = tokenizer.stream(&prompt);
            let mut shown = tokenizer.decode(&prompt).unwrap();
            for &id in &all[prompt.len()..] {
                shown.extend(stream.push(id).unwrap());
            }
            shown.extend(stream.finish().unwrap());
            prop_assert_eq!(shown, tokenizer.decode(&all).unwrap());
        });
        // A model may give any bytes in any order, and must not stop the stream by that.
        let any_id = 0..tokenizer.vocabulary_size() as u32;
        proptest!(seeded(64), |(ids in prop::collection::vec(any_id.clone(), 0..20))| {
            let mut stream = tokenizer.stream(&prompt);
            for id in ids {
                prop_assert!(stream.push(id).is_ok());
            }
        });
    }
}
