//! Holds the tokenizer in an export's folder to the model's.
//!
//! Consumers read it in two ways, and both are checked: `tokenizer.json` alone, and all the files as transformers
//! loads them. Where the export differs from the model just as another reading of the model's own files does, the
//! exporter is not at fault, and the difference is only noted.

use std::path::Path;

use lockstep_error::Result;
use lockstep_files::file_names::{CONFIG, MODULES, TOKENIZER_CONFIG, TOKENIZER_JSON, TRANSFORMER_SETTINGS};
use lockstep_interface::Interface;
use lockstep_text::{
    BakedPadding, BakedTruncation, Fingerprint, Loaded, OtherReadings, Relevance, Text, Texts, Tokenizer,
};
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use super::ModelFiles;
use super::{Findings, config_in, differs, load};

/// Blocks of Unicode on which a live check compares every character: the alphabets, punctuation and symbols, kana,
/// and the ligatures and full-width forms that normalizers rewrite.
const SWEPT_CHARACTERS: [std::ops::RangeInclusive<char>; 4] =
    ['\u{0}'..='\u{6ff}', '\u{1e00}'..='\u{21ff}', '\u{3000}'..='\u{30ff}', '\u{fb00}'..='\u{ffff}'];

/// All that is expected of an export's tokenizer, apart from the fingerprint of the model's.
#[derive(Serialize, Deserialize)]
pub struct ExpectedTokenizer {
    /// For a folder that has no config to say so.
    default_class: Option<String>,
    usage: Usage,
    /// Those of the other readings of the model's files, where they differ from the model's.
    other_fingerprints: Vec<Fingerprint>,
    other_usages: Vec<Usage>,
    /// What the model's own `tokenizer.json` has.
    own_truncation: Option<BakedTruncation>,
    own_padding: Option<BakedPadding>,
}

/// The settings by which a consumer makes a batch of encoded texts.
#[derive(PartialEq, Serialize, Deserialize)]
struct Usage {
    max_length: Option<usize>,
    pads_left: bool,
    truncates_left: bool,
    pad_id: Option<u32>,
    end_id: Option<u32>,
    mask_id: Option<u32>,
    gives_segments: Option<bool>,
    chat_template_digest: Option<String>,
    applies_chat_template: bool,
}

/// The tokenizer in an export's folder.
struct Exported {
    /// `tokenizer.json` as it stands.
    file: Option<Tokenizer>,
    /// As transformers loads the folder.
    configured: Tokenizer,
    has_config: bool,
    is_sentence_folder: bool,
}

/// How an export's tokenizer encodes differently from one reading of the model's, if it does.
type Comparison<'a> = &'a dyn Fn(&Tokenizer) -> Result<Option<String>>;

pub fn compare_with_source(
    folder: &Path,
    model: &ModelFiles<'_>,
    tokenizer: &Tokenizer,
    texts: &Texts,
) -> Result<Findings> {
    let (interface, mut findings) = (model.interface, Findings::default());
    let mut expected = ExpectedTokenizer::new(model, tokenizer);
    let Some(exported) = Exported::read(folder, expected.default_class.as_deref(), &mut findings) else {
        return Ok(findings);
    };
    let (texts, relevance) = (texts_to_compare(texts, &mut findings), relevance(interface));
    let fingerprint = Fingerprint::of(tokenizer)?;
    let with_model = |other: &Tokenizer| live_difference(tokenizer, &fingerprint, other, &texts, relevance);

    // The other readings are costly to load, and can only turn a problem into a note.
    let mut strict = Findings::default();
    exported.compare_encoding(&with_model, &|_| Ok(false), &mut strict)?;
    expected.compare_usage(&exported, interface, &mut strict);
    if strict.problems.is_empty() {
        findings.notes.extend(strict.notes);
        return Ok(findings);
    }

    let others = load::other_readings(model);
    let is_other_reading = |other: &Tokenizer| {
        for reading in others.file.iter().chain(&others.by_version) {
            if live_difference(reading, &Fingerprint::of(reading)?, other, &texts, relevance)?.is_none() {
                return Ok(true);
            }
        }
        Ok(false)
    };
    exported.compare_encoding(&with_model, &is_other_reading, &mut findings)?;
    expected.add_usages(&others);
    expected.compare_usage(&exported, interface, &mut findings);
    Ok(findings)
}

