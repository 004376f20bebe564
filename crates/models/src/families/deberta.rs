//! DeBERTa-v2 and v3: BERT whose attention also scores contents against relative positions.

use lockstep_graph::{AttentionMask, Layout, Tensor, shape};
use lockstep_interface::Task::{self, *};
use serde_json::Value;

use super::bert::{self, BERT, LayerNames, LayerSizes};
use crate::config::keys::Keys;
use crate::config::{Config, MAX_SIZE};
use crate::context::Context;
use crate::family::{Family, FamilyFacts, FamilyTokenizer, Kind, TensorLayout, task_head};
use crate::forward::Forward;
use crate::heads;
use crate::layers::{self, relative};
use crate::scope::Scope;

pub const DEBERTA: Family = Family {
    name: "DeBERTa-v2 and v3",
    model_type: "deberta-v2",
    tokenizer: FamilyTokenizer::of_class("DebertaV2Tokenizer"),
    keys: &[bert::LAYER_KEYS, KEYS],
    remote_code: None,
    layout: TensorLayout {
        base_model_prefix: "deberta",
        anchor: "encoder.layer.0.attention.self.query_proj.weight",
        pooler: None,
        // Pretraining reads the positions even when `position_biased_input` is off, and v3's leaves each `_weight`.
        optional: &[
            "embeddings.position_embeddings",
            "embeddings.position_embeddings._weight",
            "embeddings.word_embeddings._weight",
        ],
        pretraining: &["cls.predictions.bias", "lm_predictions.lm_head.", "mask_predictions."],
        heads: &[
            task_head(FillMask, bert::MLM_MODULES),
            task_head(TextClassification, &["pooler.dense", "classifier"]),
            task_head(TokenClassification, &["classifier"]),
            task_head(QuestionAnswering, &["qa_outputs"]),
            task_head(MultipleChoice, &["pooler.dense", "classifier"]),
        ],
        ..BERT.layout
    },
    kind: Kind::Encoder,
    facts,
    trunk,
    head,
};

const KEYS: Keys = Keys {
    implemented: r#"{"hidden_size": 1536, "num_hidden_layers": 24, "num_attention_heads": 24, "intermediate_size": 6144,
        "layer_norm_eps": 1e-7, "pad_token_id": 0, "embedding_size": null, "attention_head_size": null,
        "type_vocab_size": 0, "position_biased_input": true, "relative_attention": false, "pos_att_type": null,
        "max_relative_positions": -1, "position_buckets": -1, "share_att_key": false, "norm_rel_ebd": "none",
        "conv_kernel_size": 0, "conv_groups": 1, "conv_act": "tanh", "pooler_hidden_act": "gelu", "legacy": true}"#,
    // The pooler only runs if its size is `hidden_size`, which its tensors are held to.
    harmless: &["pooler_hidden_size", "cls_dropout", "pooler_dropout"],
    ..Keys::NONE
};

const NAMES: LayerNames = LayerNames {
    query_key_value: ["attention.self.query_proj", "attention.self.key_proj", "attention.self.value_proj"],
    ..bert::NAMES
};
const MAX_KERNEL_SIZE: usize = 63;

fn facts(context: &Context<'_>, task: Task) -> FamilyFacts {
    let config = &context.config;
    let segments = config.optional_size("type_vocab_size").unwrap_or(0);
    let has_limit = config.flag("position_biased_input")
        || (config.flag("relative_attention") && !RelativeRows::of(config).cover_any_length());
    FamilyFacts {
        positions: has_limit.then(|| config.size("max_position_embeddings")),
        segments,
        takes_segments: segments > 0 && task != SentenceEmbedding,
        // transformers masks padded queries as well as padded keys.
        padding_may_see_nothing: true,
        ..FamilyFacts::default()
    }
}

