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
    assert_eq!(pairs("bare.tsv", "1\t\"Good\", café\n0\tbad\n", by_number(2, 1)), expected);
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

fn texts(name: &str, bytes: impl AsRef<[u8]>) -> Vec<String> {
    pairs(name, bytes, SampleFile::default()).into_iter().map(|(text, _)| text).collect()
}

fn by_number(text: usize, label: usize) -> SampleFile {
    SampleFile { text_column: Some(text.to_string()), label_column: Some(label.to_string()), ..SampleFile::default() }
}

/// A header and rows as Python's `csv` writes them.
fn table(texts: &[String], separator: char) -> String {
    let mut table = format!("text{separator}label\r\n");
    for text in texts {
        let needs_quotes = text.contains([separator, '"', '\n', '\r']);
        let field = if needs_quotes { format!("\"{}\"", text.replace('"', "\"\"")) } else { text.clone() };
        table += &format!("{field}{separator}1\r\n");
    }
    table
}

#[test]
fn an_ambiguous_file_gets_a_message_with_the_cause() {
    for (name, bytes, cause) in [
        ("a.csv", &b"tweet,mood\nhello,1\n"[..], "no column has a name"),
        ("a.csv", b"text,label\nhello, you,1\n", "line 2 has 3 fields"),
        ("a.csv", b"tweet,mood\nhello, you,1\na, b, c,0\n", "no column has a name"),
        ("a.txt", b"id,text\n1,hello\n2,hello, you\n", "line 3 has 3 fields"),
        ("a.csv", b"id,text\n1,Two\nlines\n", "line 3 has 1 fields"),
        ("a.csv", b"text,label\ncaf\xe9,1\n", "line 2 is not valid utf-8"),
        ("a.csv", b"Label\n1\n0\n", "no column has a name"),
        ("a.csv", b"first,1\ntext,label\nsecond,0\n", "line 2 looks like the header"),
        ("a.csv", b"text,label\nFirst,1\n\"An opening,0\nThird,1\n", "line 3: a field opens with a quote"),
        ("a.csv", b"text,label\n\"One,1\nTwo,0\n\"Three,1\n", "line 2: a field opens with a quote"),
        ("a.csv", b"tokens,tags\n\"['a', 'b']\",O O\n", "line 2: its words are a list"),
        ("a.tsv", b"text\tlabel\n\"One\t1\nTwo\t0\nThree\"\t1\n", "line 2: a quote opens there"),
        ("a.tsv", b"text\tlabel\n\"A \"\"b\"\"\"\t1\n\"C\" d\t0\n", "line 2 has quotes around a field, but line 3"),
        ("a.tsv", b"text\tlabel\n\"C\" d\t0\n\"Two\nlines\"\t1\n", "line 3 has quotes around a field, but line 2"),
        ("a.tsv", b"It crashes\tbug\nHelp\tquestion\nDark mode\tfeature\n", "no column has a name"),
        ("a.tsv", b"How do I log in\tquestion\nIt crashes\tbug\n", "no column has a name"),
        ("a.jsonl", b"{\"text\": \"a\"}\n{broken", "line 2"),
        ("a.jsonl", b"{\"text\": \"a\"}\n{\"text\": \"b}\n{\"text\": \"c\"}\n", "line 2"),
        ("a.jsonl", b"{\"text\": \"a\"}\n\n{\"text\": [\"b c\", \"d\"]}", "line 3, record 2: its text is a list"),
        ("a.json", b"[{\"text\": \"a\"},\n", "line 2 is not valid json"),
        ("a.json", b"{\"text\": [\"a\", \"b\"], \"label\": [0, 1]}", "may be one text's words"),
        ("a.json", b"{\"text\": [\"a b\", \"c\"], \"label\": [0]}", "does not have the same rows"),
        ("a.conll", b"Odile B-PER\nrows\n", "line 2 has 1 fields"),
        ("a.conll", b"1 Odile B-PER\n2 rows O\n", "number the words"),
        ("a.txt", b"\n\n", "no samples"),
    ] {
        let error = read(name, bytes, SampleFile::default()).unwrap_err().to_string();
        assert!(error.contains(name) && error.to_lowercase().contains(cause), "{cause}: {error}");
    }
    let error = read("a.csv", "dog;0,5\nsoup;4,5\n", by_number(1, 2)).unwrap_err().to_string();
    assert!(error.contains("line 1: the separator may be"), "{error}");
}