/// A recording of version 1 has no `expected`, and holds only the folder as a whole to its fingerprint.
pub fn compare_with_recording(
    folder: &Path,
    fingerprint: &Fingerprint,
    expected: Option<&ExpectedTokenizer>,
    interface: &Interface,
) -> Result<Findings> {
    let (relevance, mut findings) = (relevance(interface), Findings::default());
    let default_class = expected.and_then(|expected| expected.default_class.as_deref());
    let Some(exported) = Exported::read(folder, default_class, &mut findings) else { return Ok(findings) };
    let with_model = |other: &Tokenizer| fingerprint.difference(other, relevance);
    let Some(expected) = expected else {
        Exported { file: None, ..exported }.compare_encoding(&with_model, &|_| Ok(false), &mut findings)?;
        return Ok(findings);
    };

    let is_other_reading = |other: &Tokenizer| {
        for fingerprint in &expected.other_fingerprints {
            if fingerprint.difference(other, relevance)?.is_none() {
                return Ok(true);
            }
        }
        Ok(false)
    };
    exported.compare_encoding(&with_model, &is_other_reading, &mut findings)?;
    expected.compare_usage(&exported, interface, &mut findings);
    Ok(findings)
}

pub(super) fn relevance(interface: &Interface) -> Relevance {
    Relevance { segments: interface.facts.segments > 1, decoding: interface.task.generates() }
}

/// The user's texts and samples, and a sweep of characters.
fn texts_to_compare(users: &Texts, findings: &mut Findings) -> Texts {
    let mut texts = users.clone();
    let characters: Vec<char> = SWEPT_CHARACTERS.into_iter().flatten().collect();
    for run in characters.chunks(16) {
        texts.given.push(Text::single(run.iter().map(|character| format!("a{character} ")).collect::<String>()));
    }
    if texts.file.take_if(|file| !file.path.is_file()).is_some() {
        findings
            .notes
            .push("the export's tokenizer is not compared on the samples, which can be read only once".into());
    }
    texts
}

/// `fingerprint` is that of `reading`.
fn live_difference(
    reading: &Tokenizer,
    fingerprint: &Fingerprint,
    exported: &Tokenizer,
    texts: &Texts,
    relevance: Relevance,
) -> Result<Option<String>> {
    let mut difference = fingerprint.difference(exported, relevance)?;
    if difference.is_none() {
        texts.for_each(&mut |sample| {
            for text in [sample.text].into_iter().chain(sample.choices.into_iter().map(Text::single)) {
                if difference.is_none() {
                    difference = reading.difference_on(&text, exported, relevance)?;
                }
            }
            Ok(())
        })?;
    }
    Ok(difference)
}

impl Exported {
    /// Nothing, with the reason in `findings`, if the folder has no tokenizer that can be loaded.
    fn read(folder: &Path, default_class: Option<&str>, findings: &mut Findings) -> Option<Self> {
        match Self::load(folder, default_class) {
            Ok(Some(exported)) => return Some(exported),
            Ok(None) => findings.notes.push("the export has no tokenizer beside it".into()),
            Err(error) => findings.problems.push(format!("the export's tokenizer cannot be loaded: {error}")),
        }
        None
    }

    fn load(folder: &Path, default_class: Option<&str>) -> Result<Option<Self>> {
        let (files, config) = (load::tokenizer_files_in(folder), config_in(folder, CONFIG)?);
        let mut source = load::source_of_files(&files, &config);
        source.default_class = source.default_class.or(default_class);
        // The model's limit is applied when the two are compared, whatever this config says of it.
        source.positions = None;
        let file = files.get(TOKENIZER_JSON).map(|path| Tokenizer::from_file(path)).transpose()?;
        match source.load_export(file.clone())? {
            Loaded::Ready(configured) => Ok(Some(Self {
                file,
                configured: *configured,
                has_config: files.contains_key(TOKENIZER_CONFIG),
                is_sentence_folder: folder.join(MODULES).is_file(),
            })),
            Loaded::Missing => Ok(None),
            Loaded::Unsupported { class } => Err(load::unsupported(&class)),
        }
    }

