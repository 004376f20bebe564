//! Describes a SentencePiece model in the terms of a `tokenizer.json`.

use std::collections::HashMap;
use std::path::Path;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use lockstep_error::{Error, Result};
use lockstep_files::{LFS_POINTER, lfs_pointer};
use prost::Message;
use serde_json::{Value, json};
use tokenizers::AddedToken;

use super::settings::{Scheme, Settings};

const UNIGRAM: i32 = 1;
const CONTROL: i32 = 3;
const USER_DEFINED: i32 = 4;

#[derive(Message)]
struct Model {
    #[prost(message, repeated, tag = "1")]
    pieces: Vec<Piece>,
    #[prost(message, required, tag = "2")]
    trainer: Trainer,
    #[prost(message, required, tag = "3")]
    normalizer: Normalizer,
}

#[derive(Message)]
struct Piece {
    #[prost(string, tag = "1")]
    text: String,
    #[prost(float, tag = "2")]
    score: f32,
    #[prost(int32, tag = "3")]
    kind: i32,
}

#[derive(Message)]
struct Trainer {
    #[prost(int32, optional, tag = "3")]
    algorithm: Option<i32>,
    #[prost(int32, tag = "40")]
    unknown_id: i32,
}

#[derive(Message)]
struct Normalizer {
    #[prost(bytes = "vec", tag = "2")]
    character_map: Vec<u8>,
}

/// The tokenizer without its added tokens, and the pieces that are to be added.
pub fn describe(path: &Path, settings: &Settings) -> Result<(Value, Vec<AddedToken>)> {
    let bytes = std::fs::read(path).map_err(|cause| Error::reading(path, cause))?;
    if bytes.starts_with(LFS_POINTER.as_bytes()) {
        return Err(lfs_pointer(path));
    }
    let refusal = |problem| {
        Error::input(format!("{} {problem}", path.display())).with_hint("pass a tokenizer.json with --tokenizer")
    };
    let model = Model::decode(&bytes[..]).ok().filter(|model| model.pieces.len() > 3);
    let model = model.ok_or_else(|| refusal("is not a SentencePiece model"))?;
    let is_unigram = model.trainer.algorithm.unwrap_or(UNIGRAM) == UNIGRAM;
    let spec = match settings.scheme {
        Scheme::Llama if !is_unigram => byte_pairs(&model, settings),
        Scheme::XlmRoberta | Scheme::Camembert | Scheme::Albert | Scheme::Xlnet | Scheme::Deberta | Scheme::T5 => {
            unigram(&model, settings)
        }
        _ => return Err(refusal("is not a kind of SentencePiece model that this family has")),
    };
    let is_added = |piece: &&Piece| piece.kind == CONTROL || (piece.kind == USER_DEFINED && !is_unigram);
    let added = model
        .pieces
        .iter()
        .filter(is_added)
        .map(|piece| AddedToken::from(&piece.text, piece.kind == CONTROL).normalized(false));
    Ok((spec, added.chain(sentinels(&model, settings).map(|text| AddedToken::from(text, true))).collect()))
}

/// T5's `<extra_id_N>`, from the last down. mT5 has its own among its pieces.
fn sentinels(model: &Model, settings: &Settings) -> impl Iterator<Item = String> {
    let lacks_them =
        settings.scheme == Scheme::T5 && !model.pieces.iter().any(|piece| piece.text.contains("<extra_id_0>"));
    let count = if lacks_them { settings.get("extra_ids").as_u64().unwrap_or(100).min(1 << 12) } else { 0 };
    (0..count).rev().map(|id| format!("<extra_id_{id}>"))
}

