"""PEFT's adapter_config.json, and the names of the tensors that each setting saves."""

import copy
import dataclasses
import functools
from dataclasses import dataclass
from typing import Any, get_args, get_type_hints

import peft
import torch
import transformers as hf

from conformance import keys, tiny
from conformance.sweep import (
    ABSENT,
    Outputs,
    Rejection,
    Result,
    Settings,
    Sweep,
    Verdict,
    edit_json,
    in_library,
)

# These choose the base and the class that the sweep loads.
NOT_SETTINGS = {"base_model_name_or_path", "revision", "task_type", "auto_mapping"}
ADDED_TOKENS = 2


@dataclass
class Base:
    family: str
    model_class: Any
    task_type: str
    # The first is a square projection.
    targets: list[str]
    embedding: str
    head: str
    norm: str


BASES = [
    Base("bert", hf.BertForSequenceClassification, "SEQ_CLS", ["query", "value"], "word_embeddings", "", "LayerNorm"),
    Base("gpt2", hf.GPT2LMHeadModel, "CAUSAL_LM", ["attn.c_proj", "c_attn"], "wte", "lm_head", "ln_1"),
    Base("qwen2", hf.Qwen2ForCausalLM, "CAUSAL_LM", ["q_proj", "v_proj"], "embed_tokens", "lm_head", "norm"),
    Base("t5", hf.T5ForConditionalGeneration, "SEQ_2_SEQ_LM", ["q", "v"], "embed_tokens", "lm_head", "layer_norm"),
    Base("roberta", hf.RobertaForMaskedLM, "", ["query", "value"], "word_embeddings", "lm_head.decoder", "layer_norm"),
]


def run(sweep: Sweep) -> None:
    for base in BASES:
        if sweep.wants("adapter", base.family):
            AdapterSweep(sweep, base).run()


def literals(hint: Any) -> list[Any]:
    """The strings of a Literal, wherever it is in a type."""
    return [hint] if isinstance(hint, str) else [value for part in get_args(hint) for value in literals(part)]


