//! Sample files as people save them, and the metrics on them.

use lockstep_text::{Sample, SampleFile};
use proptest::prelude::*;
use serde_json::{Value, json};

use crate::support::{self, Sandbox};

fn read(name: &str, bytes: impl AsRef<[u8]>, columns: SampleFile) -> lockstep::Result<Vec<Sample>> {
    let (sandbox, mut all) = (Sandbox::new(), Vec::new());
    sandbox.write(name, bytes);
    SampleFile { path: sandbox.path(name), ..columns }.for_each(&mut |sample| {
        all.push(sample);
        Ok(())
    })?;
    Ok(all)
}

fn pairs(name: &str, bytes: impl AsRef<[u8]>, columns: SampleFile) -> Vec<(String, String)> {
    let label = |label: Value| label.as_str().map_or(label.to_string(), String::from);
    read(name, bytes, columns)
        .unwrap_or_else(|error| panic!("{name}: {error}"))
        .into_iter()
        .map(|sample| (sample.text.first, label(sample.label)))
        .collect()
}

#[test]
fn a_table_reads_the_same_however_it_was_saved() {
    let expected = [("\"Good\", café", "1"), ("bad", "0")].map(|(text, label)| (text.to_owned(), label.to_owned()));
    let utf16: Vec<u8> = "\u{feff}text\tlabel\r\n\"\"\"Good\"\", café\"\t1\r\nbad\t0\r\n"
        .encode_utf16()
        .flat_map(u16::to_le_bytes)
        .collect();
    assert_eq!(pairs("excel.txt", utf16, SampleFile::default()), expected);
    for (name, text) in [
        ("plain.csv", "text,label\n\"\"\"Good\"\", café\",1\nbad,0\n"),
        (
            "REVIEWS.CSV",
            "\u{feff}sep=;\r\nMy reviews;;\r\n\r\n Label ;ID;Text\r\n1;7;\"\"\"Good\"\", café\"\r\n;;\r\n0;8;bad",
        ),
        ("glue.tsv", "sentence\tlabel\n\"Good\", café \t1\nbad \t0\n"),
        ("rows.jsonl", "{\"text\": \"\\\"Good\\\", café\", \"label\": 1}\n\n{\"LABEL\": \"0\", \"Text\": \"bad\"}"),
        ("rows.json", "[{\"text\": \"\\\"Good\\\", café\", \"label\": 1}, {\"text\": \"bad\", \"label\": 0}]"),
    ] {
        assert_eq!(pairs(name, text, SampleFile::default()), expected, "{name}");
    }
    let by_number =
        SampleFile { text_column: Some("2".into()), label_column: Some("1".into()), ..SampleFile::default() };
    assert_eq!(pairs("bare.tsv", "1\t\"Good\", café\n0\tbad\n", by_number), expected);
}

#[test]
fn plain_lines_stay_whole_and_a_limit_stops_the_reading() {
    let texts =
        pairs("lines.txt", "one, text, two\n\nthree\nfour\n", SampleFile { limit: Some(2), ..SampleFile::default() });
    assert_eq!(texts.iter().map(|(text, _)| text).collect::<Vec<_>>(), ["one, text, two", "three"]);
    assert_eq!(
        pairs("cut.jsonl", "{\"text\": \"a\"}\n{\"te", SampleFile { limit: Some(1), ..SampleFile::default() }).len(),
        1
    );
}

#[test]
fn an_ambiguous_file_gets_a_message_with_the_cause() {
    for (name, bytes, cause) in [
        ("a.csv", &b"tweet,mood\nhello,1\n"[..], "no column has a name"),
        ("a.csv", b"text,label\nhello, you,1\n", "line 2 has 3 fields"),
        ("a.csv", b"text,label\ncaf\xe9,1\n", "utf-8"),
        ("a.jsonl", b"{\"text\": \"a\"}\n{broken", "line 2"),
        ("a.txt", b"\n\n", "no samples"),
        ("a.csv", b"Label\n1\n0\n", "no column has a name"),
    ] {
        let error = read(name, bytes, SampleFile::default()).unwrap_err().to_string();
        assert!(error.contains(name) && error.to_lowercase().contains(cause), "{error}");
    }
}

/// The JSON report of a conversion with these samples.
fn report(source: &str, flags: &str, name: &str, samples: String) -> Value {
    let sandbox = Sandbox::new();
    sandbox.write(name, samples);
    sandbox.run(0, &format!("convert @{source} out --tokenizer @models/bert --samples {name} --report r.json {flags}"));
    sandbox.json("r.json")
}

