//! XLNet: attention with terms for relative positions and for segments, in one stream or two, over a memory.

use lockstep_graph::{AttentionMask, Dim, Dtype, Layout, Symbol, Tensor, Unary, shape};
use lockstep_interface::Task::{self, *};

use crate::config::keys::{Keys, alias};
use crate::context::Context;
use crate::family::{Family, FamilyFacts, FamilyTokenizer, Kind, TensorLayout, task_head};
use crate::forward::{Forward, KeyValue};
use crate::heads::{self, beam_answer};
use crate::layers::{self, Linear, Mlp, Norm, Residual, UpProjection};
use crate::scope::Scope;

pub const XLNET: Family = Family {
    name: "XLNet",
    model_type: "xlnet",
    tokenizer: FamilyTokenizer::of_class("XLNetTokenizer"),
    keys: &[heads::SUMMARY_KEYS, KEYS],
    remote_code: None,
    layout: TensorLayout {
        base_model_prefix: "transformer",
        anchor: "layer.0.rel_attn.q",
        input_embeddings: "word_embedding",
        tied_embeddings: &[],
        output_embeddings: "lm_loss",
        pooler: None,
        // The first is read only with `target_mapping`, and the others only with `token_type_ids`.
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
        "layer_norm_eps": 1e-12, "d_head": null, "clamp_len": -1, "summary_activation": "tanh", "pad_token_id": 5,
        "attn_type": "bi", "same_length": false, "bi_data": false, "mem_len": 512, "reuse_len": null,
        "start_n_top": 5, "end_n_top": 5}"#,
    aliases: &[
        alias("hidden_size", "d_model"),
        alias("num_attention_heads", "n_head"),
        alias("num_hidden_layers", "n_layer"),
    ],
    harmless: &[
        // The embedding table decides it.
        "n_token",
        // `--inputs mems` decides it.
        "use_mems_eval",
        // For loading TensorFlow's checkpoints, and for training.
        "finetuning_task",
        "untie_r",
        "dropout",
        "use_mems_train",
    ],
    ..Keys::NONE
};

/// The tokenizer gives one to each text, one to the class token and one to padding. The model only compares them.
const SEGMENTS: usize = 4;
/// transformers' own. It swamps the scores, so a query that may see no key attends to all alike.
const MASKED_SCORE: f64 = -1e30;

fn facts(context: &Context<'_>, task: Task) -> FamilyFacts {
    // Even a single text has two segments, so `sentence-embedding` takes them too.
    let mut facts =
        FamilyFacts { segments: SEGMENTS, takes_segments: true, has_extra_inputs: true, ..FamilyFacts::default() };
    if task == QuestionAnswering && beam_answer::is_stored(context) {
        facts.own_head = Some(beam_answer::outputs);
        facts.min_tokens = Some(beam_answer::min_tokens(&context.config));
    }
    facts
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

    let keys = KeyLayout::new(forward);
    let positions = relative_positional_encoding(scope, forward, &keys, d_model);
    let masks = Masks::new(scope, forward, &keys);
    let mut content = scope.embed_tokens("word_embedding", forward.input_ids, d_model);
    let mut queries = forward.target_mapping.map(|mapping| {
        scope.weight("mask_emb", &[1, 1, d_model]).expand(shape![mapping.dim(0), mapping.dim(1), d_model])
    });
    for index in 0..config.layers("n_layer") {
        let scope = scope.at("layer").at(index);
        forward.begin_layer(content);
        let attended = with_mems(&scope, forward, &keys, content);
        let attention = RelativeAttention::new(scope.at("rel_attn"), forward, &keys, attended, positions);
        content = attention_residual.around(&scope, content, |x| attention.of_content(x, masks.content));
        content = mlp_residual.around(&scope, content, |x| mlp.forward(&scope, x));
        if let (Some(x), Some(mapping)) = (queries, forward.target_mapping) {
            let x = attention_residual.around(&scope, x, |x| attention.of_queries(x, mapping, masks.queries));
            queries = Some(mlp_residual.around(&scope, x, |x| mlp.forward(&scope, x)));
        }
    }
    queries.unwrap_or(content)
}

/// The keys are the memory's tokens, and then this call's.
struct KeyLayout<'g> {
    memory: Dim,
    count: Dim,
    /// `[keys]`: each key's place among this call's tokens, which is negative in the memory.
    places: Tensor<'g>,
}

impl<'g> KeyLayout<'g> {
    fn new(forward: &Forward<'g>) -> Self {
        let memory = if forward.has_mems { Symbol::Memory.into() } else { Dim::from(0) };
        let count = memory + forward.tokens();
        Self { memory, count, places: forward.input_ids.builder().range(count) - memory }
    }

