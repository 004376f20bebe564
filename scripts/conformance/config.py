"""config.json, for each family of the test data."""

import functools
import inspect
import json
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import transformers as hf
from transformers import modeling_rope_utils
from transformers.activations import ACT2CLS

from conformance import keys, tiny
from conformance.sweep import (
    ABSENT,
    TESTDATA,
    Rejection,
    Result,
    Settings,
    Sweep,
    Verdict,
    changed,
    in_library,
    read_json,
)

# These choose the class that the sweep loads, or say which library saved the file.
NOT_SETTINGS = {"architectures", "model_type", "transformers_version"}
# Every model is asked for these, but only one that is made of several, or is spread over devices, can have them.
NOT_SETTINGS |= {"decoder", "generator", "text_config", "text_encoder", "distributed_config"}
READ_FROM_CONFIG = r"""\bconfig\.([a-z]\w*)\b(?!\()|attr\((?:self\.)?config, ["'](\w+)["']"""
IS_TRANSFORMERS_4 = hf.__version__.startswith("4.")
# The default kernel of transformers 4 ignores GPT-2's scaling keys, which its own definition and version 5 apply.
LOADING = {"dtype": "float32"} | ({"attn_implementation": "eager"} if IS_TRANSFORMERS_4 else {})
OTHER_WEIGHTS = "other.safetensors"
TRAINED_ON = {"original_max_position_embeddings": 32}
ROPE_SETTINGS: dict[str, list[Settings]] = {
    "yarn": [
        TRAINED_ON,
        TRAINED_ON | {"beta_fast": 4.0, "beta_slow": 0.5, "truncate": False},
        TRAINED_ON | {"beta_fast": 0},
        TRAINED_ON | {"mscale": 0.7, "mscale_all_dim": 1.3},
        TRAINED_ON | {"attention_factor": 1.3},
        {},
    ],
    "llama3": [TRAINED_ON | {"low_freq_factor": 1.0, "high_freq_factor": 4.0}],
    "longrope": [TRAINED_ON | {"short_factor": [1.0, 1.2, 1.5], "long_factor": [1.5, 2.0, 4.0]}],
    "default": [{"rope_theta": 50.0}, {"partial_rotary_factor": 0.5}],
}
ROPES = [
    {"rope_type": kind, "factor": 4.0} | settings
    for kind in dict.fromkeys([*ROPE_SETTINGS, *modeling_rope_utils.ROPE_INIT_FUNCTIONS])
    for settings in ROPE_SETTINGS.get(kind, [{}])
]
# Values for the keys whose type does not suggest any that matter, by regular expression. The first match counts.
VALUES: dict[str, list[Any]] = {
    r"(.*_)?(act|act_fn|activation|activation_function)": ["tanh", "relu", *ACT2CLS],
    r".*_(eps|epsilon)": [0.1],
    r".*_token_id": [5, None, [5, 6]],
    r".*theta": [50.0],
    r".*drop.*": [0.3],
    "rope_parameters": [{"rope_theta": 500.0} | rope for rope in ROPES] + ROPES,
    "rope_scaling": [{"type": "linear", "factor": 4.0}, *ROPES],
    "partial_rotary_factor": [0.5],
    "sliding_window|local_attention|attention_chunk_size": [6, None, 7, 1],
    "layer_types": [["sliding_attention", "full_attention"], ["chunked_attention"] * 2, ["sliding_attention"] * 2],
    "max_window_layers": [0, 1],
    "no_rope_layers": [[0, 1], [0, 0], [1, 1, 0]],
    ".*softcapping": [2.0],
    "rope_local_base_freq": [50.0],
    # A model with no layers is not one that anybody converts.
    r".*_layers?": [1, 3, None],
    "num_labels": [3, 1],
    "head_dim": [10, None],
    "embedding_size|pooler_hidden_size|attention_head_size|n_inner": [10, None],
    "position_embedding_type": ["relative_key", "relative_key_query", "none"],
    "feed_forward_proj": ["gated-gelu", "gelu", "gated-silu", "gated-relu", "gelu_new"],
    "pos_att_type": [["c2p"], "p2c|c2p", ["p2c"], None, "C2P"],
    "norm_rel_ebd": ["none", "Layer_Norm|none"],
    "conv_kernel_size": [3, 2],
    "pruned_heads": [{"0": [1]}],
    "per_layer_config": [{"1": {"hidden_act": "relu", "sliding_window": 6}}],
    "id2label": [{"0": "a", "1": "b", "2": "c"}],
    "label2id": [{"a": 0, "b": 1}],
    "problem_type": ["multi_label_classification"],
    "(torch_)?dtype": ["bfloat16"],
    "_?attn_implementation": ["eager"],
    "experts_implementation": ["eager"],
    "auto_map": [{"AutoTokenizer": ["a.A", None]}],
    "fusion_config": [{}],
    "kv_sharing_modes": [["reuse", "reuse"]],
    "mlp_layer_types": [["sparse", "dense"]],
    "mtp_layer_types": [["full_attention"]],
    "vision_feature_select_strategy": ["full"],
    "transformers_weights": [OTHER_WEIGHTS],
    "quantization_config": [{"quant_method": "gptq", "bits": 4}],
}
# A key that matters only beside others gets them too, where the family reads them.
WINDOWED: Settings = {"use_sliding_window": True, "sliding_window": 6, "max_window_layers": 1, "layer_types": ABSENT}
COMPANIONS: dict[str, Settings] = {
    "sliding_window": WINDOWED,
    "use_sliding_window": WINDOWED,
    "max_window_layers": WINDOWED,
    "layer_types": WINDOWED,
    "global_attn_every_n_layers": {"layer_types": ABSENT},
    "num_hidden_layers": {"layer_types": ABSENT},
    "sliding_window_pattern": {"layer_types": ABSENT},
    "no_rope_layer_interval": {"no_rope_layers": ABSENT, "layer_types": ABSENT},
    "conv_act": {"conv_kernel_size": 3},
    "conv_groups": {"conv_kernel_size": 3},
}

