//! DeBERTa-v2 and v3: BERT whose attention also scores contents against relative positions.

use lockstep_graph::{AttentionMask, Layout, Tensor, shape};
use lockstep_interface::Task::{self, *};
use serde_json::Value;

use super::Family;
use super::bert::{self, BERT, Layer, Names};
use crate::config::Config;
use crate::pass::Pass;
use crate::scope::Scope;
use crate::{heads, relative};

pub const DEBERTA: Family = Family {
    name: "DeBERTa-v2 and v3",
    model_type: "deberta-v2",
    tokenizer_class: "DebertaV2Tokenizer",
    defaults: r#"{"hidden_size": 1536, "num_hidden_layers": 24, "num_attention_heads": 24, "intermediate_size": 6144,
        "hidden_act": "gelu", "max_position_embeddings": 512, "layer_norm_eps": 1e-7, "position_biased_input": true,
        "pooler_hidden_act": "gelu", "conv_act": "tanh", "legacy": true, "pad_token_id": 0,
        "tie_word_embeddings": true}"#,
    base: "deberta",
    anchor: "encoder.layer.0.attention.self.query_proj.weight",
    pooler: None,
    // Only pretraining reads them when `position_biased_input` is off.
    unused: &[".position_embeddings.", ".word_embeddings._weight"],
    pretraining_heads: &["cls", "lm_predictions", "mask_predictions"],
    heads: &[
        (FillMask, "cls.predictions."),
        (TextClassification, "pooler.dense."),
        (TokenClassification, "classifier."),
        (QuestionAnswering, "qa_outputs."),
        (MultipleChoice, "pooler.dense."),
    ],
    takes_segments: |config| config.optional_size("type_vocab_size").is_some(),
    trunk,
    head,
    ..BERT
};

const NAMES: Names = Names {
    query_key_value: ["attention.self.query_proj", "attention.self.key_proj", "attention.self.value_proj"],
    ..bert::NAMES
};

fn trunk<'g>(w: &Scope<'g>, pass: &Pass<'g>) -> Tensor<'g> {
    let (config, layer) = (w.config(), Layer::new(w.config(), NAMES));
    let embedded = pass.hidden(embeddings(&w.at("embeddings"), pass, layer.epsilon));
    if config.size_or("attention_head_size", embedded.width() / layer.heads) * layer.heads != embedded.width() {
        config.refuse("attention_head_size", "is not implemented unless the heads fill the width", ());
    }
    let w = w.at("encoder");
    let terms = ["c2p", "p2c"].map(|term| listed(config, "pos_att_type", term));
    let scale = layer.scale(embedded) / (1.0 + terms.map(f64::from).iter().sum::<f64>()).sqrt();
    let positions = config.flag("relative_attention").then(|| Positions::new(&w, pass, embedded.width(), terms));

    if positions.is_none() && listed(config, "norm_rel_ebd", "layer_norm") {
        // transformers makes this norm even with no table to apply it to.
        w.layer_norm("LayerNorm", embedded, layer.epsilon);
    }

    (0..config.layers("num_hidden_layers")).fold(embedded, |x, index| {
        let own = w.at("layer").at(index);
        let [query, key, value] = layer.project(&own, x);
        let bias = positions.as_ref().and_then(|positions| positions.scores(&own.at("attention.self"), query, key));
        let mixed = pass.attend(
            [query, key, value],
            scale,
            AttentionMask { bias: bias.map(|bias| bias * scale), ..pass.sight() },
        );
        let x = layer.feed_forward(&own, layer.mix(&own, x, mixed));
        let kernel = config.optional_size("conv_kernel_size").filter(|_| index == 0);
        pass.hidden(kernel.map_or(x, |kernel| {
            let sum = x + convolve(&w.at("conv.conv"), embedded.keep(pass.real(), 0.0), kernel);
            w.layer_norm("conv.LayerNorm", sum, layer.epsilon)
        }))
    })
}

fn embeddings<'g>(w: &Scope<'g>, pass: &Pass<'g>, epsilon: f64) -> Tensor<'g> {
    let (config, width) = (w.config(), w.config().size("hidden_size"));
    // transformers gives a padded token no key to see.
    w.cx.facts.borrow_mut().padding_may_see_nothing = true;
    w.cx.facts.borrow_mut().positions = Some(config.size("max_position_embeddings"));
    let mut x = w.embed_tokens("word_embeddings", pass.ids, config.size_or("embedding_size", width));
    if config.flag("position_biased_input") {
        x = bert::add_positions(w, x, pass.positions());
    }
    x = bert::add_segments(w, pass, x);
    if x.width() != width {
        x = w.linear_with("embed_proj", x, width, false);
    }
    w.layer_norm("LayerNorm", x, epsilon)
}

/// The relative positions that all layers share.
struct Positions<'g> {
    /// `[1, distances, width]`
    table: Tensor<'g>,
    /// `[queries, keys]`: rows of the table.
    rows: Tensor<'g>,
    /// Whether queries, and whether keys, are scored against it.
    terms: [bool; 2],
}