    /// From integers for each token, along the last axis, to integers for each key, with zeros for the memory.
    fn widen(&self, x: Tensor<'g>) -> Tensor<'g> {
        if self.memory == 0.into() {
            return x;
        }
        self.places.less(0).select(0, x.gather(x.shape().len().saturating_sub(1), self.places.max(0)))
    }
}

/// What a layer's keys and values are made of. Notes the part of it that later calls remember, as `cache_mem` does.
fn with_mems<'g>(scope: &Scope<'g>, forward: &Forward<'g>, keys: &KeyLayout<'g>, x: Tensor<'g>) -> Tensor<'g> {
    let Some(mems) = forward.mems(x.width()) else { return x };
    let (config, graph) = (scope.config(), scope.graph);
    let all = graph.concat(&[mems, x.permute(&[1, 0, 2])], 0);
    let mut end = graph.int(forward.tokens());
    if let Some(reused) = config.optional_size("reuse_len") {
        end = end.min(reused);
    }
    let mut is_kept = keys.places.less(end);
    if config.get("mem_len").as_i64().is_some_and(|length| length < 0) {
        config.refuse("mem_len", "is negative");
    } else if let Some(length) = config.optional_size("mem_len") {
        is_kept = is_kept & !keys.places.less(end - length);
    }
    forward.recorded.borrow_mut().new_mems.push(all.gather(0, is_kept.nonzero(Symbol::NewMemory)));
    all.permute(&[1, 0, 2])
}

/// Which keys each stream sees. Only the content stream always sees its own token.
struct Masks<'g> {
    content: AttentionMask<'g>,
    queries: AttentionMask<'g>,
}

impl<'g> Masks<'g> {
    fn new(scope: &Scope<'g>, forward: &Forward<'g>, keys: &KeyLayout<'g>) -> Self {
        let is_causal = scope.config().choice("attn_type", &["bi", "uni"]) == "uni";
        // `[rows, queries or 1, tokens]`
        let mut is_hidden = !forward.real_tokens().unsqueeze(1);
        if let Some(perm_mask) = forward.perm_mask {
            is_hidden = (is_hidden.cast(Dtype::Float) + perm_mask).max(0.0).cast(Dtype::Bool);
        }
        is_hidden = keys.widen(is_hidden.cast(Dtype::Int)).cast(Dtype::Bool);
        // `[1, queries, keys]`: how far each key stands after each query.
        let offsets = (keys.places.unsqueeze(0) - scope.graph.range(forward.tokens()).unsqueeze(1)).unsqueeze(0);
        if is_causal {
            is_hidden = is_hidden | offsets.greater(0);
            if scope.config().flag("same_length") {
                is_hidden = is_hidden | (offsets + keys.memory).less(0);
            }
        }
        let as_bias = |is_hidden: Tensor<'g>| AttentionMask {
            bias: Some(is_hidden.select(MASKED_SCORE, 0.0).unsqueeze(1)),
            ..AttentionMask::default()
        };
        // With a plain mask, `--optimize` can tell the padding.
        let is_plain = !is_causal && !forward.has_mems && forward.perm_mask.is_none();
        let plain = AttentionMask { sees_self: true, ..forward.bidirectional_mask() };
        let content = if is_plain { plain } else { as_bias(is_hidden & !offsets.equals(0)) };
        Self { content, queries: as_bias(is_hidden) }
    }
}

/// `[1 or rows, keys + tokens, d_model]`: sinusoids of how far a key stands before its query, from the number of keys
/// down to `1 - tokens`.
fn relative_positional_encoding<'g>(
    scope: &Scope<'g>,
    forward: &Forward<'g>,
    keys: &KeyLayout<'g>,
    d_model: usize,
) -> Tensor<'g> {
    let graph = scope.graph;
    let mut distances = (graph.int(keys.count) - graph.range(keys.count + forward.tokens())).unsqueeze(0);
    if let Some(furthest) = scope.config().optional_size("clamp_len") {
        distances = distances.clamp(-(furthest as i64), furthest);
    }
    if scope.config().flag("bi_data") {
        // The second half of a batch holds texts that run backwards.
        let rows = forward.input_ids.dim(0);
        distances = distances * (graph.range(rows) * 2).less(rows).select(1, -1).unsqueeze(1);
    }
    let frequencies = (0..d_model / 2).map(|pair| f64::from(1.0 / 1e4_f32.powf((2 * pair) as f32 / d_model as f32)));
    let angles = distances.cast(Dtype::Float).unsqueeze(2) * graph.floats(frequencies, &[d_model / 2]);
    graph.concat(&[angles.unary(Unary::Sin), angles.unary(Unary::Cos)], 2)
}