/// `DebertaV2Model`
fn trunk<'g>(scope: &Scope<'g>, forward: &Forward<'g>) -> Tensor<'g> {
    let config = scope.config();
    let sizes = LayerSizes::of(config);
    let embedded = embeddings(&scope.at("embeddings"), forward, &sizes);
    let (encoder, layer) = (scope.at("encoder"), bert::layer(&NAMES, &sizes));
    let attention = layer.attention;
    if config.size_or("attention_head_size", attention.head_dim) != attention.head_dim {
        config.refuse("attention_head_size", "is not implemented unless the heads fill the width");
    }

    let num_terms = ["c2p", "p2c"].iter().filter(|term| lists(config, "pos_att_type", term)).count();
    let scaling = attention.scaling / (1.0 + num_terms as f64).sqrt();
    let positions = config.flag("relative_attention").then(|| RelativePositions::new(&encoder, forward, &sizes));
    if positions.is_none() && lists(config, "norm_rel_ebd", "layer_norm") {
        // transformers makes this norm even with no table to apply it to, so its tensors are accounted for.
        encoder.layer_norm("LayerNorm", embedded, sizes.epsilon);
    }

    let mut x = embedded;
    for index in 0..config.layers("num_hidden_layers") {
        let scope = encoder.at("layer").at(index);
        forward.begin_layer(x);
        // `DisentangledSelfAttention`
        x = layer.attention_residual.around(&scope, x, |x| {
            let (query, key_value) = (attention.query(&scope, x, None), attention.key_value(&scope, x, None));
            let bias = positions.as_ref().and_then(|positions| positions.bias(&scope, query, key_value.key));
            let mask = AttentionMask { bias: bias.map(|bias| bias * scaling), ..forward.bidirectional_mask() };
            attention.output(&scope, layers::attend(forward, query, key_value, scaling, mask), x.width())
        });
        x = layer.feed_forward(&scope, x);
        if let Some(kernel_size) = config.optional_size("conv_kernel_size").filter(|_| index == 0) {
            let convolved = convolve(&encoder.at("conv.conv"), embedded.keep(forward.real_tokens(), 0.0), kernel_size);
            x = encoder.layer_norm("conv.LayerNorm", x + convolved, sizes.epsilon);
        }
    }
    x
}

/// `DebertaV2Embeddings`
fn embeddings<'g>(scope: &Scope<'g>, forward: &Forward<'g>, sizes: &LayerSizes) -> Tensor<'g> {
    let config = scope.config();
    let embedding_size = config.size_or("embedding_size", sizes.hidden_size);
    let mut x = scope.embed_tokens("word_embeddings", forward.input_ids, embedding_size);
    if config.flag("position_biased_input") {
        x = bert::add_positions(scope, x, forward.positions());
    }
    if config.optional_size("type_vocab_size").is_some() {
        x = bert::add_segments(scope, forward, x);
    }
    if embedding_size != sizes.hidden_size {
        x = scope.linear_with("embed_proj", x, sizes.hidden_size, false);
    }
    scope.layer_norm("LayerNorm", x, sizes.epsilon)
}

/// Which row of `rel_embeddings` each distance reads: `build_relative_position`, clamped to the table.
struct RelativeRows {
    max_relative_positions: usize,
    position_buckets: Option<usize>,
}

impl RelativeRows {
    fn of(config: &Config<'_>) -> Self {
        let if_set = |key| config.optional_size(key).map(|_| config.table_size(key));
        Self {
            max_relative_positions: if_set("max_relative_positions")
                .unwrap_or_else(|| config.table_size("max_position_embeddings")),
            position_buckets: if_set("position_buckets"),
        }
    }

    /// Half the table's rows.
    fn span(&self) -> usize {
        self.position_buckets.unwrap_or(self.max_relative_positions)
    }

    /// The distance by which any sensible config has reached the table's ends.
    fn reach(&self) -> usize {
        2 * self.max_relative_positions.max(self.span())
    }

    /// Whether the row stays the same beyond [`Self::reach`].
    fn cover_any_length(&self) -> bool {
        let (reach, furthest) = (self.reach() as i64, MAX_SIZE as i64);
        self.row(reach) == self.row(furthest) && self.row(-reach) == self.row(-furthest)
    }

    /// `distance` is that of a key after its query.
    fn row(&self, distance: i64) -> i64 {
        let bucket = match self.position_buckets {
            Some(buckets) => log_bucket(-distance, buckets as i64 / 2, self.max_relative_positions),
            None => -distance,
        };
        let span = self.span() as i64;
        bucket.saturating_add(span).clamp(0, 2 * span - 1)
    }
}

/// `make_log_bucket_position`: exact up to `mid`, then logarithmic. In f32, as there, so that edges fall alike.
fn log_bucket(distance: i64, mid: i64, max_position: usize) -> i64 {
    if distance.abs() <= mid {
        return distance;
    }
    let whole_range = (((max_position - 1) as f64 / mid as f64) as f32).ln();
    let share = (distance.abs() as f32 / mid as f32).ln() / whole_range;
    ((share * (mid - 1) as f32).ceil() as i64).saturating_add(mid).saturating_mul(distance.signum())
}

/// The relative positions that all layers share.
struct RelativePositions<'g> {
    /// `[1, distances, hidden_size]`
    table: Tensor<'g>,
    /// `[queries, keys]`: rows of the table.
    rows: Tensor<'g>,
    num_heads: usize,
}

