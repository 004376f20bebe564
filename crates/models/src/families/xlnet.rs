//! XLNet's content stream: attention with terms for relative positions and for segments.

use lockstep_error::Error;
use lockstep_graph::{AttentionMask, Dtype, Layout, Tensor, Unary, shape};
use lockstep_interface::Task::{self, *};

use crate::config::keys::{Keys, OFF, alias, refuse};
use crate::context::Context;
use crate::family::{Family, FamilyFacts, FamilyTokenizer, Kind, TensorLayout, task_head};
use crate::forward::{Forward, KeyValue};
use crate::heads;
use crate::layers::{self, Linear, Mlp, Norm, Residual, UpProjection};
use crate::scope::Scope;

pub const XLNET: Family = Family {
    name: "XLNet",
    model_type: "xlnet",
    tokenizer: FamilyTokenizer::of_class("XLNetTokenizer"),
    keys: &[heads::SUMMARY_KEYS, KEYS],
    layout: TensorLayout {
        base_model_prefix: "transformer",
        anchor: "layer.0.rel_attn.q",
        input_embeddings: "word_embedding",
        tied_embeddings: &[],
        output_embeddings: "lm_loss",
        pooler: None,
        // The first belongs to the query stream, and the others are read only with `token_type_ids`.
        optional: &["mask_emb", "layer.*.rel_attn.r_s_bias", "layer.*.rel_attn.seg_embed"],
        pretraining: &[],
        heads: &[
            task_head(TextGeneration, &["lm_loss"]),
            task_head(TextClassification, &["logits_proj"]),
            task_head(TokenClassification, &["classifier"]),
            task_head(QuestionAnswering, &["qa_outputs"]),
            task_head(MultipleChoice, &["logits_proj"]),
        ],
        other_heads: &[
            // The classifier with `summary_use_proj`.
            &["sequence_summary.summary", "logits_proj"],
            &[
                "start_logits.dense",
                "end_logits.dense_0",
                "end_logits.LayerNorm",
                "end_logits.dense_1",
                "answer_class.dense_0",
                "answer_class.dense_1",
            ],
        ],
    },
    kind: Kind::Encoder,
    facts,
    trunk,
    head,
};

