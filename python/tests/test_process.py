"""The Python that the command starts, and the package around the command."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
import venv
from pathlib import Path

import pytest
import torch
from conftest import TESTDATA, command, export, run

import lockstep

NETS = """
import os, pathlib, subprocess, sys, time
from sibling import WIDTH

def linear():
    import torch
    print("a module may print")
    os.write(1, b"lockstep-message 5\\n")
    torch.manual_seed(0)
    return torch.nn.Linear(WIDTH, 3)

def broken():
    raise KeyError("no such experiment")

def lacking():
    import a_package_that_is_not_installed

def endless():
    child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(300)"])
    pathlib.Path("pids.part").write_text(f"{os.getpid()} {child.pid}")
    os.rename("pids.part", "pids")
    time.sleep(300)
"""


@pytest.fixture
def linear(tmp_path):
    (tmp_path / "code").mkdir()
    (tmp_path / "code/nets.py").write_text(NETS)
    (tmp_path / "code/sibling.py").write_text("WIDTH = 4")
    module = torch.nn.Linear(4, 3)
    export(module, "model.onnx", {"x": torch.rand(2, 4)}, ["y"], {"x": "b", "y": "b"})
    return module


def test_a_function_in_a_file(linear, tmp_path):
    # As a downloaded model's folder might have.
    (tmp_path / "json.py").write_text("raise SystemExit('the current folder was imported')")
    assert "a module may print" in run(0, "verify", "code/nets.py:linear", "model.onnx")
    assert not list(tmp_path.rglob("__pycache__"))


def test_an_exported_program(linear):
    program = torch.export.export(linear, (torch.rand(2, 4),), dynamic_shapes=({0: torch.export.Dim("b", max=16)},))
    torch.export.save(program, "model.pt2")
    printed = run(0, "verify", "model.pt2", "model.onnx")
    assert "untried: a large batch" in printed and "--skip batch" in printed


def test_whose_fault_an_error_is(linear, tmp_path):
    printed = run(2, "verify", "code/nets.py:broken", "model.onnx")
    assert "no such experiment" in printed and 'nets.py", line 13' in printed and "_lockstep" not in printed
    assert "a_package_that_is_not_installed" in run(3, "verify", "code/nets.py:lacking", "model.onnx")
    assert "FUNCTION" in run(2, "verify", "code/nets.py", "model.onnx")

    venv.create("bare")
    for python, named in (("bare", "No module named 'torch'"), ("no-such-python", "cannot start")):
        with pytest.raises(lockstep.EnvironmentFailure, match=named):
            lockstep.verify("code/nets.py:linear", "model.onnx", python=python)


def is_running(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", pid], capture_output=True, text=True).stdout.strip()
    return bool(state) and not state.startswith("Z")


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.mark.skipif(sys.platform == "win32", reason="it has no such signals")
@pytest.mark.parametrize("name", ["SIGINT", "SIGKILL"])
def test_no_process_outlives_the_check(linear, name):
    with subprocess.Popen(command("verify", "code/nets.py:endless", "model.onnx")) as check:
        wait_until(Path("pids").exists)
        check.send_signal(getattr(signal, name))
    wait_until(lambda: not any(map(is_running, Path("pids").read_text().split())))


def test_a_report_has_the_json_reports_fields_and_prints_as_the_command_does(linear, tmp_path):
    report = lockstep.verify(linear, "model.onnx", report="report.json", tolerance={"y": {"atol": 1e-3}})
    assert dict(report) == json.loads((tmp_path / "report.json").read_text())
    assert set(lockstep.Report.__annotations__) <= set(report) and report.outputs[0].atol == 1e-3
    assert str(report).splitlines()[-1].startswith("PASS: custom") and "In parity" in report._repr_html_()


@pytest.mark.parametrize(
    "options,named",
    [({"atoll": 1}, "atoll"), ({"atol": "much"}, "not a number"), ({"opset": 17}, "exists"), ({"seed": {1}}, "value")],
)
def test_bad_input_raises(linear, options, named):
    with pytest.raises(ValueError, match=named):
        lockstep.verify(linear, "model.onnx", **options)


def test_the_wheel_gives_the_command_and_a_package_that_needs_nothing(tmp_path):
    built = Path(shutil.which("lockstep")).parent
    subprocess.run([sys.executable, "-B", TESTDATA.parent / "scripts/package.py", built, "dist"], check=True)
    venv.create("bare")
    python = tmp_path / "bare" / ("Scripts" if os.name == "nt" else "bin") / "python"
    install = [sys.executable, "-m", "pip", "--python", python, "install", "--no-index", *Path("dist").glob("*.whl")]
    subprocess.run(install, check=True)
    script = f"""
import lockstep
assert lockstep.convert({str(TESTDATA / "models/bert")!r}, "out", optimize=True, longest=16).passed
assert lockstep.compare("out", "out").passed
"""
    subprocess.run([python, "-c", script], check=True, env=os.environ | {"PATH": ""})
