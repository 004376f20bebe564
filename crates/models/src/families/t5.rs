//! T5, Flan-T5 and mT5: an encoder and a decoder with RMS norms, no biases, and bucketed relative positions.

use lockstep_graph::{AttentionMask, Tensor};
use lockstep_interface::Task::{self, *};

use super::{Family, Kind};
use crate::pass::Pass;
use crate::relative::Buckets;
use crate::scope::Scope;

pub const T5: Family = Family {
    name: "T5 and Flan-T5",
    model_type: "t5",
    tokenizer_class: "T5Tokenizer",
    defaults: r#"{"d_model": 512, "d_kv": 64, "d_ff": 2048, "num_layers": 6, "num_heads": 8,
        "relative_attention_num_buckets": 32, "relative_attention_max_distance": 128, "layer_norm_epsilon": 1e-6,
        "feed_forward_proj": "relu", "pad_token_id": 0, "decoder_start_token_id": 0, "tie_word_embeddings": true}"#,
    aliases: &[],
    base: "",
    anchor: "encoder.block.0.layer.0.SelfAttention.q.weight",
    tables: &["shared", "encoder.embed_tokens", "decoder.embed_tokens"],
    pooler: None,
    unused: &[".EncDecAttention.relative_attention_bias."],
    pretraining_heads: &["lm_head"],
    heads: &[(Text2textGenerationWithPast, "decoder.")],
    kind: Kind::EncoderDecoder { encoder: stack, decoder: stack },
    takes_segments: |_| false,
    trunk: stack,
    head,
};

pub const MT5: Family = Family {
    name: "mT5",
    model_type: "mt5",
    tokenizer_class: "T5Tokenizer",
    defaults: r#"{"d_model": 512, "d_kv": 64, "d_ff": 1024, "num_layers": 8, "num_heads": 6,
        "relative_attention_num_buckets": 32, "relative_attention_max_distance": 128, "layer_norm_epsilon": 1e-6,
        "feed_forward_proj": "gated-gelu", "pad_token_id": 0, "decoder_start_token_id": 0, "tie_word_embeddings": true}"#,
    head: |w, _, x, _| w.unembed("lm_head", x, &[]),
    ..T5
};

/// The encoder, or with a source to attend to, the decoder.
fn stack<'g>(w: &Scope<'g>, pass: &Pass<'g>) -> Tensor<'g> {
    let (config, decodes) = (w.config(), pass.source.is_some());
    let w = w.at(if decodes { "decoder" } else { "encoder" });
    let (width, heads, epsilon) =
        (config.size("d_model"), config.size("num_heads"), config.number("layer_norm_epsilon"));
    let count = config.table_size("relative_attention_num_buckets");
    let buckets =
        Buckets { count, max_distance: config.table_size("relative_attention_max_distance"), both_ways: !decodes };
    let bias = buckets.bias(&w.at("block.0.layer.0.SelfAttention"), pass, count, heads);
    let sight = AttentionMask { causal: decodes, bias: Some(bias), ..pass.sight() };
    let project =
        |w: &Scope<'g>, name, x| w.linear_with(name, x, heads * config.size("d_kv"), false).split_heads(heads);

    let mut x = w.embed_tokens("embed_tokens", pass.ids, width);
    let layers =
        if decodes { config.layers_or_like("num_decoder_layers", "num_layers") } else { config.layers("num_layers") };
    for index in 0..layers {
        let sublayer = |place: usize, name, x| {
            let w = w.at("block").at(index).at("layer").at(place);
            (w.at(name), w.rms_norm("layer_norm", x, epsilon))
        };
        let (own, input) = sublayer(0, "SelfAttention", pass.hidden(x));
        let mixed = pass.attend(["q", "k", "v"].map(|name| project(&own, name, input)), 1.0, sight);
        x = x + own.linear_with("o", mixed, width, false);
        if decodes {
            let (cross, input) = sublayer(1, "EncDecAttention", x);
            let mixed = pass.attend_to_source(project(&cross, "q", input), 1.0, |source| {
                ["k", "v"].map(|name| project(&cross, name, source))
            });
            x = x + cross.linear_with("o", mixed, width, false);
        }
        let (dense, input) = sublayer(1 + usize::from(decodes), "DenseReluDense", x);
        x = x + feed_forward(&dense, input);
    }
    pass.hidden(w.rms_norm("final_layer_norm", x, epsilon))
}

fn feed_forward<'g>(w: &Scope<'g>, x: Tensor<'g>) -> Tensor<'g> {
    let (config, key) = (w.config(), "feed_forward_proj");
    let kind = config.get(key).as_str().unwrap_or_default();
    let activation = match kind {
        _ if config.has("dense_act_fn") => config.activation("dense_act_fn"),
        "gated-gelu" => config.activation_named(key, "gelu_new"),
        _ => config.activation_named(key, kind.trim_start_matches("gated-")),
    };
    let up = |name| w.linear_with(name, x, config.size("d_ff"), false);
    let activated = |name| w.name("act", activation.of(up(name)));
    let inner = if kind.starts_with("gated-") { activated("wi_0") * up("wi_1") } else { activated("wi") };
    w.linear_with("wo", inner, x.width(), false)
}

fn head<'g>(w: &Scope<'g>, _: &Pass<'g>, x: Tensor<'g>, _: Task) -> Tensor<'g> {
    // transformers 4 scales exactly when the head is tied.
    let key = if w.config().has("scale_decoder_outputs") { "scale_decoder_outputs" } else { "tie_word_embeddings" };
    w.unembed("lm_head", if w.config().flag(key) { x * (x.width() as f64).sqrt().recip() } else { x }, &[])
}
