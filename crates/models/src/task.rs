//! Settles the task: from the user, else the config's `architectures`, else the tensors present.

use lockstep_error::{Error, Result};
use lockstep_interface::Task::{self, *};

use crate::audit::names::{head_is_stored, is_stored};
use crate::context::Context;
use crate::family::{Kind, TaskHead};
use crate::{ExtraInput, Request, labels, sentence};

/// Endings of transformers' class names. The first that matches counts.
const CLASS_ENDINGS: [(&str, Task); 14] = [
    ("ForMaskedLM", FillMask),
    ("ForPreTraining", FillMask),
    ("ForSequenceClassification", TextClassification),
    ("ForTokenClassification", TokenClassification),
    ("ForQuestionAnswering", QuestionAnswering),
    ("ForQuestionAnsweringSimple", QuestionAnswering),
    ("ForMultipleChoice", MultipleChoice),
    ("ForNextSentencePrediction", NextSentencePrediction),
    ("ForConditionalGeneration", Text2textGenerationWithPast),
    ("MTModel", Text2textGenerationWithPast),
    ("WithLMHeadModel", Text2textGenerationWithPast),
    ("ForCausalLM", TextGenerationWithPast),
    ("LMHeadModel", TextGenerationWithPast),
    ("Model", FeatureExtraction),
];
const TASK_HINT: &str = "pass --task, or describe a home-made head with --head NAME=STEPS:cls|pooler|mean|tokens";

pub struct Settled {
    pub task: Task,
    /// Whether only the tensors said so.
    pub is_guess: bool,
}

pub fn settle(context: &Context<'_>, request: &Request) -> Result<Settled> {
    let settled = choose(context, request)?;
    let (family, task) = (context.family, settled.task);
    if task != SentenceEmbedding && !family.tasks().any(|own| own == task) {
        let tasks: Vec<_> = family.tasks().map(|task| task.to_string()).collect();
        return Err(Error::input(format!("{} is not exported for {task}", family.name))
            .with_hint(format!("pass --task with one of {}", tasks.join(", "))));
    }
    if request.last_logits && !task.generates() {
        return Err(Error::input(format!("--last-logits is for generation, and the task is {task}")));
    }
    if request.truncate_dim.is_some() && task != SentenceEmbedding {
        return Err(Error::input(format!("--truncate-dim is for sentence-embedding, and the task is {task}")));
    }
    check_extra_inputs(request, task)?;
    Ok(settled)
}

fn check_extra_inputs(request: &Request, task: Task) -> Result<()> {
    if task == MultipleChoice && !request.inputs.is_empty() {
        return Err(Error::input(format!("--inputs is not implemented for {task}")));
    }
    let reads_each_prediction = matches!(task, FeatureExtraction | TextGeneration) && request.heads.is_empty();
    if request.inputs.contains(&ExtraInput::TargetMapping) && !(reads_each_prediction && request.outputs.is_empty()) {
        return Err(Error::input("--inputs target_mapping is for text-generation and feature-extraction")
            .with_hint("pass one of those as --task, without --outputs and --head"));
    }
    Ok(())
}

/// Whether a head for this task comes with pretrained weights, rather than from fine-tuning.
pub fn is_pretraining(task: Task) -> bool {
    task.generates() || matches!(task, FillMask | NextSentencePrediction)
}

fn choose(context: &Context<'_>, request: &Request) -> Result<Settled> {
    let stated = |task| Ok(Settled { task, is_guess: false });
    // Home-made heads take the place of the task's outputs, over a trunk with its usual inputs.
    if !request.heads.is_empty() {
        return stated(FeatureExtraction);
    }
    if let Some(task) = request.task {
        return stated(task);
    }
    if sentence::scores_by_logits(context) {
        return stated(TextClassification);
    }
    if context.description.modules.len() > 1 || context.description.is_static_embedding() {
        return stated(SentenceEmbedding);
    }

    let heads = context.family.layout.heads;
    let stored: Vec<&TaskHead> = heads.iter().filter(|head| head_is_stored(context, head.modules)).collect();
    if let Some(class) = context.config.get("architectures")[0].as_str() {
        match task_of_class(context, class) {
            Some(task) if is_borne_out(context, class, task, &stored) => return stated(task),
            None if !stored.is_empty() => {
                let problem = format!("the class {class} is not one whose head is known");
                return Err(Error::input(problem).with_hint(TASK_HINT));
            }
            _ => {}
        }
    }
    Ok(Settled { task: guess(context, &stored)?, is_guess: true })
}