impl<'g> RelativePositions<'g> {
    fn new(encoder: &Scope<'g>, forward: &Forward<'g>, sizes: &LayerSizes) -> Self {
        let config = encoder.config();
        let rows = RelativeRows::of(config);
        let mut table = encoder.weight("rel_embeddings.weight", &[2 * rows.span(), sizes.hidden_size]).unsqueeze(0);
        if lists(config, "norm_rel_ebd", "layer_norm") {
            table = encoder.layer_norm("LayerNorm", table, sizes.epsilon);
        }
        let mut reach = rows.reach();
        if !rows.cover_any_length() {
            reach = reach.max(config.table_size("max_position_embeddings"));
        }
        let rows = relative::by_distance(forward, reach, |distance| rows.row(distance));
        Self { table, rows, num_heads: sizes.num_heads }
    }

    /// `disentangled_attention_bias`, before its scaling.
    fn bias(&self, layer: &Scope<'g>, query: Tensor<'g>, key: Tensor<'g>) -> Option<Tensor<'g>> {
        let (scope, config) = (layer.at("attention.self"), layer.config());
        let score = |content: Tensor<'g>, projection: &str, rows: Tensor<'g>| {
            let name = if config.flag("share_att_key") { projection.into() } else { format!("pos_{projection}") };
            let positions = scope.linear(&name, self.table, self.table.width()).split_heads(self.num_heads);
            content.matmul(positions.permute(&[0, 1, 3, 2])).take_along(rows.unsqueeze(0).unsqueeze(0))
        };
        let content_to_position = lists(config, "pos_att_type", "c2p").then(|| score(query, "key_proj", self.rows));
        let position_to_content = lists(config, "pos_att_type", "p2c")
            .then(|| score(key, "query_proj", self.rows.permute(&[1, 0])).permute(&[0, 1, 3, 2]));
        match (content_to_position, position_to_content) {
            (Some(first), Some(second)) => Some(first + second),
            (first, second) => first.or(second),
        }
    }
}

/// `ConvLayer`'s convolution along the tokens, as a linear layer over each token's neighbours.
fn convolve<'g>(scope: &Scope<'g>, x: Tensor<'g>, kernel_size: usize) -> Tensor<'g> {
    let config = scope.config();
    if config.size("conv_groups") != 1 {
        config.refuse("conv_groups", "is not implemented");
    }
    if kernel_size.is_multiple_of(2) || kernel_size > MAX_KERNEL_SIZE {
        config.refuse("conv_kernel_size", format!("is not an odd number up to {MAX_KERNEL_SIZE}"));
        return x;
    }
    let (rows, tokens, width) = (x.dim(0), x.dim(1), x.width());
    let margin = scope.graph.float(0.0).expand(shape![rows, kernel_size / 2, width]);
    let padded = scope.graph.concat(&[margin, x, margin], 1);
    let shifts: Vec<_> = (0..kernel_size).map(|shift| padded.narrow(1, shift, tokens).unsqueeze(3)).collect();
    let neighbours = scope.graph.concat(&shifts, 3).reshape(shape![rows, tokens, width * kernel_size]);
    let weight = scope.weight_as("weight", &[width, width, kernel_size], &[width, width * kernel_size]);
    let bias = scope.weight("bias", &[width]);
    config.activation("conv_act").of(neighbours.linear(Layout::OutputsFirst, weight, Some(bias)))
}

/// Whether a list, or a string with `|` between its items, has `item`.
fn lists(config: &Config<'_>, key: &str, item: &str) -> bool {
    match config.get(key) {
        Value::String(text) => text.split('|').any(|each| each.trim().eq_ignore_ascii_case(item)),
        Value::Array(items) => items.iter().any(|each| each == item),
        Value::Null => false,
        _ => {
            config.refuse(key, "is neither a list nor a string");
            false
        }
    }
}

fn head<'g>(scope: &Scope<'g>, _: &Forward<'g>, x: Tensor<'g>, task: Task) -> Tensor<'g> {
    let config = scope.config();
    match task {
        FillMask if config.flag("legacy") => {
            bert::lm_prediction_head(scope, x, config.size_or("embedding_size", x.width()))
        }
        FillMask => {
            let scope = scope.at("lm_predictions.lm_head");
            let x = heads::transform(&scope, "LayerNorm", x, x.width(), config.activation("hidden_act"));
            scope.tied_lm_head("decoder", x, Some(scope.weight("bias", &[scope.context.vocabulary()])))
        }
        TextClassification | MultipleChoice => {
            let pooled = config.activation("pooler_hidden_act").of(scope.linear("pooler.dense", x.pick(0), x.width()));
            scope.project("classifier", pooled, true)
        }
        _ => heads::per_token(scope, x, task),
    }
}
