"""What the tests share. Most serve a live module, which spares starting Python and importing torch again."""

import os
import subprocess
import sys
import warnings
from pathlib import Path

import onnx
import pytest
import torch

TESTDATA = Path(__file__).parents[2] / "testdata"


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("HF_HUB_OFFLINE", "LOCKSTEP_OFFLINE", "ORT_DISABLE_TELEMETRY"):
        monkeypatch.setenv(name, "1")
    monkeypatch.setenv("VIRTUAL_ENV", sys.prefix)
    # The command keeps a failing case in the temporary folder.
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    torch.manual_seed(0)


def export(module, file, inputs, outputs, dynamic):
    """Traces `module` in evaluation mode. `inputs` are by name, and `dynamic` labels the first axes of each."""
    axes = {name: {axis: label for axis, label in enumerate(labels) if label} for name, labels in dynamic.items()}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            module,
            tuple(inputs.values()),
            file,
            dynamo=False,
            opset_version=17,
            input_names=list(inputs),
            output_names=outputs,
            dynamic_axes=axes,
        )
    return file


def spoil(file, name):
    """Makes the first weight with `name` in its name 5% larger."""
    model = onnx.load(file)
    weight = next(weight for weight in model.graph.initializer if name in weight.name and weight.data_type == 1)
    weight.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(weight) * 1.05, weight.name))
    onnx.save(model, file)


def command(*words):
    return ["lockstep", *map(os.fspath, words)]


def run(code, *words):
    """Runs the command, which must exit with `code`. Returns all that it printed."""
    done = subprocess.run(command(*words), capture_output=True, text=True, timeout=300)
    assert done.returncode == code, done.stdout + done.stderr
    return done.stdout + done.stderr
