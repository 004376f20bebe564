"""Loads and calls the models of transformers, PEFT and sentence-transformers, by the conventional names of ports."""

import inspect
import json
import sys
from pathlib import Path
from typing import Any

from ._channel import Message, Tensors

PACKAGES = ("transformers", "sentence_transformers")
SENTENCE_CLASSES = ("SentenceTransformer", "SparseEncoder", "MultiVectorEncoder", "CrossEncoder")
PAST = "past_key_values."
MEMS = "mems."
# An export may have these where the model has no use for them.
OPTIONAL_INPUTS = ("attention_mask", "token_type_ids", "position_ids")
# Their decoders need inputs of their own, so their features are the encoder's.
ENCODER_ALONE = ("MarianModel", "M2M100Model")


def library() -> Any:
    """transformers is imported only where it is used, since it is slow to import and need not be installed."""
    import transformers

    return transformers


def is_instance(value: object, package: str, name: str) -> bool:
    """Without importing the package."""
    return any(kind.__name__ == name and kind.__module__.startswith(package) for kind in type(value).__mro__)


def is_sentence_model(module: object) -> bool:
    return any(is_instance(module, "sentence_transformers", name) for name in SENTENCE_CLASSES)


def load(source: Message) -> tuple[Any, Message]:
    """The model, and transformers' account of the checkpoint's tensors."""
    transformers = library()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    options = {"trust_remote_code": source["trust_remote_code"], "revision": source["revision"]}
    model_options = {"dtype": "float32"} | ({"attn_implementation": "eager"} if source["eager_attention"] else {})
    if source["sentence_folder"] is not None:
        import sentence_transformers

        options |= {"model_kwargs": model_options, "config_kwargs": source["overrides"]}
        model_class = getattr(sentence_transformers, source["sentence_class"])
        model = model_class(source["sentence_folder"], device="cpu", **options)
        if source["truncate_dim"] is not None:
            model.truncate_dim = source["truncate_dim"]
        return model, {"missing_keys": [], "unexpected_keys": []}

    if source["overrides"] and not source["trust_remote_code"]:
        # Unlike from_pretrained, this works out again what follows from the changed keys.
        stored = json.loads(Path(source["config"]).read_bytes())
        config = transformers.AutoConfig.for_model(**(stored | source["overrides"]))
    else:
        is_beside = Path(source["config"]) == Path(source["folder"], "config.json")
        place = source["folder"] if is_beside or source["revision"] else source["config"]
        config = transformers.AutoConfig.from_pretrained(place, **options, **source["overrides"])
    model_class = first_class_for(config, source["classes"])
    if not model_class.__name__.startswith("Auto"):
        del options["trust_remote_code"]
    model, found = model_class.from_pretrained(
        source["folder"], config=config, output_loading_info=True, **options, **model_options
    )
    if source["adapter"] is not None:
        from peft import PeftModel

        model = without_peft_wrapper(PeftModel.from_pretrained(model, source["adapter"]))
        saved = tuple(f"{name}." for name, module in model.named_modules() if hasattr(module, "modules_to_save"))
        found["missing_keys"] = [name for name in found["missing_keys"] if not name.startswith(saved)]
    return model, found


def first_class_for(config: Any, names: list[str]) -> Any:
    """The first that this transformers has for such a config, or else the last, whose error then says why."""
    for name in names[:-1]:
        found = getattr(library(), name, None)
        is_remote = name in (getattr(config, "auto_map", None) or {})
        if found is not None and (is_remote or type(config) in getattr(found, "_model_mapping", [type(config)])):
            return found
    return getattr(library(), names[-1])


def without_peft_wrapper(module: Any) -> Any:
    """An adapter's layers are inside the model that it wraps, unless it is a learned prompt."""
    if is_instance(module, "peft", "PeftModel") and not module.active_peft_config.is_prompt_learning:
        return module.get_base_model()
    return module


def describe(module: Any) -> Message:
    is_derived = is_sentence_model(module) or is_instance(module, "transformers", "PreTrainedModel")
    # A subclass with a forward of its own is the user's module. A model's remote code is in transformers_modules.
    has_their_forward = is_derived and type(module).forward.__module__.startswith(PACKAGES)
    configs = (each.config for each in module.modules() if is_instance(each, "transformers", "PreTrainedModel"))
    config = next(configs, None)
    return {
        "transformers": sys.modules["transformers"].__version__ if has_their_forward else None,
        "is_sentence_model": is_sentence_model(module) and has_their_forward,
        "config": config_values(config) if is_derived and config is not None else {},
    }


def config_values(config: Any) -> Message:
    """With its defaults, and also under the names that all families share."""
    values = json.loads(config.to_json_string(use_diff=False))
    values |= {shared: values[own] for shared, own in config.attribute_map.items() if own in values}
    nested = {key: getattr(config, key, None) for key in values}
    return values | {key: config_values(each) for key, each in nested.items() if hasattr(each, "attribute_map")}