/// Whether that is all that follows a family's name in one of transformers' classes.
pub fn is_class_ending(text: &str) -> bool {
    CLASS_ENDINGS.iter().any(|(ending, _)| *ending == text)
}

/// What the name of one of transformers' classes says.
pub fn task_by_class_name(class: &str) -> Option<Task> {
    CLASS_ENDINGS.iter().find(|(ending, _)| class.ends_with(ending)).map(|(_, task)| *task)
}

fn task_of_class(context: &Context<'_>, class: &str) -> Option<Task> {
    let task = task_by_class_name(class)?;
    let supports = |task| context.family.tasks().any(|own| own == task);
    let generates_without_cache = supports(TextGeneration) && !supports(TextGenerationWithPast);
    Some(if task == TextGenerationWithPast && generates_without_cache { TextGeneration } else { task })
}

/// A config often comes from the model that was fine-tuned, and then names its pretraining head. Such a class is
/// believed only if the tensors agree.
fn is_borne_out(context: &Context<'_>, class: &str, task: Task, stored: &[&TaskHead]) -> bool {
    if task != FillMask && !task.generates() {
        return true;
    }
    if stored.iter().any(|head| !is_pretraining(head.task)) {
        return false;
    }
    let has_head = stored.iter().any(|head| head.task == task);
    // A head that generates may be wholly tied, and so leave no tensor.
    let needs_no_tensors = task.generates();
    let has_other_masked_lm =
        class.ends_with("ForMaskedLM") && context.family.layout.pretraining.iter().any(|name| is_stored(context, name));
    has_head || needs_no_tensors || has_other_masked_lm
}

/// The one fine-tuned head that is stored, or else the pretraining head, or else the trunk alone.
fn guess(context: &Context<'_>, stored: &[&TaskHead]) -> Result<Task> {
    match fine_tuned_tasks(context, stored)[..] {
        [only] => return Ok(only),
        [] => {}
        ref several => {
            let tasks: Vec<_> = several.iter().map(Task::to_string).collect();
            let problem = format!("the checkpoint's tensors fit {}", tasks.join(" and "));
            return Err(Error::input(problem).with_hint(TASK_HINT));
        }
    }
    if let Some(head) = stored.first() {
        return Ok(head.task);
    }
    // A trunk under its base model's prefix was saved from a model with a head, which left no tensor if it was tied.
    let (family, prefixes) = (context.family, &context.prefixes);
    let may_have_tied_head = prefixes.root != prefixes.trunk || family.layout.base_model_prefix.is_empty();
    if may_have_tied_head && !matches!(family.kind, Kind::Encoder) {
        return Ok(family.tasks().find(|task| task.generates()).unwrap_or(FeatureExtraction));
    }
    Ok(FeatureExtraction)
}

/// One `classifier` may score texts, tokens or choices. What is stored beside it tells which.
fn fine_tuned_tasks(context: &Context<'_>, stored: &[&TaskHead]) -> Vec<Task> {
    let is_part_of_another = |head: &TaskHead| {
        stored.iter().any(|other| other.modules.len() > head.modules.len() && other.modules.ends_with(head.modules))
    };
    let fine_tuned = stored.iter().filter(|head| !is_pretraining(head.task) && !is_part_of_another(head));
    let mut tasks: Vec<Task> = fine_tuned.map(|head| head.task).collect();
    if tasks.len() > 1 {
        tasks.retain(|&task| task != MultipleChoice);
    }
    if tasks.contains(&TextClassification) && tasks.contains(&TokenClassification) {
        match has_pooler(context) {
            _ if looks_like_tagger(context) => tasks.retain(|&task| task != TextClassification),
            Some(false) => tasks.retain(|&task| task != TextClassification),
            Some(true) => tasks.retain(|&task| task != TokenClassification),
            None => {}
        }
    }
    tasks
}

/// Nothing for a family that never has one.
fn has_pooler(context: &Context<'_>) -> Option<bool> {
    let weight = format!("{}{}.weight", context.prefixes.trunk, context.family.layout.pooler?);
    Some(context.weights.get(&weight).is_some())
}

/// Whether the labels are BIO tags, or the checkpoint has a CRF's transitions.
fn looks_like_tagger(context: &Context<'_>) -> bool {
    let labels = labels::from_config(&context.description.config).unwrap_or_default();
    let has_tags = labels.iter().any(|label| label.starts_with("B-") || label.starts_with("I-"));
    has_tags || context.weights.iter().any(|(name, _)| name.contains("transitions"))
}