/// `XLNetRelativeAttention`. Its projections are bare `[d_model, heads, head_dim]` parameters, not linear layers.
struct RelativeAttention<'a, 'g> {
    scope: Scope<'g>,
    forward: &'a Forward<'g>,
    keys: &'a KeyLayout<'g>,
    /// `[rows, keys, d_model]`
    attended: Tensor<'g>,
    positions: Tensor<'g>,
    num_heads: usize,
    head_dim: usize,
}

impl<'a, 'g> RelativeAttention<'a, 'g> {
    fn new(
        scope: Scope<'g>,
        forward: &'a Forward<'g>,
        keys: &'a KeyLayout<'g>,
        attended: Tensor<'g>,
        positions: Tensor<'g>,
    ) -> Self {
        let config = scope.config();
        let num_heads = config.heads("n_head", attended.width());
        let head_dim = attended.width() / num_heads;
        if config.optional_size("d_head").is_some_and(|stated| stated != head_dim) {
            config.refuse("d_head", format!("does not go with {}", config.quote(&["d_model", "n_head"])));
        }
        Self { scope, forward, keys, attended, positions, num_heads, head_dim }
    }

    fn of_content(&self, x: Tensor<'g>, mask: AttentionMask<'g>) -> Tensor<'g> {
        self.output(self.attend(self.project("q", x), mask))
    }

    /// Each prediction attends from the position that `mapping` gives it.
    fn of_queries(&self, x: Tensor<'g>, mapping: Tensor<'g>, mask: AttentionMask<'g>) -> Tensor<'g> {
        let query = mapping.permute(&[0, 2, 1]).unsqueeze(1).matmul(self.project("q", x));
        self.output(mapping.matmul(self.attend(query, mask)))
    }

    /// `rel_attn_core`, with the heads merged.
    fn attend(&self, query: Tensor<'g>, mask: AttentionMask<'g>) -> Tensor<'g> {
        let (scope, heads, size) = (&self.scope, self.num_heads, self.head_dim);
        let key_value = KeyValue { key: self.project("k", self.attended), value: self.project("v", self.attended) };
        let query_plus = |bias| query + scope.weight_as(bias, &[heads, size], &[heads, 1, size]);

        let by_distance = query_plus("r_r_bias").matmul(self.project("r", self.positions).permute(&[0, 1, 3, 2]));
        let mut bias = rel_shift(by_distance, self.keys.count);
        if let Some(segments) = self.forward.token_type_ids {
            let scores =
                query_plus("r_s_bias").matmul(scope.weight("seg_embed", &[2, heads, size]).permute(&[1, 2, 0]));
            let is_same_segment = segments.unsqueeze(2).equals(self.keys.widen(segments).unsqueeze(1)).unsqueeze(1);
            bias = bias + is_same_segment.select(scores.narrow(3, 0, 1), scores.narrow(3, 1, 1));
        }
        let scaling = (size as f64).sqrt().recip();
        let bias = mask.bias.map_or(bias * scaling, |masked| bias * scaling + masked);
        let mask = AttentionMask { bias: Some(bias), ..mask };
        layers::attend(self.forward, query_plus("r_w_bias"), key_value, scaling, mask)
    }

    fn project(&self, name: &str, x: Tensor<'g>) -> Tensor<'g> {
        self.scope.name(name, x.linear(Layout::InputsFirst, self.matrix(name), None)).split_heads(self.num_heads)
    }

    fn output(&self, context: Tensor<'g>) -> Tensor<'g> {
        self.scope.name("o", context.linear(Layout::OutputsFirst, self.matrix("o"), None))
    }

    fn matrix(&self, name: &str) -> Tensor<'g> {
        let d_model = self.attended.width();
        self.scope.weight_as(name, &[d_model, self.num_heads, self.head_dim], &[d_model, d_model])
    }
}

/// Turns each query's scores by distance into scores by key. Each row has to start one place further left than the
/// one before, which reading the same elements in rows that are one shorter does.
fn rel_shift(scores: Tensor<'_>, keys: Dim) -> Tensor<'_> {
    let (rows, heads, tokens, distances) = (scores.dim(0), scores.dim(1), scores.dim(2), scores.dim(3));
    let shorter = distances - 1;
    let flat = scores.reshape(shape![rows, heads, tokens * distances]).narrow(2, tokens, tokens * shorter);
    flat.reshape(shape![rows, heads, tokens, shorter]).narrow(3, 0, keys)
}

fn head<'g>(scope: &Scope<'g>, _: &Forward<'g>, x: Tensor<'g>, task: Task) -> Tensor<'g> {
    match task {
        TextGeneration => heads::lm_head_with_bias(scope, "lm_loss", x),
        TextClassification | MultipleChoice => scope.project("logits_proj", heads::sequence_summary(scope, x), true),
        _ => heads::per_token(scope, x, task),
    }
}
