"""sentence-transformers' files: from texts to embeddings, through `lockstep tokenize` and the export."""

import functools
import inspect
import re
import shutil
from pathlib import Path
from typing import Any

import numpy as np
import transformers as hf
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from sentence_transformers.sentence_transformer.modules import pooling

from conformance import keys, tiny
from conformance.sweep import ABSENT, TESTDATA, Outputs, Result, Settings, Sweep, edit_json, read_json
from conformance.tokenizer import save_tokenizer, token_rows

MODEL_FILE, TRANSFORMER_FILE = "config_sentence_transformers.json", "sentence_bert_config.json"
TEXTS = ["Hello, my DOG is cute", "The night ferry left the harbour ten minutes late. " * 12]
TEMPLATE = "{% for message in messages %}ask : {{ message['content'] }} !{% endfor %}"


def reading(output: Any, modality: str = "text", method: str = "forward") -> Settings:
    text = {"text": {"method": "forward", "method_output_name": "last_hidden_state"}}
    return text | {modality: {"method": method, "method_output_name": output}}


CONFIG_ARGUMENTS: list[Any] = [
    {"hidden_act": "relu", "layer_norm_eps": 0.1},
    {"is_causal": True},
    {"use_cache": False, "attn_implementation": "eager"},
]
MODEL_ARGUMENTS: list[Any] = [{"attn_implementation": "eager"}, {"variant": "other"}, {"dtype": "float32"}]
TOKENIZER_ARGUMENTS: list[Any] = [{"model_max_length": 9}, {"do_lower_case": False}, {"truncation_side": "left"}]
VALUES: dict[str, list[Any]] = {
    "config_args": CONFIG_ARGUMENTS,
    "config_kwargs": CONFIG_ARGUMENTS,
    "model_args": MODEL_ARGUMENTS,
    "model_kwargs": MODEL_ARGUMENTS,
    "tokenizer_args": TOKENIZER_ARGUMENTS,
    "processor_kwargs": TOKENIZER_ARGUMENTS,
    "processing_kwargs": [{"text": {"max_length": 9}}, {"common": {"add_special_tokens": False}}, {"image": {"a": 1}}],
    "modality_config": [
        reading(["hidden_states", -2]),
        reading("last_hidden_state", "message") | {"image": reading(None)["text"]},
        reading(["hidden_states", 0]),
        reading(["hidden_states", -1]),
        reading(["last_hidden_state"]),
        reading("pooler_output"),
        ABSENT,
    ],
    "transformer_task": ["fill-mask", "sequence-classification"],
    "module_input_name": ["token_embeddings"],
    "module_output_name": ["token_embeddings", "scores"],
    "max_seq_length": [9, None],
    "query_length": [9],
    "document_length": [9],
    "query_expansion": [{"strategy": "fixed", "length": 12}],
    "tokenizer_name_or_path": [str(TESTDATA / "models/mpnet")],
    "backend": ["onnx"],
    "truncate_dim": [3, 500, -2, None],
    "prompts": [{"query": "ask: "}, {"query": None}],
    "default_prompt_name": ["query"],
    "model_type": ["CrossEncoder", "SparseEncoder", ABSENT],
    "similarity_fn_name": ["dot"],
    "pooling_mode": [["weightedmean", "cls"], *modules.Pooling.POOLING_MODES],
    "activation_function": ["torch.nn.GELU", "relu", "torch.nn.Identity", "torch.nn.ELU", "torch.nn.SiLU", ABSENT],
}
PROMPTED: Settings = {"prompts": {"query": "ask: "}, "default_prompt_name": "query"}


def run(sweep: Sweep) -> None:
    SentenceSweep(sweep).run()


