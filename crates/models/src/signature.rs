//! Each task's inputs and outputs, with what they mean, around any family's trunk and heads.

use std::collections::BTreeMap;

use lockstep_error::{Error, Result};
use lockstep_graph::Symbol::{Batch, Choices, Past, Sequence, Source, Targets};
use lockstep_graph::{Builder, Dim, Dtype, Graph, Tensor, shape};
use lockstep_interface::Task::{self, *};
use lockstep_interface::{Meaning, Stage, names};

use crate::context::Context;
use crate::family::{Decoder, FamilyFacts, Kind, Trunk};
use crate::forward::{Cache, EncoderOutput, Forward};
use crate::heads::{self, home_made};
use crate::scope::Scope;
use crate::sentence::{self, Chain, LogitScore};
use crate::{Extra, ExtraInput, Request};

/// A task's graphs, and what their ports mean.
#[derive(Default)]
pub struct Signed {
    pub graphs: BTreeMap<Stage, Graph>,
    /// By a port's name, which means the same in every stage.
    pub meanings: BTreeMap<String, Meaning>,
}

/// Builds the graph of each stage. An error is an op whose operands did not fit; other problems are left in `context`.
pub fn graphs(context: &Context<'_>, task: Task, request: &Request, facts: &FamilyFacts) -> Result<Signed> {
    let stages: &[Stage] = match task {
        Text2textGenerationWithPast => &[Stage::Encoder, Stage::FirstStep, Stage::NextStep],
        _ => &[Stage::Whole],
    };
    let mut signed = Signed::default();
    let mut encoder_width = 0;
    for &stage in stages {
        let builder = Builder::default();
        let trunk = Scope::new(context, &builder, "", "").trunk();
        let mut signature = Signature { trunk, task, request, facts, meanings: &mut signed.meanings };
        match (stage, context.family.kind) {
            (Stage::Encoder, Kind::EncoderDecoder { encoder, .. }) => encoder_width = signature.encoder(encoder),
            (Stage::FirstStep, Kind::EncoderDecoder { decoder, .. }) => {
                signature.decoder(decoder, Cache::Start, encoder_width);
            }
            (Stage::NextStep, Kind::EncoderDecoder { decoder, .. }) => {
                signature.decoder(decoder, Cache::Continue, encoder_width);
            }
            _ => signature.whole(),
        }
        let does_not_fit = |problem| Error::input(format!("the config's sizes do not fit together: {problem}"));
        signed.graphs.insert(stage, builder.finish().map_err(does_not_fit)?);
    }
    Ok(signed)
}

/// Lays out the ports of one stage's graph.
struct Signature<'g, 'm> {
    trunk: Scope<'g>,
    task: Task,
    request: &'g Request,
    facts: &'g FamilyFacts,
    meanings: &'m mut BTreeMap<String, Meaning>,
}