#[test]
fn a_text_is_never_taken_for_the_header() {
    for tricky in ["Good price, content, and delivery", "News | Review | Film", "Text; label; more", "review"] {
        let all = ["First", tricky, "Red, green | blue; or grey", "Last"].map(String::from);
        for (name, separator) in [("a.tsv", '\t'), ("a.csv", ','), ("a.txt", ';')] {
            assert_eq!(texts(name, table(&all, separator)), all, "{name}");
        }
        assert_eq!(texts("a.txt", all.join("\n")), all);
        assert_eq!(texts("a.csv", all.join("\n").replace(", g", " g").replace(['|', ';'], "")).len(), 4);
    }
    assert_eq!(pairs("a.tsv", "2\tHow do I log in\n1\tquestion\n", by_number(2, 1)).len(), 2);
}

#[test]
fn titles_and_a_repeated_header_are_not_samples() {
    for text in [
        "Review, 2024\ntext\tlabel\ndog\t1\nsoup\t0\n",
        "Review\n\ntext,label\ndog,1\nsoup,0\n",
        "Author,Odile\n\ntext,label\ndog,1\nsoup,0\n",
        "\"Pets\" and food\nid,text\n1,dog\n2, \"soup\"\n",
        "Pets and food\n\ntext\n\"dog\"\nsoup\n",
        "text,label\rdog,1\rtext,label\rsoup\r",
    ] {
        assert_eq!(texts("a.csv", text), ["dog", "soup"], "{text}");
    }
}

#[test]
fn one_rule_for_quotes_holds_for_a_whole_tsv_file() {
    let plain = "A plain sentence\t1\n".repeat(9000);
    let enclosed = texts("a.tsv", format!("text\tlabel\n{plain}\"He said \"\"no\"\"\"\t1\n\"Two\nlines\"\t0\n"));
    assert_eq!(enclosed[9000..], ["He said \"no\"", "Two\nlines"]);

    let literal = format!("text\tlabel\n\"Hello\"\t1\n{plain}\"An opening\t0\nLast\t1\n");
    let all = texts("a.tsv", &literal);
    assert_eq!([&all[0], &all[9001], &all[9002]], ["\"Hello\"", "\"An opening", "Last"]);
    assert_eq!(pairs("a.tsv", literal, SampleFile { limit: Some(1), ..SampleFile::default() })[0].0, "\"Hello\"");
}

#[test]
fn json_by_columns_is_read_as_its_rows() {
    let expected = [("a dog", "1"), ("soup", "0")].map(|(text, label)| (text.to_owned(), label.to_owned()));
    for columns in [
        json!({"text": ["a dog", "soup"], "label": [1, 0], "name": "pets"}),
        json!({"text": {"7": "a dog", "3": "soup"}, "label": {"7": 1, "3": 0}}),
        json!({"tokens": [["a", "dog"], ["soup"]], "label": [1, 0]}),
    ] {
        assert_eq!(pairs("a.json", format!("{columns:#}"), SampleFile::default()), expected, "{columns}");
    }
    assert_eq!(texts("a.json", json!({"tokens": ["a", "dog"], "tags": [0, 0]}).to_string()), ["a dog"]);
}

#[test]
fn pythons_nan_is_a_missing_value_and_a_word_in_a_text() {
    let rows =
        "{\"text\": \"NaN\", \"score\": NaN, \"weight\": -Infinity}\n{\"text\": NaN}\n{\"text\": \"b\", \"score\": 2}";
    let samples = read("a.jsonl", rows, SampleFile::default()).unwrap();
    let found: Vec<_> = samples.iter().map(|sample| json!([sample.text.first, sample.label])).collect();
    assert_eq!(found, [json!(["NaN", null]), json!(["b", 2])]);
}