class SentenceSweep:
    def __init__(self, sweep: Sweep) -> None:
        self.sweep = sweep
        sweep.random("sentence")
        self.trunk = sweep.fresh("trunk")
        save_tokenizer(sweep, "bert", self.trunk)
        config = tiny.config_of("bert")
        tiny.build(hf.BertModel, config).save_pretrained(self.trunk)
        # A cased tokenizer, so that do_lower_case matters.
        hf.AutoTokenizer.from_pretrained(self.trunk, do_lower_case=False).save_pretrained(self.trunk)

        width = config.hidden_size
        self.whole = self.save("whole", [modules.Dense(width, width), modules.LayerNorm(width), modules.Dropout()])
        # Without a Dense module, any number of pooling modes fits.
        self.plain = self.save("plain", [])

    def save(self, name: str, between: list[Any]) -> Path:
        transformer = modules.Transformer(str(self.trunk))
        for module in between:
            tiny.randomize(module.named_parameters())
        chain = [transformer, modules.Pooling(transformer.config.hidden_size), *between, modules.Normalize()]
        folder = self.sweep.fresh(name)
        SentenceTransformer(modules=chain, device="cpu").save(str(folder), create_model_card=False)
        # It counts only where modality_config has a `message`.
        (folder / "chat_template.jinja").write_text(TEMPLATE)
        return folder

    def run(self) -> None:
        if not self.sweep.run_control(["sentence"], functools.partial(self.trial, self.whole, MODEL_FILE)):
            return
        loading = [getattr(base, "_parse_model_config", None) for base in SentenceTransformer.__mro__]
        model_keys = keys.taken_from_dicts("".join(inspect.getsource(method) for method in loading if method))
        self.change_file("model", self.whole, MODEL_FILE, model_keys | {"model_type"})
        old_names = set(re.findall(r'"(\w+_args)"', inspect.getsource(modules.Transformer._load_init_kwargs)))
        transformer_keys = keys.parameters(modules.Transformer.__init__) | old_names
        self.change_file("Transformer", self.whole, TRANSFORMER_FILE, transformer_keys - {"model_name_or_path"})
        pooling_keys = keys.parameters(modules.Pooling.__init__) | set(pooling._LEGACY_POOLING_MODE_KWARGS)
        self.change_file("Pooling", self.plain, "1_Pooling/config.json", pooling_keys)
        for entry in read_json(self.whole / "modules.json")[2:]:
            kind = entry["type"].rsplit(".", 1)[-1]
            module_keys = keys.parameters(getattr(modules, kind).__init__)
            self.change_file(kind, self.whole, f"{entry['path']}/config.json", module_keys)
        self.rename_transformer_file()

    def change_file(self, subject: str, original: Path, file: str, known: set[str]) -> None:
        saved = read_json(original / file)
        trial = functools.partial(self.trial, original, file)
        for key in sorted(known | set(saved)):
            path = ["sentence", subject, key]
            if not self.sweep.wants(*path):
                continue
            for value in self.sweep.sample(VALUES.get(key) or keys.values_like(key, saved.get(key)), *path):
                change = {key: value}
                if key.startswith("pooling_mode_"):
                    change |= {"pooling_mode": ABSENT, "pooling_mode_mean_tokens": key.endswith("_mean_tokens")}
                elif key == "default_prompt_name":
                    change = PROMPTED
                self.sweep.record(path, change, trial(change, [key]))
            if key == "include_prompt":
                self.sweep.record(path, PROMPTED, trial({key: False}, [key], PROMPTED))
        if self.sweep.wants("sentence", subject, "unread"):
            self.sweep.run_unread(["sentence", subject], {"a_key_that_nothing_reads": 3}, trial)

    def rename_transformer_file(self) -> None:
        for name in re.findall(r'"(sentence_\S+\.json)"', inspect.getsource(modules.Transformer.load_config)):
            if self.sweep.wants("sentence", "names", name):
                renamed = self.sweep.fresh("renamed")
                shutil.copytree(self.plain, renamed, dirs_exist_ok=True)
                (renamed / TRANSFORMER_FILE).unlink()
                change = {"max_seq_length": 9, "do_lower_case": True}
                self.sweep.record(["sentence", "names", name], change, self.trial(renamed, name, change, []))

    def trial(
        self, original: Path, file: str, change: Settings, names: list[str], model_change: Settings | None = None
    ) -> Result:
        folder = self.sweep.fresh("model")
        shutil.copytree(original, folder, dirs_exist_ok=True)
        edit_json(folder / file, change)
        edit_json(folder / MODEL_FILE, model_change or {})

        def expected() -> Outputs:
            return {"sentence_embedding": SentenceTransformer(str(folder), device="cpu").encode(TEXTS)}

        def found() -> Outputs:
            export = self.sweep.convert(folder)
            limit = read_json(export / "tokenizer_config.json")["model_max_length"]
            # As a consumer does, from the export's own file.
            settings = read_json(export / MODEL_FILE)
            prompt = settings.get("prompts", {}).get(settings.get("default_prompt_name")) or ""
            texts = [f"--text={prompt}{text}" for text in TEXTS]
            rows = token_rows(self.sweep, folder, *texts, "--pad", "--max-length", limit)
            feed = {name: np.array([row[name] for row in rows]) for name in rows[0]}
            # Without its closing special token.
            prompt_length = len(token_rows(self.sweep, folder, f"--text={prompt}")[0]["input_ids"]) - 1 if prompt else 0
            feed["prompt_length"] = np.full(len(rows), prompt_length)
            return tiny.run_graph(export / "model.onnx", feed)

        return self.sweep.judge(names, expected, found)