    fn compare_encoding(
        &self,
        with_model: Comparison<'_>,
        is_other_reading: &dyn Fn(&Tokenizer) -> Result<bool>,
        findings: &mut Findings,
    ) -> Result<()> {
        let mut views = Vec::from_iter(self.file.as_ref().map(|file| (TOKENIZER_JSON, file)));
        if self.file.is_none() || self.configured.differs_from_file() {
            views.push(("tokenizer", &self.configured));
        }
        let mut is_noted = false;
        for (name, view) in views {
            let Some(difference) = with_model(view)? else { continue };
            let sentence = format!("the export's {name} {difference}");
            if !is_other_reading(view)? {
                findings.problems.push(sentence);
                break;
            }
            if !is_noted {
                let reason = "so do the model's own files, read alone or by another version of transformers";
                findings.notes.push(format!("{sentence}; {reason}"));
                is_noted = true;
            }
        }
        Ok(())
    }
}

impl ExpectedTokenizer {
    fn new(model: &ModelFiles<'_>, tokenizer: &Tokenizer) -> Self {
        Self {
            default_class: model.definition.map(|definition| definition.family.tokenizer.default_class.into()),
            usage: Usage::of(tokenizer),
            other_fingerprints: Vec::new(),
            other_usages: Vec::new(),
            own_truncation: None,
            own_padding: None,
        }
    }

    /// With the other readings, since the model's files will not be at hand. `fingerprint` is that of `tokenizer`.
    pub fn for_recording(model: &ModelFiles<'_>, tokenizer: &Tokenizer, fingerprint: &Fingerprint) -> Result<Self> {
        let mut expected = Self::new(model, tokenizer);
        let others = load::other_readings(model);
        expected.add_usages(&others);
        for reading in others.file.iter().chain(&others.by_version) {
            let other = Fingerprint::of(reading)?;
            if other != *fingerprint && !expected.other_fingerprints.contains(&other) {
                expected.other_fingerprints.push(other);
            }
        }
        Ok(expected)
    }

    fn add_usages(&mut self, others: &OtherReadings) {
        for usage in others.by_version.iter().map(Usage::of) {
            if usage != self.usage && !self.other_usages.contains(&usage) {
                self.other_usages.push(usage);
            }
        }
        self.own_truncation = others.file.as_ref().and_then(Tokenizer::baked_truncation);
        self.own_padding = others.file.as_ref().and_then(Tokenizer::baked_padding);
    }

    fn compare_usage(&self, exported: &Exported, interface: &Interface, findings: &mut Findings) {
        let positions = interface.facts.positions;
        let limit_of = |stated: Option<usize>| stated.into_iter().chain(positions).min();
        let limit = limit_of(self.usage.max_length);
        if let Some(file) = &exported.file {
            self.compare_baked_settings(file, limit, findings);
        }
        let found = Usage::of(&exported.configured);
        if exported.is_sentence_folder {
            if limit_of(found.max_length) != limit {
                let (found, expected) = (or_none(limit_of(found.max_length)), or_none(limit));
                findings.problems.push(differs("the length limit", TRANSFORMER_SETTINGS, found, expected));
            }
            if found.applies_chat_template != self.usage.applies_chat_template {
                let (found, expected) = (found.applies_chat_template, self.usage.applies_chat_template);
                findings.problems.push(differs("the use of the chat template", TRANSFORMER_SETTINGS, found, expected));
            }
        }
        if !exported.has_config {
            findings
                .notes
                .push(format!("the export has no {TOKENIZER_CONFIG}, which states the limit and the padding"));
            return;
        }

        let found = Usage { max_length: exported.configured.max_length_in_config(), ..found };
        let mut compare = |setting: &str, value_in: &dyn Fn(&Usage) -> String| {
            let (value, expected) = (value_in(&found), value_in(&self.usage));
            if value != expected {
                let is_sources_own = self.other_usages.iter().any(|other| value_in(other) == value);
                report(differs(setting, TOKENIZER_CONFIG, value, expected), is_sources_own, findings);
            }
        };
        compare("model_max_length", &|usage| or_none(limit_of(usage.max_length)));
        compare("padding_side", &|usage| side(usage.pads_left).into());
        compare("truncation_side", &|usage| side(usage.truncates_left).into());
        // An exporter may name a token for which the model has none, as many do to pad GPT-2.
        if self.usage.pad_id.is_some() {
            compare("the id of pad_token", &|usage| or_none(usage.pad_id));
        }
        if self.usage.end_id.is_some() && interface.task.generates() {
            compare("the id of eos_token", &|usage| or_none(usage.end_id));
        }
        if self.usage.mask_id.is_some() && interface.task == lockstep_interface::Task::FillMask {
            compare("the id of mask_token", &|usage| or_none(usage.mask_id));
        }
        let drops_segments = self.usage.gives_segments == Some(true) && found.gives_segments == Some(false);
        if drops_segments && relevance(interface).segments {
            let problem = format!("model_input_names in the export's {TOKENIZER_CONFIG} leaves out token_type_ids");
            findings.problems.push(problem);
        }
        if interface.task.generates() || self.usage.applies_chat_template {
            self.compare_chat_template(&found, findings);
        }
    }

