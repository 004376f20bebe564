"""Sets quantized decoders beside those of onnxruntime-genai's builder. Run it with `cargo xtask bench genai`."""

import os
import sys
import tempfile
import time
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any

# ONNX Runtime reads this as it loads, so it goes before the imports.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnxruntime_genai as genai
import torch
import transformers as hf

from bench import SMOL, Command, folder, measure, show

BEST_INT4 = ["--extra_options", "algo_config=k_quant", "matmul_mixed_precision=last_matmul:int8,mixed_layers:int8"]
RECIPES = {"int8": [], "int4": BEST_INT4}
# English that neither side is calibrated on, and that no edit of the manual changes.
TEXT = Path(__file__).parent.parent / "LICENSE-APACHE"
ROWS, ROW_TOKENS, PROMPT_TOKENS, STEPS, ROUNDS = 6, 256, (64, 768), 48, 3


def generator(model: Any, length: int) -> Any:
    settings = genai.GeneratorParams(model)
    settings.set_search_options(do_sample=False, min_length=length, max_length=length)
    return genai.Generator(model, settings)


def divergence(model: Any, rows: Any, expected: Any) -> float:
    """The mean KL divergence from transformers' distribution of the next token, in nats."""
    found = []
    for row, reference in zip(rows, expected, strict=True):
        run = generator(model, len(row) + 1)
        run.append_tokens(row)
        own = torch.tensor(run.get_output("logits")[0]).log_softmax(-1)
        found.append(float((reference.exp() * (reference - own)).sum(-1).mean()))
    return float(np.mean(found))


def seconds(model: Any, prompt: Any) -> tuple[float, float]:
    """To the first token, and for each further one."""
    run, marks = generator(model, len(prompt) + STEPS + 2), [time.perf_counter()]
    run.append_tokens(prompt)
    for _ in range(STEPS + 1):
        run.generate_next_token()
        marks.append(time.perf_counter())
    return marks[1] - marks[0], median(np.diff(marks[1:]))


def compare(exports: dict[str, Command], work: Path, ids: Any, expected: Any) -> list[dict[str, float]]:
    figures = {name: {"export s": measure(command)[0]} for name, command in exports.items()}
    models = {name: genai.Model(str(work / name)) for name in exports}
    times: dict[tuple[str, int], list[tuple[float, float]]] = {}
    for _ in range(ROUNDS):
        for length in PROMPT_TOKENS:
            for name, model in models.items():
                times.setdefault((name, length), []).append(seconds(model, ids[:length]))
    for name, own in figures.items():
        own["MB"] = sum(file.stat().st_size for file in (work / name).glob("*.onnx*")) / 1e6
        own["KL"] = divergence(models[name], ids.reshape(ROWS, -1), expected)
        for at, label in enumerate(["first token ms", "step ms"]):
            own[label] = 1e3 * geometric_mean(median(run[at] for run in times[name, n]) for n in PROMPT_TOKENS)
        print(name, *(f"{label} {value:.4g}" for label, value in own.items()), sep=" | ", flush=True)
    return list(figures.values())


def main(lockstep: str) -> None:
    hf.logging.set_verbosity_error()
    source, text = folder(SMOL), " ".join(TEXT.read_text().split())
    ids = np.array(hf.AutoTokenizer.from_pretrained(source)(text).input_ids[: ROWS * ROW_TOKENS], np.int32)
    with torch.no_grad():
        reference = hf.AutoModelForCausalLM.from_pretrained(source, dtype="float32")
        expected = reference(torch.tensor(ids).long().reshape(ROWS, -1)).logits.log_softmax(-1)
    for dtype, recipe in RECIPES.items():
        with tempfile.TemporaryDirectory() as name:
            work = Path(name)
            builder: Command = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-i", source, "-e", "cpu"]
            exports: dict[str, Command] = {
                "builder": [*builder, "-o", work / "builder", "-c", work / "cache", "-p", dtype, *recipe],
                "ours": [lockstep, "convert", source, work / "ours", "--dtype", dtype, "--opset", 23, "--no-verify"],
            }
            theirs, ours = compare(exports, work, ids, expected)
        for label in ours:
            show(f"{dtype}, {label}, ours over the builder's", [ours[label] / theirs[label]])


if __name__ == "__main__":
    main(sys.argv[1])
