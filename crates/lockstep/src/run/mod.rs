//! `run`: an export's predictions, with the values that transformers' pipelines give.

mod answers;
mod entities;
mod interface;
mod masks;
mod prediction;

use std::path::{Path, PathBuf};

use lockstep_checkpoint::setting;
use lockstep_error::{Error, Result};
use lockstep_files::file_names::MODULES;
use lockstep_interface::{Interface, names};
use lockstep_metrics::{Goal, Item, cosine, sigmoid, softmax, top};
use lockstep_text::Texts;
use lockstep_verify::{Batching, CaseKind, Plan, Settings, goal, run_texts};
use ndarray::{ArrayD, ArrayViewD};
use serde::Deserialize;

use crate::exports::Exports;
use crate::generate::Generator;
use crate::options::{DEFAULT_BATCH_SIZE, DEFAULT_QUESTION_LENGTH, DEFAULT_WINDOW_OVERLAP, require_positive};
use crate::references::declared_inputs;
use crate::served::Served;
use crate::{GenerateOptions, Generated, RuntimeOptions, Task, TextOptions, engines};
pub use prediction::{Answer, Entity, Filling, Outcome, Prediction, ScoredLabel};

/// How an export is run.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct RunOptions {
    /// What the export computes. Unless given, the export or its config says.
    pub task: Option<Task>,
    /// From conventional names of inputs and outputs to the export's.
    #[serde(rename = "rename")]
    pub renames: Vec<(String, String)>,
    /// The ONNX file of a folder to run. Unless given, the one that consumers load by default.
    #[serde(rename = "file")]
    pub onnx_file: Option<PathBuf>,
    /// The most texts that are run at a time, 16 unless given.
    pub batch_size: Option<usize>,
    /// Cuts texts to this many tokens. For questions it is the window, 384 unless given.
    pub max_length: Option<usize>,
    /// The name of the model's prompt that goes before each text. Unless given, its default one does.
    pub prompt: Option<String>,
    /// How ONNX Runtime is run.
    pub runtime: RuntimeOptions,
    /// Shows downloads on standard error.
    #[serde(skip)]
    pub progress: bool,
}

/// For each row of an item, what was kept of each output that decides the task.
type RowOutputs = Vec<Vec<ArrayD<f32>>>;

/// Gives `emit` the prediction of `export` for each of `texts`, in their order. An error from it ends the run.
///
/// `export` is a folder, a Hub id, or an ONNX file with its tokenizer beside it. Returns what the user should know.
pub fn run(
    export: impl AsRef<Path>,
    texts: &TextOptions,
    options: &RunOptions,
    mut emit: impl FnMut(Prediction) -> Result<()>,
) -> Result<Vec<String>> {
    require_positive("--batch-size", options.batch_size)?;
    require_positive("--max-length", options.max_length)?;
    let texts = texts.to_texts()?;
    let found = Exports::find(export.as_ref(), options.onnx_file.as_deref(), options.progress)?;
    let mut served = Served::new(found.read_default()?, &options.renames)?;
    let interface = interface::of(&mut served, options.task)?;
    if interface.task.generates() {
        return generate(&served, &texts, options, emit);
    }

    let Served { export, tokenizer, .. } = &served;
    let declared = declared_inputs(&export.first().inputs, &export.first().signature);
    // Rows of one length need no padding, which can change what a model with absolute positions gives.
    let has_fixed_length = export.first().input(names::INPUT_IDS).is_some_and(|ids| ids.fixed(1).is_some());
    let settings = Settings {
        skip: Vec::from_iter((!has_fixed_length).then_some(CaseKind::Padding)),
        prompt: options.prompt.clone(),
        ..Settings::default()
    };
    let plan = Plan::without_cases(&interface, &declared, Some(tokenizer), &settings)?;
    let longest = options.max_length.into_iter().chain(tokenizer.max_length()).min().unwrap_or(usize::MAX);
    let batching = Batching {
        batch_size: options.batch_size.unwrap_or(DEFAULT_BATCH_SIZE),
        max_length: options.max_length,
        window_overlap: DEFAULT_WINDOW_OVERLAP.min(longest / 2),
        question_length: DEFAULT_QUESTION_LENGTH,
    };
    let mut onnx = export.load(&engines::onnx_runtime(&options.runtime, options.progress)?)?;
    let mask_token = tokenizer.special_id("mask_token").filter(|_| interface.task == Task::FillMask);
    let keep = |item: &Item, part: usize, outputs: &[ArrayViewD<'_, f32>]| -> Vec<ArrayD<f32>> {
        let kept = |output: &ArrayViewD<'_, f32>| match interface.task {
            Task::FillMask => masks::logits_at_masks(output, &item.rows[part], mask_token),
            _ => output.to_owned(),
        };
        outputs.iter().map(kept).collect()
    };
    run_texts(&plan, &mut onnx, &texts, batching, keep, |item, rows| {
        let truncated = item.rows.iter().any(|row| row.truncated);
        emit(Prediction::new(item.text(), truncated, outcome(&served, &interface, item, &rows)?))
    })?;
    let lacks_pooling = interface.task == Task::FeatureExtraction && export.folder.join(MODULES).is_file();
    let pooling = "this graph leaves out the model's pooling; `lockstep convert` makes one with a vector for each text";
    Ok(onnx.placement.iter().map(ToString::to_string).chain(lacks_pooling.then(|| pooling.into())).collect())
}

