"""Writes golden.safetensors: a few batches, and a sample of transformers' outputs at their real tokens."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

Tensors = dict[str, Any]

LONGEST = 140
KEPT = 160
SEGMENTED = ("bert", "xlnet", "albert", "electra", "nomic_bert")
DECODERS = ("gpt2", "llama", "mistral", "qwen2", "qwen3", "smollm3", "phi3", "gemma3_text")
SEQ2SEQ = "text2text-generation-with-past"


def batch(config: Any, lengths: list[int], left: bool) -> Tensors:
    columns, ends = torch.arange(max(lengths)), torch.tensor(lengths)[:, None]
    mask = columns >= max(lengths) - ends if left else columns < ends
    ids = torch.randint(8, config.vocab_size, mask.shape)
    if config.is_encoder_decoder:
        ids[torch.arange(len(lengths)), (mask * columns).argmax(1)] = config.eos_token_id
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    return {
        "input_ids": ids.where(mask, config.pad_token_id or 0),
        "attention_mask": mask.long(),
        "token_type_ids": (mask & (positions >= ends // 2)).long(),
        "position_ids": positions,
    }


def inputs(config: Any, task: str, lengths: list[int], left: bool) -> Tensors:
    feed, family = batch(config, lengths, left), config.model_type
    is_segmented = family in SEGMENTED or (family == "deberta-v2" and config.type_vocab_size > 0)
    if not is_segmented or task == "sentence-embedding":
        del feed["token_type_ids"]
    if family not in DECODERS or not task.startswith(("feature", "text-generation")):
        del feed["position_ids"]
    if task == "multiple-choice":
        feed = {name: torch.stack([value, value.flip(0)], 1) for name, value in feed.items()}
        feed["input_ids"][:, 1, lengths[-1] // 2] = 9
    if task == SEQ2SEQ:
        feed["decoder_input_ids"] = torch.randint(8, config.vocab_size, (len(lengths), max(lengths) - 2))
    return feed


def comparable(name: str, value: Any, mask: Any, task: str, family: str) -> Any:
    """True where an element does not depend on padding that implementations disagree about."""
    if task == SEQ2SEQ or name.startswith("new_mems") or name == "cls_logits":
        return torch.ones_like(value).bool()
    if name.startswith("attentions"):
        return mask[:, None, :, None].expand_as(value)
    if mask.dim() == 2 and value.shape[:2] == mask.shape and (value.dim() == 3 or name.endswith("_logits")):
        return mask.reshape(*mask.shape, *[1] * (value.dim() - 2)).expand_as(value)
    sighted = mask[..., 0] | (family not in ("deberta-v2", "modernbert"))
    return sighted.reshape(*sighted.shape, *[1] * (value.dim() - sighted.dim())).expand_as(value)


def record(folder: Path, config: Any, task: str, forward: Callable[[Tensors], Tensors]) -> None:
    """`forward` may add to the inputs that it is given."""
    tensors: Tensors = {}
    shapes = {}
    for at, (lengths, left) in enumerate([([11, 4, 7], False), ([10, 6], True), ([LONGEST], False)]):
        feed = inputs(config, task, lengths, left)
        with torch.no_grad():
            results = forward(feed)
        stored = {name: value if value.is_floating_point() else value.short() for name, value in feed.items()}
        tensors |= {f"{at}/input/{name}": value.contiguous() for name, value in stored.items()}
        for name, value in results.items():
            real = comparable(name, value, feed["attention_mask"] > 0, task, config.model_type).flatten().nonzero()
            index = real[torch.randperm(len(real))[:KEPT], 0]
            tensors |= {f"{at}/index/{name}": index.int(), f"{at}/value/{name}": value.flatten()[index].float()}
            shapes[f"{at}/{name}"] = list(value.shape)
    save_file(tensors, folder / "golden.safetensors", {"golden": json.dumps({"task": task, "shapes": shapes})})


def record_model(folder: Path, model: Any, task: str, extras: bool = False) -> None:
    def forward(feed: Tensors) -> Tensors:
        result = model(**feed, output_hidden_states=extras, output_attentions=extras)
        names = {"feature-extraction": ["last_hidden_state"], "question-answering": ["start_logits", "end_logits"]}
        outputs = {name: result[name] for name in names.get(task, ["logits"])}
        if extras:
            outputs |= {name: result[name] for name in ["pooler_output"] if name in result}
            for kind in ("hidden_states", "attentions"):
                outputs |= {f"{kind}.{layer}": value for layer, value in enumerate(result[kind])}
        return outputs

    record(folder, model.config, task, forward)
