//! XLNet's query stream, its memory and its beam head, through the commands.

use serde_json::{Value, json};

use crate::patch;
use crate::support::{Sandbox, testdata};

const STREAMS: &str = "perm_mask,target_mapping";

fn convert(variant: &str, flags: &str) -> Sandbox {
    let sandbox = Sandbox::with_model(&format!("variants/xlnet-{variant}"));
    for name in ["spiece.model", "tokenizer_config.json"] {
        if let Ok(bytes) = std::fs::read(testdata(&format!("models/xlnet/{name}"))) {
            sandbox.write(&format!("model/{name}"), bytes);
        }
    }
    sandbox.run(0, &format!("convert model out --longest 24 {flags}"));
    sandbox
}

#[test]
fn an_export_that_ignores_one_of_the_inputs_fails() {
    let sandbox = convert("streams-with-mems", &format!("--inputs {STREAMS},mems"));
    let (file, right) = (sandbox.path("out/model.onnx"), sandbox.read("out/model.onnx"));
    sandbox.run(0, &format!("record model recording --longest 24 --inputs {STREAMS},mems"));
    for reference in ["model", "recording"] {
        sandbox.write("out/model.onnx", &right);
        sandbox.run(0, &format!("verify {reference} out"));
        for input in ["perm_mask", "target_mapping", "mems.0", "mems.1"] {
            sandbox.write("out/model.onnx", &right);
            patch::zero_input(&file, input);
            sandbox.run(1, &format!("verify {reference} out"));
        }
    }
}

#[test]
fn the_inputs_work_with_every_option() {
    for flags in ["--optimize", "--opset 23", "--dtype fp16,int8,int4", "--input-type int32 --sequence-length 12"] {
        convert("streams-with-mems", &format!("--inputs {STREAMS},mems {flags}"));
    }
    convert("streams", "--inputs target_mapping --optimize");
    convert("bi-data", "--optimize");
}

#[test]
fn generate_gives_transformers_text() {
    for (has_mems, inputs) in [(false, STREAMS.to_owned()), (true, format!("{STREAMS},mems"))] {
        let sandbox = convert("streams-with-mems", &format!("--inputs {inputs}"));
        let golden = sandbox.json("model/golden-generated.json");
        sandbox.write("prompt.txt", golden["prompt"].as_str().unwrap());
        for expected in golden["texts"].as_array().unwrap().iter().filter(|each| each["mems"] == has_mems) {
            let flags = format!("--max-new-tokens {} --num-beams {}", golden["new_tokens"], expected["beams"]);
            let printed = sandbox.run(0, &format!("generate out --samples prompt.txt {flags}")).stdout;
            assert_eq!(printed.trim(), expected["text"].as_str().unwrap().trim(), "{expected}");
        }
    }
    convert("streams", "").refuses("generate out --text rain", &["--inputs"]);
}

#[test]
fn inputs_that_a_model_cannot_take_are_refused() {
    Sandbox::with_model("models/bert").refuses("convert model out --inputs mems", &["XLNet"]);
    Sandbox::with_model("models/xlnet").refuses("convert model out --inputs target_mapping", &["text-generation"]);
}

#[test]
fn a_beam_head_with_other_indices_fails() {
    for output in ["start_top_index", "end_top_index"] {
        let sandbox = convert("beams", "");
        patch::output(&sandbox.path("out/model.onnx"), output, |patch, index| {
            let one = patch.int(1);
            patch.op("Add", &[index, &one])
        });
        sandbox.run(1, "verify model out --longest 24");
    }
}

#[test]
fn the_beam_head_is_scored_by_the_answer_that_run_gives() {
    let sandbox = convert("beams", "--optimize");
    let contexts =
        ["rain", "the ferry left the harbour late", "nobody enjoyed the soup at the harbour, so the ferry left"];
    let mut samples: Vec<_> = contexts.iter().map(|context| json!({"question": "who", "context": context})).collect();
    sandbox.write_lines("questions.jsonl", &samples);
    let printed = sandbox.run(0, "run out --samples questions.jsonl --json").stdout;
    let mut answered = 0;
    for (sample, line) in samples.iter_mut().zip(printed.lines()) {
        let answer = serde_json::from_str::<Value>(line).unwrap()["answer"].as_str().unwrap().to_owned();
        assert!(sample["context"].as_str().unwrap().contains(&answer));
        answered += usize::from(!answer.is_empty());
        sample["answers"] = json!([answer]);
    }
    assert!(answered > 0);
    sandbox.write_lines("answers.jsonl", &samples);
    let printed = sandbox.run(0, "verify model out --longest 24 --samples answers.jsonl --min f1=0.01").stdout;
    assert!(printed.contains("exact_match"), "{printed}");
}