    fn compare_baked_settings(&self, file: &Tokenizer, limit: Option<usize>, findings: &mut Findings) {
        if let Some(truncation) = file.baked_truncation() {
            let cuts_early = limit.is_none_or(|limit| truncation.max_length < limit);
            let cuts_other_end = truncation.on_left != self.usage.truncates_left;
            if cuts_early || cuts_other_end {
                let sentence = format!(
                    "the export's {TOKENIZER_JSON} cuts every text to {} tokens on the {}, and the model's limit is {}",
                    truncation.max_length,
                    side(truncation.on_left),
                    or_none(limit)
                );
                report(sentence, self.own_truncation == Some(truncation), findings);
            }
        }
        if let Some(padding) = file.baked_padding() {
            let is_as_the_model_pads =
                padding.on_left == self.usage.pads_left && self.usage.pad_id.is_none_or(|id| id == padding.id);
            if padding.length.is_some() || !is_as_the_model_pads {
                let length =
                    padding.length.map_or("the longest in its batch".into(), |length| format!("{length} tokens"));
                let (side, id) = (side(padding.on_left), padding.id);
                let sentence =
                    format!("the export's {TOKENIZER_JSON} pads every text to {length}, with {id} on the {side}");
                report(sentence, self.own_padding == Some(padding), findings);
            }
        }
    }

    fn compare_chat_template(&self, found: &Usage, findings: &mut Findings) {
        match (&self.usage.chat_template_digest, &found.chat_template_digest) {
            (Some(expected), Some(found)) if expected != found => {
                findings.problems.push("the export's chat template is not the model's".into());
            }
            (Some(_), None) => findings.notes.push("the export lacks the model's chat template".into()),
            _ => {}
        }
    }
}

impl Usage {
    fn of(tokenizer: &Tokenizer) -> Self {
        Self {
            max_length: tokenizer.max_length(),
            pads_left: tokenizer.pads_left(),
            truncates_left: tokenizer.truncates_left(),
            pad_id: tokenizer.pad_id(),
            end_id: tokenizer.end_id(),
            mask_id: tokenizer.special_id("mask_token"),
            gives_segments: tokenizer.gives_segments(),
            chat_template_digest: tokenizer
                .chat_template()
                .map(|source| format!("{:016x}", xxh3_64(source.as_bytes()))),
            applies_chat_template: tokenizer.applies_chat_template(),
        }
    }
}

/// A difference is a problem, unless the model's own files have it too.
fn report(difference: String, is_sources_own: bool, findings: &mut Findings) {
    if is_sources_own {
        findings.notes.push(format!("{difference}; the model's own file says the same as the export's"));
    } else {
        findings.problems.push(difference);
    }
}

fn side(is_left: bool) -> &'static str {
    if is_left { "left" } else { "right" }
}

fn or_none(value: Option<impl ToString>) -> String {
    value.map_or("none".into(), |value| value.to_string())
}
