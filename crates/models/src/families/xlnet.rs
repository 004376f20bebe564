//! XLNet's content stream: attention with terms for relative positions and for segments.

use lockstep_error::Error;
use lockstep_graph::{AttentionMask, Dtype, Layout, Tensor, Unary, shape};
use lockstep_interface::Task::{self, *};

use super::{Family, Kind};
use crate::heads;
use crate::pass::Pass;
use crate::scope::Scope;

pub const XLNET: Family = Family {
    name: "XLNet",
    model_type: "xlnet",
    tokenizer_class: "XLNetTokenizer",
    defaults: r#"{"d_model": 1024, "n_layer": 24, "n_head": 16, "d_inner": 4096, "ff_activation": "gelu",
        "layer_norm_eps": 1e-12, "summary_type": "last", "summary_use_proj": true, "summary_activation": "tanh",
        "pad_token_id": 5, "tie_word_embeddings": true}"#,
    aliases: &[("hidden_size", "d_model"), ("num_attention_heads", "n_head"), ("num_hidden_layers", "n_layer")],
    base: "transformer",
    anchor: "layer.0.rel_attn.q",
    tables: &["word_embedding"],
    pooler: None,
    // The first belongs to the query stream, and the others are read only with `token_type_ids`.
    unused: &[".mask_emb", ".r_s_bias", ".seg_embed"],
    pretraining_heads: &["lm_loss"],
    heads: &[
        (TextGeneration, "lm_loss."),
        (TextClassification, "logits_proj."),
        (TokenClassification, "classifier."),
        (QuestionAnswering, "qa_outputs."),
        (MultipleChoice, "logits_proj."),
    ],
    kind: Kind::Encoder,
    takes_segments: |_| true,
    trunk,
    head,
};

fn trunk<'g>(w: &Scope<'g>, pass: &Pass<'g>) -> Tensor<'g> {
    let config = w.config();
    config.forbid(&["bi_data"]);
    config.choice("attn_type", &["bi"]);
    // Segments are only compared, and the tokenizer uses four.
    w.cx.facts.borrow_mut().segments *= 4;
    let (width, epsilon) = (config.table_size("d_model"), config.number("layer_norm_eps"));
    let distances = distance_embeddings(w, pass, width);
    let x = pass.hidden(w.embed_tokens("word_embedding", pass.ids, width));
    (0..config.layers("n_layer")).fold(x, |x, index| {
        let w = w.at("layer").at(index);
        let x = w.layer_norm("rel_attn.layer_norm", attention(&w.at("rel_attn"), pass, x, distances) + x, epsilon);
        let up = config.activation("ff_activation").of(w.linear("ff.layer_1", x, config.size("d_inner")));
        let up = w.name("ff.activation_function", up);
        pass.hidden(w.layer_norm("ff.layer_norm", w.linear("ff.layer_2", up, width) + x, epsilon))
    })
}

/// `[1, 2 * tokens, width]`: sinusoids of how far a key stands before its query, from `tokens` down to `1 - tokens`.
fn distance_embeddings<'g>(w: &Scope<'g>, pass: &Pass<'g>, width: usize) -> Tensor<'g> {
    let mut distances = w.g.int(pass.tokens()) - w.g.range(pass.tokens() * 2);
    if let Some(furthest) = w.config().optional_size("clamp_len") {
        distances = distances.clamp(-(furthest as i64), furthest);
    }
    let frequencies = (0..width / 2).map(|pair| f64::from(1.0 / 1e4_f32.powf((2 * pair) as f32 / width as f32)));
    let angles = distances.cast(Dtype::Float).unsqueeze(1) * w.g.floats(frequencies, &[width / 2]);
    w.g.concat(&[angles.unary(Unary::Sin), angles.unary(Unary::Cos)], 1).unsqueeze(0)
}

fn attention<'g>(w: &Scope<'g>, pass: &Pass<'g>, x: Tensor<'g>, distances: Tensor<'g>) -> Tensor<'g> {
    let (width, heads) = (x.width(), w.config().heads("n_head", x.width()));
    let size = width / heads;
    let matrix = |name| w.weight_as(name, &[width, heads, size], &[width, width]);
    let project =
        |name, x: Tensor<'g>| w.name(name, x.linear(Layout::InputsFirst, matrix(name), None)).split_heads(heads);
    let [query, key, value] = ["q", "k", "v"].map(|name| project(name, x));
    let query_plus = |name| query + w.weight_as(name, &[heads, size], &[heads, 1, size]);

    let mut bias = by_key(query_plus("r_r_bias").matmul(project("r", distances).permute(&[0, 1, 3, 2])));
    if let Some(segments) = pass.segments {
        let both = query_plus("r_s_bias").matmul(w.weight("seg_embed", &[2, heads, size]).permute(&[1, 2, 0]));
        let same = segments.unsqueeze(2).equals(segments.unsqueeze(1)).unsqueeze(1);
        bias = bias + same.select(both.narrow(3, 0, 1), both.narrow(3, 1, 1));
    }
    let scale = (size as f64).sqrt().recip();
    let sight = AttentionMask { sees_self: true, bias: Some(bias * scale), ..pass.sight() };
    let mixed = pass.attend([query_plus("r_w_bias"), key, value], scale, sight);
    w.name("o", mixed.linear(Layout::OutputsFirst, matrix("o"), None))
}

/// Turns each query's scores by distance into scores by key. Each row has to start one place further left than the
/// one before, which reading the same elements in rows that are one shorter does.
fn by_key(scores: Tensor<'_>) -> Tensor<'_> {
    let [rows, heads, tokens] = [0, 1, 2].map(|axis| scores.dim(axis));
    let shorter = tokens * 2 - 1;
    let flat = scores.reshape(shape![rows, heads, tokens * tokens * 2]).narrow(2, tokens, tokens * shorter);
    flat.reshape(shape![rows, heads, tokens, shorter]).narrow(3, 0, tokens)
}

fn head<'g>(w: &Scope<'g>, _: &Pass<'g>, x: Tensor<'g>, task: Task) -> Tensor<'g> {
    if task == QuestionAnswering && w.has("start_logits.dense.weight") {
        let refusal = Error::input("XLNetForQuestionAnswering's beam-search head is not exported");
        w.config()
            .fail(refusal.with_hint("fine-tune XLNetForQuestionAnsweringSimple, or pass --task feature-extraction"));
    }
    match task {
        TextGeneration => w.unembed("lm_loss", x, &["lm_loss.bias"]),
        TextClassification | MultipleChoice => w.project("logits_proj", heads::summary(w, x), true),
        _ => heads::per_token(w, x, task),
    }
}
