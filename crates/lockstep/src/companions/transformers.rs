//! Holds our reading of a model's tokenizer files to that of the user's transformers.

use lockstep_error::Result;
use lockstep_files::file_names::{TOKENIZER_CONFIG, TOKENIZER_JSON};
use lockstep_files::folder_of;
use lockstep_reference::python::{Connection, Tokenize, TokenizedRow};
use lockstep_text::{Text, Texts, Tokenizer, probe_texts};
use lockstep_verify::report::Report;

use super::tokenizer::relevance;
use super::{ModelFiles, load};

/// Of the user's texts and samples.
const MAX_TEXTS: usize = 1000;
const MAX_TEXT_BYTES: usize = 1 << 14;

/// Notes in `report` how `tokenizer` encodes differently, also on the user's `texts`.
pub fn compare_with_transformers(
    python: &Connection,
    trust_remote_code: bool,
    model: &ModelFiles<'_>,
    tokenizer: &Tokenizer,
    texts: &Texts,
    report: &mut Report,
) -> Result<()> {
    let files = &model.description.files;
    let mut tokenizer_files = [TOKENIZER_CONFIG, TOKENIZER_JSON].into_iter().chain(load::tokenizer_file_names());
    let Some(file) = tokenizer_files.find_map(|name| files.get(name)) else { return Ok(()) };
    let texts = texts_to_compare(texts)?;
    let request = Tokenize {
        folder: folder_of(file).to_owned(),
        lowercase: model.lowercase,
        trust_remote_code,
        texts: texts.iter().map(|text| (text.first.clone(), text.second.clone())).collect(),
    };
    let rows = match python.tokenize(&request) {
        Ok(rows) => rows,
        Err(error) if error.rejection().is_some() => {
            report
                .notes
                .push(format!("transformers cannot use the tokenizer, so it is not compared with theirs ({error})"));
            return Ok(());
        }
        Err(error) => return Err(error),
    };
    let difference_of = |reading: &Tokenizer| -> Result<Option<String>> {
        for (text, TokenizedRow { ids, segments }) in texts.iter().zip(&rows) {
            if let Some(difference) = reading.difference_from(text, ids, segments, relevance(model.interface))? {
                return Ok(Some(difference));
            }
        }
        Ok(None)
    };
    let Some(difference) = difference_of(tokenizer)? else {
        tracing::info!("the tokenizer encodes {} texts as transformers' does", texts.len());
        return Ok(());
    };

    let sentence = format!("held to transformers' own, the tokenizer {difference}");
    let others = load::other_readings(model);
    for reading in others.file.iter().chain(&others.by_version) {
        if difference_of(reading)?.is_none() {
            let reason = "Lockstep reads its files as the libraries that saved them do, and this transformers does not";
            report.notes.push(format!("{sentence}; {reason}"));
            return Ok(());
        }
    }
    match tokenizer.unknown_class() {
        Some(class) => report.notes.push(format!("{sentence}; {class} does more than its {TOKENIZER_JSON} says")),
        None => report.problem(sentence),
    }
    Ok(())
}

fn texts_to_compare(users: &Texts) -> Result<Vec<Text>> {
    let mut users = users.clone();
    // Samples from a pipe are kept for the check itself.
    users.file.take_if(|file| !file.path.is_file());
    if let Some(file) = &mut users.file {
        file.limit = Some(file.limit.map_or(MAX_TEXTS, |limit| limit.min(MAX_TEXTS)));
    }
    let start_of = |text: &str| text[..text.floor_char_boundary(MAX_TEXT_BYTES)].to_owned();
    let mut texts = probe_texts();
    users.for_each(&mut |sample| {
        texts.push(Text { first: start_of(&sample.text.first), second: sample.text.second.as_deref().map(start_of) });
        Ok(())
    })?;
    Ok(texts)
}
