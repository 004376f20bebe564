//! Each task's inputs and outputs, around any family's trunk and heads.

use std::collections::BTreeMap;

use lockstep_error::Error;
use lockstep_graph::Symbol::{Batch, Choices, Past, Sequence, Source};
use lockstep_graph::{Builder, Dim, Dtype, Graph, Tensor, shape};
use lockstep_interface::Task::{self, *};
use lockstep_interface::{Stage, names};

use crate::families::Kind;
use crate::pass::{Cache, Pass};
use crate::scope::{Context, Scope};
use crate::{Extra, Request, heads, sentence};

/// The task's graphs, or the op whose shapes did not fit.
pub fn graphs(cx: &Context<'_>, task: Task, request: &Request) -> Result<BTreeMap<Stage, Graph>, String> {
    let stages: &[Stage] = match task {
        Text2textGenerationWithPast => &[Stage::Encoder, Stage::FirstStep, Stage::NextStep],
        _ => &[Stage::Whole],
    };
    let mut width = 0;
    let graph = |&stage| {
        let g = Builder::default();
        let w = Scope::new(cx, &g, "", "").trunk();
        match (stage, cx.family.kind) {
            (Stage::Encoder, Kind::EncoderDecoder { encoder, .. }) => {
                let pass = inputs(&w, FeatureExtraction, request);
                let hidden = encoder(&w, &pass);
                width = hidden.width();
                g.output(names::LAST_HIDDEN_STATE, hidden);
                extras(&w, &pass, hidden, request);
            }
            (Stage::FirstStep | Stage::NextStep, Kind::EncoderDecoder { decoder, .. }) => {
                let pass = decoder_inputs(&w, stage, width);
                outputs(&w, &pass, decoder(&w, &pass), task, request);
            }
            _ => {
                let pass = inputs(&w, task, request);
                let hidden = (cx.family.trunk)(&w, &pass);
                outputs(&w, &pass, hidden, task, request);
                extras(&w, &pass, hidden, request);
            }
        }
        Ok((stage, g.finish()?))
    };
    stages.iter().map(graph).collect()
}

fn inputs<'g>(w: &Scope<'g>, task: Task, request: &Request) -> Pass<'g> {
    let cache = if task == TextGenerationWithPast { Cache::Continue } else { Cache::Off };
    let input = |name, length: Dim| match task {
        MultipleChoice => {
            w.g.input(name, Dtype::Int, shape![Batch, Choices, length])
                .reshape(shape![Dim::from(Batch) * Choices, length])
        }
        _ => w.g.input(name, Dtype::Int, shape![Batch, length]),
    };
    let tokens = Dim::from(Sequence);
    let ids = input(names::INPUT_IDS, tokens);
    let mask = input(names::ATTENTION_MASK, if cache == Cache::Off { tokens } else { tokens + Past });

    let family = w.cx.family;
    let takes_segments = task != SentenceEmbedding && (family.takes_segments)(w.config());
    let takes_positions =
        matches!((family.kind, task), (Kind::Decoder, FeatureExtraction | TextGeneration | TextGenerationWithPast));
    let segments = request.token_type_ids.unwrap_or(takes_segments).then(|| input(names::TOKEN_TYPE_IDS, tokens));
    let position_ids = request.position_ids.unwrap_or(takes_positions).then(|| input(names::POSITION_IDS, tokens));
    // A trunk that reads them says how many there are.
    w.cx.facts.borrow_mut().segments = usize::from(segments.is_some());
    Pass { segments, position_ids, cache, ..Pass::new(ids, Some(mask.cast(Dtype::Bool))) }
}

fn decoder_inputs<'g>(w: &Scope<'g>, stage: Stage, width: usize) -> Pass<'g> {
    let mask = w.g.input(names::ENCODER_ATTENTION_MASK, Dtype::Int, shape![Batch, Source]).cast(Dtype::Bool);
    let ids = w.g.input(names::INPUT_IDS, Dtype::Int, shape![Batch, Sequence]);
    let source = w.g.input(names::ENCODER_HIDDEN_STATES, Dtype::Float, shape![Batch, Source, width]);
    w.cx.facts.borrow_mut().decoder_start_token = w.config().token("decoder_start_token_id");
    let cache = if stage == Stage::FirstStep { Cache::Start } else { Cache::Continue };
    Pass { source: Some((source, Some(mask))), cache, ..Pass::new(ids, None) }
}

fn outputs<'g>(w: &Scope<'g>, pass: &Pass<'g>, hidden: Tensor<'g>, task: Task, request: &Request) {
    let head = |hidden| (w.cx.family.head)(&w.root(), pass, hidden, task);
    if request.last_logits && !task.generates() {
        w.config().fail(Error::input(format!("--last-logits is for generation, and the task is {task}")));
    }
    match task {
        _ if !request.heads.is_empty() => {
            request.heads.iter().for_each(|head| w.g.output(&head.name, heads::home_made(w, pass, hidden, head)));
        }
        FeatureExtraction => w.g.output(names::LAST_HIDDEN_STATE, hidden),
        SentenceEmbedding => {
            w.g.output(names::TOKEN_EMBEDDINGS, hidden);
            w.g.output(names::SENTENCE_EMBEDDING, sentence::embed(w, hidden, pass.real()));
        }
        QuestionAnswering => {
            let both = head(hidden);
            if both.width() != 2 {
                w.config().fail(Error::input(format!("the answer head has {} outputs, not 2", both.width())));
            }
            w.g.output(names::START_LOGITS, both.narrow(2, 0, 1).squeeze(2));
            w.g.output(names::END_LOGITS, both.narrow(2, 1, 1).squeeze(2));
        }
        MultipleChoice => {
            let scores = head(hidden);
            if scores.width() != 1 {
                w.config().fail(Error::input(format!(
                    "a multiple-choice head has one output, and this has {}",
                    scores.width()
                )));
            }
            w.g.output(names::LOGITS, scores.reshape(shape![Batch, Choices]));
        }
        _ if request.last_logits => w.g.output(names::LOGITS, head(hidden.pick(pass.tokens() - 1).unsqueeze(1))),
        _ => w.g.output(names::LOGITS, head(hidden)),
    }
    pass.trace.borrow().presents.iter().for_each(|(name, value)| w.g.output(name, *value));
}

fn extras<'g>(w: &Scope<'g>, pass: &Pass<'g>, hidden: Tensor<'g>, request: &Request) {
    if request.outputs.contains(&Extra::PoolerOutput) {
        w.g.output(names::POOLER_OUTPUT, heads::pooled(w, hidden));
    }
    let trace = pass.trace.borrow();
    let layers = [
        (Extra::HiddenStates, names::HIDDEN_STATES, &trace.hidden_states),
        (Extra::Attentions, names::ATTENTIONS, &trace.attentions),
    ];
    for (_, name, values) in layers.iter().filter(|(extra, ..)| request.outputs.contains(extra)) {
        values.iter().enumerate().for_each(|(layer, value)| w.g.output(&format!("{name}{layer}"), *value));
    }
}
