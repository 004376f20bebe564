//! BART: an encoder and a decoder of BERT's layers.

use lockstep_graph::{Tensor, shape};
use lockstep_interface::Task::{self, *};

use super::bert::{self, LayerNames, LayerSizes};
use crate::activation::Activation;
use crate::config::Config;
use crate::config::keys::{Keys, OFF, alias, refuse_before_5};
use crate::config::version::Readings;
use crate::context::Context;
use crate::family::{Family, FamilyFacts, FamilyTokenizer, Kind, TensorLayout, task_head};
use crate::forward::{EncoderOutput, Forward};
use crate::heads;
use crate::layers::{self, Attention, Layer, Linear, Norm, Projections, Residual};
use crate::scope::Scope;

pub const BART: Family = Family {
    name: "BART",
    model_type: "bart",
    tokenizer: FamilyTokenizer::of_class("RobertaTokenizer"),
    keys: &[layers::ENCODER_DECODER_KEYS, KEYS],
    remote_code: None,
    layout: TensorLayout {
        base_model_prefix: "model",
        anchor: "encoder.layers.0.self_attn.q_proj.weight",
        input_embeddings: "shared",
        tied_embeddings: &["encoder.embed_tokens", "decoder.embed_tokens"],
        output_embeddings: "lm_head",
        pooler: None,
        // Left by the conversion from fairseq.
        optional: &["encoder.version", "decoder.version"],
        pretraining: &["lm_head"],
        heads: &[
            task_head(Text2textGenerationWithPast, &["lm_head", "final_logits_bias"]),
            task_head(TextClassification, &["classification_head.dense", "classification_head.out_proj"]),
            task_head(QuestionAnswering, &["qa_outputs"]),
        ],
        other_heads: &[],
    },
    kind: Kind::EncoderDecoder {
        encoder: |scope, forward| VARIANT.encoder(scope, forward),
        decoder: |scope, forward, encoder| VARIANT.decoder(scope, forward, encoder),
    },
    facts,
    trunk,
    head,
};

pub const KEYS: Keys = Keys {
    implemented: r#"{"max_position_embeddings": 1024, "d_model": 1024, "activation_function": "gelu",
        "encoder_layers": 12, "encoder_ffn_dim": 4096, "encoder_attention_heads": 16, "num_hidden_layers": null,
        "decoder_layers": 12, "decoder_ffn_dim": 4096, "decoder_attention_heads": 16, "scale_embedding": false,
        "pad_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 2}"#,
    aliases: &[alias("hidden_size", "d_model"), alias("num_attention_heads", "encoder_attention_heads")],
    refused: &[refuse_before_5("tie_encoder_decoder", OFF)],
    harmless: &[
        // Only `BartForCausalLM` uses it, which has no encoder and is not exported.
        "is_decoder",
        // Generation.
        "force_bos_token_to_be_generated",
        "forced_bos_token_id",
        "forced_eos_token_id",
        // Training.
        "activation_dropout",
        "attention_dropout",
        "classifier_dropout",
        "decoder_layerdrop",
        "dropout",
        "encoder_layerdrop",
        "init_std",
    ],
    ..Keys::NONE
};

const NAMES: LayerNames = LayerNames {
    query_key_value: ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    attention_output: "self_attn.out_proj",
    attention_norm: "self_attn_layer_norm",
    intermediate: "fc1",
    activation: "activation_fn",
    output: "fc2",
    output_norm: "final_layer_norm",
};
const EPSILON: f64 = 1e-5;
/// The position table starts with two rows that nothing reads.
const POSITION_OFFSET: usize = 2;

fn facts(context: &Context<'_>, task: Task) -> FamilyFacts {
    let config = &context.config;
    FamilyFacts {
        positions: Some(config.size("max_position_embeddings")),
        required_token: (task == TextClassification).then(|| config.required_token("eos_token_id")),
        ..FamilyFacts::default()
    }
}

/// What BART's kin differ in.
pub struct Variant {
    /// Then the last layer is followed by a norm too.
    pub is_pre_norm: bool,
    /// From the scaled embeddings of the tokens, the input of the first layer.
    pub add_positions: for<'g> fn(&Scope<'g>, &Forward<'g>, Tensor<'g>) -> Tensor<'g>,
}

const VARIANT: Variant = Variant { is_pre_norm: false, add_positions: add_learned_positions };

/// `BartModel`
fn trunk<'g>(scope: &Scope<'g>, forward: &Forward<'g>) -> Tensor<'g> {
    let start_token = i64::from(scope.config().required_token("decoder_start_token_id"));
    VARIANT.on_own_text(scope, forward, scope.graph.int(start_token).expand(shape![forward.input_ids.dim(0), 1]))
}

pub fn add_learned_positions<'g>(scope: &Scope<'g>, forward: &Forward<'g>, x: Tensor<'g>) -> Tensor<'g> {
    let rows = scope.config().size("max_position_embeddings") + POSITION_OFFSET;
    let x = x + scope.embedding("embed_positions", forward.positions() + POSITION_OFFSET, rows, x.width());
    scope.layer_norm("layernorm_embedding", x, EPSILON)
}

