//! The conventional names of inputs and outputs, which are optimum-onnx's.

pub const INPUT_IDS: &str = "input_ids";
pub const ATTENTION_MASK: &str = "attention_mask";
pub const TOKEN_TYPE_IDS: &str = "token_type_ids";
pub const POSITION_IDS: &str = "position_ids";
pub const ENCODER_HIDDEN_STATES: &str = "encoder_hidden_states";
pub const ENCODER_ATTENTION_MASK: &str = "encoder_attention_mask";
pub const PERM_MASK: &str = "perm_mask";
pub const TARGET_MAPPING: &str = "target_mapping";
/// Followed by the layer.
pub const MEMS: &str = "mems.";
pub const PROMPT_LENGTH: &str = "prompt_length";
/// Only in a merged decoder's file: it chooses between the first step and the next ones.
pub const USE_CACHE_BRANCH: &str = "use_cache_branch";
/// Followed by `{layer}.key`, or in an encoder-decoder by `{layer}.decoder.key` or `{layer}.encoder.key`.
pub const PAST: &str = "past_key_values.";

/// Followed by the same as [`PAST`].
pub const PRESENT: &str = "present.";
pub const LAST_HIDDEN_STATE: &str = "last_hidden_state";
pub const LOGITS: &str = "logits";
pub const START_LOGITS: &str = "start_logits";
pub const END_LOGITS: &str = "end_logits";
/// Followed by the layer.
pub const NEW_MEMS: &str = "new_mems.";
pub const START_TOP_LOG_PROBS: &str = "start_top_log_probs";
pub const START_TOP_INDEX: &str = "start_top_index";
pub const END_TOP_LOG_PROBS: &str = "end_top_log_probs";
pub const END_TOP_INDEX: &str = "end_top_index";
pub const CLS_LOGITS: &str = "cls_logits";
/// The outputs of XLNet's beam head, in transformers' order.
pub const BEAM_ANSWER: [&str; 5] = [START_TOP_LOG_PROBS, START_TOP_INDEX, END_TOP_LOG_PROBS, END_TOP_INDEX, CLS_LOGITS];
pub const TOKEN_EMBEDDINGS: &str = "token_embeddings";
pub const SENTENCE_EMBEDDING: &str = "sentence_embedding";
pub const POOLER_OUTPUT: &str = "pooler_output";
/// Followed by the layer, where 0 is the embeddings.
pub const HIDDEN_STATES: &str = "hidden_states.";
/// Followed by the layer.
pub const ATTENTIONS: &str = "attentions.";

/// Within the name of a cache, marks the keys or values of the encoder's output.
pub const CROSS_ATTENTION: &str = ".encoder.";

pub const MODEL_FILE: &str = "model.onnx";
pub const ENCODER_FILE: &str = "encoder_model.onnx";
pub const MERGED_DECODER_FILE: &str = "decoder_model_merged.onnx";