# transformers ignores these keys of a family's first checkpoints, and Lockstep holds the config to them.
ORIGINAL_KEYS = {
    "nomic_bert": {"activation_function", "layer_norm_epsilon", "n_embd", "n_head", "n_inner", "n_layer"},
    "gte": {"position_embedding_type"},
}


def run(sweep: Sweep) -> None:
    for family in tiny.INSTALLED:
        if not sweep.wants("config", family):
            continue
        # Its modelling code is TorchScript that this torch no longer compiles.
        if family == "deberta-v2" and IS_TRANSFORMERS_4:
            print(f"skipped: config/{family}, which transformers {hf.__version__} cannot import")
            continue
        FamilySweep(sweep, family).run()


class FamilySweep:
    def __init__(self, sweep: Sweep, family: str) -> None:
        self.sweep = sweep
        self.family = family
        self.path = ["config", family]
        self.config = tiny.config_of(family)
        self.classes = model_classes(family)
        self.source = inspect.getsource(sys.modules[self.classes[0].__module__]) + config_source(family)

        folder = sweep.fresh("model")
        self.config.save_pretrained(folder)
        self.saved = read_json(folder / "config.json")

    def run(self) -> None:
        readers: dict[str, list[Any]] = {}
        for model_class in self.classes:
            with attributes_read(type(self.config)) as read:
                works = self.sweep.run_control(self.path, functools.partial(self.trial, model_class))
            if not works:
                return
            for key in read:
                readers.setdefault(key, []).append(model_class)

        known = declared_keys(self.family) | set(readers) | set(self.saved)
        known |= {"".join(groups) for groups in re.findall(READ_FROM_CONFIG, self.source)}
        for key in sorted(known):
            if is_setting(type(self.config), key) and self.sweep.wants(*self.path, key):
                self.change_key(key, readers.get(key, self.classes), known)

        trial = functools.partial(self.trial, self.sweep.random(*self.path).choice(self.classes))
        if self.sweep.wants(*self.path, "defaults"):
            # transformers 4 leaves a key out of the file when it has its default value.
            defaults = json.loads(type(self.config)().to_json_string(use_diff=False))
            same = [key for key, value in self.saved.items() if defaults.get(key, ABSENT) == value]
            change = dict.fromkeys(set(same) - NOT_SETTINGS, ABSENT)
            self.sweep.record([*self.path, "defaults"], change, trial(change, []))
        if self.sweep.wants(*self.path, "unread"):
            self.sweep.run_unread(
                self.path, foreign_settings(known | ORIGINAL_KEYS.get(self.config.model_type, set())), trial
            )

    def change_key(self, key: str, classes: list[Any], known: set[str]) -> None:
        path = [*self.path, key]
        companions = {other: value for other, value in COMPANIONS.get(key, {}).items() if other in known}
        current = self.saved.get(key, getattr(self.config, key, None))
        values = [value for value in values_for(key, current, self.source) if value != current or companions]
        # A refusal may use either spelling of a key.
        aliases = type(self.config).attribute_map.items()
        names = [key, *(name for pair in aliases if key in pair for name in pair)]
        # All that this key does is to untie the head.
        names += ["tie_word_embeddings"] if key == "torchscript" else []
        verdicts = set()
        for value in self.sweep.sample(values, *path):
            model_class = self.sweep.random(*path, repr(value)).choice(classes)
            change = companions | {key: value}
            result = self.trial(model_class, change, names)
            self.sweep.record([*path, model_class.__name__], change, result)
            verdicts.add(result.verdict)
        # Otherwise a new release's key that takes a list or an object would pass without having been tried.
        if verdicts == {Verdict.REJECTED} and values[: len(keys.ANY_VALUES)] == keys.ANY_VALUES:
            self.sweep.record(path, {}, Result(Verdict.FAILED, "no value that was guessed fits: add one to VALUES"))

    def trial(self, model_class: Any, change: Settings, names: list[str]) -> Result:
        """The weights are made for the changed config, since it may ask for other tensors."""
        folder = self.sweep.fresh("model")
        text = json.dumps(changed(self.saved, change) | {"architectures": [model_class.__name__]})
        try:
            with in_library():
                config = type(self.config).from_dict(json.loads(text))
                if ABSENT in change.values() or None in change.values():
                    tiny.check_size(model_class, config)
                tiny.build(model_class, config).save_pretrained(folder)
                if change.get("transformers_weights") == OTHER_WEIGHTS:
                    (folder / "model.safetensors").rename(folder / OTHER_WEIGHTS)
                    tiny.build(model_class, self.config).save_pretrained(folder)
                feed = tiny.batch(config)
        except Rejection as rejection:
            return Result(Verdict.REJECTED, str(rejection))
        (folder / "config.json").write_text(text)

        def expected() -> Any:
            model, loading = model_class.from_pretrained(folder, output_loading_info=True, **LOADING)
            if loading["missing_keys"]:
                raise ValueError(f"it initialises {loading['missing_keys']} at random")
            return tiny.run_model(model, feed)

        return self.sweep.judge(names, expected, lambda: tiny.run_export(self.sweep.convert(folder), feed))


