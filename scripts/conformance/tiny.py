"""Tiny random models, and one batch through transformers and through an export."""

from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import torch
import transformers as hf

from conformance import keys
from conformance.sweep import TESTDATA, Outputs, Settings, read_json

FAMILIES = sorted(folder.name for folder in (TESTDATA / "models").iterdir())
# transformers 4 lacks some.
INSTALLED = [family for family in FAMILIES if family in hf.CONFIG_MAPPING]
COMPARED = ["logits", "start_logits", "end_logits", "last_hidden_state"]
# Near ties may order the beam head's indices either way.
COMPARED += ["start_top_log_probs", "end_top_log_probs", "cls_logits"]
# The others' tokenizers give no segments, whatever rows their tables have.
SEGMENTED = ["albert", "bert", "deberta-v2", "electra", "nomic_bert", "xlnet"]
# Longer than the windows and the buckets that the sweep sets.
LENGTHS = [40, 23]
# No special token has this id or a higher one.
FIRST_PLAIN_TOKEN = 8
MAX_PARAMETERS = 2_000_000
# The config works these out, and transformers 4 spells them differently.
DERIVED = ["layer_types", "rope_parameters", "id2label", "label2id", "architectures", "transformers_version", "dtype"]


def config_of(family: str) -> Any:
    """With the sizes of the test data's model, as the installed transformers makes it."""
    config_class = hf.CONFIG_MAPPING[family]
    stored = read_json(TESTDATA / "models" / family / "config.json")
    accepted = keys.parameters(config_class.__init__) | {"pad_token_id", "decoder_start_token_id"}
    return config_class(**{key: stored[key] for key in stored if key in accepted and key not in DERIVED})


def randomize(parameters: Any) -> None:
    """Fresh weights have zero biases and flat attention, which hides most mistakes."""
    for name, weight in parameters:
        # Marian computes its sinusoids, and does not save them.
        if not weight.requires_grad and "embed_positions" in name:
            continue
        is_gain = weight.dim() == 1 and name.endswith("weight")
        weight.data.copy_(torch.randn_like(weight) * 0.2 + is_gain)


def build(model_class: Any, config: Any) -> Any:
    model = model_class(config)
    randomize(model.named_parameters())
    return model.eval()


def check_size(model_class: Any, config: Any) -> None:
    with torch.device("meta"):
        if model_class(config).num_parameters() > MAX_PARAMETERS:
            raise ValueError("the model is too large for the sweep")


def batch(config: Any) -> Settings:
    columns, ends = np.arange(max(LENGTHS)), np.array(LENGTHS)[:, None]
    real = columns < ends
    # Spread over the whole table, with its last row, which is where added tokens are.
    ids = torch.randint(FIRST_PLAIN_TOKEN, config.vocab_size, real.shape).numpy()
    ids[:, 1] = config.vocab_size - 1
    if getattr(config, "is_encoder_decoder", False) and isinstance(config.eos_token_id, int):
        ids[columns == ends - 1] = config.eos_token_id
    pad = getattr(config, "pad_token_id", None)
    has_segments = config.model_type == "xlnet" or (getattr(config, "type_vocab_size", 0) or 0) > 1
    is_segmented = has_segments and config.model_type in SEGMENTED
    return {
        "input_ids": np.where(real, ids, pad if isinstance(pad, int) and pad >= 0 else 0),
        "attention_mask": real.astype(np.int64),
        "token_type_ids": (real & (columns >= ends // 2) & is_segmented).astype(np.int64),
    }


def at_real_tokens(outputs: Outputs, feed: Settings) -> Outputs:
    real = feed["attention_mask"] > 0
    return {name: value[real] if value.shape[:2] == real.shape else value for name, value in outputs.items()}


def decoder_ids(feed: Settings) -> Any:
    return feed["input_ids"][:, : min(LENGTHS) - 2]


def run_model(model: Any, feed: Settings) -> Outputs:
    inputs = {name: torch.tensor(feed[name]) for name in ("input_ids", "attention_mask")}
    if feed["token_type_ids"].any():
        inputs["token_type_ids"] = torch.tensor(feed["token_type_ids"])
    if type(model).__name__ in ("MarianModel", "M2M100Model"):
        model = model.get_encoder()
    if any(type(module).__name__.endswith(("ForConditionalGeneration", "MTModel")) for module in model.modules()):
        inputs["decoder_input_ids"] = torch.tensor(decoder_ids(feed))
    result = model.eval()(**inputs, return_dict=True)
    # T5's encoder follows the config's `return_dict`, whatever the call asks for.
    if isinstance(result, tuple):
        result = {"last_hidden_state": result[0]}
    return at_real_tokens({name: result[name].numpy() for name in COMPARED if name in result}, feed)


def run_export(export: Path, feed: Settings) -> Outputs:
    if (export / "model.onnx").exists():
        return at_real_tokens(run_graph(export / "model.onnx", feed), feed)
    step = {
        "input_ids": decoder_ids(feed),
        "encoder_hidden_states": run_graph(export / "encoder_model.onnx", feed)["last_hidden_state"],
        "encoder_attention_mask": feed["attention_mask"],
        "use_cache_branch": np.array([False]),
    }
    return run_graph(export / "decoder_model_merged.onnx", step)


def run_graph(file: Path, feed: Settings) -> Outputs:
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    session = onnxruntime.InferenceSession(file, options)

    rows, tokens = feed["input_ids"].shape
    inputs = {}
    for port in session.get_inputs():
        if port.name == "position_ids":
            inputs[port.name] = np.tile(np.arange(tokens), (rows, 1))
        elif port.name.startswith("past_key_values"):
            inputs[port.name] = np.zeros((rows, port.shape[1], 0, port.shape[3]), np.float32)
        else:
            inputs[port.name] = feed[port.name]
    names = [port.name for port in session.get_outputs()]
    return dict(zip(names, session.run(names, inputs), strict=True))
