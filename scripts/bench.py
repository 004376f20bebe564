"""Times Lockstep and optimum-onnx in turns, and prints ratios. Run it with `cargo xtask bench`, on an idle machine."""

import contextlib
import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import geometric_mean, median
from threading import Event
from typing import Any

import psutil
from huggingface_hub import snapshot_download

Command = list[Any]

MINILM, BERT = "sentence-transformers/all-MiniLM-L6-v2", "google-bert/bert-base-uncased"
LARGE = "google-bert/bert-large-uncased-whole-word-masking-finetuned-squad"
SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
GPT2, SMOL, T5 = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct", "google-t5/t5-small"
FEATURES, CLASSES = "feature-extraction", "text-classification"
CAUSAL, SEQ2SEQ = "text-generation-with-past", "text2text-generation-with-past"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
ENCODERS = [(MINILM, FEATURES), (BERT, FEATURES), (SST2, CLASSES)]
WORDS = "we watched the boats come in while the market closed and then walked home through the old town"
MIB = 2**20


def folder(model: str) -> Path:
    return Path(snapshot_download(model, allow_patterns=["*.json", "*.txt", "*.model", "model.safetensors"]))


def peak_bytes(pid: int, done: Event) -> int:
    """Of a process and its children together, files that they map included. It looks 50 times a second."""
    peak = 0
    while not done.is_set():
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(pid)
            peak = max(peak, sum(each.memory_info().rss for each in [process, *process.children()]))
        done.wait(0.02)
    return peak


def measure(command: Command, watch: bool = False) -> tuple[float, float]:
    """Seconds, and with `watch` the peak MiB. Watching takes time from the command."""
    start, done = time.perf_counter(), Event()
    with ThreadPoolExecutor() as pool:
        process = subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL, stderr=subprocess.PIPE)
        peak = pool.submit(peak_bytes, process.pid, done) if watch else None
        try:
            log = process.communicate()[1]
            seconds = time.perf_counter() - start
        finally:
            done.set()
    if process.returncode:
        sys.exit(f"{command} failed:\n{log.decode()[-2000:]}")
    return seconds, peak.result() / MIB if peak else 0


def show(label: str, ratios: list[float]) -> None:
    print(f"=> {label}: {geometric_mean(ratios):.2f}", flush=True)