fn unigram(model: &Model, settings: &Settings) -> Value {
    let pieces = |skipped| model.pieces[skipped..].iter().map(|piece: &Piece| json!([piece.text, piece.score]));
    let free = |texts: &[&str]| texts.iter().map(|text| json!([text, 0.0])).collect::<Vec<_>>();
    // fairseq put tokens of its own around the pieces.
    let (before, skipped, after, unknown) = match settings.scheme {
        Scheme::XlmRoberta => (free(&["<s>", "<pad>", "</s>", "<unk>"]), 3, free(&["<mask>"]), 3),
        Scheme::Camembert => {
            let unused = json!(["<unk>NOTUSED", -100.0]);
            ([free(&["<s>NOTUSED", "<pad>", "</s>NOTUSED", "<unk>"]), vec![unused]].concat(), 1, free(&["<mask>"]), 3)
        }
        _ => (
            Vec::new(),
            0,
            sentinels(model, settings).map(|text| json!([text, 0.0])).collect(),
            model.trainer.unknown_id,
        ),
    };
    let vocabulary: Vec<_> = before.into_iter().chain(pieces(skipped)).chain(after).collect();

    let spaces = json!({"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always", "split": true});
    let words = match settings.scheme {
        Scheme::Deberta => {
            settings.flag("split_by_punct", false).then(|| json!({"type": "Punctuation", "behavior": "Isolated"}))
        }
        _ => Some(json!({"type": "WhitespaceSplit"})),
    };
    json!({
        "normalizer": {"type": "Sequence", "normalizers": normalizers(&model.normalizer.character_map, settings)},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": words.into_iter().chain([spaces.clone()]).collect::<Vec<_>>()},
        "decoder": spaces,
        "model": {"type": "Unigram", "unk_id": unknown, "vocab": vocabulary},
    })
}

fn normalizers(character_map: &[u8], settings: &Settings) -> Vec<Value> {
    let replace = |pattern, content| json!({"type": "Replace", "pattern": {"Regex": pattern}, "content": content});
    let scheme = settings.scheme;
    let mut steps = Vec::new();
    if matches!(scheme, Scheme::Albert | Scheme::Xlnet) {
        steps.extend([replace("``", "\""), replace("''", "\"")]);
        if scheme == Scheme::Xlnet || !settings.flag("keep_accents", false) {
            steps.extend([json!({"type": "NFKD"}), json!({"type": "StripAccents"})]);
        }
    }
    if matches!(scheme, Scheme::Albert | Scheme::Xlnet | Scheme::Deberta)
        && settings.flag("do_lower_case", scheme == Scheme::Albert)
    {
        steps.push(json!({"type": "Lowercase"}));
    }
    if !character_map.is_empty() {
        steps.push(json!({"type": "Precompiled", "precompiled_charsmap": BASE64_STANDARD.encode(character_map)}));
    } else if scheme == Scheme::Deberta {
        steps.extend([replace(r"\s{2,}|[\n\r\t]", " "), json!({"type": "NFC"})]);
    }
    if scheme == Scheme::Deberta {
        steps.extend([json!({"type": "Strip", "strip_left": false, "strip_right": true}), replace(" {2,}", " ")]);
    }
    steps
}

/// SentencePiece stores no merges: any two pieces that make a third merge, in the order of the third's id.
fn byte_pairs(model: &Model, settings: &Settings) -> Value {
    let ids: HashMap<&str, usize> =
        model.pieces.iter().enumerate().map(|(id, piece)| (piece.text.as_str(), id)).collect();
    let mut merges = Vec::new();
    for piece in &model.pieces {
        let splits = piece.text.char_indices().skip(1).map(|(at, _)| piece.text.split_at(at));
        merges.extend(splits.filter(|(left, right)| ids.contains_key(left) && ids.contains_key(right)));
    }
    let adds_space = settings.flag("add_prefix_space", true);
    let prepend = if !adds_space {
        "never"
    } else if settings.flag("legacy", false) {
        "always"
    } else {
        "first"
    };
    json!({
        "pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": prepend, "split": false},
        "decoder": {"type": "Sequence", "decoders": [
            {"type": "Replace", "pattern": {"String": "▁"}, "content": " "}, {"type": "ByteFallback"}, {"type": "Fuse"},
            {"type": "Strip", "content": " ", "start": u8::from(adds_space), "stop": 0},
        ]},
        "model": {"type": "BPE", "vocab": ids, "merges": merges, "unk_token": settings.text("unk_token"), "fuse_unk": true, "byte_fallback": true},
    })
}
