//! The conventional name behind each name that exporters use.

use std::collections::BTreeMap;

use lockstep_interface::names::*;

const INPUTS: [(&str, &[&str]); 10] = [
    (INPUT_IDS, &["ids", "tokens", "token_ids", "input_word_ids", "decoder_input_ids"]),
    (ATTENTION_MASK, &["mask", "input_mask", "attn_mask", "attention_masks"]),
    (TOKEN_TYPE_IDS, &["segment_ids", "input_type_ids", "type_ids", "token_types"]),
    (POSITION_IDS, &["positions"]),
    (ENCODER_HIDDEN_STATES, &[]),
    (ENCODER_ATTENTION_MASK, &[]),
    (USE_CACHE_BRANCH, &[]),
    (PERM_MASK, &[]),
    (TARGET_MAPPING, &[]),
    (PROMPT_LENGTH, &[]),
];
const OUTPUTS: [(&str, &[&str]); 12] = [
    (LAST_HIDDEN_STATE, &["last_hidden_states", "sequence_output"]),
    (LOGITS, &["prediction_logits", "prediction_scores"]),
    (START_LOGITS, &["output_start_logits", "start_scores"]),
    (END_LOGITS, &["output_end_logits", "end_scores"]),
    (START_TOP_LOG_PROBS, &[]),
    (START_TOP_INDEX, &[]),
    (END_TOP_LOG_PROBS, &[]),
    (END_TOP_INDEX, &[]),
    (CLS_LOGITS, &[]),
    (TOKEN_EMBEDDINGS, &[]),
    (SENTENCE_EMBEDDING, &["sentence_embeddings"]),
    (POOLER_OUTPUT, &["pooled_output"]),
];

/// `renames` lead from conventional names to the export's.
pub fn input(name: &str, renames: &BTreeMap<String, String>) -> Option<String> {
    conventional(name, renames, &INPUTS, &[(PAST, PAST), ("past.", PAST), (MEMS, MEMS)])
}

pub fn output(name: &str, renames: &BTreeMap<String, String>) -> Option<String> {
    let numbered = [
        (PRESENT, PRESENT),
        ("present_key_values.", PRESENT),
        (HIDDEN_STATES, HIDDEN_STATES),
        (ATTENTIONS, ATTENTIONS),
        (NEW_MEMS, NEW_MEMS),
    ];
    conventional(name, renames, &OUTPUTS, &numbered)
}

fn conventional(
    name: &str,
    renames: &BTreeMap<String, String>,
    known: &[(&str, &[&str])],
    numbered: &[(&str, &str)],
) -> Option<String> {
    if let Some((old, _)) = renames.iter().find(|(_, new)| *new == name) {
        return Some(old.clone());
    }
    let name = name.trim_end_matches(":0").to_lowercase();
    let plain = known.iter().find(|(own, others)| *own == name || others.contains(&name.as_str()));
    let with_number = || numbered.iter().find_map(|(start, own)| Some(format!("{own}{}", name.strip_prefix(start)?)));
    plain.map(|(own, _)| own.to_string()).or_else(with_number)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rename_wins_over_the_conventions() {
        let renames = BTreeMap::from([(TOKEN_TYPE_IDS.to_owned(), "mask".to_owned())]);
        assert_eq!(input("mask", &renames).unwrap(), TOKEN_TYPE_IDS);
        assert_eq!(input("Input_Mask:0", &renames).unwrap(), ATTENTION_MASK);
        assert_eq!(input("past.3.key", &renames).unwrap(), "past_key_values.3.key");
        assert_eq!(input("pixels", &renames), None);
    }
}
