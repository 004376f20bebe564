"""tokenizer_config.json over a tokenizer.json, for each class of tokenizer in the test data."""

import inspect
import json
import shutil
from pathlib import Path
from typing import Any

import transformers as hf

from conformance import keys, tiny
from conformance.sweep import ABSENT, TESTDATA, Outputs, Result, Settings, Sweep, edit_json, read_json

# What a tokenizer is made from, and what says where that came from. None of them is a setting.
NOT_SETTINGS = {"vocab", "merges", "tokenizer_object", "post_processor", "tokenizer_class", "auto_map", "backend"}
TEXTS = [
    "Hello, my dog is cute",
    "  Où  est la GARE ?\t你好 🙂 ½",
    "She said ``no'' -- it's 3,500. ",
    "the ferry <extra_id_1> was <new> late<new>, harbour",
]
PAIR = ["The night ferry left the harbour ten minutes late.", "Nobody enjoyed the soup."]
# The pair is cut to the first, and the first text is padded to the second.
CUT_LENGTH, PADDED_LENGTH = 13, 64
VALUES: dict[str, list[Any]] = {
    "padding_side": ["left", "right"],
    "truncation_side": ["left"],
    "model_max_length": [9],
    "max_len": [9],
    "model_input_names": [["input_ids", "attention_mask"]],
    "additional_special_tokens": [["<new>"], ["ferry"]],
    "extra_special_tokens": [["<new>"], {"new_token": "<new>"}],
    "never_split": [["GARE"]],
    "chat_control_tokens": [["<new>"]],
    "model_specific_special_tokens": [{"new_token": "<new>"}],
    "init_inputs": [[]],
    "extra_ids": [0, 2],
    "chat_template": ["{{ messages[0].content }}!"],
}


def run(sweep: Sweep) -> None:
    seen = set()
    for family in tiny.INSTALLED:
        if sweep.wants("tokenizer", family):
            subject = TokenizerSweep(sweep, family)
            if type(subject.tokenizer) not in seen:
                seen.add(type(subject.tokenizer))
                subject.run()


def save_tokenizer(sweep: Sweep, family: str, folder: Path) -> Any:
    """Saves the test data's vocabulary, and a config, as the installed transformers does."""
    source = sweep.fresh("vocabulary")
    shutil.copytree(TESTDATA / "models" / family, source, dirs_exist_ok=True)
    tiny.config_of(family).save_pretrained(source)
    shutil.copy(source / "config.json", folder)
    # AutoTokenizer overrules the class that some families name.
    settings = source / "tokenizer_config.json"
    named = read_json(settings).get("tokenizer_class") if settings.exists() else None
    loader = getattr(hf, f"{named}Fast", getattr(hf, named)) if named else hf.AutoTokenizer
    loader.from_pretrained(source).save_pretrained(folder)
    return hf.AutoTokenizer.from_pretrained(folder)


class TokenizerSweep:
    def __init__(self, sweep: Sweep, family: str) -> None:
        self.sweep = sweep
        self.path = ["tokenizer", family]
        self.original = sweep.fresh("original")
        self.tokenizer = save_tokenizer(sweep, family, self.original)
        self.saved = read_json(self.original / "tokenizer_config.json")
        special = self.tokenizer.all_special_tokens
        self.texts = [*TEXTS, f"the {special[0]} is{special[-1]}late {self.tokenizer.mask_token or ''} again"]

    def run(self) -> None:
        if not self.sweep.run_control(self.path, self.trial):
            return
        known = self.keys_read() | set(self.saved)
        for key in sorted(known - NOT_SETTINGS):
            if key.startswith("_") or key.endswith(("_file", "_path")) or not self.sweep.wants(*self.path, key):
                continue
            for value in self.sweep.sample(self.values_for(key), *self.path, key):
                self.sweep.record([*self.path, key], {key: value}, self.trial({key: value}, [key]))
            if key == "from_slow":
                # Older releases did not save this key, and converting anew gives it another default.
                change: Settings = {key: True, "add_prefix_space": ABSENT}
                self.sweep.record([*self.path, key], change, self.trial(change, [key]))
        if self.sweep.wants(*self.path, "unread"):
            switches = ["do_lower_case", "strip_accents", "keep_accents", "remove_space", "add_prefix_space", "legacy"]
            switches += ["add_bos_token", "add_eos_token", "trim_offsets", "split_by_punct", "a_key_that_nothing_reads"]
            for value in (True, False):
                self.sweep.run_unread(self.path, {key: value for key in switches if key not in known}, self.trial)

    def keys_read(self) -> set[str]:
        found = set(self.tokenizer.SPECIAL_TOKENS_ATTRIBUTES)
        for base in type(self.tokenizer).__mro__[:-1]:
            if "__init__" in vars(base):
                found |= keys.parameters(vars(base)["__init__"])
            for name in ("__init__", "_from_pretrained", "convert_to_native_format"):
                if name in vars(base):
                    found |= keys.taken_from_dicts(inspect.getsource(getattr(base, name)))
        return found

    def values_for(self, key: str) -> list[Any]:
        if key in self.tokenizer.SPECIAL_TOKENS_ATTRIBUTES and key.endswith("_token"):
            other = next(token for token in self.tokenizer.all_special_tokens + ["e"] if token != self.saved.get(key))
            spaced = {"__type": "AddedToken", "content": "<new>", "lstrip": True, "rstrip": True, "special": True}
            return [other, "<new>", None, ABSENT, spaced]
        if key == "added_tokens_decoder":
            token = {"content": "<new>", "lstrip": True, "normalized": False, "special": False}
            return [self.saved.get(key, {}) | {str(len(self.tokenizer)): token}, ABSENT]
        if key in VALUES:
            return VALUES[key]
        if isinstance(self.saved.get(key), bool):
            return [not self.saved[key], ABSENT]
        return keys.values_like(key, self.saved.get(key))[:2]

    def trial(self, change: Settings, names: list[str]) -> Result:
        folder = self.sweep.fresh("model")
        shutil.copytree(self.original, folder, dirs_exist_ok=True)
        edit_json(folder / "tokenizer_config.json", change)
        pads = self.tokenizer.pad_token is not None

        def expected() -> Outputs:
            tokenizer = hf.AutoTokenizer.from_pretrained(folder)
            outputs = {f"the ids of {text!r}": tokenizer(text).input_ids for text in self.texts}
            outputs["the cut pair"] = tokenizer(*PAIR, truncation=True, max_length=CUT_LENGTH).input_ids
            if pads:
                outputs["the padded text"] = tokenizer(
                    TEXTS[0], padding="max_length", max_length=PADDED_LENGTH
                ).input_ids
            return outputs

        def found() -> Outputs:
            rows = token_rows(self.sweep, folder, *(f"--text={text}" for text in self.texts))
            outputs = {f"the ids of {text!r}": row["input_ids"] for text, row in zip(self.texts, rows, strict=True)}
            [pair] = token_rows(self.sweep, folder, "--text", PAIR[0], "--pair", PAIR[1], "--max-length", CUT_LENGTH)
            outputs["the cut pair"] = pair["input_ids"]
            if pads:
                [padded] = token_rows(self.sweep, folder, "--text", TEXTS[0], "--pad", "--max-length", PADDED_LENGTH)
                outputs["the padded text"] = padded["input_ids"]
            return outputs

        return self.sweep.judge(names, expected, found)


def token_rows(sweep: Sweep, model: Path, *arguments: object) -> list[Settings]:
    return [json.loads(line) for line in sweep.lockstep("tokenize", model, *arguments).splitlines()]
