"""Loads exports, unchanged, in what people serve with, and holds the results to transformers'.

Run it with `cargo xtask interop`. It needs Node and the Hub.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

# ONNX Runtime reads this as it loads, so it goes before the imports.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import optimum.onnxruntime as optimum
import torch
import transformers as hf
from sentence_transformers import SentenceTransformer, SparseEncoder
from sentence_transformers.models import Dense, Transformer

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
GENERATOR, TRANSLATOR = "distilbert/distilgpt2", "google-t5/t5-small"
MASKED_LM = "distilbert/distilbert-base-uncased"
TINY_MARIAN = str(Path(__file__).parent.parent / "testdata/models/marian")
TEXTS = ["translate English to German: The night ferry is late.", "Nobody enjoyed the soup."]
TRANSFORMERS_JS = "@huggingface/transformers@4"


def output_of(*command: Any) -> Any:
    return json.loads(subprocess.check_output(list(map(str, command))))


def tokens(source: Any, texts: list[str]) -> Any:
    return hf.AutoTokenizer.from_pretrained(source)(texts, padding=len(texts) > 1, return_tensors="pt")


def first_output(model_class: Any, source: Any) -> Any:
    """At real tokens, where it has a value for each."""
    feed = tokens(source, TEXTS)
    values = model_class.from_pretrained(source)(**feed)[0].detach()
    return values[feed.attention_mask > 0] if values.shape[:2] == feed.attention_mask.shape else values


def continuation(model_class: Any, source: Any) -> Any:
    ids = model_class.from_pretrained(source).generate(**tokens(source, TEXTS[:1]), max_new_tokens=12, do_sample=False)
    return hf.AutoTokenizer.from_pretrained(source).decode(ids[0], skip_special_tokens=True)


class Interop:
    def __init__(self, lockstep: str, target: Path, work: Path) -> None:
        self.lockstep, self.target, self.work, self.failures = lockstep, target, work, 0

    def export(self, model: str, *flags: str) -> Path:
        out = self.work / "-".join([Path(model).name, "export", *(flag.strip("-") for flag in flags)])
        if not out.exists():
            subprocess.run([self.lockstep, "convert", model, out, "--no-verify", "--quiet", *flags], check=True)
        return out

    def marian(self) -> str:
        """With random weights. optimum needs as many heads in the decoder as in the encoder."""
        folder = self.work / "marian"
        torch.manual_seed(0)
        config = hf.AutoConfig.from_pretrained(TINY_MARIAN, decoder_attention_heads=4, init_std=0.5)
        hf.AutoModelForSeq2SeqLM.from_config(config).save_pretrained(folder)
        hf.AutoTokenizer.from_pretrained(TINY_MARIAN).save_pretrained(folder)
        return str(folder)

    def hold(self, name: str, actual: Callable[[], Any], expected: Any) -> None:
        try:
            found = actual()
            same = found == expected if isinstance(expected, str) else np.allclose(found, expected, 1e-3, 2e-4)
            verdict = "same" if same else f"DIFFERENT: {found} and {expected}"
        except Exception as error:
            same, verdict = False, f"FAILED: {error}"
        self.failures += not same
        print(f"{name:70} {verdict}", flush=True)

    def in_optimum(self, *flags: str) -> None:
        for kind, model, result in [
            ("ForSequenceClassification", CLASSIFIER, first_output),
            ("ForTokenClassification", "dslim/bert-base-NER", first_output),
            ("ForQuestionAnswering", "distilbert/distilbert-base-cased-distilled-squad", first_output),
            ("ForMaskedLM", MASKED_LM, first_output),
            ("ForFeatureExtraction", EMBEDDER, first_output),
            ("ForCausalLM", GENERATOR, continuation),
            ("ForSeq2SeqLM", TRANSLATOR, continuation),
            ("ForSeq2SeqLM", self.marian(), continuation),
        ]:
            task = ["--task", "feature-extraction"] if kind == "ForFeatureExtraction" else []
            actual = partial(result, getattr(optimum, f"ORTModel{kind}"), self.export(model, *task, *flags))
            expected = result(getattr(hf, f"AutoModel{kind}", hf.AutoModel), model)
            self.hold(f"optimum ORTModel{kind} {Path(model).name} {' '.join(flags)}", actual, expected)

    def in_sentence_transformers(self, *flags: str) -> None:
        export = str(self.export(EMBEDDER, "--layout", "hub", *flags))

        def actual() -> Any:
            # Left to itself, it would make an export of its own if it could not use ours.
            return SentenceTransformer(export, backend="onnx", model_kwargs={"export": False}).encode(TEXTS)

        self.hold(f"sentence-transformers {' '.join(flags)}", actual, embeddings())

    def sparse(self, *flags: str) -> None:
        source, model = str(self.work / "splade"), SparseEncoder(MASKED_LM)
        model.save(source)
        expected = model.encode(TEXTS, convert_to_sparse_tensor=False)
        export = str(self.export(source, "--task", "fill-mask", "--layout", "hub", *flags))

        def actual() -> Any:
            served = SparseEncoder(export, backend="onnx", model_kwargs={"export": False})
            return served.encode(TEXTS, convert_to_sparse_tensor=False)

        self.hold(f"sentence-transformers SparseEncoder {' '.join(flags)}", actual, expected)

    def late_interaction(self, *flags: str) -> None:
        """A folder as PyLate saves it, with a random projection."""
        torch.manual_seed(0)
        source, trunk = self.work / "colbert", Transformer(EMBEDDER)
        dense = Dense(trunk.get_word_embedding_dimension(), 32, bias=False, activation_function=torch.nn.Identity())
        SentenceTransformer(modules=[trunk, dense]).save(str(source), create_model_card=False)
        (source / "config_sentence_transformers.json").write_text(json.dumps({"model_type": "ColBERT"}))
        vectors = dense.linear(trunk(dict(tokens(EMBEDDER, TEXTS[:1])))["token_embeddings"]).detach()

        export = self.export(str(source), "--layout", "hub", *flags)
        actual = partial(
            output_of, "node", self.target / "node/interop.mjs", "late-interaction", export, json.dumps(TEXTS)
        )
        self.hold(
            f"transformers.js late interaction {' '.join(flags)}",
            actual,
            torch.nn.functional.normalize(vectors, dim=-1),
        )

    def in_transformers_js(self, *flags: str) -> None:
        scores = first_output(hf.AutoModelForSequenceClassification, CLASSIFIER).softmax(1).amax(1)
        for task, model, expected in [
            ("feature-extraction", EMBEDDER, embeddings()),
            ("text-classification", CLASSIFIER, scores),
            ("text-generation", GENERATOR, continuation(hf.AutoModelForCausalLM, GENERATOR)),
            ("text2text-generation", TRANSLATOR, continuation(hf.AutoModelForSeq2SeqLM, TRANSLATOR)),
        ]:
            export = self.export(model, "--layout", "hub", *flags)
            actual = partial(output_of, "node", self.target / "node/interop.mjs", task, export, json.dumps(TEXTS))
            self.hold(f"transformers.js {task} {' '.join(flags)}", actual, expected)

    def in_rust(self, *flags: str) -> None:
        consume = partial(partial, output_of, self.target / "debug/consumers")
        actual = consume("fastembed", self.export(EMBEDDER, *flags), json.dumps(TEXTS))
        self.hold(f"fastembed {' '.join(flags)}", actual, embeddings())
        logits = first_output(hf.AutoModelForSequenceClassification, CLASSIFIER)
        for model, expected in [] if flags else [(EMBEDDER, embeddings()), (CLASSIFIER, logits)]:
            feed = [tokens(model, TEXTS)[name].tolist() for name in ("input_ids", "attention_mask")]
            self.hold(f"tract {model.split('/')[1]}", consume("tract", self.export(model), json.dumps(feed)), expected)


@cache
def embeddings() -> Any:
    return SentenceTransformer(EMBEDDER).encode(TEXTS)


def main(lockstep: str, target: Path) -> None:
    hf.logging.set_verbosity_error()
    node = target / "node"
    subprocess.run(["npm", "install", "--silent", "--ignore-scripts", "--prefix", node, TRANSFORMERS_JS], check=True)
    shutil.copy(Path(__file__).with_suffix(".mjs"), node)
    with tempfile.TemporaryDirectory() as work:
        interop = Interop(lockstep, target, Path(work))
        for flags in ([], ["--optimize"]):
            interop.in_optimum(*flags)
            interop.in_sentence_transformers(*flags)
            interop.in_transformers_js(*flags)
            interop.sparse(*flags)
            interop.late_interaction(*flags)
            interop.in_rust(*flags)
    sys.exit(interop.failures > 0)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
