//! Settles the task: from the user, else the config's `architectures`, else the tensors present.

use lockstep_error::{Error, Result};
use lockstep_interface::Task::{self, *};

use crate::scope::Context;
use crate::{Audit, Request};

/// Endings of transformers' class names. The first that matches counts.
const CLASSES: [(&str, Task); 13] = [
    ("ForMaskedLM", FillMask),
    ("ForPreTraining", FillMask),
    ("ForSequenceClassification", TextClassification),
    ("ForTokenClassification", TokenClassification),
    ("ForQuestionAnswering", QuestionAnswering),
    ("ForQuestionAnsweringSimple", QuestionAnswering),
    ("ForMultipleChoice", MultipleChoice),
    ("ForNextSentencePrediction", NextSentencePrediction),
    ("ForConditionalGeneration", Text2textGenerationWithPast),
    ("WithLMHeadModel", Text2textGenerationWithPast),
    ("ForCausalLM", TextGenerationWithPast),
    ("LMHeadModel", TextGenerationWithPast),
    ("Model", FeatureExtraction),
];
const SETTLE_IT: &str = "pass --task, or describe a home-made head with --head NAME=PREFIX:cls|pooler|mean|tokens";

/// The task, and a note if it had to be read from the tensors.
pub fn settle(cx: &Context<'_>, request: &Request) -> Result<(Task, Option<String>)> {
    let (task, note) = match request.task {
        Some(task) if request.heads.is_empty() => (task, None),
        _ if !request.heads.is_empty() => (FeatureExtraction, None),
        _ if cx.description.modules.len() > 1 => (SentenceEmbedding, None),
        _ => infer(cx)?,
    };
    if task != SentenceEmbedding && !cx.family.tasks().any(|own| own == task) {
        let tasks: Vec<_> = cx.family.tasks().map(|task| task.to_string()).collect();
        return Err(Error::input(format!("{} is not exported for {task}", cx.family.name))
            .with_hint(format!("pass --task with one of {}", tasks.join(", "))));
    }
    Ok((task, note))
}

/// Layers beside a head that was only guessed show a home-made module, whose forward pass cannot be known.
pub fn check_guess(task: Task, audit: &Audit) -> Result<()> {
    let strangers: Vec<_> = audit.left_out.iter().filter(|name| !name.contains("transitions")).cloned().collect();
    if task == FeatureExtraction || strangers.is_empty() {
        return Ok(());
    }
    let names = Audit::shorten(&strangers);
    Err(Error::input(format!("the checkpoint looks like {task}, but also has {names}")).with_hint(SETTLE_IT))
}

fn infer(cx: &Context<'_>) -> Result<(Task, Option<String>)> {
    let class = cx.config.get("architectures")[0].as_str();
    let stated =
        class.and_then(|class| CLASSES.iter().find(|(ending, _)| class.ends_with(ending))).map(|(_, task)| *task);
    // XLNet generates without a cache.
    let without_cache = cx.family.tasks().any(|task| task == TextGeneration)
        && !cx.family.tasks().any(|task| task == TextGenerationWithPast);
    let stated = stated.map(|task| if task == TextGenerationWithPast && without_cache { TextGeneration } else { task });

    let has = |module: &str| {
        let start = format!("{}{module}", cx.prefixes.root);
        cx.weights.iter().any(|(name, _)| name.starts_with(&start))
    };
    let stored: Vec<Task> = cx.family.heads.iter().filter(|(_, module)| has(module)).map(|(task, _)| *task).collect();
    let mut tuned: Vec<Task> = stored.iter().copied().filter(|&task| !is_pretraining(task)).collect();
    let generation = cx.family.tasks().find(|task| task.generates());

    let has_own_head = class.is_some_and(|class| class.ends_with("ForMaskedLM"))
        && cx.family.pretraining_heads.iter().any(|head| has(head));

    // A config often comes from the model that was fine-tuned, and then names its pretraining head.
    let task = match stated {
        Some(task) if !is_pretraining(task) || task == NextSentencePrediction => return Ok((task, None)),
        Some(task) if tuned.is_empty() && (stored.contains(&task) || task.generates() || has_own_head) => {
            return Ok((task, None));
        }
        None if class.is_some() && !stored.is_empty() => {
            let class = class.unwrap_or_default();
            return Err(Error::input(format!("the class {class} is not one whose head is known")).with_hint(SETTLE_IT));
        }
        _ => {
            narrow_classifier(cx, &mut tuned);
            let wraps_trunk = cx.prefixes.root != cx.prefixes.trunk || cx.family.base.is_empty();
            match tuned[..] {
                [] => stored
                    .first()
                    .copied()
                    .or(generation.filter(|_| wraps_trunk && cx.family.caches()))
                    .unwrap_or(FeatureExtraction),
                [only] => only,
                _ => {
                    let tasks: Vec<_> = tuned.iter().map(Task::to_string).collect();
                    return Err(Error::input(format!("the checkpoint's tensors fit {}", tasks.join(" and ")))
                        .with_hint(SETTLE_IT));
                }
            }
        }
    };
    Ok((task, Some(format!("the tensors present make the task {task}; --task overrides this"))))
}

/// One `classifier` may score texts, tokens or choices. What is stored beside it tells which.
fn narrow_classifier(cx: &Context<'_>, tasks: &mut Vec<Task>) {
    if tasks.iter().any(|&task| task != MultipleChoice) {
        tasks.retain(|&task| task != MultipleChoice);
    }
    if tasks.contains(&TextClassification) && tasks.contains(&TokenClassification) {
        let mut labels = cx.config.get("id2label").as_object().into_iter().flat_map(|labels| labels.values());
        let tags =
            labels.any(|label| label.as_str().is_some_and(|label| label.starts_with("B-") || label.starts_with("I-")));
        let mentions = |part: &str| cx.weights.iter().any(|(name, _)| name.contains(part));
        let pools = ["pooler.", "pre_classifier.", "out_proj."].into_iter().any(mentions);
        if tags || mentions("transitions") || (!pools && cx.family.pooler.is_some()) {
            tasks.retain(|&task| task != TextClassification);
        } else if pools {
            tasks.retain(|&task| task != TokenClassification);
        }
    }
}

fn is_pretraining(task: Task) -> bool {
    task.generates() || matches!(task, FillMask | NextSentencePrediction)
}
