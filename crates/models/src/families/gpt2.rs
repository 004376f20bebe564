//! GPT-2: causal pre-norm layers with learned positions.

use lockstep_graph::{AttentionMask, Layout, Tensor};
use lockstep_interface::Task::{self, *};

use super::{Family, Kind};
use crate::heads;
use crate::pass::Pass;
use crate::scope::Scope;

pub const GPT2: Family = Family {
    name: "GPT-2",
    model_type: "gpt2",
    tokenizer_class: "GPT2Tokenizer",
    defaults: r#"{"n_positions": 1024, "n_embd": 768, "n_layer": 12, "n_head": 12, "activation_function": "gelu_new",
        "layer_norm_epsilon": 1e-5, "scale_attn_weights": true, "tie_word_embeddings": true}"#,
    aliases: &[
        ("hidden_size", "n_embd"),
        ("max_position_embeddings", "n_positions"),
        ("num_attention_heads", "n_head"),
        ("num_hidden_layers", "n_layer"),
    ],
    base: "transformer",
    anchor: "h.0.attn.c_attn.weight",
    tables: &["wte"],
    pooler: None,
    // Causal masks, which older versions saved.
    unused: &[".attn.bias", ".attn.masked_bias"],
    pretraining_heads: &["lm_head"],
    heads: &[
        (TextGenerationWithPast, "lm_head."),
        (TextGeneration, "lm_head."),
        (TextClassification, "score."),
        (TokenClassification, "classifier."),
    ],
    kind: Kind::Decoder,
    takes_segments: |_| false,
    trunk,
    head,
};

fn trunk<'g>(w: &Scope<'g>, pass: &Pass<'g>) -> Tensor<'g> {
    let config = w.config();
    config.forbid(&["add_cross_attention"]);
    let (width, positions, epsilon) =
        (config.size("n_embd"), config.size("n_positions"), config.number("layer_norm_epsilon"));
    w.cx.facts.borrow_mut().positions = Some(positions);
    let mut x = w.embed_tokens("wte", pass.ids, width) + w.embedding("wpe", pass.positions(), [positions, width]);
    if let Some(segments) = pass.segments {
        w.cx.facts.borrow_mut().segments = 2;
        x = x + w.embed_tokens("wte", segments, width);
    }
    for index in 0..config.layers("n_layer") {
        let w = w.at("h").at(index);
        x = x + attention(&w.at("attn"), pass, w.layer_norm("ln_1", pass.hidden(x), epsilon), index);
        let up = conv1d(&w, "mlp.c_fc", w.layer_norm("ln_2", x, epsilon), config.size_or("n_inner", 4 * width));
        x = x + conv1d(&w, "mlp.c_proj", w.name("mlp.act", config.activation("activation_function").of(up)), width);
    }
    pass.hidden(w.layer_norm("ln_f", x, epsilon))
}

fn attention<'g>(w: &Scope<'g>, pass: &Pass<'g>, x: Tensor<'g>, layer: usize) -> Tensor<'g> {
    let (config, width) = (w.config(), x.width());
    let heads = config.heads("n_head", width);
    let mut scale = if config.flag("scale_attn_weights") { ((width / heads) as f64).sqrt().recip() } else { 1.0 };
    if config.flag("scale_attn_by_inverse_layer_idx") {
        scale /= (layer + 1) as f64;
    }
    let all = conv1d(w, "c_attn", x, 3 * width);
    let parts = [0, 1, 2].map(|part| all.narrow(2, part * width, width).split_heads(heads));
    conv1d(w, "c_proj", pass.attend(parts, scale, AttentionMask { causal: true, ..pass.sight() }), width)
}

/// A linear layer whose weight is stored transposed.
fn conv1d<'g>(w: &Scope<'g>, name: &str, x: Tensor<'g>, outputs: usize) -> Tensor<'g> {
    let (weight, bias) = (w.at(name).weight("weight", &[x.width(), outputs]), w.at(name).weight("bias", &[outputs]));
    w.name(name, x.linear(Layout::InputsFirst, weight, Some(bias)))
}

fn head<'g>(w: &Scope<'g>, pass: &Pass<'g>, x: Tensor<'g>, task: Task) -> Tensor<'g> {
    match task {
        TextClassification => heads::score_last_token(w, pass, x),
        TokenClassification => heads::per_token(w, x, task),
        _ => w.unembed("lm_head", x, &[]),
    }
}
