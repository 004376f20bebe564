"""Chooses trials, runs lockstep, and judges it against a library."""

import argparse
import json
import os
import random
import re
import shutil
import subprocess
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from enum import Enum
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import numpy as np
import torch

Settings = dict[str, Any]
Outputs = dict[str, Any]

TESTDATA = Path(__file__).parents[2] / "testdata"
# In a change, removes its key from the file.
ABSENT = "<absent>"
# Of a key's values, how many are always tried. One more is drawn from the rest.
ALWAYS_TRIED = 2
TOLERANCE = 2e-4
BAD_INPUT = 2


class Verdict(Enum):
    SAME = "same"
    REFUSED = "refused by name"
    REJECTED = "rejected by the library"
    FAILED = "FAILED"


@dataclass
class Result:
    verdict: Verdict
    detail: str = ""


class Refusal(Exception):
    """lockstep's message about bad input."""


class Rejection(Exception):
    """The library does not accept the setting, so there is no result to hold lockstep to."""


@contextmanager
def in_library() -> Iterator[None]:
    """Marks a library's own code. An error anywhere else fails the trial."""
    try:
        yield
    except Exception as error:
        raise Rejection(f"{type(error).__name__}: {error}") from error


class Sweep:
    def __init__(self, options: argparse.Namespace, scratch: Path) -> None:
        self.options = options
        self.scratch = scratch
        self.counts: Counter[Verdict] = Counter()

    def wants(self, *path: str) -> bool:
        """Whether a filter selects anything at or under an area, a subject or a key."""
        filters = [pattern.split("/") for pattern in self.options.filters]
        return not filters or any(all(map(fnmatchcase, path, pattern)) for pattern in filters)

    def random(self, *path: str) -> random.Random:
        """Also seeds torch. A trial draws the same numbers whatever the filter is."""
        generator = random.Random(f"{self.options.seed}/{'/'.join(path)}")
        torch.manual_seed(generator.getrandbits(32))
        return generator

    def sample(self, values: list[Any], *path: str) -> list[Any]:
        first, rest = values[:ALWAYS_TRIED], values[ALWAYS_TRIED:]
        return values if self.options.every_value or not rest else [*first, self.random(*path).choice(rest)]

    def fresh(self, name: str) -> Path:
        """An empty folder."""
        folder = self.scratch / name
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        return folder

    def lockstep(self, *arguments: object) -> str:
        done = subprocess.run([self.options.lockstep, *map(str, arguments)], capture_output=True, text=True)
        if done.returncode == BAD_INPUT:
            raise Refusal(done.stderr.replace(str(self.scratch), "").strip())
        if done.returncode:
            raise RuntimeError(f"lockstep ended with {done.returncode}: {done.stderr.strip()}")
        return done.stdout

    def convert(self, model: Path) -> Path:
        export = self.fresh("export")
        self.lockstep("convert", model, export, "--no-verify")
        return export

    def judge(self, names: Iterable[str], expected: Callable[[], Outputs], found: Callable[[], Outputs]) -> Result:
        """A refusal must have one of `names`, so with none there must be no refusal. lockstep goes first, since a
        refusal by name needs no result from the library."""
        outcome: Outputs | Exception
        try:
            outcome = found()
        except Refusal as refusal:
            if any(re.search(rf"(?<!\w){re.escape(name)}(?!\w)", str(refusal)) for name in names):
                return Result(Verdict.REFUSED, str(refusal))
            outcome = refusal
        except RuntimeError as crash:
            return Result(Verdict.FAILED, str(crash))
        except Exception as error:  # ONNX Runtime's errors have no base class of their own.
            outcome = error
        try:
            with in_library():
                wanted = expected()
        except Rejection as rejection:
            return Result(Verdict.REJECTED, str(rejection))
        if isinstance(outcome, Exception):
            return Result(Verdict.FAILED, f"the library accepts it; {type(outcome).__name__}: {outcome}")
        return compare(wanted, outcome)

    def record(self, path: list[str], change: Settings, result: Result) -> None:
        self.counts[result.verdict] += 1
        failed = result.verdict is Verdict.FAILED
        if failed or self.options.verbose:
            detail = " ".join(result.detail.split())[:300]
            print(f"{result.verdict.value}: {'/'.join(path)} {json.dumps(change)[:300]} {detail}", flush=True)
        if failed and self.options.keep:
            kept = self.options.keep / "-".join([*path, str(self.counts[Verdict.FAILED])])
            shutil.copytree(self.scratch, kept, dirs_exist_ok=True)

    def run_control(self, path: list[str], trial: Callable[[Settings, list[str]], Result]) -> bool:
        """With nothing changed, both sides must work and agree. Otherwise every other trial would pass as rejected."""
        result = trial({}, [])
        works = result.verdict is Verdict.SAME
        self.record([*path, "unchanged"], {}, result if works else Result(Verdict.FAILED, result.detail))
        return works

    def run_unread(self, path: list[str], change: Settings, trial: Callable[[Settings, list[str]], Result]) -> None:
        """Keys that the library never reads go into one trial, which is halved until it names the keys that fail."""
        result = trial(change, [])
        if result.verdict is Verdict.SAME or len(change) == 1:
            self.record([*path, "unread"], change, result)
            return
        failures_before = self.counts[Verdict.FAILED]
        items = list(change.items())
        for half in (items[: len(items) // 2], items[len(items) // 2 :]):
            self.run_unread(path, dict(half), trial)
        if result.verdict is Verdict.FAILED and self.counts[Verdict.FAILED] == failures_before:
            self.record([*path, "unread"], change, result)

    def summarize(self) -> int:
        print(", ".join(f"{self.counts[verdict]} {verdict.value}" for verdict in Verdict))
        if not self.counts:
            print("the filters select no trial")
        return int(not self.counts or self.counts[Verdict.FAILED] > 0)


def compare(expected: Outputs, found: Outputs) -> Result:
    if not expected:
        return Result(Verdict.FAILED, "the library gives none of the outputs that are compared")
    for name, wanted in expected.items():
        if name not in found:
            return Result(Verdict.FAILED, f"there is no {name}")
        if isinstance(wanted, list):
            if found[name] != wanted:
                start = len(os.path.commonprefix([found[name], wanted]))
                ours, theirs = found[name][start:][:8], wanted[start:][:8]
                return Result(Verdict.FAILED, f"{name}: from position {start} on {ours}, not {theirs}")
        elif not np.isfinite(wanted).all():
            return Result(Verdict.REJECTED, f"its {name} is not finite")
        elif found[name].shape != wanted.shape:
            return Result(Verdict.FAILED, f"{name} has the shape {found[name].shape}, not {wanted.shape}")
        elif not np.allclose(found[name], wanted, rtol=TOLERANCE, atol=TOLERANCE):
            return Result(Verdict.FAILED, f"{name} is off by {np.abs(found[name] - wanted).max():.2g}")
    return Result(Verdict.SAME)


def read_json(path: Path) -> Any:
    return json.loads(path.read_text(encoding="utf-8"))


def changed(settings: Settings, change: Settings) -> Settings:
    return {key: value for key, value in (settings | change).items() if value != ABSENT}


def edit_json(path: Path, change: Settings) -> None:
    path.write_text(json.dumps(changed(read_json(path) if path.exists() else {}, change)), encoding="utf-8")
