//! `generate`: streams text from an export.

use std::path::Path;

use lockstep_checkpoint::{Json, setting};
use lockstep_error::{Error, Result};
use lockstep_files::file_names::GENERATION_CONFIG;
use lockstep_interface::names;
use lockstep_session::{Generation, Loaded, SamplingRequest};
use lockstep_text::{TargetLanguage, Text};
use lockstep_verify::report::count;
use serde::Deserialize;
use serde_json::json;

use crate::served::Served;
use crate::{RuntimeOptions, TextOptions, companions, engines};

/// Unless the user or the model sets a limit.
const DEFAULT_MAX_NEW_TOKENS: usize = 64;

/// How text is generated. What is not given comes from the model's generation config, but sampling is off unless
/// `sample`, `top_k`, `top_p` or `temperature` is given.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct GenerateOptions {
    /// Takes each prompt as a user's message, and applies the model's chat template.
    pub chat: bool,
    /// The system message of that chat.
    pub system: Option<String>,
    /// The language of the prompts, by a translator's own code for it.
    pub source_language: Option<String>,
    /// The language to translate into.
    pub target_language: Option<String>,
    /// Stops after this many tokens. If the model sets no limit either, that is 64.
    pub max_new_tokens: Option<usize>,
    /// Does not stop before this many.
    pub min_new_tokens: Option<usize>,
    /// Searches with this many beams; 1 is greedy.
    pub num_beams: Option<usize>,
    /// Above 0, beams favour longer texts.
    pub length_penalty: Option<f64>,
    /// Above 1, tokens that have come before are less likely.
    pub repetition_penalty: Option<f64>,
    /// No run of this many tokens comes twice; 0 allows any.
    pub no_repeat_ngram_size: Option<usize>,
    /// Samples with the model's own temperature, top-k and top-p.
    pub sample: bool,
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

impl GenerateOptions {
    /// With these options in the place of the model's `settings`.
    fn generation(&self, mut settings: Json) -> Result<Generation> {
        if self.system.is_some() && !self.chat {
            return Err(Error::input("--system needs --chat"));
        }
        if [self.length_penalty, self.repetition_penalty].into_iter().flatten().any(|penalty| !penalty.is_finite()) {
            return Err(Error::input("a penalty must be a finite number"));
        }
        let given = [
            ("max_new_tokens", json!(self.max_new_tokens)),
            ("min_new_tokens", json!(self.min_new_tokens)),
            ("num_beams", json!(self.num_beams)),
            ("length_penalty", json!(self.length_penalty)),
            ("repetition_penalty", json!(self.repetition_penalty)),
            ("no_repeat_ngram_size", json!(self.no_repeat_ngram_size)),
        ];
        settings
            .extend(given.into_iter().filter(|(_, value)| !value.is_null()).map(|(key, value)| (key.into(), value)));
        let Self { top_k, top_p, temperature, seed, .. } = *self;
        let sampling = SamplingRequest { uses_models_settings: self.sample, top_k, top_p, temperature, seed };
        let generation = Generation::new(&settings, sampling)?;
        if generation.samples() && self.num_beams > Some(1) {
            return Err(Error::input("--num-beams cannot be used with sampling"));
        }
        Ok(generation)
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
    // Options that cannot be used are refused before anything is downloaded.
    options.generation(Json::new())?;
    let mut served = Served::open(export.as_ref(), options.progress)?;
    if let Some(code) = &options.source_language {
        served.tokenizer.set_source_language(code)?;
    }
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
    /// A token that goes before every prompt.
    prefix: Option<u32>,
    options: &'a GenerateOptions,
}

impl<'a> Generator<'a> {
    pub fn load(served: &'a Served, options: &'a GenerateOptions) -> Result<Self> {
        let takes = |name| served.export.first().input(name).is_some();
        if setting(&served.config, "model_type") == "xlnet"
            && !(takes(names::PERM_MASK) && takes(names::TARGET_MAPPING))
        {
            return Err(Error::input("XLNet predicts a token only in its query stream, which this export lacks")
                .with_hint("convert it with --inputs perm_mask,target_mapping,mems"));
        }
        let settings = companions::config_in(&served.export.folder, GENERATION_CONFIG)?;
        let mut settings = if settings.is_empty() { served.config.clone() } else { settings };
        let mut prefix = None;
        match options.target_language.as_deref().map(|code| served.tokenizer.target_language(code)).transpose()? {
            Some(TargetLanguage::FirstToken(id)) => settings.extend([("forced_bos_token_id".into(), id.into())]),
            Some(TargetLanguage::DecoderStart(id)) => settings.extend([("decoder_start_token_id".into(), id.into())]),
            Some(TargetLanguage::BeforeSource(id)) => prefix = Some(id),
            None => {}
        }
        let mut generation = options.generation(settings)?;
        generation.cache_restart_length = lockstep_models::cache_restart_length(&served.config);
        let onnx = served.export.load(&engines::onnx_runtime(&options.runtime, options.progress)?)?;
        Ok(Self { served, onnx, generation, prefix, options })
    }