def model_classes(family: str) -> list[Any]:
    """Those that the test data has. Multiple choice takes other inputs, and reads no key of its own."""
    configs = [read_json(path) for path in TESTDATA.glob("*/*/config.json")]
    names = {config["architectures"][0] for config in configs if config["model_type"] == family}
    return [getattr(hf, name) for name in sorted(names) if not name.endswith("ForMultipleChoice")]


@functools.cache
def config_source(family: str) -> str:
    """The code of the config's class, and that of its base classes which makes or converts a config."""
    config_class = hf.CONFIG_MAPPING[family]
    parts = [inspect.getsource(config_class)]
    for base in config_class.__mro__[1:-1]:
        for name in ("__post_init__", "convert_rope_params_to_dict"):
            if name in vars(base):
                parts.append(inspect.getsource(vars(base)[name]))
    return "\n".join(parts)


def declared_keys(family: str) -> set[str]:
    config_class = hf.CONFIG_MAPPING[family]
    declared = keys.parameters(config_class.__init__) | keys.parameters(hf.PretrainedConfig.__init__)
    return declared | set(config_class.attribute_map) | keys.taken_from_dicts(config_source(family))


@contextmanager
def attributes_read(config_class: Any) -> Iterator[set[str]]:
    """Collects what anything asks a config for, such as the code that loads a model and the code that makes masks."""
    read: set[str] = set()
    original = config_class.__getattribute__

    def spy(config: Any, name: str) -> Any:
        read.add(name)
        return original(config, name)

    config_class.__getattribute__ = spy
    try:
        yield read
    finally:
        config_class.__getattribute__ = original


def is_setting(config_class: Any, key: str) -> bool:
    """False for private attributes, methods and the constants of the class."""
    is_field = key in keys.parameters(config_class.__init__)
    attribute = inspect.getattr_static(config_class, key, ABSENT)
    is_settable = attribute is ABSENT or (isinstance(attribute, property) and attribute.fset is not None)
    return not key.startswith("_") and key not in NOT_SETTINGS and (is_field or is_settable)


def values_for(key: str, current: Any, source: str = "") -> list[Any]:
    if key == "rope_parameters" and current and "rope_type" not in current:
        return [dict.fromkeys(current, rope) for rope in VALUES[key]]
    for pattern, values in VALUES.items():
        if re.fullmatch(pattern, key) and not isinstance(current, bool):
            return values
    return keys.values_like(key, current, source)


def foreign_settings(known: set[str]) -> Settings:
    """The other families' keys, each with a value that would change that family."""
    settings: Settings = {"a_key_that_nothing_reads": 3}
    for family in tiny.INSTALLED:
        config = tiny.config_of(family)
        for key in sorted(declared_keys(family) - known):
            if is_setting(type(config), key):
                settings.setdefault(key, values_for(key, getattr(config, key, None))[0])
    return settings