class AdapterSweep:
    def __init__(self, sweep: Sweep, base: Base) -> None:
        self.sweep = sweep
        self.base = base
        self.path = ["adapter", base.family]
        sweep.random(*self.path)
        model = tiny.build(base.model_class, tiny.config_of(base.family))
        self.tokens = model.config.vocab_size
        # safetensors keeps one of two tied tensors, and a pickle keeps both.
        self.folders = {"safetensors": sweep.fresh("safetensors"), "pickle": sweep.fresh("pickle")}
        model.save_pretrained(self.folders["safetensors"])
        model.config.save_pretrained(self.folders["pickle"])
        torch.save(model.state_dict(), self.folders["pickle"] / "pytorch_model.bin")

    def run(self) -> None:
        if not self.sweep.run_control(self.path, self.trial):
            return
        for field in dataclasses.fields(peft.LoraConfig):
            path = [*self.path, field.name]
            if field.name in NOT_SETTINGS or not self.sweep.wants(*path):
                continue
            # What a key means seldom depends on the family, so each key goes to the first and to one more.
            drawn = self.sweep.random("adapter", field.name).choice(BASES[1:])
            if self.base not in (BASES[0], drawn) and not self.sweep.options.every_value:
                continue
            for value in self.sweep.sample(self.values_for(field), *path):
                change = {field.name: value}
                if field.name == "layers_pattern":
                    change["layers_to_transform"] = [0]
                self.sweep.random(*path)
                if value != ABSENT:
                    self.sweep.record([*path, "trained"], change, self.trial({}, list(change), trained_with=change))
                self.sweep.record([*path, "edited"], change, self.trial(change, list(change)))
        if self.sweep.wants(*self.path, "embeddings"):
            self.train_embeddings()
        if self.sweep.wants(*self.path, "unread"):
            self.sweep.run_unread(self.path, {"a_key_that_nothing_reads": 3}, self.trial)

    def values_for(self, field: dataclasses.Field[Any]) -> list[Any]:
        first, second = self.base.targets
        listed: dict[str, list[Any]] = {
            "peft_type": ["IA3", "LOHA"],
            "peft_version": ["0.5.0", "9.0.0"],
            "r": [3, ABSENT],
            "lora_alpha": [2.5, ABSENT],
            "rank_pattern": [{second: 3}, {rf"1\..*{first}": 1, first: 4}],
            "alpha_pattern": [{second: 9}, {rf"1\..*{first}": 1, first: 4}],
            "target_modules": [[first], "all-linear", rf".*1\..*\.{first}", rf"(?!.*\.0\.).*\.{second}"],
            "exclude_modules": [[first], r".*\.0\..*"],
            "layers_to_transform": [[1], 0],
            "layers_pattern": [["layer", "layers", "h", "block"], "layer"],
            "layer_replication": [[[0, 2], [0, 1]]],
            "modules_to_save": [[self.base.norm], [first]],
            "trainable_token_indices": [[self.tokens - 1, 9]],
            "alora_invocation_tokens": [[self.tokens - 1]],
            "target_parameters": [[f"{first}.weight"]],
            "lora_dropout": [0.3],
        }
        if field.name in listed:
            return listed[field.name]
        if choices := literals(get_type_hints(peft.LoraConfig)[field.name]):
            return [choice for choice in choices if choice != field.default]
        if field.name.endswith("_config"):
            return [{}]
        return keys.values_like(field.name, field.default)[:2]

    def train_embeddings(self) -> None:
        """Each way to train the embeddings and a head that is tied to them, with and without added tokens."""
        embedding, heads = [self.base.embedding], [self.base.head] if self.base.head else []
        ways: list[Settings] = [
            {},
            {"modules_to_save": embedding},
            {"modules_to_save": embedding, "ensure_weight_tying": True},
            {"target_modules": self.base.targets + embedding},
            {"target_modules": self.base.targets + embedding, "ensure_weight_tying": True},
            {"trainable_token_indices": [self.tokens - 1, 9]},
        ]
        if heads:
            ways += [{"modules_to_save": embedding + heads}, {"modules_to_save": heads}]
            ways += [{"target_modules": self.base.targets + embedding + heads}]
        for way in ways:
            for added in (0, ADDED_TOKENS):
                for stored_as in self.folders:
                    self.sweep.random(*self.path, repr(way))
                    trial = functools.partial(self.trial, trained_with=way, added=added, stored_as=stored_as)
                    path = [*self.path, "embeddings", f"{added} added", stored_as]
                    self.sweep.record(path, way, trial({}, ["tied", *way]))

    def is_embedding(self, name: str) -> bool:
        return ".lora_" not in name and (f".{self.base.embedding}." in name or ".shared." in name)

    def trial(
        self,
        change: Settings,
        names: list[str],
        trained_with: Settings | None = None,
        added: int = 0,
        stored_as: str = "safetensors",
    ) -> Result:
        def load_base() -> Any:
            model = self.base.model_class.from_pretrained(self.folders[stored_as])
            if added:
                model.resize_token_embeddings(self.tokens + added, mean_resizing=False)
            return model

        folder = self.sweep.fresh("model")
        settings = {"task_type": self.base.task_type or None, "target_modules": self.base.targets, "r": 2}
        settings |= {"lora_alpha": 5} | copy.deepcopy(trained_with or {})
        try:
            with in_library():
                config = peft.LoraConfig(**settings)
                tuned = peft.get_peft_model(load_base(), config)
                tiny.randomize((name, weight) for name, weight in tuned.named_parameters() if weight.requires_grad)
                tuned.save_pretrained(folder)
                feed = tiny.batch(tuned.config)
                if added and not any(self.is_embedding(name) for name in peft.load_peft_weights(str(folder))):
                    raise ValueError("it does not save the added rows")
        except Rejection as rejection:
            return Result(Verdict.REJECTED, str(rejection))
        edit_json(folder / "adapter_config.json", change)

        def expected() -> Outputs:
            return tiny.run_model(peft.PeftModel.from_pretrained(load_base(), folder), feed)

        return self.sweep.judge(names, expected, lambda: tiny.run_export(self.sweep.convert(folder), feed))
