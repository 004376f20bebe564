//! BART: an encoder and a decoder of BERT's layers.

use lockstep_graph::{AttentionMask, Tensor, shape};
use lockstep_interface::Task::{self, *};

use super::bert::{Layer, Names};
use super::{Family, Kind};
use crate::activation::Activation;
use crate::heads;
use crate::pass::Pass;
use crate::scope::Scope;

pub const BART: Family = Family {
    name: "BART",
    model_type: "bart",
    tokenizer_class: "RobertaTokenizer",
    defaults: r#"{"max_position_embeddings": 1024, "d_model": 1024, "activation_function": "gelu",
        "encoder_layers": 12, "encoder_ffn_dim": 4096, "encoder_attention_heads": 16,
        "decoder_layers": 12, "decoder_ffn_dim": 4096, "decoder_attention_heads": 16,
        "pad_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 2, "tie_word_embeddings": true}"#,
    aliases: &[],
    base: "model",
    anchor: "encoder.layers.0.self_attn.q_proj.weight",
    tables: &["shared", "encoder.embed_tokens", "decoder.embed_tokens"],
    pooler: None,
    // Left by the conversion from fairseq.
    unused: &[".encoder.version", ".decoder.version"],
    pretraining_heads: &["lm_head", "final_logits_bias"],
    heads: &[
        (Text2textGenerationWithPast, "final_logits_bias"),
        (TextClassification, "classification_head."),
        (QuestionAnswering, "qa_outputs."),
    ],
    kind: Kind::EncoderDecoder { encoder, decoder },
    takes_segments: |_| false,
    trunk,
    head,
};

const NAMES: Names = Names {
    query_key_value: ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    mix: "self_attn.out_proj",
    mix_norm: "self_attn_layer_norm",
    up: "fc1",
    activated: "activation_fn",
    down: "fc2",
    norm: "final_layer_norm",
};
const EPSILON: f64 = 1e-5;
/// The position table starts with two rows that nothing reads.
const POSITION_OFFSET: usize = 2;

/// Outside generation, the decoder reads the same text, one token behind.
fn trunk<'g>(w: &Scope<'g>, pass: &Pass<'g>) -> Tensor<'g> {
    let start = w.g.int(i64::from(token(w, "decoder_start_token_id"))).expand(shape![pass.ids.dim(0), 1]);
    let ids = w.g.concat(&[start, pass.ids], 1).narrow(1, 0, pass.tokens());
    let source = encoder(w, &Pass::new(pass.ids, pass.mask));
    let behind = Pass { source: Some((source, pass.mask)), ..Pass::new(ids, None) };
    let x = decoder(w, &behind);
    pass.trace.swap(&behind.trace);
    x
}

fn encoder<'g>(w: &Scope<'g>, pass: &Pass<'g>) -> Tensor<'g> {
    let (w, layer) = (w.at("encoder"), layer(w, "encoder"));
    (0..w.config().layers("encoder_layers"))
        .fold(embeddings(&w, pass), |x, index| pass.hidden(layer.run(&w.at("layers").at(index), pass, x, pass.sight())))
}

fn decoder<'g>(w: &Scope<'g>, pass: &Pass<'g>) -> Tensor<'g> {
    let (w, layer) = (w.at("decoder"), layer(w, "decoder"));
    (0..w.config().layers("decoder_layers")).fold(embeddings(&w, pass), |x, index| {
        let (w, scale) = (w.at("layers").at(index), layer.scale(x));
        let x =
            layer.mix(&w, x, pass.attend(layer.project(&w, x), scale, AttentionMask { causal: true, ..pass.sight() }));
        let cross = w.at("encoder_attn");
        let project = |name, x: Tensor<'g>| cross.linear(name, x, x.width()).split_heads(layer.heads);
        let mixed = pass.attend_to_source(project("q_proj", x), scale, |source| {
            ["k_proj", "v_proj"].map(|name| project(name, source))
        });
        let x = w.layer_norm("encoder_attn_layer_norm", cross.linear("out_proj", mixed, x.width()) + x, EPSILON);
        pass.hidden(layer.feed_forward(&w, x))
    })
}

fn embeddings<'g>(w: &Scope<'g>, pass: &Pass<'g>) -> Tensor<'g> {
    let config = w.config();
    // Switches of older configs, which make another architecture.
    config.forbid(&["normalize_before", "add_final_layer_norm", "static_position_embeddings"]);
    let (width, positions) = (config.size("d_model"), config.size("max_position_embeddings"));
    w.cx.facts.borrow_mut().positions = Some(positions);
    let mut x = w.embed_tokens("embed_tokens", pass.ids, width);
    if config.flag("scale_embedding") {
        x = x * (width as f64).sqrt();
    }
    x = x + w.embedding("embed_positions", pass.positions() + POSITION_OFFSET, [positions + POSITION_OFFSET, width]);
    pass.hidden(w.layer_norm("layernorm_embedding", x, EPSILON))
}

fn layer(w: &Scope<'_>, side: &str) -> Layer {
    let config = w.config();
    Layer {
        names: NAMES,
        heads: config.heads(&format!("{side}_attention_heads"), config.size("d_model")),
        inner: config.size(&format!("{side}_ffn_dim")),
        activation: config.activation("activation_function"),
        epsilon: EPSILON,
    }
}

fn token(w: &Scope<'_>, key: &str) -> u32 {
    w.config().token(key).unwrap_or_else(|| w.config().refuse(key, "is not a token's id", 0))
}

fn head<'g>(w: &Scope<'g>, pass: &Pass<'g>, x: Tensor<'g>, task: Task) -> Tensor<'g> {
    match task {
        TextClassification => {
            let end = token(w, "eos_token_id");
            w.cx.facts.borrow_mut().required_token = Some(end);
            let last = x.pick(heads::last(pass.ids.equals(i64::from(end))));
            heads::two_layers(&w.at("classification_head"), ["dense", "out_proj"], last, Activation::Tanh)
        }
        QuestionAnswering => heads::per_token(w, x, task),
        _ => {
            let logits = w.unembed("lm_head", x, &[]);
            let (bias, count) = ("final_logits_bias", logits.width());
            if w.has(bias) { logits + w.weight_as(bias, &[1, count], &[count]) } else { logits }
        }
    }
}
