//! ModernBERT: pre-norm layers with rotary positions, most of which see only a window.

use lockstep_graph::{AttentionMask, Tensor};
use lockstep_interface::Task::{self, *};

use super::Family;
use super::bert::BERT;
use crate::heads;
use crate::pass::Pass;
use crate::rope::Rope;
use crate::scope::Scope;

pub const MODERNBERT: Family = Family {
    name: "ModernBERT",
    model_type: "modernbert",
    tokenizer_class: "PreTrainedTokenizerFast",
    defaults: r#"{"hidden_size": 768, "intermediate_size": 1152, "num_hidden_layers": 22, "num_attention_heads": 12,
        "hidden_activation": "gelu", "max_position_embeddings": 8192, "norm_eps": 1e-5, "pad_token_id": 50283,
        "global_attn_every_n_layers": 3, "local_attention": 128, "global_rope_theta": 160000, "local_rope_theta": 10000,
        "decoder_bias": true, "classifier_activation": "gelu", "tie_word_embeddings": true}"#,
    base: "model",
    anchor: "layers.0.attn.Wqkv.weight",
    tables: &["embeddings.tok_embeddings"],
    pooler: None,
    pretraining_heads: &["head", "decoder"],
    heads: &[
        (FillMask, "decoder."),
        (TextClassification, "classifier."),
        (TokenClassification, "classifier."),
        (QuestionAnswering, "classifier."),
        (MultipleChoice, "classifier."),
    ],
    takes_segments: |_| false,
    trunk,
    head,
    ..BERT
};

fn trunk<'g>(w: &Scope<'g>, pass: &Pass<'g>) -> Tensor<'g> {
    let config = w.config();
    let (width, inner) = (config.table_size("hidden_size"), config.size("intermediate_size"));
    let heads = config.heads("num_attention_heads", width);
    w.cx.facts.borrow_mut().padding_may_see_nothing = true;
    w.cx.facts.borrow_mut().positions = Some(config.size("max_position_embeddings"));
    let rope = |key, theta_key| Rope::new(config, pass, width / heads, key, theta_key);
    let global = (rope("rope_parameters.full_attention", "global_rope_theta"), None);
    // In transformers 4, null means that local layers share the global base.
    let local_theta = if config.has("local_rope_theta") { "local_rope_theta" } else { "global_rope_theta" };
    let local = (rope("rope_parameters.sliding_attention", local_theta), Some(config.size("local_attention") / 2));

    let mut x = norm(w, "embeddings.norm", w.embed_tokens("embeddings.tok_embeddings", pass.ids, width));
    for index in 0..config.layers("num_hidden_layers") {
        let w = w.at("layers").at(index);
        let by_default = !index.is_multiple_of(config.size("global_attn_every_n_layers"));
        let (rope, window) = if super::slides(config, index, by_default) { local } else { global };
        let linear = |name, x, outputs, bias| w.linear_with(name, x, outputs, config.flag(bias));

        pass.hidden(x);
        let all =
            linear("attn.Wqkv", if index == 0 { x } else { norm(&w, "attn_norm", x) }, 3 * width, "attention_bias");
        let [query, key, value] = [0, 1, 2].map(|part| all.narrow(2, part * width, width).split_heads(heads));
        let scale = ((width / heads) as f64).sqrt().recip();
        let mixed =
            pass.attend([rope.turn(query), rope.turn(key), value], scale, AttentionMask { window, ..pass.sight() });
        x = x + linear("attn.Wo", mixed, width, "attention_bias");

        let both = linear("mlp.Wi", norm(&w, "mlp_norm", x), 2 * inner, "mlp_bias");
        let up = config.activation("hidden_activation").of(both.narrow(2, 0, inner)) * both.narrow(2, inner, inner);
        x = x + linear("mlp.Wo", up, width, "mlp_bias");
    }
    pass.hidden(norm(w, "final_norm", x))
}

fn norm<'g>(w: &Scope<'g>, name: &str, x: Tensor<'g>) -> Tensor<'g> {
    w.layer_norm_with(name, x, w.config().number("norm_eps"), w.config().flag("norm_bias"))
}

fn head<'g>(w: &Scope<'g>, pass: &Pass<'g>, x: Tensor<'g>, task: Task) -> Tensor<'g> {
    let config = w.config();
    let x = match (task, config.choice("classifier_pooling", &["cls", "mean"])) {
        (TextClassification | MultipleChoice, "mean") => heads::mean(x, pass.real()),
        (TextClassification, _) => x.pick(0),
        (MultipleChoice, _) => x.pick(heads::first(pass.real())),
        _ => x,
    };
    let x = w.linear_with("head.dense", x, x.width(), config.flag("classifier_bias"));
    let x = norm(w, "head.norm", config.activation("classifier_activation").of(x));
    match task {
        FillMask => w.unembed("decoder", x, if config.flag("decoder_bias") { &["decoder.bias"] } else { &[] }),
        _ => w.project("classifier", x, true),
    }
}