#[test]
fn conll_gives_a_sample_for_each_sentence() {
    let universal = |line: &str| format!("{}\t_\t_\t_\t_\t_\t_\n", line.replace(' ', "\t"));
    let universal =
        ["1-2 Odile# _ _", "1 Odile _ B-PER", "2 # _ O"].map(universal).concat() + "\n" + &universal("1 Skye _ B-LOC");
    for (name, text) in [
        ("dev.conll", "Odile\tB-PER\n#\tO\n\nSkye\tB-LOC\n"),
        ("dev.tsv", "word\ttag\r\nOdile\tB-PER\r\n#\tO\r\n\r\n\r\nSkye\tB-LOC"),
        ("dev.txt", "-DOCSTART- -X- -X- O\n\nOdile NNP I-NP B-PER\n# # I-NP O\n\n# id = 2\nSkye NNP I-NP B-LOC\n\n"),
        ("dev.conllu", &format!("# text = Odile#\n{universal}")),
    ] {
        let samples = read(name, text, SampleFile::default()).unwrap();
        let found: Vec<_> = samples.iter().map(|sample| json!([sample.words, sample.label])).collect();
        assert_eq!(found, [json!([["Odile", "#"], ["B-PER", "O"]]), json!([["Skye"], ["B-LOC"]])], "{name}");
    }
    assert_eq!(read("a.txt", "Odile NNP B-PER\n", by_number(1, 2)).unwrap()[0].label, json!(["NNP"]));
    assert_eq!(texts("a.txt", "Take plan B\nVitamin E\n"), ["Take plan B", "Vitamin E"]);
}

