//! Drafts an interface from an export's signature and a config, and has the reference's answers complete it.

use std::collections::BTreeMap;

use lockstep_checkpoint::Json;
use lockstep_error::{Error, Result};
use lockstep_interface::{Facts, Interface, Meaning, Reference, Task, names};
use lockstep_reference::python::{LoadedModel, is_by_product};
use lockstep_session::Export;
use lockstep_text::Tokenizer;
use lockstep_verify::{Declared, Settings};

use super::undefined::Files;
use super::{Started, Undefined, declared_inputs, export_inputs, from_config};
use crate::{Source, companions};

/// Segments may share a large table with the tokens, as GPT-2's do.
pub const MAX_SEGMENTS: usize = 16;

/// An interface before the reference has answered.
pub(super) struct Draft<'a> {
    /// The export whose signature gives the ports.
    export: &'a Export,
    pub renames: BTreeMap<String, String>,
    pub interface: Interface,
    pub declared: Declared,
    tokenizer: Option<Tokenizer>,
    pub files: Files,
    notes: Vec<String>,
    /// Whether outputs are compared at padded tokens too, as far as implementations agree on those.
    counts_padding: bool,
}

impl<'a> Draft<'a> {
    pub fn new(
        export: &'a Export,
        renames: BTreeMap<String, String>,
        task: Option<Task>,
        files: Files,
        source: &Source,
    ) -> Result<Self> {
        let takes_tokens = export.parts.iter().any(|part| part.takes_tokens());
        let task = task.filter(|_| takes_tokens).unwrap_or(Task::Custom);
        let mut notes = Vec::new();
        let tokenizer = match (&source.tokenizer, takes_tokens) {
            (Some(name), true) => Some(companions::require_tokenizer(&files.description, source.lowercase, name)?),
            (None, true) => companions::load_tokenizer_of_undefined(&files.description, source.lowercase, &mut notes),
            (Some(_), false) => {
                return Err(Error::input(
                    "there is a --tokenizer, but no input of the export is known to hold token ids",
                )
                .with_hint("name it, as in --rename input_ids=NAME, and its mask with --rename attention_mask=NAME"));
            }
            (None, false) => None,
        };
        let declared = declared_inputs(&export.first().inputs, &export.first().signature);
        let interface = export.interface_for(task, Facts::default());
        // Under such a name, a one may just as well mark the padding, as it does in torch's own layers.
        let mask = export.first().input(names::ATTENTION_MASK).filter(|_| !export.first().is_by_lockstep());
        let counts_padding =
            mask.is_some_and(|mask| ["mask", "attn_mask"].contains(&mask.name.to_lowercase().as_str()));
        Ok(Self { export, renames, interface, declared, tokenizer, files, notes, counts_padding })
    }

    /// Keeps to the inputs and the sizes that the `new` export takes too.
    pub fn fit_to(&mut self, new: &Export) -> Result<()> {
        let has = |export: &Export| [("an encoder", export.has_encoder()), ("a cache", export.has_cache())];
        if let Some(((what, _), _)) = has(self.export).into_iter().zip(has(new)).find(|(old, new)| old != new) {
            return Err(Error::input(format!(
                "only one of the two exports has {what}, so they cannot be held to each other"
            ))
            .with_hint("verify each against the checkpoint"));
        }
        for input in &mut self.declared.inputs {
            let new_axes = new.first().input(&input.name).and_then(|value| value.axes.as_ref());
            let axes = input.value.axes.iter_mut().flatten().zip(new_axes.into_iter().flatten());
            for (place, (old, new)) in axes.enumerate() {
                match (&*old, new) {
                    (lockstep_onnx::Axis::Dynamic(_), lockstep_onnx::Axis::Fixed(length)) => {
                        self.notes.push(format!(
                            "the new export fixes axis {place} of {} at {length}, and the old one does not",
                            input.name
                        ));
                        old.clone_from(new);
                    }
                    (lockstep_onnx::Axis::Fixed(length), lockstep_onnx::Axis::Dynamic(_)) => {
                        self.notes.push(format!(
                            "the old export fixes axis {place} of {} at {length}, so no other length was tried",
                            input.name
                        ));
                    }
                    _ => {}
                }
            }
        }
        let first_stage = self.interface.first_stage();
        let inputs = &mut self.interface.stages.entry(first_stage).or_default().inputs;
        for port in inputs.extract_if(.., |port| !port.required && new.first().input(&port.name).is_none()) {
            self.notes.push(format!("the new export has no {} input, so the old one takes its default too", port.name));
        }
        Ok(())
    }

