//! Chat templates: for a conversation with a chat model, and for a sentence-transformers model that puts every text
//! through one.

use lockstep_error::{Error, Result};
use lockstep_files::read_text;
use serde_json::{Value, json};

use super::Text;
use super::added_tokens::named_special_tokens;
use super::config::{Files, Json, TokenizerConfig};
use super::jinja::Template;
use super::sentence::ChatOptions;

/// A template with any of these expects a message's content as a list of parts.
const STRUCTURED_HINTS: [&str; 5] = ["content[0]", ".type", "'type'", "\"type\"", "message.content["];

#[derive(Clone)]
pub struct ChatTemplate {
    template: Template,
    /// What the template is given beside the messages.
    variables: Json,
    is_structured: bool,
    pub restores_suffix: bool,
    /// Whether both texts of a pair reach the output. Most templates know neither of a pair's roles.
    pub carries_pairs: bool,
}

impl ChatTemplate {
    pub fn new(source: &str, options: &ChatOptions, config: &TokenizerConfig) -> Result<Self> {
        let mut variables = variables(config, false);
        variables.extend(options.variables.clone());
        let is_structured = match options.format.as_str() {
            "auto" => STRUCTURED_HINTS.iter().any(|hint| source.contains(hint)),
            format => format != "flat",
        };
        let mut chat = Self {
            template: Template::compile(source).map_err(template_error)?,
            variables,
            is_structured,
            restores_suffix: options.restores_suffix,
            carries_pairs: false,
        };
        // A template that cannot be rendered is refused at once, and not at the first text.
        chat.render(&Text::single("a text"), None)?;
        let pair = chat.render(&Text::pair("the first", "the second"), None);
        chat.carries_pairs =
            pair.is_ok_and(|rendered| rendered.contains("the first") && rendered.contains("the second"));
        Ok(chat)
    }

    /// A text is a user's message, and a pair is a query and a document.
    pub fn render(&self, text: &Text, system: Option<&str>) -> Result<String> {
        let message = |role: &str, text: &str| {
            let content = if self.is_structured { json!([{"type": "text", "text": text}]) } else { json!(text) };
            json!({"role": role, "content": content})
        };
        let mut messages = match &text.second {
            None => vec![message("user", &text.first)],
            Some(second) => vec![message("query", &text.first), message("document", second)],
        };
        messages.splice(..0, system.map(|system| message("system", system)));
        let mut variables = self.variables.clone();
        variables.insert("messages".into(), messages.into());
        self.template.render(&variables).map_err(template_error)
    }
}

/// The conversation so far, up to where the model's answer starts.
pub fn render_conversation(source: &str, config: &TokenizerConfig, system: Option<&str>, user: &str) -> Result<String> {
    let system = system.map(|content| json!({"role": "system", "content": content}));
    let mut variables = variables(config, true);
    variables.insert("messages".into(), system.into_iter().chain([json!({"role": "user", "content": user})]).collect());
    Template::compile(source).and_then(|template| template.render(&variables)).map_err(|cause| {
        let flag = if variables["messages"][0]["role"] == "system" { "--system" } else { "--chat" };
        template_error(cause).with_hint(format!("leave out {flag}, and write the whole prompt yourself"))
    })
}

/// What a template is given beside the messages.
fn variables(config: &TokenizerConfig, add_generation_prompt: bool) -> Json {
    let mut variables = Json::new();
    variables.insert("tools".into(), Value::Null);
    variables.insert("documents".into(), Value::Null);
    variables.insert("add_generation_prompt".into(), add_generation_prompt.into());
    for (key, token) in named_special_tokens(config) {
        variables.insert(key, token.content.into());
    }
    variables
}

/// The tokenizer's default chat template, if it has one.
pub fn read_source(files: &Files, config: &TokenizerConfig) -> Result<Option<String>> {
    if let Some(path) = files.get("chat_template.jinja") {
        return Ok(Some(read_text(path)?.replace("\r\n", "\n")));
    }
    let source = match config.get("chat_template") {
        Value::Array(named) => named.iter().find(|entry| entry["name"] == "default").map(|entry| &entry["template"]),
        Value::Object(by_name) => by_name.get("default"),
        only => Some(only),
    };
    Ok(source.and_then(Value::as_str).map(|source| source.replace("\r\n", "\n")))
}

fn template_error(cause: minijinja::Error) -> Error {
    Error::input(format!("the chat template cannot be applied: {cause}"))
        .with_hint("mend the template, or remove \"message\" from modality_config in sentence_bert_config.json")
}