    pub fn notes(&self) -> Vec<String> {
        let settings = self.generation.not_applied.join(", ");
        let settings =
            (!settings.is_empty()).then(|| format!("these settings of the model are not applied: {settings}"));
        settings.into_iter().chain(self.onnx.placement.as_ref().map(ToString::to_string)).collect()
    }

    pub fn continue_text(&mut self, text: &Text, mut emit: impl FnMut(Generated<'_>) -> Result<()>) -> Result<()> {
        let Served { export, tokenizer, .. } = self.served;
        let mut prompt = match (self.options.chat, &text.second) {
            (false, _) => tokenizer.encode(text, None)?.ids,
            (true, None) => tokenizer.encode_conversation(self.options.system.as_deref(), &text.first)?,
            (true, Some(_)) => return Err(Error::input("--chat takes single texts, and no pairs")),
        };
        prompt.splice(..0, self.prefix);
        if let Some(vocabulary) = self.served.vocabulary() {
            tokenizer.check_ids(&prompt, vocabulary)?;
        }
        let start = self.generation.start(export, &prompt)?;
        let mut max_new_tokens = self.generation.max_new_tokens(start.len())?.unwrap_or(DEFAULT_MAX_NEW_TOKENS);
        if let Some(room) = room_after(self.served, prompt.len())?.filter(|&room| room < max_new_tokens) {
            emit(Generated::Note(&format!("the model has room for only {}", count(room, "new token"))))?;
            max_new_tokens = room;
        }
        let mut stream = tokenizer.stream(if export.has_encoder() { &[] } else { &prompt });
        let mut is_blank = true;
        let mut emit_text = |text: Option<String>| {
            let Some(text) = text else { return Ok(()) };
            is_blank &= text.trim().is_empty();
            emit(Generated::Text(&text))
        };
        let mut emit_token = |id| emit_text(stream.push(id)?);
        self.generation.run(export, &mut self.onnx, &prompt, &start, max_new_tokens, &mut emit_token)?;
        emit_text(stream.finish()?)?;
        if is_blank && !self.options.chat && tokenizer.chat_template().is_some() {
            emit(Generated::Note("the model stopped at once; it is a chat model, so pass --chat"))?;
        }
        Ok(())
    }
}

/// How many tokens can follow a prompt, where the model has a limit.
fn room_after(served: &Served, prompt_length: usize) -> Result<Option<usize>> {
    let Some(positions) = served.positions() else { return Ok(None) };
    if prompt_length > positions {
        return Err(Error::input(format!("a prompt has {prompt_length} tokens, and the model takes {positions}")));
    }
    // A decoder after an encoder has positions of its own. Otherwise the last new token, which is never fed, needs
    // none.
    Ok(Some(if served.export.has_encoder() { positions } else { (positions - prompt_length).saturating_add(1) }))
}
