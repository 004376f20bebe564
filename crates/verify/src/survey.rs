//! Completes an interface that comes from a signature, by running the reference on a case or two.
//!
//! A signature does not say which outputs the model has, which of their axes run over tokens, or what sizes it takes.

use lockstep_error::{Error, Result};
use lockstep_interface::{Axis, CacheKind, Chain, Dtype, Interface, Meaning, Port, Reference, Stage, Task, names};
use lockstep_text::Tokenizer;

use crate::cases::{ASK_FOR_TENSORS, Step};
use crate::rejections::{reject_nan, unless_rejected};
use crate::{Case, Declared, Plan, Settings, Tolerance};

/// The interface with the outputs that `reference` gives. `declared` learns the sizes that it takes.
pub fn survey(
    draft: &Interface,
    declared: &mut Declared,
    tokenizer: Option<&Tokenizer>,
    settings: &Settings,
    reference: &mut dyn Reference,
) -> Result<Interface> {
    let is_guessing = settings.tensors.is_empty() && !declared.others(draft).is_empty();
    let (mut tried, mut first_rejection) = (Vec::new(), None);
    for guess in declared.guesses(draft) {
        declared.guess = guess;
        let cases = Plan::new(draft, declared, tokenizer, settings)?.cases;
        let Some((plain, others)) = cases.split_first().filter(|(plain, _)| !tried.contains(*plain)) else { continue };
        tried.push(plain.clone());
        match first_steps(plain, draft, reference) {
            Ok(steps) => {
                require_same_results(&steps, &first_steps(plain, draft, reference)?)?;
                let mut probes = vec![steps];
                probes.extend(probe_of_another_shape(plain, others, draft, reference)?);
                return with_outputs(draft, &probes);
            }
            Err(error) if error.rejection().is_some() => {
                first_rejection.get_or_insert(error.within(format!("with {}", plain.name)));
            }
            Err(error) => return Err(error),
        }
    }
    let error = first_rejection.unwrap_or_else(|| Error::input("there is no case to run"));
    Err(if is_guessing && error.hint().is_none() { error.with_hint(ASK_FOR_TENSORS) } else { error })
}

/// The first call of each stage that starts something, with all that the reference gave.
fn first_steps(case: &Case, interface: &Interface, reference: &mut dyn Reference) -> Result<Vec<Step>> {
    let (mut chain, mut steps) = (Chain::new(interface), Vec::new());
    for number in 0..case.calls.len().min(if interface.has_encoder() { 2 } else { 1 }) {
        let call = chain.next_call(case.inputs(number, interface)?)?;
        let outputs = reference.run(call.stage, &call.inputs)?;
        chain.advance(&call, outputs.clone())?;
        steps.push(Step { call, outputs });
    }
    reject_nan(&steps)?;
    Ok(steps)
}

/// With another number of tokens, and if possible of rows. Only where there are tokens does it tell anything.
fn probe_of_another_shape(
    plain: &Case,
    others: &[Case],
    interface: &Interface,
    reference: &mut dyn Reference,
) -> Result<Option<Vec<Step>>> {
    let has_tokens = interface.takes(&Meaning::TokenIds);
    let mut candidates: Vec<_> = others.iter().filter(|case| has_tokens && case.shape != plain.shape).collect();
    candidates.sort_by_key(|case| (case.shape[1] == plain.shape[1], case.shape[0] == plain.shape[0]));
    for case in candidates {
        if let Some(steps) = unless_rejected(first_steps(case, interface, reference))? {
            return Ok(Some(steps));
        }
    }
    Ok(None)
}

/// Otherwise every export would fail, and be blamed for it.
fn require_same_results(first: &[Step], again: &[Step]) -> Result<()> {
    for (first, again) in first.iter().zip(again) {
        for (name, array) in &first.outputs {
            let (one, other) = (array.to_f32(), again.output(name)?.to_f32());
            let is_same = |(&one, &other): (&f32, &f32)| one == other || Tolerance::default().admits(one, other);
            if one.shape() != other.shape() || !one.iter().zip(&other).all(is_same) {
                return Err(Error::input(format!("the reference gives another {name} each time for the same inputs"))
                    .with_hint(
                        "it draws random numbers or keeps a state; if it was exported, call eval() on it before that",
                    ));
            }
        }
    }
    Ok(())
}

fn with_outputs(draft: &Interface, probes: &[Vec<Step>]) -> Result<Interface> {
    let mut interface = draft.clone();
    for (number, step) in probes.iter().take(1).flatten().enumerate() {
        let steps: Vec<&Step> = probes.iter().filter_map(|steps| steps.get(number)).collect();
        let declared = draft.ports(step.call.stage)?;
        let undeclared = step.outputs.keys().filter(|name| declared.output(name).is_none());
        let mut outputs = Vec::new();
        for name in declared
            .outputs
            .iter()
            .map(|port| &port.name)
            .filter(|name| step.outputs.contains_key(*name))
            .chain(undeclared)
        {
            outputs.push(output_port(name, declared.output(name), &steps, draft)?);
        }
        if outputs.is_empty() {
            let wanted: Vec<_> = declared.outputs.iter().map(|port| port.name.as_str()).take(3).collect();
            return Err(Error::input(format!(
                "the model gives none of the export's outputs, such as {}",
                wanted.join(", ")
            ))
            .with_hint(
                "pass --task, or --rename with the model's name and the export's, as in --rename logits=scores",
            ));
        }
        interface.stages.entry(step.call.stage).or_default().outputs = outputs;
    }
    complete_caches(&mut interface)?;
    Ok(interface)
}