class Bench:
    def __init__(self, lockstep: str, work: Path) -> None:
        self.lockstep, self.work = lockstep, work

    def ours(self, model: str, task: str, out: Path, *flags: str) -> Command:
        return [self.lockstep, "convert", folder(model), out, "--task", task, *flags]

    def optimum(self, model: str, task: str, out: Path, *flags: str) -> Command:
        cli = [sys.executable, "-m", "optimum.commands.optimum_cli", "export", "onnx"]
        return [*cli, "-m", folder(model), "--task", task, "--library-name", "transformers", out, *flags]

    def fresh(self, name: str) -> Path:
        shutil.rmtree(self.work / name, ignore_errors=True)
        (self.work / name).mkdir()
        return self.work / name

    def take_turns(self, label: str, commands: dict[str, Command], rounds: int) -> dict[str, float]:
        """Prints each command's median seconds, and its peak MiB in a round before those. They write to `out`."""
        runs: dict[str, list[tuple[float, float]]] = {name: [] for name in commands}
        for turn in range(rounds + 1):
            for name, command in commands.items():
                self.fresh("out")
                runs[name].append(measure(command, watch=turn == 0))
        seconds = {name: median(took for took, _ in own[1:]) for name, own in runs.items()}
        print(label, *(f"{name} {seconds[name]:.2f} s {own[0][1]:.0f} MiB" for name, own in runs.items()), sep=" | ")
        return seconds

    def texts(self, name: str, lengths: list[int]) -> Path:
        words = random.Random(0)
        (self.work / name).write_text("".join(" ".join(words.choices(WORDS.split(), k=n)) + "\n" for n in lengths))
        return self.work / name

    def exports(self, model: str, task: str, fused: bool = False) -> list[Path]:
        """optimum's, then ours as it is by default and with --optimize."""
        peers = {"optimum": [], "O2": ["--optimize", "O2"]} if fused else {"optimum": []}
        own = {"default": [], "optimized": ["--optimize"]}
        for name, flags in peers.items():
            measure(self.optimum(model, task, self.fresh(name), *flags))
        for name, flags in own.items():
            measure(self.ours(model, task, self.fresh(name), "--no-verify", *flags))
        return [self.work / name for name in [*peers, *own]]

    def race(self, exports: list[Path], samples: Path, batch: int) -> Any:
        flags: Command = ["--samples", samples, "--batch-size", batch, "--rounds", 5, "--json"]
        return json.loads(subprocess.check_output(list(map(str, [self.lockstep, "bench", *exports, *flags]))))

    def export(self) -> None:
        rows = []
        models = [(MINILM, FEATURES), (BERT, FEATURES), (GPT2, CAUSAL), (LARGE, "question-answering"), (T5, SEQ2SEQ)]
        for model, task in models:
            weights, out = folder(model) / "model.safetensors", self.work / "out"
            commands = {
                "cp": ["cp", weights, out / "copy"],
                "export": self.ours(model, task, out, "--no-verify"),
                "checked": self.ours(model, task, out),
                "optimum": self.optimum(model, task, out),
            }
            budget = 2.5 * weights.stat().st_size / MIB + 300
            rows.append(self.take_turns(f"{model} (the check may take {budget:.0f} MiB)", commands, rounds=3))
        show("export, times faster than optimum", [row["optimum"] / row["export"] for row in rows])
        show("export, times as long as cp", [row["export"] / row["cp"] for row in rows])
        show("export and check, times faster than optimum", [row["optimum"] / row["checked"] for row in rows])

    def workloads(self) -> dict[str, tuple[Path, int]]:
        """Each one's texts, and its batch size."""
        lengths = random.Random(1)
        ragged = self.texts("ragged.txt", [3 + round(lengths.triangular(0, 48, 8)) for _ in range(64)])
        single, full = self.texts("one.txt", [20] * 8), self.texts("full.txt", [126] * 8)
        return {"padded": (ragged, 32), "single": (single, 1), "full": (full, 8)}

    def inference(self) -> None:
        gains: dict[str, list[float]] = {}
        for model, task in ENCODERS:
            exports = self.exports(model, task, fused=True)
            for name, (samples, batch) in self.workloads().items():
                figures = self.race(exports, samples, batch)
                plain, fused, default, optimized = (each["median_ms"] for each in figures)
                print(model, name, *(f"{Path(f['export']).name} {f['median_ms']:.1f} ms" for f in figures), sep=" | ")
                kind = "--optimize on padded batches" if name == "padded" else "--optimize without padding"
                gains.setdefault(f"{kind}, times faster", []).append(min(plain, fused) / optimized)
                gains.setdefault("default export, times faster", []).append(min(plain, fused) / default)
                load = max(each["load_seconds"] for each in figures[2:]) / figures[0]["load_seconds"]
                gains.setdefault("session load, times as long", []).append(load)
        for label, ratios in gains.items():
            show(label, ratios)

    def decoding(self) -> None:
        rows = []
        for model, task in [(GPT2, CAUSAL), (SMOL, CAUSAL), (T5, SEQ2SEQ)]:
            figures = self.race(self.exports(model, task), self.texts("prompts.txt", [30] * 3), 1)
            print(model, *(f"{Path(each['export']).name} {each['step_ms']:.2f} ms" for each in figures), sep=" | ")
            rows.append([each["step_ms"] for each in figures])
        show("cached step, times faster", [peer / default for peer, default, _ in rows])
        show("cached step with --optimize, times faster", [peer / optimized for peer, _, optimized in rows])

    def long(self) -> None:
        """A reranker's batch, whose texts are mostly far shorter than the longest."""
        lengths = random.Random(2)
        samples = self.texts("long.txt", [500, *(round(lengths.triangular(60, 350, 100)) for _ in range(31))])
        peer, _, optimized = self.exports(RERANKER, CLASSES)
        theirs, own = (each["median_ms"] for each in self.race([peer, optimized], samples, 32))
        alone = 32_000 / self.race([peer], samples, 1)[0]["texts_per_second"]
        print(f"optimum {theirs:.0f} ms | one row at a time {alone:.0f} ms | --optimize {own:.0f} ms")
        show("--optimize on long, ragged rows, times faster", [theirs / own])
        show("the same, times faster than optimum on each row alone", [alone / own])

    def int8(self) -> None:
        from onnxruntime.quantization import quantize_dynamic

        gains: dict[str, list[float]] = {}
        for model, task in ENCODERS:
            peer, ours = self.fresh("optimum"), self.fresh("default")
            measure(self.optimum(model, task, peer))
            quantize_dynamic(peer / "model.onnx", peer / "model.onnx", per_channel=True, reduce_range=True)
            measure(self.ours(model, task, ours, "--no-verify", "--dtype", "int8"))
            for name, (samples, batch) in self.workloads().items():
                theirs, own = (each["median_ms"] for each in self.race([peer, ours], samples, batch))
                print(model, name, f"ONNX Runtime's quantizer {theirs:.1f} ms", f"ours {own:.1f} ms", sep=" | ")
                gains.setdefault("on padded batches" if name == "padded" else "without padding", []).append(
                    theirs / own
                )
        for label, ratios in gains.items():
            show(f"int8 {label}, times faster", ratios)

    def commands(self) -> None:
        """The other ways in, each on a small and a large input."""
        import peft
        import torch
        import transformers

        for model, count in [(MINILM, 100), (BERT, 1000)]:
            source, forms = folder(model), self.fresh("forms")
            loaded = transformers.AutoModel.from_pretrained(source)
            torch.save(loaded.state_dict(), forms / "pickle.bin")
            loaded.bfloat16().save_pretrained(forms / "bf16")
            peft.get_peft_model(loaded, peft.LoraConfig(target_modules="all-linear")).save_pretrained(forms / "lora")
            export = ["--no-verify", "--config", source, "--task", FEATURES]
            few, many = self.texts("few.txt", [20] * count), self.texts("many.txt", [20] * 200 * count)
            out, checked = self.work / "out", forms / "export"
            measure(self.ours(model, FEATURES, checked, "--no-verify"))
            os.sync()
            commands: dict[str, Command] = {
                "pickle": ["convert", forms / "pickle.bin", out, *export],
                "bf16": ["convert", forms / "bf16", out, *export],
                "LoRA": ["convert", forms / "lora", out, *export],
                "inspect": ["inspect", source],
                "record": ["record", source, out / "recording.safetensors"],
                f"tokenize {200 * count}": ["tokenize", source, "--samples", many],
                f"verify {count}": ["verify", source, checked, "--samples", few],
            }
            self.take_turns(model, {name: [self.lockstep, *command] for name, command in commands.items()}, rounds=1)


def main(lockstep: str, *names: str) -> None:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    with tempfile.TemporaryDirectory() as work:
        bench = Bench(lockstep, Path(work))
        parts: list[Callable[[], None]] = [
            bench.export,
            bench.inference,
            bench.long,
            bench.decoding,
            bench.int8,
            bench.commands,
        ]
        by_name = {part.__name__: part for part in parts}
        if not set(names) <= set(by_name):
            sys.exit(f"the parts are {', '.join(by_name)}")
        for name in names or by_name:
            by_name[name]()


if __name__ == "__main__":
    main(*sys.argv[1:])
