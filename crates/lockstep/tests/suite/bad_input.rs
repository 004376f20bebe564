//! Bad input is exit 2, with a message that names it.

use proptest::prelude::*;
use serde_json::json;

use crate::support::{self, Sandbox, contents, folders_in};

#[test]
fn a_config_that_does_not_fit_names_its_key_or_tensor() {
    let sandbox = Sandbox::new();
    for (family, setting, named) in [
        ("bert", "model_type=mamba", "modernbert"),
        ("bert", "hidden_act=xielu", "xielu"),
        ("bert", "position_embedding_type=relative_key", "position_embedding_type"),
        ("bert", "is_decoder=true", "is_decoder"),
        ("bert", "num_attention_heads=5", "num_attention_heads"),
        ("bert", "num_hidden_layers=1", "layer.1"),
        ("bert", "num_hidden_layers=1000000000", "1024"),
        ("bert", "hidden_size=99999999999", "hidden_size"),
        ("bert", "intermediate_size=7", "intermediate.dense"),
        ("bert", r#"auto_map={"AutoModel":"x"}"#, "auto_map"),
        ("bert", r#"quantization_config={"quant_method":"gptq"}"#, "gptq"),
        ("xlnet", "attn_type=both", "attn_type"),
        ("gpt2", "add_cross_attention=true", "add_cross_attention"),
        ("gpt2", "tie_word_embeddings=false", "lm_head.weight"),
        ("llama", r#"rope_scaling={"type":"dynamic"}"#, "dynamic"),
        ("llama", "partial_rotary_factor=0.5", "partial_rotary_factor"),
    ] {
        sandbox.refuses(&format!("convert @models/{family} out --set {setting}"), &[named]);
    }
    assert!(!sandbox.path("out").exists());
}

#[test]
fn bad_options_are_named() {
    let sandbox = Sandbox::new();
    for (flags, named) in [
        ("--opset 10", "opset 10"),
        ("--task fill-mask", "cls.predictions"),
        ("--task causal-lm", "is not exported for"),
        ("--rename nothing=x", "nothing"),
        ("--rename logits=input_ids", "input_ids"),
        ("--sequence-length 9999", "--sequence-length"),
        ("--atol NaN", "NaN"),
        ("--tolerance absent=1,1", "absent"),
        ("--report r.pdf", ".html"),
        ("--samples absent.tsv", "absent.tsv"),
        ("--last-logits", "--last-logits"),
    ] {
        sandbox.refuses(&format!("convert @models/bert out {flags}"), &[named]);
    }
}

#[test]
fn a_damaged_or_foreign_file_is_named() {
    let sandbox = Sandbox::with_model("checkpoints");
    let whole = |name: &str| sandbox.read(&format!("model/{name}"));
    let files: [(&str, &[u8], &str); 11] = [
        ("cut.safetensors", &whole("model.safetensors")[..5000], "cut short"),
        ("cut.pt", &whole("lightning.ckpt")[..5000], "cut short"),
        ("cut.bin", &whole("before-1.6.bin")[..5000], "cut short"),
        ("huge.safetensors", b"\xff\xff\xff\x7f\0\0\0\0{}", "header"),
        ("pointer.bin", b"version https://git-lfs.github.com/spec/v1\n", "LFS"),
        ("tf_model.h5", b"\x89HDF\r\n", "TensorFlow"),
        ("flax_model.msgpack", b"\x83\xa4", "Flax"),
        ("model.q4", b"GGUF\x03", "GGUF"),
        ("zero_pp_rank_0_model_states.pt", &whole("deepspeed.pt"), "zero_to_fp32"),
        ("vocab.pt", &whole("list.pt"), "torchtext"),
        ("empty.bin", b"", "is not a"),
    ];
    for (name, bytes, named) in files {
        sandbox.write(&format!("model/{name}"), bytes);
        sandbox.refuses(&format!("convert model/{name} out"), &[name, named]);
    }
    sandbox.refuses("convert model/list.pt out", &["list.pt", "state_dict"]);
    sandbox.refuses("convert model/sparse.pt out", &["sparse"]);
    for (shard, named) in [("gone.bin", "gone.bin"), ("../model/shard-0.bin", "outside its folder")] {
        sandbox.write("model/shards.index.json", json!({"weight_map": {"a": shard}}).to_string());
        sandbox.refuses("convert model/shards.index.json out", &[named]);
    }
    sandbox.write("model/config.json", "[".repeat(100_000));
    sandbox.refuses("convert model out", &["config.json"]);
}

#[test]
fn a_tokenizer_larger_than_the_table_converts_until_a_text_needs_it() {
    let sandbox = Sandbox::with_model("models/bert");
    sandbox.write("model/vocab.txt", [sandbox.read("model/vocab.txt"), b"zebra\n".into()].concat());
    assert!(sandbox.run(0, "convert model out").stderr.contains("warning: the tokenizer has"));
    let rows = sandbox.json("model/config.json")["vocab_size"].to_string();
    sandbox.refuses("verify model out --text zebra", &[&format!("has id {rows}"), &format!("has {rows} rows")]);
}

#[test]
fn a_broken_character_map_is_bad_input() {
    let sandbox = Sandbox::with_model("models/xlnet");
    let mut bytes = sandbox.read("model/spiece.model");
    let middle = bytes.len() / 2;
    bytes[middle..][..100_000].fill(0xff);
    sandbox.write("model/spiece.model", bytes);
    let stderr = sandbox.run(2, "tokenize model --text é").stderr;
    assert!(stderr.starts_with("error: model/spiece.model: the tokenizer is not valid"), "{stderr}");
}

fn ends_in_an_answer(outcome: lockstep::Result<()>) -> bool {
    outcome.map_or_else(|error| error.kind() == lockstep::ErrorKind::Input, |()| true)
}

proptest! {
    #![proptest_config(support::seeded(400))]

    #[test]
    fn no_value_in_a_config_causes_a_panic(family: prop::sample::Index, key: prop::sample::Index, value in prop::sample::select(
        &["0", "1", "2", "3", "-1", "70000", "1e30", "0.5", "null", "true", "\"\"", "[]", "{}", "[1]", "18446744073709551615"][..]
    )) {
        let folder = family.get(&folders_in("models")).clone();
        let keys: Vec<_> = support::open(&folder, None).description.config.keys().cloned().collect();
        let mut model = lockstep::Model::new(&folder);
        model.source.set.push((key.get(&keys).clone(), value.into()));
        let options = lockstep::ExportOptions { optimize: true, ..Default::default() };
        prop_assert!(ends_in_an_answer(lockstep::convert(&model, Sandbox::new().path("out"), &options, None).map(drop)));
    }

    #[test]
    fn no_damage_to_a_file_causes_a_panic(
        source in prop::sample::select(&["models/bert", "models/xlnet", "models/gpt2", "models/llama", "variants/bert-sentence-new"][..]),
        file: prop::sample::Index,
        edits in prop::collection::vec((prop_oneof![0..2000_usize, 0..300_000_usize], any::<u8>()), 1..4),
        cut in prop::option::weighted(0.2, 0..2000_usize),
    ) {
        let sandbox = Sandbox::with_model(source);
        let files: Vec<_> = contents(&sandbox.path("model")).into_iter().filter(|(name, bytes)| !bytes.is_empty() && !name.starts_with("golden")).collect();
        let (name, mut bytes) = file.get(&files).clone();
        let length = bytes.len();
        edits.into_iter().for_each(|(at, byte)| bytes[at % length] = byte);
        bytes.truncate(cut.unwrap_or(length));
        sandbox.write(&format!("model/{name}"), bytes);
        prop_assert!(ends_in_an_answer(lockstep::convert(&lockstep::Model::new(sandbox.path("model")), sandbox.path("out"), &Default::default(), None).map(drop)));
    }
}