/// `steps` are calls of one stage, with different shapes.
fn output_port(name: &str, declared: Option<&Port>, steps: &[&Step], interface: &Interface) -> Result<Port> {
    let (dtype, meaning) = declared.map_or((Dtype::Float, Meaning::Opaque), |port| (port.dtype, port.meaning.clone()));
    let shapes = steps.iter().map(|step| Ok(step.output(name)?.shape())).collect::<Result<Vec<_>>>()?;
    let ids: Option<Vec<&[usize]>> =
        steps.iter().map(|step| Some(step.call.inputs.get(names::INPUT_IDS)?.shape())).collect();
    let stage = steps[0].call.stage;
    let ids = ids.filter(|_| stage != interface.first_stage() || interface.takes(&Meaning::TokenIds));

    let mut axes = match &ids {
        Some(ids) => axes_by_tokens(&shapes, ids, interface.task),
        None => axes_without_tokens(shapes[0]),
    };
    if let (Meaning::Present { kind, .. }, [Axis::Batch, heads, tokens, size]) = (&meaning, &mut axes[..]) {
        (*heads, *size) = (Axis::Fixed(shapes[0][1]), Axis::Fixed(shapes[0][3]));
        *tokens = if *kind == CacheKind::CrossAttention { Axis::Source } else { Axis::Keys };
    }
    let has_choices = ids.as_ref().is_some_and(|ids| ids[0].len() == 3);
    let can_be_masked = interface.takes(&Meaning::TokenIds) && (!has_choices || axes.get(1) == Some(&Axis::Choices));
    let mut port = Port::new(name, dtype, axes, meaning, stage, &interface.facts);
    port.mask = port.mask.filter(|mask| can_be_masked && steps[0].call.inputs.contains_key(&mask.input));
    if let Some(mask) = &mut port.mask {
        mask.is_inferred = true;
    }
    Ok(port)
}

/// An axis runs over what it is as long as in every call. `ids` are the shapes of the calls' token ids.
fn axes_by_tokens(shapes: &[&[usize]], ids: &[&[usize]], task: Task) -> Vec<Axis> {
    let (rank, last_of_ids) = (shapes[0].len(), ids[0].len().saturating_sub(1));
    let follows =
        |axis: usize, of_ids: usize| shapes.iter().zip(ids).all(|(shape, ids)| shape.get(axis) == ids.get(of_ids));
    let has_one_length = ids.iter().all(|each| each.last() == ids[0].last());
    let axis = |axis: usize| {
        // With a single length, an embedding may be as wide by chance. Leaving out any of it would be unsound.
        let is_usual_place = axis == last_of_ids && (axis + 1 < rank || task == Task::QuestionAnswering);
        if axis == 0 && follows(0, 0) {
            Axis::Batch
        } else if axis == 1 && last_of_ids == 2 && follows(1, 1) {
            Axis::Choices
        } else if follows(axis, last_of_ids) && (!has_one_length || is_usual_place) {
            Axis::Tokens
        } else if shapes.iter().all(|shape| shape.get(axis) == shapes[0].get(axis)) {
            Axis::Fixed(shapes[0][axis])
        } else {
            Axis::Dynamic
        }
    };
    (0..rank).map(axis).collect()
}

/// Every position counts, so only the width is of use.
fn axes_without_tokens(shape: &[usize]) -> Vec<Axis> {
    let axis = |axis: usize| if axis > 0 && axis + 1 == shape.len() { Axis::Fixed(shape[axis]) } else { Axis::Dynamic };
    (0..shape.len()).map(axis).collect()
}

/// Gives the next steps the first step's outputs, and each cache's input the sizes of its output.
fn complete_caches(interface: &mut Interface) -> Result<()> {
    let starting = if interface.has_encoder() { Stage::FirstStep } else { Stage::Whole };
    let outputs = interface.ports(starting)?.outputs.clone();
    if let Some(next) = interface.stages.get_mut(&Stage::NextStep) {
        next.outputs = outputs.iter().filter(|port| !port.meaning.is_cross_attention_output()).cloned().collect();
    }
    let inputs = interface.stages.values_mut().flat_map(|ports| &mut ports.inputs);
    for past in inputs.filter(|port| matches!(port.meaning, Meaning::Past(_))) {
        let feeds_it = |port: &&Port| matches!(&port.meaning, Meaning::Present { feeds, .. } if *feeds == past.name);
        let present = outputs.iter().find(feeds_it);
        let present =
            present.ok_or_else(|| Error::input(format!("the model gives no cache that fits {}", past.name)))?;
        past.axes = present.axes.iter().map(|&axis| if axis == Axis::Keys { Axis::Past } else { axis }).collect();
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use Axis::{Batch, Dynamic, Fixed, Tokens};

    use super::*;

    #[test]
    fn an_axis_runs_over_tokens_only_if_it_follows_them() {
        let ids: [&[usize]; 2] = [&[1, 12], &[2, 6]];
        assert_eq!(axes_by_tokens(&[&[1, 12, 12], &[2, 6, 12]], &ids, Task::Custom), [Batch, Tokens, Fixed(12)]);
        assert_eq!(axes_by_tokens(&[&[1, 11], &[2, 5]], &ids, Task::Custom), [Batch, Dynamic]);
    }

    #[test]
    fn an_embedding_as_wide_as_a_fixed_length_is_compared_whole() {
        assert_eq!(axes_by_tokens(&[&[1, 128]], &[&[1, 128]], Task::Custom), [Batch, Fixed(128)]);
        assert_eq!(axes_by_tokens(&[&[1, 128, 128]], &[&[1, 128]], Task::Custom), [Batch, Tokens, Fixed(128)]);
    }
}