const KEYS: Keys = Keys {
    implemented: r#"{"d_model": 1024, "n_layer": 24, "n_head": 16, "d_inner": 4096, "ff_activation": "gelu",
        "layer_norm_eps": 1e-12, "d_head": null, "clamp_len": -1, "summary_activation": "tanh", "pad_token_id": 5}"#,
    aliases: &[
        alias("hidden_size", "d_model"),
        alias("num_attention_heads", "n_head"),
        alias("num_hidden_layers", "n_layer"),
    ],
    refused: &[refuse("bi_data", OFF), refuse("attn_type", r#"["bi"]"#)],
    harmless: &[
        // The embedding table decides it.
        "n_token",
        // For `mems`, which are not an input, and for what is refused.
        "mem_len",
        "reuse_len",
        "use_mems_eval",
        "use_mems_train",
        "same_length",
        "start_n_top",
        "end_n_top",
        // For loading TensorFlow's checkpoints, and for training.
        "finetuning_task",
        "untie_r",
        "dropout",
    ],
    ..Keys::NONE
};

/// The tokenizer gives one to each text, one to the class token and one to padding. The model only compares them.
const SEGMENTS: usize = 4;

fn facts(_: &Context<'_>, _: Task) -> FamilyFacts {
    // Even a single text has two segments, so `sentence-embedding` takes them too.
    FamilyFacts { segments: SEGMENTS, takes_segments: true, ..FamilyFacts::default() }
}

/// `XLNetModel`
fn trunk<'g>(scope: &Scope<'g>, forward: &Forward<'g>) -> Tensor<'g> {
    let config = scope.config();
    let (d_model, epsilon) = (config.table_size("d_model"), config.number("layer_norm_eps"));
    let attention_residual = Residual::PostNorm(Norm::layer("rel_attn.layer_norm", epsilon));
    let mlp_residual = Residual::PostNorm(Norm::layer("ff.layer_norm", epsilon));
    let mlp = Mlp {
        module: "ff",
        up_projection: UpProjection::Plain(Linear::new("layer_1")),
        activation: config.activation("ff_activation"),
        activation_module: Some("activation_function"),
        down_projection: Linear::new("layer_2"),
        intermediate_size: config.size("d_inner"),
    };

    let positions = relative_positional_encoding(scope, forward, d_model);
    let mut x = scope.embed_tokens("word_embedding", forward.input_ids, d_model);
    for index in 0..config.layers("n_layer") {
        let scope = scope.at("layer").at(index);
        forward.begin_layer(x);
        x = attention_residual.around(&scope, x, |x| relative_attention(&scope.at("rel_attn"), forward, x, positions));
        x = mlp_residual.around(&scope, x, |x| mlp.forward(&scope, x));
    }
    x
}

/// `[1, 2 * tokens, d_model]`: sinusoids of how far a key stands before its query, from `tokens` down to `1 - tokens`.
fn relative_positional_encoding<'g>(scope: &Scope<'g>, forward: &Forward<'g>, d_model: usize) -> Tensor<'g> {
    let graph = scope.graph;
    let mut distances = graph.int(forward.tokens()) - graph.range(forward.tokens() * 2);
    if let Some(furthest) = scope.config().optional_size("clamp_len") {
        distances = distances.clamp(-(furthest as i64), furthest);
    }
    let frequencies = (0..d_model / 2).map(|pair| f64::from(1.0 / 1e4_f32.powf((2 * pair) as f32 / d_model as f32)));
    let angles = distances.cast(Dtype::Float).unsqueeze(1) * graph.floats(frequencies, &[d_model / 2]);
    graph.concat(&[angles.unary(Unary::Sin), angles.unary(Unary::Cos)], 1).unsqueeze(0)
}

/// `XLNetRelativeAttention`. Its projections are bare `[d_model, heads, head_dim]` parameters, not linear layers.
fn relative_attention<'g>(
    scope: &Scope<'g>,
    forward: &Forward<'g>,
    x: Tensor<'g>,
    positions: Tensor<'g>,
) -> Tensor<'g> {
    let d_model = x.width();
    let num_heads = scope.config().heads("n_head", d_model);
    let head_dim = d_model / num_heads;
    if scope.config().optional_size("d_head").is_some_and(|stated| stated != head_dim) {
        let sizes = scope.config().quote(&["d_model", "n_head"]);
        scope.config().refuse("d_head", format!("does not go with {sizes}"));
    }
    let matrix = |name| scope.weight_as(name, &[d_model, num_heads, head_dim], &[d_model, d_model]);
    let project = |name, x: Tensor<'g>| {
        scope.name(name, x.linear(Layout::InputsFirst, matrix(name), None)).split_heads(num_heads)
    };
    let query = project("q", x);
    let key_value = KeyValue { key: project("k", x), value: project("v", x) };
    let query_plus = |bias| query + scope.weight_as(bias, &[num_heads, head_dim], &[num_heads, 1, head_dim]);

    let mut bias = rel_shift(query_plus("r_r_bias").matmul(project("r", positions).permute(&[0, 1, 3, 2])));
    if let Some(segments) = forward.token_type_ids {
        let segment_query = query_plus("r_s_bias");
        let scores = segment_query.matmul(scope.weight("seg_embed", &[2, num_heads, head_dim]).permute(&[1, 2, 0]));
        let is_same_segment = segments.unsqueeze(2).equals(segments.unsqueeze(1)).unsqueeze(1);
        bias = bias + is_same_segment.select(scores.narrow(3, 0, 1), scores.narrow(3, 1, 1));
    }
    let scaling = (head_dim as f64).sqrt().recip();
    let mask = AttentionMask { sees_self: true, bias: Some(bias * scaling), ..forward.bidirectional_mask() };
    let context = layers::attend(forward, query_plus("r_w_bias"), key_value, scaling, mask);
    scope.name("o", context.linear(Layout::OutputsFirst, matrix("o"), None))
}

/// Turns each query's scores by distance into scores by key. Each row has to start one place further left than the
/// one before, which reading the same elements in rows that are one shorter does.
fn rel_shift(scores: Tensor<'_>) -> Tensor<'_> {
    let (rows, heads, tokens) = (scores.dim(0), scores.dim(1), scores.dim(2));
    let shorter = tokens * 2 - 1;
    let flat = scores.reshape(shape![rows, heads, tokens * tokens * 2]).narrow(2, tokens, tokens * shorter);
    flat.reshape(shape![rows, heads, tokens, shorter]).narrow(3, 0, tokens)
}

fn head<'g>(scope: &Scope<'g>, _: &Forward<'g>, x: Tensor<'g>, task: Task) -> Tensor<'g> {
    if task == QuestionAnswering && scope.has("start_logits.dense.weight") {
        let refusal = Error::input("XLNetForQuestionAnswering's beam-search head is not exported")
            .with_hint("fine-tune XLNetForQuestionAnsweringSimple, or pass --task feature-extraction");
        scope.config().fail(refusal);
    }
    match task {
        TextGeneration => heads::lm_head_with_bias(scope, "lm_loss", x),
        TextClassification | MultipleChoice => scope.project("logits_proj", heads::sequence_summary(scope, x), true),
        _ => heads::per_token(scope, x, task),
    }
}
