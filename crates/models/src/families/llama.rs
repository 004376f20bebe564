//! Llama: causal layers with RMS norms, rotary positions, grouped heads and gates. Mistral adds a window, Qwen2
//! biases, and Qwen3 a norm on each head.

use lockstep_graph::{AttentionMask, Tensor};
use lockstep_interface::Task::*;

use super::Family;
use super::gpt2::GPT2;
use crate::config::Config;
use crate::pass::Pass;
use crate::rope::Rope;
use crate::scope::Scope;

macro_rules! defaults {
    ($own:literal) => {
        concat!(
            r#"{"hidden_size": 4096, "num_hidden_layers": 32, "num_attention_heads": 32, "hidden_act": "silu",
            "rms_norm_eps": 1e-6, "rope_theta": 10000, "sliding_window": 4096, "max_window_layers": 28, "#,
            $own,
            "}"
        )
    };
}

pub const LLAMA: Family = Family {
    name: "Llama",
    model_type: "llama",
    tokenizer_class: "LlamaTokenizer",
    defaults: defaults!(r#""intermediate_size": 11008, "max_position_embeddings": 2048"#),
    aliases: &[],
    base: "model",
    anchor: "layers.0.self_attn.q_proj.weight",
    tables: &["embed_tokens"],
    unused: &[],
    heads: &[(TextGenerationWithPast, "lm_head."), (TextGeneration, "lm_head."), (TextClassification, "score.")],
    trunk: |w, pass| {
        let [attention_bias, mlp_bias] = ["attention_bias", "mlp_bias"].map(|key| w.config().flag(key));
        trunk(w, pass, Variant { input_bias: attention_bias, output_bias: attention_bias, mlp_bias, ..PLAIN })
    },
    ..GPT2
};

pub const MISTRAL: Family = Family {
    name: "Mistral",
    model_type: "mistral",
    tokenizer_class: "LlamaTokenizer",
    defaults: defaults!(r#""intermediate_size": 14336, "max_position_embeddings": 131072, "num_key_value_heads": 8"#),
    trunk: |w, pass| {
        if w.config().has("layer_types") {
            w.config().refuse("layer_types", "makes this a Ministral, which is not implemented", ());
        }
        trunk(w, pass, Variant { slides: |_, _| true, ..PLAIN })
    },
    ..LLAMA
};

pub const QWEN2: Family = Family {
    name: "Qwen2",
    model_type: "qwen2",
    tokenizer_class: "Qwen2Tokenizer",
    defaults: defaults!(r#""intermediate_size": 22016, "max_position_embeddings": 32768, "num_key_value_heads": 32"#),
    trunk: |w, pass| trunk(w, pass, Variant { input_bias: true, slides: qwen_slides, ..PLAIN }),
    ..LLAMA
};

pub const QWEN3: Family = Family {
    name: "Qwen3",
    model_type: "qwen3",
    tokenizer_class: "Qwen2Tokenizer",
    defaults: defaults!(
        r#""intermediate_size": 22016, "max_position_embeddings": 32768, "num_key_value_heads": 32, "head_dim": 128"#
    ),
    trunk: |w, pass| {
        let bias = w.config().flag("attention_bias");
        trunk(w, pass, Variant { input_bias: bias, output_bias: bias, head_norm: true, slides: qwen_slides, ..PLAIN })
    },
    ..LLAMA
};

struct Variant {
    /// On the queries, keys and values.
    input_bias: bool,
    output_bias: bool,
    mlp_bias: bool,
    head_norm: bool,
    /// Whether a layer sees only `sliding_window` tokens, where that is set.
    slides: fn(&Config<'_>, usize) -> bool,
}

const PLAIN: Variant =
    Variant { input_bias: false, output_bias: false, mlp_bias: false, head_norm: false, slides: |_, _| false };

fn qwen_slides(config: &Config<'_>, layer: usize) -> bool {
    let by_default = layer >= config.optional_size("max_window_layers").unwrap_or(0);
    config.flag("use_sliding_window") && super::slides(config, layer, by_default)
}

fn trunk<'g>(w: &Scope<'g>, pass: &Pass<'g>, variant: Variant) -> Tensor<'g> {
    let config = w.config();
    let (width, inner, epsilon) =
        (config.table_size("hidden_size"), config.size("intermediate_size"), config.number("rms_norm_eps"));
    let heads = config.size("num_attention_heads");
    let shared = if config.has("num_key_value_heads") { config.heads("num_key_value_heads", heads) } else { heads };
    let size = if config.has("head_dim") { config.table_size("head_dim") } else { width / heads };
    let rope = Rope::new(config, pass, size, "rope_parameters", "rope_theta");
    w.cx.facts.borrow_mut().positions = Some(config.size("max_position_embeddings"));

    let mut x = w.embed_tokens("embed_tokens", pass.ids, width);
    for index in 0..config.layers("num_hidden_layers") {
        let w = w.at("layers").at(index);
        let (attention, input) = (w.at("self_attn"), w.rms_norm("input_layernorm", pass.hidden(x), epsilon));
        let project =
            |name, heads| attention.linear_with(name, input, heads * size, variant.input_bias).split_heads(heads);
        let turn = |norm, x| rope.turn(if variant.head_norm { attention.rms_norm(norm, x, epsilon) } else { x });
        let parts = [
            turn("q_norm", project("q_proj", heads)),
            turn("k_norm", project("k_proj", shared)),
            project("v_proj", shared),
        ];
        // transformers' window counts the query itself.
        let window =
            config.optional_size("sliding_window").filter(|_| (variant.slides)(config, index)).map(|size| size - 1);
        let mixed =
            pass.attend(parts, (size as f64).sqrt().recip(), AttentionMask { causal: true, window, ..pass.sight() });
        x = x + attention.linear_with("o_proj", mixed, width, variant.output_bias);

        let (mlp, input) = (w.at("mlp"), w.rms_norm("post_attention_layernorm", x, epsilon));
        let [gate, up] = ["gate_proj", "up_proj"].map(|name| mlp.linear_with(name, input, inner, variant.mlp_bias));
        let gate = mlp.name("act_fn", config.activation("hidden_act").of(gate));
        x = x + mlp.linear_with("down_proj", gate * up, width, variant.mlp_bias);
    }
    pass.hidden(w.rms_norm("norm", x, epsilon))
}
