//! Builds a tokenizer from the files that came before `tokenizer.json`, step for step as transformers does.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use lockstep_error::{Error, Result};
use lockstep_files::{read_json, read_text};
use serde_json::{Value, json};
use tokenizers::{AddedToken, Tokenizer};

use super::settings::{Json, Scheme, Settings, added_token};
use super::{failure, guarded, sentencepiece};

const MOST_TOKENS: u64 = 1 << 24;
const QWEN_WORDS: &str =
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";

/// Nothing if `files` hold no vocabulary.
pub fn from_vocabulary(files: &BTreeMap<String, PathBuf>, settings: &mut Settings) -> Result<Option<Tokenizer>> {
    let any = |names: &[&str]| names.iter().find_map(|name| files.get(*name));
    let pieces = any(&["spiece.model", "sentencepiece.bpe.model", "spm.model", "tokenizer.model"]);
    let (path, (spec, controls)) = match (pieces, any(&["vocab.json", "encoder.json"]), any(&["vocab.txt"])) {
        (Some(path), ..) => (path, sentencepiece::describe(path, settings)?),
        (_, Some(path), _) => (path, (byte_pairs(path, any(&["merges.txt", "vocab.bpe"]), settings)?, Vec::new())),
        (.., Some(path)) => (path, (word_pieces(path, settings)?, Vec::new())),
        _ => return Ok(None),
    };
    if let Some(class) = &settings.unknown_class {
        return Err(Error::input(format!("the tokenizer class {class} cannot be built from {}", path.display()))
            .with_hint("pass a tokenizer.json with --tokenizer"));
    }
    let mut tokenizer: Tokenizer =
        guarded(|| spec.to_string().parse()).map_err(|error| error.within(path.display()))?;
    add_tokens(&mut tokenizer, files, settings, controls)?;
    let template = template(&tokenizer, settings).map_err(|error| error.within(path.display()))?;
    let template: tokenizers::PostProcessorWrapper = serde_json::from_str(&template.to_string()).map_err(failure)?;
    tokenizer.with_post_processor(Some(template));
    Ok(Some(tokenizer))
}

fn word_pieces(path: &Path, settings: &mut Settings) -> Result<Value> {
    let text = read_text(path)?;
    let vocabulary: Json = text.lines().enumerate().map(|(id, token)| (token.trim_end().into(), id.into())).collect();
    if !vocabulary.contains_key(&settings.text("unk_token")) {
        return Err(Error::input(format!("{} has no line {}", path.display(), settings.text("unk_token"))));
    }
    // An uncased vocabulary has capitals only in its few special tokens.
    let is_word = |token: &&String| token.starts_with(|first: char| first.is_ascii_uppercase());
    let lowercase = settings.flag("do_lower_case", vocabulary.keys().filter(is_word).count() * 100 <= vocabulary.len());
    settings.set("do_lower_case", lowercase);
    Ok(json!({
        "normalizer": {
            "type": "BertNormalizer", "clean_text": true, "lowercase": lowercase, "strip_accents": settings.get("strip_accents"),
            "handle_chinese_chars": settings.flag("tokenize_chinese_chars", true),
        },
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": true},
        "model": {
            "type": "WordPiece", "vocab": vocabulary, "unk_token": settings.text("unk_token"),
            "continuing_subword_prefix": "##", "max_input_chars_per_word": 100,
        },
    }))
}

fn byte_pairs(path: &Path, merges: Option<&PathBuf>, settings: &Settings) -> Result<Value> {
    let merges = merges.ok_or_else(|| Error::input(format!("there is no merges.txt beside {}", path.display())))?;
    let text = read_text(merges)?;
    let merges: Vec<_> = text.lines().filter(|line| !line.starts_with("#version") && !line.trim().is_empty()).collect();
    let bytes = |splits: bool| json!({"type": "ByteLevel", "add_prefix_space": settings.flag("add_prefix_space", false), "trim_offsets": true, "use_regex": splits});
    let vocabulary: Json = read_json(path)?;
    // Writing the tokenizer takes time and memory for every id up to the highest.
    if let Some((token, id)) = vocabulary.iter().find(|(_, id)| id.as_u64().is_none_or(|id| id >= MOST_TOKENS)) {
        return Err(Error::input(format!(
            "{} gives {token:?} the id {id}, and ids are below {MOST_TOKENS}",
            path.display()
        )));
    }
    let model = json!({"type": "BPE", "vocab": vocabulary, "merges": merges});
    let mut spec = json!({"pre_tokenizer": bytes(true), "decoder": bytes(true), "model": model});
    // ModernBERT has BERT's special tokens over byte pairs.
    if matches!(settings.scheme, Scheme::Qwen2 | Scheme::Bert) {
        spec["normalizer"] = json!({"type": "NFC"});
    }
    if settings.scheme == Scheme::Qwen2 {
        let words = json!({"type": "Split", "pattern": {"Regex": QWEN_WORDS}, "behavior": "Isolated", "invert": false});
        spec["pre_tokenizer"] = json!({"type": "Sequence", "pretokenizers": [words, bytes(false)]});
    }
    Ok(spec)
}

