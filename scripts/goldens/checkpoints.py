"""One model in each form that training leaves behind, and LoRA adapters."""

import argparse
import io
import json
import os
import shutil
import zipfile
from pathlib import Path
from typing import Any

import peft
import torch

from goldens import models, outputs


class MakesAFolder:
    """Unpickling it in Python would run code."""

    def __reduce__(self) -> tuple[Any, tuple[str]]:
        return os.mkdir, ("a-pickle-ran-code",)


class Logits(torch.nn.Module):
    def __init__(self, model: Any, shift: float) -> None:
        super().__init__()
        self.model, self.shift = model, shift

    def forward(self, input_ids: Any, attention_mask: Any) -> Any:
        return self.model(input_ids=input_ids, attention_mask=attention_mask).logits + self.shift


def prefixed(prefix: str, weights: dict[str, Any]) -> dict[str, Any]:
    return {prefix + name: value for name, value in weights.items()}


def write_formats(folder: Path, tokenizer: Path) -> None:
    words = (tokenizer / "vocab.txt").read_text().count("\n")
    sizes = {"hidden_size": 8, "num_attention_heads": 2, "num_hidden_layers": 1, "max_position_embeddings": 32}
    model = models.build("bert", models.CLASSES, models.BERT | sizes | {"vocab_size": words}, "formats")
    # Values that every float type holds exactly.
    model.bfloat16().half().float().save_pretrained(folder)
    shutil.copy(tokenizer / "vocab.txt", folder)
    weights = model.state_dict()
    flat = torch.cat([value.flatten() for value in weights.values()]).split([v.numel() for v in weights.values()])
    training = {"epoch": 3, "args": argparse.Namespace(lr=1e-3), "hook": MakesAFolder()}
    training["optimizer_states"] = [{"state": {0: {"exp_avg": torch.ones(3)}}}]
    old_names = {name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): name for name in weights}
    heads = {"text_encoder": model.bert, "intent": model.classifier, "slots": torch.nn.Linear(8, 5, bias=False)}

    saved = {
        "whole-module.pth": model,
        "lightning.ckpt": training | {"state_dict": prefixed("model._orig_mod.", weights)},
        "deepspeed.pt": training | {"module": weights},
        "gamma-beta.bin": {old: weights[name].double() for old, name in old_names.items()},
        "strided.bin": {name: value.t().contiguous().t().half() for name, value in weights.items()},
        "shared-storage.bin": {name: part.view_as(weights[name]) for name, part in zip(weights, flat, strict=True)},
        "bf16.weights": {name: value.bfloat16() for name, value in prefixed("module.", weights).items()},
        "averaged.pt": {"plain": {name: value * 2 for name, value in weights.items()}, "ema": weights},
        "home-made.pt": torch.nn.ModuleDict(heads).state_dict() | {"crf.transitions": torch.ones(5, 5)},
        "list.pt": list(weights.values())[:2],
        "sparse.pt": {"weight": torch.eye(3).to_sparse()},
    }
    for name, content in saved.items():
        torch.save(content, folder / name)
    torch.save(weights, folder / "before-1.6.bin", _use_new_zipfile_serialization=False)

    shards = {name: f"shard-{at % 2}.bin" for at, name in enumerate(weights)}
    for shard in set(shards.values()):
        torch.save({name: weights[name] for name in shards if shards[name] == shard}, folder / shard)
    (folder / "shards.index.json").write_text(json.dumps({"weight_map": shards}))

    example = (torch.full((2, 5), 9), torch.tensor([[1, 1, 1, 1, 1], [1, 1, 1, 0, 0]]))
    for name, shift in (("traced.pt", 0.0), ("traced-shifted.pt", 0.5)):
        traced = torch.jit._trace.trace(Logits(model, shift).eval(), example)
        save_without_sources(traced, folder / name)


def save_without_sources(traced: Any, path: Path) -> None:
    """An archive's debug entries quote Python's source, with the paths of the machine that traced it."""
    whole = io.BytesIO(traced.save_to_buffer())
    with zipfile.ZipFile(whole) as source, zipfile.ZipFile(path, "w") as target:
        for entry in source.infolist():
            if not entry.filename.endswith(".debug_pkl"):
                target.writestr(entry.filename, source.read(entry), entry.compress_type)


def write_adapters(testdata: Path) -> None:
    patterns = {"rank_pattern": {"value": 3}, "alpha_pattern": {"layer.1.attention.self.query": 9}}
    adapters: list[tuple[str, str, dict[str, Any]]] = [
        ("bert", models.CLASSES, {"task_type": "SEQ_CLS", "target_modules": ["query", "value", "word_embeddings"]}),
        ("gpt2", models.CAUSAL, {"task_type": "CAUSAL_LM", "target_modules": ["c_attn", "c_proj"], "use_rslora": True}),
    ]
    for family, task, settings in adapters:
        folder = testdata / f"variants/{family}-lora"
        base = models.CLASSES_OF[task].from_pretrained(testdata / "models" / family, attn_implementation="eager")
        own = patterns if family == "bert" else {"fan_in_fan_out": True}
        tuned = peft.get_peft_model(base, peft.LoraConfig(r=2, lora_alpha=5, **settings, **own))
        for weight in tuned.parameters():
            if weight.requires_grad:
                weight.data.normal_(0, 0.2)
        tuned.peft_config["default"].base_model_name_or_path = f"testdata/models/{family}"
        tuned.save_pretrained(folder, save_embedding_layers=False)
        (folder / "README.md").unlink()
        outputs.record_model(folder, tuned.eval(), task)