impl Variant {
    /// Outside generation, the decoder reads the encoder's text, one token behind. `start` is `[rows, 1]`.
    pub fn on_own_text<'g>(&self, scope: &Scope<'g>, forward: &Forward<'g>, start: Tensor<'g>) -> Tensor<'g> {
        let Forward { input_ids, attention_mask, .. } = *forward;
        let shifted_right = scope.graph.concat(&[start, input_ids], 1).narrow(1, 0, forward.tokens());

        let hidden_states = self.encoder(scope, &Forward::new(input_ids, attention_mask));
        let decoder_forward = Forward::new(shifted_right, None);
        let x = self.decoder(scope, &decoder_forward, EncoderOutput { hidden_states, attention_mask });
        // `hidden_states` and `attentions` are the decoder's.
        forward.recorded.swap(&decoder_forward.recorded);
        x
    }

    /// `BartEncoder`
    pub fn encoder<'g>(&self, scope: &Scope<'g>, forward: &Forward<'g>) -> Tensor<'g> {
        let (scope, config) = (scope.at("encoder"), scope.config());
        let layer = self.layer(config, "encoder_attention_heads", "encoder_ffn_dim");
        let x = self.embeddings(&scope, forward);
        let x = layer.stack(&scope.at("layers"), forward, x, forward.bidirectional_mask(), encoder_layers(config));
        self.final_norm(&scope, x)
    }

    /// `BartDecoder`
    pub fn decoder<'g>(&self, scope: &Scope<'g>, forward: &Forward<'g>, encoder: EncoderOutput<'g>) -> Tensor<'g> {
        let (scope, config) = (scope.at("decoder"), scope.config());
        let layer = self.layer(config, "decoder_attention_heads", "decoder_ffn_dim");
        let cross_attention = Attention {
            module: "encoder_attn",
            projections: Projections::separate(["q_proj", "k_proj", "v_proj"], true),
            output_projection: Linear::new("out_proj"),
            ..layer.attention
        };
        let cross_residual = self.residual("encoder_attn_layer_norm");
        let mask = layers::causal_mask(config, forward, None);

        let mut x = self.embeddings(&scope, forward);
        for index in 0..config.layers("decoder_layers") {
            let scope = scope.at("layers").at(index);
            x = layer.self_attention(&scope, forward, x, mask, None);
            x = cross_residual.around(&scope, x, |x| cross_attention.forward_cross(&scope, forward, x, encoder));
            x = layer.feed_forward(&scope, x);
        }
        self.final_norm(&scope, x)
    }

    fn embeddings<'g>(&self, scope: &Scope<'g>, forward: &Forward<'g>) -> Tensor<'g> {
        let d_model = scope.config().size("d_model");
        let mut x = scope.embed_tokens("embed_tokens", forward.input_ids, d_model);
        if scope.config().flag("scale_embedding") {
            x = x * (d_model as f64).sqrt();
        }
        (self.add_positions)(scope, forward, x)
    }

    fn layer(&self, config: &Config<'_>, heads_key: &str, ffn_key: &str) -> Layer {
        let hidden_size = config.size("d_model");
        let sizes = LayerSizes {
            hidden_size,
            num_heads: config.heads(heads_key, hidden_size),
            intermediate_size: config.size(ffn_key),
            activation: config.activation("activation_function"),
            epsilon: EPSILON,
        };
        Layer {
            attention_residual: self.residual(NAMES.attention_norm),
            mlp_residual: self.residual(NAMES.output_norm),
            ..bert::layer(&NAMES, &sizes)
        }
    }

    fn residual(&self, norm: &'static str) -> Residual {
        let norm = Norm::layer(norm, EPSILON);
        if self.is_pre_norm { Residual::PreNorm(norm) } else { Residual::PostNorm(norm) }
    }

    fn final_norm<'g>(&self, scope: &Scope<'g>, x: Tensor<'g>) -> Tensor<'g> {
        if self.is_pre_norm { scope.layer_norm("layer_norm", x, EPSILON) } else { x }
    }
}

/// transformers 5 made `num_hidden_layers` an alias. Before that it was a copy, which nothing kept up to date.
fn encoder_layers(config: &Config<'_>) -> usize {
    let in_4 = config.layers("encoder_layers");
    let in_5 = if config.has("num_hidden_layers") { config.layers("num_hidden_layers") } else { in_4 };
    let keys = ["num_hidden_layers", "encoder_layers"];
    config.by_version(&keys, Readings { in_4, in_5 }, |count| format!("gives the encoder {count} layers"))
}

fn head<'g>(scope: &Scope<'g>, forward: &Forward<'g>, x: Tensor<'g>, task: Task) -> Tensor<'g> {
    match task {
        TextClassification => {
            let is_eos = forward.input_ids.equals(i64::from(scope.config().required_token("eos_token_id")));
            heads::classification_head(&scope.at("classification_head"), x.pick(heads::last(is_eos)), Activation::Tanh)
        }
        QuestionAnswering => heads::per_token(scope, x, task),
        _ => {
            let logits = scope.lm_head("lm_head", x, None);
            // transformers takes zeros for it where it is not stored.
            if !scope.has("final_logits_bias") {
                return logits;
            }
            logits + scope.weight_as("final_logits_bias", &[1, logits.width()], &[logits.width()])
        }
    }
}