    /// `table_rows` are those of the model's own embedding tables.
    pub fn add_facts(&mut self, config: &Json, table_rows: Vec<usize>) -> Result<()> {
        let mut facts = from_config::facts(config, self.interface.task);
        let (first, last) = (self.export.first(), self.export.part(lockstep_interface::Stage::FirstStep));
        let rows_for =
            |name: &str| [first, last].into_iter().find_map(|part| part.rows_looked_up_by(&part.input(name)?.name));
        if self.export.parts.iter().any(|part| part.takes_tokens()) && facts.vocabulary == 0 {
            // The model's own table counts, should the export's be shorter.
            let least = rows_for(names::INPUT_IDS).or(self.tokenizer.as_ref().map(Tokenizer::vocabulary_size));
            let own = least.and_then(|least| table_rows.iter().copied().filter(|&rows| rows >= least).min());
            facts.vocabulary = own.or(least).or(table_rows.iter().copied().max()).ok_or_else(|| {
                Error::input("nothing says how many tokens the model has").with_hint("pass --tokenizer")
            })?;
        }
        facts.segments = match self.interface.takes(&Meaning::SegmentIds) {
            true if facts.segments > 0 => facts.segments,
            true => rows_for(names::TOKEN_TYPE_IDS).unwrap_or(2).min(MAX_SEGMENTS),
            false => 0,
        };
        self.interface.facts = facts;
        from_config::complete_caches(config, &mut self.interface);

        for input in &mut self.declared.inputs {
            from_config::add_sizes(config, input);
            let rank = input.value.axes.as_ref().map_or(0, Vec::len);
            if let Some((axis, length)) = first.length_needed_of(&input.value.name, rank) {
                input.needed.entry(axis).or_insert(length);
            }
            input.table_rows = first.rows_looked_up_by(&input.value.name);
        }
        Ok(())
    }

    pub fn with_python(mut self, loaded: LoadedModel, last_logits: bool, settings: &Settings) -> Result<Undefined> {
        let config = loaded.described.config.clone();
        self.add_facts(&config, loaded.described.table_rows.clone())?;
        let mut names = export_inputs(&self.declared);
        let part = self.export.first();
        let outputs = part.outputs.iter().zip(&part.signature.outputs);
        names.outputs = outputs.filter_map(|(name, value)| Some((name.clone()?, value.name.clone()))).collect();

        // Nothing says that what a module gives at padding is not used. Our own exports may skip the padding.
        self.counts_padding |= loaded.described.transformers.is_none() && !part.is_by_lockstep();
        let mut reference = loaded.bind(&mut self.interface, names, last_logits);
        self.notes.append(&mut reference.notes);
        let exported: Vec<String> = self.interface.outputs().map(|port| port.name.clone()).collect();
        let undefined = self.finish(Box::new(reference), &config, settings)?;

        let is_compared = |name: &&String| undefined.started.interface.outputs().any(|port| port.name == **name);
        if let Some(name) = exported.iter().find(|name| !is_compared(name) && !is_by_product(name)) {
            return Err(Error::input(format!("the model gives nothing to hold the export's output {name} to"))
                .with_hint(
                    "pass the whole module that was exported, or the checkpoint with the --task that the export has",
                ));
        }
        Ok(undefined)
    }

    pub fn finish(
        mut self,
        mut reference: Box<dyn Reference>,
        config: &Json,
        settings: &Settings,
    ) -> Result<Undefined> {
        let mut interface = lockstep_verify::survey(
            &self.interface,
            &mut self.declared,
            self.tokenizer.as_ref(),
            settings,
            reference.as_mut(),
        )?;
        let outputs = interface.stages.values_mut().flat_map(|ports| &mut ports.outputs);
        for mask in outputs.filter_map(|port| port.mask.as_mut()) {
            mask.counts_padding = self.counts_padding;
        }
        from_config::add_labels(
            &mut interface,
            if config.is_empty() { &self.files.description.config } else { config },
        );
        let started = Started {
            reference,
            interface,
            declared: self.declared,
            left_out: Vec::new(),
            transformers: None,
            spare: None,
        };
        Ok(Undefined { started, tokenizer: self.tokenizer, notes: self.notes, files: self.files })
    }
}