fn outcome(served: &Served, interface: &Interface, item: &Item, rows: &RowOutputs) -> Result<Outcome> {
    let (goal, labels) = (goal(interface), &interface.facts.labels);
    let is_pooled =
        interface.task == Task::SentenceEmbedding && interface.outputs().any(|port| port.fixed(2).is_none());
    let by_token = matches!(goal, Goal::Tags | Goal::Tokens) || (goal == Goal::Embedding && !is_pooled);
    let has_spans = interface.outputs().any(|port| port.name == names::START_TOP_INDEX);
    let is_usable = |outputs: &Vec<ArrayD<f32>>| {
        let has_rank =
            |output: &ArrayD<f32>| goal == Goal::Values || has_spans || output.ndim() == if by_token { 2 } else { 1 };
        outputs.len() == if goal == Goal::Answer { 2 } else { 1 } && outputs.iter().all(has_rank)
    };
    let Some(first) = rows.first().and_then(|outputs| outputs.first()).filter(|_| rows.iter().all(is_usable)) else {
        return Err(Error::input(format!("the export's outputs are not those of {}", interface.task))
            .with_hint("pass --task with what it computes"));
    };
    if rows.iter().flatten().flatten().any(|value| value.is_nan()) {
        return Err(Error::input("the export gives NaN").with_hint("run `lockstep verify` on it"));
    }
    let values = |output: &ArrayD<f32>| -> Vec<f32> { output.iter().copied().collect() };
    Ok(match goal {
        Goal::Label | Goal::Labels | Goal::Score => {
            let activation = setting(&served.sentence_settings, "activation_fn").as_str();
            let is_identity = activation.is_some_and(|class| class.ends_with(".Identity")) && goal == Goal::Score;
            let is_regression = is_identity || setting(&served.config, "problem_type") == "regression";
            label(goal, is_regression, &values(first), labels)?
        }
        Goal::Choice if item.sample.choices.is_empty() => {
            return Err(Error::input("there is nothing to choose from")
                .with_hint("pass --samples with JSON Lines that have a list of choices"));
        }
        Goal::Choice => {
            label(goal, false, &Vec::from_iter(rows.iter().flatten().flatten().copied()), &item.sample.choices)?
        }
        Goal::Tags => Outcome::Entities { entities: entities::find(&served.tokenizer, item, first, labels)? },
        Goal::Answer => Outcome::Answer(answers::best(&served.tokenizer, item, rows)?),
        Goal::Tokens => masks::fill(&served.tokenizer, item, first)?,
        Goal::Embedding if by_token && rows.len() > 1 => {
            return Err(Error::input("the export gives a vector for each token, so two texts have no similarity")
                .with_hint("run an export that `lockstep convert` has made of the sentence-transformers model"));
        }
        Goal::Embedding if by_token => {
            Outcome::TokenEmbeddings { embedding: first.rows().into_iter().map(|token| token.to_vec()).collect() }
        }
        Goal::Embedding => {
            let (embedding, pair_embedding) = (values(first), rows.get(1).map(|outputs| values(&outputs[0])));
            let similarity = pair_embedding.as_ref().map(|second| cosine(&embedding, second));
            Outcome::Embedding { embedding, pair_embedding, similarity }
        }
        Goal::Values | Goal::NextTokens | Goal::TargetTokens => Outcome::Values { values: values(first) },
    })
}

fn label(goal: Goal, is_regression: bool, logits: &[f32], names: &[String]) -> Result<Outcome> {
    let scores: Vec<f64> = match goal {
        _ if is_regression => logits.iter().map(|&value| value.into()).collect(),
        Goal::Labels | Goal::Score => logits.iter().map(|&logit| sigmoid(logit)).collect(),
        _ => softmax(logits),
    };
    let scored = |class: usize| ScoredLabel { label: class_name(names, class), score: scores[class] };
    if logits.is_empty() {
        return Err(Error::input("the export gives no logits"));
    }
    let labels =
        (goal == Goal::Labels).then(|| (0..logits.len()).filter(|&class| logits[class] > 0.0).map(scored).collect());
    Ok(Outcome::Label { best: scored(top(logits.iter().copied())), labels })
}

fn class_name(names: &[String], class: usize) -> String {
    names.get(class).cloned().unwrap_or_else(|| format!("LABEL_{class}"))
}

fn generate(
    served: &Served,
    texts: &Texts,
    options: &RunOptions,
    mut emit: impl FnMut(Prediction) -> Result<()>,
) -> Result<Vec<String>> {
    let (runtime, progress) = (options.runtime.clone(), options.progress);
    let options = GenerateOptions { runtime, progress, ..GenerateOptions::default() };
    let mut generator = Generator::load(served, &options)?;
    texts.for_each(&mut |sample| {
        let mut generated_text = if served.export.has_encoder() { String::new() } else { sample.text.first.clone() };
        generator.continue_text(&sample.text, |generated| {
            if let Generated::Text(piece) = generated {
                generated_text.push_str(piece);
            }
            Ok(())
        })?;
        emit(Prediction::new(&sample.text, false, Outcome::Text { generated_text }))
    })?;
    Ok(generator.notes())
}