impl<'g> Positions<'g> {
    fn new(w: &Scope<'g>, pass: &Pass<'g>, width: usize, terms: [bool; 2]) -> Self {
        let config = w.config();
        let set = |key| config.optional_size(key).map(|_| config.table_size(key));
        let furthest = set("max_relative_positions").unwrap_or_else(|| config.table_size("max_position_embeddings"));
        let buckets = set("position_buckets");
        let span = buckets.unwrap_or(furthest);
        let mut table = w.weight("rel_embeddings.weight", &[2 * span, width]).unsqueeze(0);
        if listed(config, "norm_rel_ebd", "layer_norm") {
            table = w.layer_norm("LayerNorm", table, config.number("layer_norm_eps"));
        }
        let rows = relative::by_distance(pass, 2 * furthest.max(span), |distance| {
            let bucket = buckets.map_or(-distance, |buckets| log_bucket(-distance, buckets as i64 / 2, furthest));
            bucket.saturating_add(span as i64).clamp(0, 2 * span as i64 - 1)
        });
        Self { table, rows, terms }
    }

    fn scores(&self, w: &Scope<'g>, query: Tensor<'g>, key: Tensor<'g>) -> Option<Tensor<'g>> {
        let against = |content: Tensor<'g>, name: &str, rows: Tensor<'g>| {
            let name = if w.config().flag("share_att_key") { name.into() } else { format!("pos_{name}") };
            let positions =
                w.linear(&name, self.table, self.table.width()).split_heads(self.table.width() / query.width().max(1));
            content.matmul(positions.permute(&[0, 1, 3, 2])).take_along(rows.unsqueeze(0).unsqueeze(0))
        };
        let of_queries = self.terms[0].then(|| against(query, "key_proj", self.rows));
        let of_keys =
            self.terms[1].then(|| against(key, "query_proj", self.rows.permute(&[1, 0])).permute(&[0, 1, 3, 2]));
        of_queries.into_iter().chain(of_keys).reduce(|a, b| a + b)
    }
}

/// Exact up to `near`, and logarithmic from there. In f32, as in transformers, so that edges fall alike.
fn log_bucket(distance: i64, near: i64, furthest: usize) -> i64 {
    if distance.abs() <= near {
        return distance;
    }
    let share = (distance.abs() as f32 / near as f32).ln() / (((furthest - 1) as f64 / near as f64) as f32).ln();
    ((share * (near - 1) as f32).ceil() as i64).saturating_add(near).saturating_mul(distance.signum())
}

/// A convolution along the tokens, as a linear layer over each token's neighbours.
fn convolve<'g>(w: &Scope<'g>, x: Tensor<'g>, kernel: usize) -> Tensor<'g> {
    let (config, rows, tokens, width) = (w.config(), x.dim(0), x.dim(1), x.width());
    if config.size_or("conv_groups", 1) != 1 {
        return config.refuse("conv_groups", "is not implemented", x);
    }
    if kernel.is_multiple_of(2) || kernel > 63 {
        return config.refuse("conv_kernel_size", "is not an odd number up to 63", x);
    }
    let margin = w.g.float(0.0).expand(shape![rows, kernel / 2, width]);
    let padded = w.g.concat(&[margin, x, margin], 1);
    let shifts: Vec<_> = (0..kernel).map(|shift| padded.narrow(1, shift, tokens).unsqueeze(3)).collect();
    let neighbours = w.g.concat(&shifts, 3).reshape(shape![rows, tokens, width * kernel]);
    let weight = w.weight_as("weight", &[width, width, kernel], &[width, width * kernel]);
    config.activation("conv_act").of(neighbours.linear(Layout::OutputsFirst, weight, Some(w.weight("bias", &[width]))))
}

/// Whether a list, or a string with `|` between its items, has `item`.
fn listed(config: &Config<'_>, key: &str, item: &str) -> bool {
    match config.get(key) {
        Value::String(text) => text.split('|').any(|each| each.trim().eq_ignore_ascii_case(item)),
        other => other.as_array().is_some_and(|items| items.iter().any(|each| each == item)),
    }
}

fn head<'g>(w: &Scope<'g>, pass: &Pass<'g>, x: Tensor<'g>, task: Task) -> Tensor<'g> {
    let config = w.config();
    match task {
        FillMask if !config.flag("legacy") => {
            let w = w.at("lm_predictions.lm_head");
            w.unembed(
                "decoder",
                heads::transform(&w, ["dense", "LayerNorm"], x, config.activation("hidden_act")),
                &["bias"],
            )
        }
        TextClassification | MultipleChoice => {
            heads::two_layers(w, ["pooler.dense", "classifier"], x.pick(0), config.activation("pooler_hidden_act"))
        }
        _ => bert::head(w, pass, x, task),
    }
}
