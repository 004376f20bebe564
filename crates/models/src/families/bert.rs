//! BERT, and the embeddings and post-norm layer that its descendants share.

use lockstep_graph::{AttentionMask, Tensor};
use lockstep_interface::Task::{self, *};

use super::{Family, Kind};
use crate::activation::Activation;
use crate::config::Config;
use crate::heads;
use crate::pass::Pass;
use crate::scope::Scope;

pub const BERT: Family = Family {
    name: "BERT",
    model_type: "bert",
    tokenizer_class: "BertTokenizer",
    defaults: r#"{"hidden_size": 768, "num_hidden_layers": 12, "num_attention_heads": 12, "intermediate_size": 3072,
        "hidden_act": "gelu", "max_position_embeddings": 512, "type_vocab_size": 2, "layer_norm_eps": 1e-12,
        "pad_token_id": 0, "tie_word_embeddings": true}"#,
    aliases: &[],
    base: "bert",
    anchor: "encoder.layer.0.attention.self.query.weight",
    tables: &["embeddings.word_embeddings"],
    pooler: Some("pooler.dense"),
    unused: &[],
    pretraining_heads: &["cls"],
    heads: &[
        (FillMask, "cls.predictions."),
        (TextClassification, "classifier."),
        (TokenClassification, "classifier."),
        (QuestionAnswering, "qa_outputs."),
        (MultipleChoice, "classifier."),
        (NextSentencePrediction, "cls.seq_relationship."),
    ],
    kind: Kind::Encoder,
    takes_segments: |_| true,
    trunk,
    head,
};

pub const NAMES: Names = Names {
    query_key_value: ["attention.self.query", "attention.self.key", "attention.self.value"],
    mix: "attention.output.dense",
    mix_norm: "attention.output.LayerNorm",
    up: "intermediate.dense",
    activated: "intermediate",
    down: "output.dense",
    norm: "output.LayerNorm",
};

fn trunk<'g>(w: &Scope<'g>, pass: &Pass<'g>) -> Tensor<'g> {
    encoder(w, pass, embeddings(w, pass, pass.positions(), w.config().size("hidden_size")))
}

/// The sum of the token, segment and position embeddings, normalised.
pub fn embeddings<'g>(w: &Scope<'g>, pass: &Pass<'g>, positions: Tensor<'g>, width: usize) -> Tensor<'g> {
    let (w, config) = (w.at("embeddings"), w.config());
    config.forbid(&["is_decoder", "add_cross_attention"]);
    config.choice("position_embedding_type", &["absolute"]);
    let x = add_segments(&w, pass, w.embed_tokens("word_embeddings", pass.ids, width));
    w.layer_norm("LayerNorm", add_positions(&w, x, positions), config.number("layer_norm_eps"))
}

pub fn add_segments<'g>(w: &Scope<'g>, pass: &Pass<'g>, x: Tensor<'g>) -> Tensor<'g> {
    let Some(count) = w.config().optional_size("type_vocab_size") else { return x };
    w.cx.facts.borrow_mut().segments *= count;
    x + w.embedding("token_type_embeddings", pass.segments.unwrap_or(w.g.int(0)), [count, x.width()])
}

pub fn add_positions<'g>(w: &Scope<'g>, x: Tensor<'g>, positions: Tensor<'g>) -> Tensor<'g> {
    let count = w.config().size("max_position_embeddings");
    w.cx.facts.borrow_mut().positions.get_or_insert(count);
    x + w.embedding("position_embeddings", positions, [count, x.width()])
}

pub fn encoder<'g>(w: &Scope<'g>, pass: &Pass<'g>, x: Tensor<'g>) -> Tensor<'g> {
    Layer::new(w.config(), NAMES).stack(&w.at("encoder.layer"), pass, x, pass.sight())
}

/// Attention and a feed-forward block, each followed by a residual sum and a norm.
pub struct Layer {
    pub names: Names,
    pub heads: usize,
    pub inner: usize,
    pub activation: Activation,
    pub epsilon: f64,
}

/// What a family calls a layer's modules.
pub struct Names {
    pub query_key_value: [&'static str; 3],
    pub mix: &'static str,
    pub mix_norm: &'static str,
    pub up: &'static str,
    pub activated: &'static str,
    pub down: &'static str,
    pub norm: &'static str,
}

impl Layer {
    pub fn new(config: &Config<'_>, names: Names) -> Self {
        Self {
            names,
            heads: config.heads("num_attention_heads", config.size("hidden_size")),
            inner: config.size("intermediate_size"),
            activation: config.activation("hidden_act"),
            epsilon: config.number("layer_norm_eps"),
        }
    }

    pub fn stack<'g>(&self, w: &Scope<'g>, pass: &Pass<'g>, x: Tensor<'g>, sight: AttentionMask<'g>) -> Tensor<'g> {
        let layers = 0..w.config().layers("num_hidden_layers");
        layers.fold(pass.hidden(x), |x, index| pass.hidden(self.run(&w.at(index), pass, x, sight)))
    }

    pub fn run<'g>(&self, w: &Scope<'g>, pass: &Pass<'g>, x: Tensor<'g>, sight: AttentionMask<'g>) -> Tensor<'g> {
        let mixed = pass.attend(self.project(w, x), self.scale(x), sight);
        self.feed_forward(w, self.mix(w, x, mixed))
    }

    pub fn project<'g>(&self, w: &Scope<'g>, x: Tensor<'g>) -> [Tensor<'g>; 3] {
        self.names.query_key_value.map(|name| w.linear(name, x, x.width()).split_heads(self.heads))
    }

    pub fn scale(&self, x: Tensor<'_>) -> f64 {
        ((x.width() / self.heads) as f64).sqrt().recip()
    }

    pub fn mix<'g>(&self, w: &Scope<'g>, x: Tensor<'g>, mixed: Tensor<'g>) -> Tensor<'g> {
        w.layer_norm(self.names.mix_norm, w.linear(self.names.mix, mixed, x.width()) + x, self.epsilon)
    }

    pub fn feed_forward<'g>(&self, w: &Scope<'g>, x: Tensor<'g>) -> Tensor<'g> {
        let up = w.name(self.names.activated, self.activation.of(w.linear(self.names.up, x, self.inner)));
        w.layer_norm(self.names.norm, w.linear(self.names.down, up, x.width()) + x, self.epsilon)
    }
}

pub fn head<'g>(w: &Scope<'g>, _: &Pass<'g>, x: Tensor<'g>, task: Task) -> Tensor<'g> {
    match task {
        FillMask => {
            let w = w.at("cls.predictions");
            let x =
                heads::transform(&w.at("transform"), ["dense", "LayerNorm"], x, w.config().activation("hidden_act"));
            w.unembed("decoder", x, &["decoder.bias", "bias"])
        }
        TextClassification | MultipleChoice => w.project("classifier", heads::pooled(w, x), true),
        NextSentencePrediction => w.linear("cls.seq_relationship", heads::pooled(w, x), 2),
        _ => heads::per_token(w, x, task),
    }
}