impl<'g> Signature<'g, '_> {
    fn whole(&mut self) {
        let forward = self.text_inputs();
        let hidden = (self.trunk.context.family.trunk)(&self.trunk, &forward);
        if self.request.heads.is_empty() {
            self.task_outputs(&forward, hidden);
        }
        for head in &self.request.heads {
            match home_made::output(&self.trunk, &forward, hidden, head) {
                Ok(scores) => self.output(&head.name, scores, Meaning::Scores),
                Err(error) => self.trunk.config().fail(error),
            }
        }
        self.cache_ports(&forward);
        self.extra_outputs(&forward, hidden);
    }

    /// Returns the width of its output.
    fn encoder(&mut self, encoder: Trunk) -> usize {
        let forward = self.text_inputs();
        let hidden = encoder(&self.trunk, &forward);
        self.output(names::LAST_HIDDEN_STATE, hidden, Meaning::Hidden);
        self.extra_outputs(&forward, hidden);
        hidden.width()
    }

    fn decoder(&mut self, decoder: Decoder, cache: Cache, encoder_width: usize) {
        let mask = self.input(names::ENCODER_ATTENTION_MASK, Dtype::Int, shape![Batch, Source], Meaning::EncoderMask);
        let attention_mask = Some(mask.cast(Dtype::Bool));
        let input_ids = self.input(names::INPUT_IDS, Dtype::Int, shape![Batch, Sequence], Meaning::TokenIds);
        let shape = shape![Batch, Source, encoder_width];
        let hidden_states = self.input(names::ENCODER_HIDDEN_STATES, Dtype::Float, shape, Meaning::EncoderStates);

        let forward = Forward { cache, has_cross_attention: true, ..Forward::new(input_ids, None) };
        let hidden = decoder(&self.trunk, &forward, EncoderOutput { hidden_states, attention_mask });
        self.task_outputs(&forward, hidden);
        self.cache_ports(&forward);
    }

    fn text_inputs(&mut self) -> Forward<'g> {
        let cache = if self.task == TextGenerationWithPast { Cache::Continue } else { Cache::Off };
        let tokens = Dim::from(Sequence);
        let keys = if cache == Cache::Off { tokens } else { tokens + Past };
        let is_decoder = matches!(self.trunk.context.family.kind, Kind::Decoder);
        let usually_takes_positions = is_decoder && (self.task == FeatureExtraction || self.task.generates());
        let takes_positions = self.request.position_ids.unwrap_or(usually_takes_positions);

        let input_ids = self.per_token_input(names::INPUT_IDS, tokens, Meaning::TokenIds);
        let mask = self.per_token_input(names::ATTENTION_MASK, keys, Meaning::AttentionMask);
        let token_type_ids =
            self.facts.takes_segments.then(|| self.per_token_input(names::TOKEN_TYPE_IDS, tokens, Meaning::SegmentIds));
        let position_ids =
            takes_positions.then(|| self.per_token_input(names::POSITION_IDS, tokens, Meaning::PositionIds));
        let text = Forward::new(input_ids, Some(mask.cast(Dtype::Bool)));
        self.with_extra_inputs(Forward { token_type_ids, position_ids, cache, ..text })
    }

    fn with_extra_inputs(&mut self, mut forward: Forward<'g>) -> Forward<'g> {
        let wanted = &self.request.inputs;
        if wanted.contains(&ExtraInput::PermMask) {
            let shape = shape![Batch, Sequence, Sequence];
            forward.perm_mask = Some(self.input(names::PERM_MASK, Dtype::Float, shape, Meaning::PermutationMask));
        }
        if wanted.contains(&ExtraInput::TargetMapping) {
            let shape = shape![Batch, Targets, Sequence];
            forward.target_mapping =
                Some(self.input(names::TARGET_MAPPING, Dtype::Float, shape, Meaning::TargetMapping));
        }
        forward.has_mems = wanted.contains(&ExtraInput::Mems);
        forward
    }

    /// An integer for each token, as `[rows, length]`. Each choice of a multiple-choice question is a row.
    fn per_token_input(&mut self, name: &str, length: Dim, meaning: Meaning) -> Tensor<'g> {
        if self.task != MultipleChoice {
            return self.input(name, Dtype::Int, shape![Batch, length], meaning);
        }
        let choices = self.input(name, Dtype::Int, shape![Batch, Choices, length], meaning);
        choices.reshape(shape![Dim::from(Batch) * Choices, length])
    }

    fn task_outputs(&mut self, forward: &Forward<'g>, hidden: Tensor<'g>) {
        if let Err(error) = self.try_task_outputs(forward, hidden) {
            // The graph is thrown away, and the error is reported, once it has been built.
            self.trunk.config().fail(error);
        }
    }

    fn try_task_outputs(&mut self, forward: &Forward<'g>, hidden: Tensor<'g>) -> Result<()> {
        let (root, task) = (self.trunk.root(), self.task);
        let head = |hidden| (root.context.family.head)(&root, forward, hidden, task);
        if let Some(own_head) = self.facts.own_head {
            for (name, value, meaning) in own_head(&root, hidden) {
                self.output(name, value, meaning);
            }
            return Ok(());
        }
        match task {
            FeatureExtraction => self.output(names::LAST_HIDDEN_STATE, hidden, Meaning::Hidden),
            SentenceEmbedding => self.embeddings(forward, hidden)?,
            QuestionAnswering => {
                let both = self.with_width(head(hidden), 2);
                self.output(names::START_LOGITS, both.narrow(2, 0, 1).squeeze(2), Meaning::SoftmaxLogits);
                self.output(names::END_LOGITS, both.narrow(2, 1, 1).squeeze(2), Meaning::SoftmaxLogits);
            }
            MultipleChoice => {
                let scores = self.with_width(head(hidden), 1);
                self.output(names::LOGITS, scores.reshape(shape![Batch, Choices]), Meaning::SoftmaxLogits);
            }
            TextClassification if sentence::scores_by_logits(root.context) => {
                let score = LogitScore::read(root.context.description)?.of(&self.trunk, forward, hidden)?;
                self.output(names::LOGITS, score, Meaning::Scores);
            }
            TextClassification | TokenClassification => {
                let logits = head(hidden);
                self.output(names::LOGITS, logits, self.meaning_of_classes(logits.width()));
            }
            _ if self.request.last_logits => {
                let last = hidden.pick(hidden.dim(1) - 1).unsqueeze(1);
                self.output(names::LOGITS, head(last), Meaning::SoftmaxLogits);
            }
            _ => self.output(names::LOGITS, head(hidden), Meaning::SoftmaxLogits),
        }
        Ok(())
    }

    fn embeddings(&mut self, forward: &Forward<'g>, hidden: Tensor<'g>) -> Result<()> {
        let mut chain = Chain::read(self.trunk.context.description)?;
        chain.truncate_dim = self.request.truncate_dim.map(i64::from).or(chain.truncate_dim);
        let prompt_length = chain
            .takes_prompt_length()
            .then(|| self.input(names::PROMPT_LENGTH, Dtype::Int, shape![Batch], Meaning::PromptLength));
        let embeddings = chain.embed(&self.trunk, forward, hidden, prompt_length)?;
        if let Some(tokens) = embeddings.tokens {
            self.output(names::TOKEN_EMBEDDINGS, tokens, Meaning::Hidden);
        }
        if let Some(sentence) = embeddings.sentence {
            self.output(names::SENTENCE_EMBEDDING, sentence, Meaning::Embedding);
        }
        Ok(())
    }

    /// How consumers read a classifier's output.
    fn meaning_of_classes(&self, num_labels: usize) -> Meaning {
        match self.trunk.config().get("problem_type").as_str() {
            Some("multi_label_classification") => Meaning::SigmoidLogits,
            Some("regression") => Meaning::Scores,
            _ if num_labels == 1 => Meaning::Scores,
            _ => Meaning::SoftmaxLogits,
        }
    }

    /// Notes a problem unless the head gave `width` numbers.
    fn with_width(&self, scores: Tensor<'g>, width: usize) -> Tensor<'g> {
        if scores.width() != width {
            let problem = format!("a {} head has {width} outputs, and this has {}", self.task, scores.width());
            self.trunk.config().fail(Error::input(problem).with_hint("check --task"));
        }
        scores
    }

    /// The layers declared the cache's inputs as they ran.
    fn cache_ports(&mut self, forward: &Forward<'g>) {
        let recorded = forward.recorded.borrow();
        for past in &recorded.pasts {
            self.state(&format!("{}{}", names::PAST, past.name), Meaning::Past(past.kind));
        }
        for present in &recorded.presents {
            let meaning = Meaning::Present { kind: present.kind, feeds: format!("{}{}", names::PAST, present.name) };
            self.output(&format!("{}{}", names::PRESENT, present.name), present.tensor, meaning);
        }
        for (layer, &new_mems) in recorded.new_mems.iter().enumerate() {
            self.state(&format!("{}{layer}", names::MEMS), Meaning::Memory);
            self.output(&format!("{}{layer}", names::NEW_MEMS), new_mems, Meaning::NewMemory);
        }
    }

    fn extra_outputs(&mut self, forward: &Forward<'g>, hidden: Tensor<'g>) {
        let (wanted, recorded) = (&self.request.outputs, forward.recorded.borrow());
        if wanted.contains(&Extra::PoolerOutput) {
            self.output(names::POOLER_OUTPUT, heads::pooled(&self.trunk, hidden), Meaning::Embedding);
        }
        if wanted.contains(&Extra::HiddenStates) {
            for (index, &states) in recorded.layer_inputs.iter().chain([&hidden]).enumerate() {
                self.output(&format!("{}{index}", names::HIDDEN_STATES), states, Meaning::LayerHidden);
            }
        }
        if wanted.contains(&Extra::Attentions) {
            for (index, &probabilities) in recorded.attentions.iter().enumerate() {
                self.output(&format!("{}{index}", names::ATTENTIONS), probabilities, Meaning::LayerAttention);
            }
        }
    }

    fn input(&mut self, name: &str, dtype: Dtype, shape: Vec<Dim>, meaning: Meaning) -> Tensor<'g> {
        self.state(name, meaning);
        self.trunk.graph.input(name, dtype, shape)
    }

    fn output(&mut self, name: &str, value: Tensor<'g>, meaning: Meaning) {
        self.state(name, meaning);
        self.trunk.graph.output(name, value);
    }

    fn state(&mut self, name: &str, meaning: Meaning) {
        let earlier = self.meanings.insert(name.into(), meaning.clone());
        // Only a home-made head can take a name that is already in use.
        if earlier.is_some_and(|earlier| earlier != meaning || earlier == Meaning::Scores) {
            let error = Error::input(format!("two of the model's inputs and outputs are called {name}"));
            self.trunk.config().fail(error.with_hint("give the --head another name"));
        }
    }
}
