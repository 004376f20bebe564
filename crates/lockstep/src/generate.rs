//! `generate`: streams text from an export.

use std::path::Path;

use lockstep_error::{Error, Result};
use lockstep_files::file_names::GENERATION_CONFIG;
use lockstep_session::{Generation, Loaded, Sampling};
use lockstep_text::Text;
use lockstep_verify::report::count;
use serde::Deserialize;

use crate::served::Served;
use crate::{RuntimeOptions, TextOptions, companions, engines};

/// How text is generated. It is greedy unless `top_k`, `top_p` or `temperature` is given.
#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct GenerateOptions {
    /// Stops after this many tokens. The default is 64.
    pub max_new_tokens: usize,
    /// Samples among this many of the likeliest tokens; 0 for all.
    pub top_k: Option<usize>,
    /// Samples among the likeliest tokens that make up this probability; 0 for all.
    pub top_p: Option<f64>,
    /// Samples at this temperature; 0 is greedy.
    pub temperature: Option<f64>,
    /// Seeds the sampling.
    pub seed: u64,
    /// How the export is run.
    pub runtime: RuntimeOptions,
    /// Shows the fetching of ONNX Runtime on standard error.
    #[serde(skip)]
    pub progress: bool,
}

impl Default for GenerateOptions {
    fn default() -> Self {
        Self {
            max_new_tokens: 64,
            top_k: None,
            top_p: None,
            temperature: None,
            seed: 0,
            runtime: RuntimeOptions::default(),
            progress: false,
        }
    }
}

impl GenerateOptions {
    fn sampling(&self) -> Result<Sampling> {
        let (top_k, top_p) = (self.top_k.unwrap_or(0), self.top_p.unwrap_or(0.0));
        let asks_to_sample = top_k > 0 || top_p > 0.0;
        let temperature = self.temperature.unwrap_or(if asks_to_sample { 1.0 } else { 0.0 });
        if !(0.0..=1.0).contains(&top_p) || !(0.0..f64::INFINITY).contains(&temperature) {
            return Err(Error::input("--top-p is from 0 to 1, and --temperature from 0 up"));
        }
        Ok(Sampling { top_k, top_p, temperature, seed: self.seed })
    }
}

/// What [`generate`] gives as it goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Generated<'a> {
    /// The next piece of the current prompt's continuation.
    Text(&'a str),
    /// The current prompt's continuation is complete.
    End,
    /// Something that the user should know, such as a setting of the model that is not applied.
    Note(&'a str),
}

/// Continues each of `prompts` with `export`, a folder, a Hub id, or an ONNX file with its tokenizer beside it.
///
/// `emit` gets the text as it is made. An error from it ends the generation.
pub fn generate(
    export: impl AsRef<Path>,
    prompts: &TextOptions,
    options: &GenerateOptions,
    mut emit: impl FnMut(Generated<'_>) -> Result<()>,
) -> Result<()> {
    let prompts = prompts.to_texts()?;
    options.sampling()?;
    let served = Served::open(export.as_ref(), options.progress)?;
    let mut generator = Generator::load(&served, options)?;
    for note in generator.notes() {
        emit(Generated::Note(&note))?;
    }
    prompts.for_each(&mut |sample| {
        generator.continue_text(&sample.text, &mut emit)?;
        emit(Generated::End)
    })
}

pub(crate) struct Generator<'a> {
    served: &'a Served,
    onnx: Loaded,
    generation: Generation,
    sampling: Sampling,
    max_new_tokens: usize,
}

impl<'a> Generator<'a> {
    pub fn load(served: &'a Served, options: &GenerateOptions) -> Result<Self> {
        let generation_config = companions::config_in(&served.export.folder, GENERATION_CONFIG)?;
        let generation =
            Generation::new(if generation_config.is_empty() { &served.config } else { &generation_config });
        let onnx = served.export.load(&engines::onnx_runtime(&options.runtime, options.progress)?)?;
        Ok(Self { served, onnx, generation, sampling: options.sampling()?, max_new_tokens: options.max_new_tokens })
    }

    pub fn notes(&self) -> Vec<String> {
        let settings = self.generation.not_applied.join(", ");
        let settings =
            (!settings.is_empty()).then(|| format!("these settings of the model are not applied: {settings}"));
        settings.into_iter().chain(self.onnx.placement.as_ref().map(ToString::to_string)).collect()
    }

    pub fn continue_text(&mut self, text: &Text, mut emit: impl FnMut(Generated<'_>) -> Result<()>) -> Result<()> {
        let Served { export, tokenizer, .. } = self.served;
        let prompt = tokenizer.encode(text, None)?.ids;
        if let Some(vocabulary) = self.served.vocabulary() {
            tokenizer.check_ids(&prompt, vocabulary)?;
        }
        let mut max_new_tokens = self.max_new_tokens;
        if let Some(room) = room_after(self.served, prompt.len())?.filter(|&room| room < max_new_tokens) {
            emit(Generated::Note(&format!("the model has room for only {}", count(room, "new token"))))?;
            max_new_tokens = room;
        }
        let mut stream = tokenizer.stream(if export.has_encoder() { &[] } else { &prompt });
        let mut emit_text = |text: Option<String>| text.map_or(Ok(()), |text| emit(Generated::Text(&text)));
        let mut emit_token = |id| emit_text(stream.push(id)?);
        self.generation.run(export, &mut self.onnx, &prompt, max_new_tokens, self.sampling, &mut emit_token)?;
        emit_text(stream.finish()?)
    }
}

/// How many tokens can follow a prompt, where the model has a limit.
fn room_after(served: &Served, prompt_length: usize) -> Result<Option<usize>> {
    let Some(positions) = served.positions() else { return Ok(None) };
    if prompt_length > positions {
        return Err(Error::input(format!("a prompt has {prompt_length} tokens, and the model takes {positions}")));
    }
    // A decoder after an encoder has positions of its own. Otherwise the last new token, which is never fed, needs none.
    Ok(Some(if served.export.has_encoder() { positions } else { (positions - prompt_length).saturating_add(1) }))
}
