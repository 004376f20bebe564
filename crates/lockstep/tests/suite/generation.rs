//! `generate` gives transformers' text, and a decoder's folder describes itself to onnxruntime-genai.

use serde_json::{Value, json};

use crate::support::{Sandbox, golden};

#[test]
fn each_setting_gives_transformers_text() {
    for (family, runs) in golden("generated").as_object().unwrap() {
        let sandbox = Sandbox::new();
        sandbox.run(0, &format!("convert @models/{family} out --no-verify"));
        let original = sandbox.read("out/generation_config.json");
        for run in runs.as_array().unwrap() {
            sandbox.write("out/generation_config.json", &original);
            sandbox.edit_json("out/generation_config.json", |settings| {
                settings.as_object_mut().unwrap().extend(run["settings"].as_object().unwrap().clone());
            });
            let prompt = run["prompt"].as_str().unwrap().replace(' ', "~");
            let text = sandbox.run(0, &format!("generate out --text {prompt} --threads 1")).stdout;
            assert_eq!(text.trim(), run["text"].as_str().unwrap().trim(), "{family} with {}", run["settings"]);
        }
    }
}

#[test]
fn a_translator_is_told_both_languages() {
    for (family, run) in golden("translated").as_object().unwrap() {
        let [source, target, prompt, text] =
            ["source", "target", "prompt", "text"].map(|key| run[key].as_str().unwrap());
        let sandbox = Sandbox::new();
        sandbox.run(0, &format!("convert @models/{family} out --no-verify"));
        let flags = format!("--text {} --max-new-tokens 6 --no-repeat-ngram-size 1", prompt.replace(' ', "~"));
        let command = format!("generate out {flags} --source-language {source} --target-language");
        assert_eq!(sandbox.run(0, &format!("{command} {target}")).stdout.trim(), text.trim(), "{family}");
        sandbox.refuses(&format!("{command} german"), &["german"]);

        sandbox.edit_json("out/tokenizer_config.json", |settings| settings["src_lang"] = source.into());
        let row = sandbox.run(0, &format!("tokenize out --text {}", prompt.replace(' ', "~"))).stdout;
        assert_eq!(serde_json::from_str::<Value>(&row).unwrap()["input_ids"], run["ids"], "{family}");
    }
}

#[test]
fn a_flag_takes_the_place_of_the_models_setting() {
    let sandbox = Sandbox::new();
    sandbox.run(0, "convert @models/t5 out --no-verify");
    let text =
        |flags: &str| sandbox.run(0, &format!("generate out --text the~ferry --max-new-tokens 10 {flags}")).stdout;
    let (greedy, by_flags) = (text(""), text("--num-beams 3 --no-repeat-ngram-size 1"));
    assert_ne!(greedy, by_flags);
    sandbox.edit_json("out/generation_config.json", |settings| {
        (settings["num_beams"], settings["no_repeat_ngram_size"]) = (3.into(), 1.into());
    });
    assert_eq!((text(""), text("--num-beams 1 --no-repeat-ngram-size 0")), (by_flags, greedy));
    sandbox.refuses("generate out --text a --num-beams 2 --sample", &["sampling"]);
    sandbox.refuses("generate out --text a --num-beams 0", &["num_beams"]);
}

#[test]
fn a_chat_goes_through_the_template_and_a_blank_answer_gets_the_hint() {
    let sandbox = Sandbox::new();
    sandbox.run(0, "convert @models/gpt2 out --no-verify");
    sandbox.refuses("generate out --text a --chat", &["no chat template"]);
    sandbox.refuses("generate out --text a --system b", &["--chat"]);
    let template =
        "{% for m in messages %}{{ m.role }}:{{ m.content }};{% endfor %}{% if add_generation_prompt %}bot:{% endif %}";
    sandbox.write("out/chat_template.jinja", template);
    let run = |flags: &str| sandbox.run(0, &format!("generate out --max-new-tokens 9 --repetition-penalty 9 {flags}"));
    assert_eq!(run("--chat --system rain --text dog").stdout, run("--text system:rain;user:dog;bot:").stdout);
    assert_ne!(run("--chat --text dog").stdout, run("--text dog").stdout);

    assert!(!run("--text dog").stderr.contains("--chat"));
    sandbox.edit_json("out/generation_config.json", |settings| settings["eos_token_id"] = (0..300).collect());
    assert!(run("--text dog").stderr.contains("pass --chat"));
}

#[test]
fn spaces_before_punctuation_are_cleaned_up_where_the_tokenizer_says_so() {
    let sandbox = Sandbox::new();
    sandbox.run(0, "convert @models/t5 out --no-verify");
    let pieces = sandbox.json("out/tokenizer.json")["model"]["vocab"].clone();
    let id = |piece: &str| pieces.as_array().unwrap().iter().position(|entry| entry[0] == piece).unwrap();
    sandbox.edit_json("out/generation_config.json", |settings| {
        settings["forced_bos_token_id"] = id("a").into();
        settings["sequence_bias"] = json!([[[id("a"), id("▁")], 99.0], [[id("▁"), id(".")], 99.0]]);
    });
    for (cleans_up, expected) in [(false, "a .\n"), (true, "a.\n")] {
        sandbox
            .edit_json("out/tokenizer_config.json", |config| config["clean_up_tokenization_spaces"] = cleans_up.into());
        assert_eq!(sandbox.run(0, "generate out --text dog --max-new-tokens 3").stdout, expected);
    }
}

#[test]
fn only_a_decoder_with_a_cache_gets_a_genai_config() {
    let sandbox = Sandbox::new();
    sandbox.run(0, "convert @models/llama out --no-verify --layout hub --dtype int8,int4 --rename input_ids=ids");
    let (config, genai) = (sandbox.json("out/config.json"), sandbox.json("out/genai_config.json"));
    let decoder = &genai["model"]["decoder"];
    assert_eq!(
        [&decoder["filename"], &decoder["inputs"]["input_ids"]],
        [&json!("onnx/model_quantized.onnx"), &json!("ids")]
    );
    for key in ["num_hidden_layers", "num_key_value_heads", "num_attention_heads", "hidden_size"] {
        assert_eq!(decoder[key], config[key], "{key}");
    }
    assert_eq!(genai["search"]["past_present_share_buffer"], Value::Bool(false));
    sandbox.run(0, "convert @models/llama out --no-verify --task text-generation");
    assert!(!sandbox.path("out/genai_config.json").exists());
}