def forward(model: Any, request: Message, inputs: Tensors) -> Any:
    if is_sentence_model(model):
        return sentence_outputs(model, inputs)

    past = {name.removeprefix(PAST): inputs.pop(name) for name in list(inputs) if name.startswith(PAST)}
    options = {f"output_{name}": True for name in request["extra_outputs"]} | {"return_dict": True}
    if request["stage"] == "Encoder" or (type(model).__name__ in ENCODER_ALONE and "decoder_input_ids" not in inputs):
        model = model.get_encoder()
    elif request["stage"] != "Whole":
        states = library().modeling_outputs.BaseModelOutput(last_hidden_state=inputs["encoder_hidden_states"])
        mask = {"attention_mask": inputs["encoder_attention_mask"]} if "encoder_attention_mask" in inputs else {}
        inputs = {"decoder_input_ids": inputs["input_ids"], "encoder_outputs": states, **mask}
        caches = filled_cache(past, ".decoder"), filled_cache(past, ".encoder")
        inputs |= {"past_key_values": library().EncoderDecoderCache(*caches), "use_cache": True}
    elif request["gives_cache"]:
        inputs |= {"past_key_values": filled_cache(past, ""), "use_cache": True}
    mems = [inputs.pop(f"{MEMS}{layer}") for layer in range(sum(name.startswith(MEMS) for name in inputs))]
    if mems:
        inputs |= {"mems": mems, "use_mems": True}
    if request["trunk_only"]:
        model = model.base_model

    parameters = inspect.signature(model.forward).parameters
    inputs = {name: value for name, value in inputs.items() if name in parameters or name not in OPTIONAL_INPUTS}
    # Later releases of transformers 5 have a new name for it.
    if "past_key_values" in inputs and "cache" in parameters:
        inputs["cache"] = inputs.pop("past_key_values")
    outputs = dict(model(**inputs, **options))
    if mems:
        outputs["new_mems"] = outputs.pop("mems")
    if request["last_logits"] and "logits" in outputs:
        outputs["logits"] = outputs["logits"][:, -1:]
    return outputs


def sentence_outputs(model: Any, inputs: Tensors) -> Tensors:
    if len(inputs.get("prompt_length", [])) > 1:
        # It takes the first row's for all.
        import torch

        rows = [{name: value[[row]] for name, value in inputs.items()} for row in range(len(inputs["prompt_length"]))]
        results = [sentence_outputs(model, row) for row in rows]
        return {name: torch.cat([result[name] for result in results]) for name in results[0]}
    features = dict(inputs)
    if is_instance(model[0], "sentence_transformers", "StaticEmbedding"):
        # It takes all real tokens in one row, with the place where each text starts.
        is_real = inputs["attention_mask"] != 0
        lengths = is_real.sum(1)
        features = {"input_ids": inputs["input_ids"][is_real], "offsets": lengths.cumsum(0) - lengths}
    if is_instance(model, "sentence_transformers", "CrossEncoder"):
        return {"logits": cross_encoder_scores(model, features)}
    features = model(features)
    end = getattr(model, "truncate_dim", None)
    if "sentence_embedding" not in features:
        vectors = features["token_embeddings"][..., :end]
        return {"token_embeddings": vectors if end is None else vectors / vectors.norm(dim=-1, keepdim=True)}
    has_tokens = "token_embeddings" in features and not is_instance(model, "sentence_transformers", "SparseEncoder")
    tokens = {"token_embeddings": features["token_embeddings"]} if has_tokens else {}
    return tokens | {"sentence_embedding": features["sentence_embedding"][..., :end]}


def cross_encoder_scores(model: Any, features: Tensors) -> Any:
    """It reads the last column, so each row is cut after its last real token."""
    import torch

    scores = []
    for row, mask in enumerate(features["attention_mask"]):
        end = int(mask.nonzero().max()) + 1 if mask.any() else 1
        scores.append(model({name: value[row : row + 1, :end] for name, value in features.items()})["scores"])
    return torch.cat(scores)


def filled_cache(past: Tensors, attention: str) -> Any:
    """One that keeps every token, as an export's does, whatever the model's sliding window."""
    cache = library().DynamicCache()
    layer = 0
    while (key := past.get(f"{layer}{attention}.key")) is not None and key.shape[-2] > 0:
        cache.update(key, past[f"{layer}{attention}.value"], layer)
        layer += 1
    return cache


def cache_outputs(value: Any, attention: str = "") -> Tensors | None:
    """None unless the value is one of transformers' caches."""
    if is_instance(value, "transformers", "EncoderDecoderCache"):
        own = cache_outputs(value.self_attention_cache, ".decoder") or {}
        return own | (cache_outputs(value.cross_attention_cache, ".encoder") or {})
    if not is_instance(value, "transformers", "Cache"):
        return None
    outputs: Tensors = {}
    for index, layer in enumerate(getattr(value, "layers", [])):
        if getattr(layer, "keys", None) is not None:
            outputs |= {
                f"present.{index}{attention}.key": layer.keys,
                f"present.{index}{attention}.value": layer.values,
            }
    return outputs


def tokenize(request: Message) -> list[Message]:
    options = {} if request["lowercase"] is None else {"do_lower_case": request["lowercase"]}
    tokenizer = library().AutoTokenizer.from_pretrained(
        request["folder"], trust_remote_code=request["trust_remote_code"], **options
    )
    # In a batch of one, an empty first text keeps its pair.
    rows = [
        tokenizer([first], None if second is None else [second], return_token_type_ids=True)
        for first, second in request["texts"]
    ]
    return [{"ids": row["input_ids"][0], "segments": row["token_type_ids"][0]} for row in rows]