#[test]
fn each_text_with_each_label_makes_the_scores_known() {
    let rows = |labels: &[&str]| {
        labels
            .iter()
            .map(|label| format!("the dog\t{label}\nlate soup\t{label}\n"))
            .fold("text\tlabel\n".to_owned(), |all, rows| all + &rows)
    };
    let classes = report("models/bert", "--batch-size 4 --min-share 1", "a.tsv", rows(&["BAD", "1", "good"]));
    assert_eq!(classes["metrics"]["accuracy"], json!({"reference": 1.0 / 3.0, "onnx": 1.0 / 3.0}));
    assert_eq!((&classes["agreement"]["top_label"], &classes["samples"]), (&json!(1.0), &json!(6)));
    let scores = report("variants/bert-tanh-gelu", "", "a.tsv", "text\tscore\nthe dog\t0.5\nlate soup\t4,5\n".into());
    assert!(
        (scores["metrics"]["pearson"]["onnx"].as_f64().unwrap().abs() - 1.0).abs() < 1e-9
            && scores["agreement"]["rank_correlation"] == 1.0
    );
    let sets = report("variants/bert-quick-gelu", "", "a.tsv", rows(&["bad, good", "[1, 1, 1]"]));
    assert_eq!(
        sets["metrics"]["multi_label_f1"]["onnx"],
        sets["metrics"]["multi_label_f1"]["reference"].as_f64().unwrap()
    );
    let choice = |label| json!({"text": "the", "choices": ["dog", "soup"], "label": label}).to_string();
    assert_eq!(
        report("variants/bert-multiple-choice", "", "a.jsonl", choice(0) + &choice(1))["metrics"]["accuracy"]["onnx"],
        0.5
    );
    let tags =
        ["O", "B-PER", "I-PER", "B-LOC", "I-LOC"].map(|tag| json!({"tokens": ["dog"], "ner_tags": [tag]}).to_string());
    let entities =
        report("variants/bert-token-classification", "", "a.jsonl", tags.concat())["metrics"]["entity_f1"]["onnx"]
            .as_f64()
            .unwrap();
    assert!([0.0, 4.0 / 9.0].contains(&entities), "{entities}");
    assert!(
        report("variants/bert-feature-extraction", "", "a.txt", "a dog\n".into())["agreement"]["cosine"].as_f64()
            > Some(0.999_999)
    );
}

#[test]
fn squad_contexts_are_split_into_windows() {
    let paragraph = |context: String, answer: &str| json!({"context": context, "qas": [{"question": "who?", "answers": [{"text": answer}]}]});
    let squad = json!({"version": "1.1", "data": [{"paragraphs": [paragraph("dog".into(), "Dog!"), paragraph("soup ".repeat(300), "ferry")]}]});
    let found = report(
        "variants/bert-question-answering",
        "--max-length 40 --window-overlap 8",
        "squad.json",
        squad.to_string(),
    );
    assert_eq!(
        (&found["metrics"]["f1"]["onnx"], &found["metrics"]["exact_match"]["reference"], &found["truncated"]),
        (&json!(0.5), &json!(0.5), &json!(0))
    );
}

#[test]
fn a_gate_fails_an_export_that_scores_under_its_share() {
    let sandbox = Sandbox::new();
    sandbox.run(0, "convert @models/bert out --no-verify");
    // Negated logits pick the least likely class.
    crate::spoil::edit_file(&sandbox.path("out"), |model| {
        let nodes = &mut model.graph.as_mut().unwrap().node;
        nodes.last_mut().unwrap().output = vec!["plain".into()];
        nodes.push(lockstep_onnx::proto::Node {
            op_type: "Neg".into(),
            input: vec!["plain".into()],
            output: vec!["logits".into()],
            ..Default::default()
        });
    });
    let gates = (0..3).map(|label| {
        sandbox.write("a.csv", format!("text,label\nthe dog,{label}\n"));
        sandbox.command("verify @models/bert out --atol 100 --samples a.csv --min-share 0.99").output().unwrap()
    });
    let failed: Vec<_> = gates.filter(|output| !output.status.success()).collect();
    assert!(failed.len() == 1 && String::from_utf8_lossy(&failed[0].stdout).contains("accuracy is 0.0000, under 0.99"));
}

proptest! {
    #![proptest_config(support::seeded(300))]

    #[test]
    fn any_bytes_give_samples_or_bad_input(name in "a\\.(csv|tsv|jsonl|txt)", text in r#"(text|label|data|[,;\t\n\r"{}\[\]:é0 a]){0,40}"#) {
        match read(&name, text, SampleFile::default()) {
            Ok(samples) => prop_assert!(samples.iter().all(|sample| !sample.text.first.is_empty())),
            Err(error) => prop_assert_eq!(error.kind(), lockstep::ErrorKind::Input),
        }
    }
}