/// Those with stated ids come first, in their order, since a new token gets the next free id.
fn add_tokens(
    tokenizer: &mut Tokenizer,
    files: &BTreeMap<String, PathBuf>,
    settings: &Settings,
    controls: Vec<AddedToken>,
) -> Result<()> {
    let special = settings.all_special();
    let is_special = |content: &str| special.iter().any(|token| token.content == content);
    let mut numbered = BTreeMap::new();
    if let Some(path) = files.get("added_tokens.json") {
        let listed = read_json::<BTreeMap<String, u32>>(path)?.into_iter();
        numbered.extend(listed.map(|(content, id)| (id, AddedToken::from(content.clone(), is_special(&content)))));
    }
    let described = settings.get("added_tokens_decoder").as_object().into_iter().flatten();
    numbered.extend(described.filter_map(|(id, token)| Some((id.parse().ok()?, added_token(token, false)?))));

    let mut tokens: Vec<AddedToken> = numbered.values().cloned().collect();
    for token in special.iter().cloned().chain(controls) {
        if tokens.iter().all(|known| known.content != token.content) {
            tokens.push(token);
        }
    }
    guarded(|| tokenizer.add_tokens(tokens))?;
    match numbered.iter().find(|(id, token)| tokenizer.token_to_id(&token.content) != Some(**id)) {
        Some((id, token)) => Err(Error::input(format!(
            "the added token {:?} has the id {id}, which does not follow on from the vocabulary",
            token.content
        ))),
        None => Ok(()),
    }
}

/// The post-processor, which puts special tokens around a text and around a pair.
fn template(tokenizer: &Tokenizer, settings: &Settings) -> Result<Value> {
    let around = |text: &str, segment| {
        let bos = settings.flag("add_bos_token", settings.scheme == Scheme::Llama).then(|| format!("bos:{segment}"));
        let eos = settings.flag("add_eos_token", false).then(|| format!("eos:{segment}"));
        format!("{} {text}:{segment} {}", bos.unwrap_or_default(), eos.unwrap_or_default())
    };
    let (single, pair): (String, String) = match settings.scheme {
        Scheme::Bert | Scheme::Albert | Scheme::Deberta => {
            ("cls:0 A:0 sep:0".into(), "cls:0 A:0 sep:0 B:1 sep:1".into())
        }
        Scheme::Mpnet | Scheme::Roberta | Scheme::XlmRoberta | Scheme::Camembert => {
            ("cls:0 A:0 sep:0".into(), "cls:0 A:0 sep:0 sep:0 B:0 sep:0".into())
        }
        Scheme::Xlnet => ("A:0 sep:0 cls:2".into(), "A:0 sep:0 B:1 sep:1 cls:2".into()),
        Scheme::T5 => ("A:0 eos:0".into(), "A:0 eos:0 B:0 eos:0".into()),
        Scheme::Gpt2 | Scheme::Qwen2 | Scheme::Llama => {
            (around("A", 0), format!("{} {}", around("A", 0), around("B", 1)))
        }
    };
    let mut special = Json::new();
    let mut pieces = |outline: &str| {
        let piece = |(name, segment): (&str, &str)| {
            let segment: u32 = segment.parse().unwrap_or(0);
            if let "A" | "B" = name {
                return Ok(json!({"Sequence": {"id": name, "type_id": segment}}));
            }
            let text = settings.text(&format!("{name}_token"));
            let id = tokenizer
                .token_to_id(&text)
                .ok_or_else(|| Error::input(format!("the tokenizer has no {name}_token")))?;
            special.insert(text.clone(), json!({"id": text, "ids": [id], "tokens": [text]}));
            Ok(json!({"SpecialToken": {"id": text, "type_id": segment}}))
        };
        outline.split_whitespace().filter_map(|piece| piece.split_once(':')).map(piece).collect::<Result<Vec<_>>>()
    };
    let (single, pair) = (pieces(&single)?, pieces(&pair)?);
    Ok(json!({"type": "TemplateProcessing", "single": single, "pair": pair, "special_tokens": special}))
}