#[test]
fn what_is_past_a_limit_is_refused_with_its_line() {
    for (name, text, cause) in [
        ("a.txt", format!("short\n{}", "a ".repeat(1 << 20)), "line 2: its length is over the limit of 1024 KiB"),
        ("a.txt", format!("short\n{}", "!".repeat(1_000_000)), "line 2: a sample's text is over the limit of 512 KiB"),
        ("a.csv", format!("text,label\n\"open,1\n{}\",1", "row,1\n".repeat(200_000)), "line 2: a field opens"),
        ("a.jsonl", format!("\"short\"\n\"{}\"", "a ".repeat(5 << 20)), "line 2: the record is over the limit"),
        ("a.conll", "word O\n".repeat(200_000), "line 1: the sentence is over the limit"),
    ] {
        let error = read(name, text, SampleFile::default()).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
    let record = json!({"text": "dog", "note": "a".repeat(100_000)});
    assert_eq!(texts("a.json", json!({"data": vec![record; 100]}).to_string()).len(), 100);
}

#[cfg(unix)]
#[test]
fn each_reading_of_a_pipe_starts_at_its_start() {
    use std::io::Write;
    use std::os::fd::AsRawFd;

    let (pipe, mut writer) = std::io::pipe().unwrap();
    let expected: Vec<_> = (0..9000).map(|number| format!("Text \"{number}\"")).collect();
    let bytes = table(&expected, ',');
    std::thread::spawn(move || writer.write_all(bytes.as_bytes()));

    let file = SampleFile { path: format!("/dev/fd/{}", pipe.as_raw_fd()).into(), ..SampleFile::default() };
    for limit in [1, 9000, 9000] {
        let mut found = Vec::new();
        let mut keep = |sample: Sample| {
            found.push(sample.text.first);
            Ok(())
        };
        SampleFile { limit: Some(limit), ..file.clone() }.for_each(&mut keep).unwrap();
        assert_eq!(found, expected[..limit]);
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
    let choice = |label| json!({"text": "the", "choices": ["dog", "soup"], "label": label}).to_string();
    assert_eq!(
        report("variants/bert-multiple-choice", "", "a.jsonl", choice(0) + &choice(1))["metrics"]["accuracy"]["onnx"],
        0.5
    );
    assert!(
        report("variants/bert-feature-extraction", "", "a.txt", "a dog\n".into())["agreement"]["cosine"].as_f64()
            > Some(0.999_999)
    );
}

/// The report for a classifier whose logits are `logits` whatever it is given.
fn report_of_constant(source: &str, logits: &[f32], name: &str, samples: &str) -> Value {
    let sandbox = Sandbox::with_model(source);
    sandbox.edit_weights(|name, _, values| match name {
        "classifier.weight" => values.fill(0.0),
        "classifier.bias" => values.copy_from_slice(logits),
        _ => {}
    });
    sandbox.write(name, samples);
    sandbox.run(0, &format!("convert model out --tokenizer @models/bert --samples {name} --report r.json"));
    sandbox.json("r.json")
}

fn on_both_sides(score: f64) -> Value {
    json!({"reference": score, "onnx": score})
}

#[test]
fn multi_label_f1_is_a_micro_average() {
    // The model says bad and good: 4 of its 6 labels are right, and they are 4 of the 6 that are.
    let samples = "text\tlabel\na dog\tbad, good\nsoup\t[1, 1, 1]\nrain\tfair\nferry\tN/A\n";
    let found = report_of_constant("variants/bert-quick-gelu", &[1.0, -1.0, 1.0], "a.tsv", samples);
    assert_eq!(found["metrics"]["multi_label_f1"], on_both_sides(8.0 / 12.0));
}

#[test]
fn entity_f1_counts_whole_entities() {
    // The model says I-PER, so each sentence is one person: 1 of its 2 entities is right, and 1 of the 3 that are.
    let samples = "the B-PER\ndog I-PER\n\nlate B-PER\nsoup B-LOC\n\nrain _\n";
    let found =
        report_of_constant("variants/bert-token-classification", &[0.0, 0.0, 1.0, 0.0, 0.0], "a.conll", samples);
    assert_eq!((&found["metrics"]["entity_f1"], &found["samples"]), (&on_both_sides(2.0 / 5.0), &json!(3)));
}

#[test]
fn unlabelled_rows_are_run_and_not_scored() {
    let samples = "text,label\na,good\nb,bad\nc,-1\nd,NaN\ne,\nf\ng,None\n";
    let found = report_of_constant("models/bert", &[0.0, 0.0, 1.0], "a.csv", samples);
    assert_eq!((&found["metrics"]["accuracy"], &found["samples"]), (&on_both_sides(0.5), &json!(7)));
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
    assert!(
        failed.len() == 1 && String::from_utf8_lossy(&failed[0].stdout).contains("accuracy is 0, and --min-share 0.99")
    );
}

proptest! {
    #![proptest_config(support::seeded(300))]

    #[test]
    fn a_written_table_is_read_back_or_refused(
        all in prop::collection::vec(r#"[a"](text|label|[,;|\t\n" é]){0,8}[b"]"#, 1..6),
        separator in prop::sample::select(&[',', ';', '|', '\t'][..]),
    ) {
        match read("a.csv", table(&all, separator), SampleFile::default()) {
            Ok(samples) => prop_assert_eq!(samples.into_iter().map(|sample| sample.text.first).collect::<Vec<_>>(), all),
            // Only between tabs can a quote have two meanings.
            Err(error) => prop_assert!(separator == '\t' && error.to_string().contains("also a whole row"), "{error}"),
        }
    }

    #[test]
    fn any_bytes_give_samples_or_bad_input(name in "a\\.(csv|tsv|jsonl|txt|conll|conllu)", text in r#"(text|label|data|[,;\t\n\r"{}\[\]:é0 aO#\\]){0,40}"#) {
        match read(&name, text, SampleFile::default()) {
            Ok(samples) => prop_assert!(samples.iter().all(|sample| !sample.text.first.is_empty())),
            Err(error) => prop_assert_eq!(error.kind(), lockstep::ErrorKind::Input),
        }
    }
}
