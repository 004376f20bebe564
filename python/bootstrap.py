"""What the `lockstep` program passes to `python -c`. The modules that it imports come on the first line of input."""

import sys

# The current folder may be a downloaded model, whose files must not be imported.
sys.path[:] = [entry for entry in sys.path if entry]

import importlib.abc
import importlib.machinery
import json
import os
from types import ModuleType

PACKAGE = "_lockstep_reference"


class Importer(importlib.abc.Loader, importlib.abc.MetaPathFinder):
    def __init__(self, modules: "list[list[str]]") -> None:
        self.sources = {PACKAGE: "", **{f"{PACKAGE}.{name}": source for name, source in modules}}

    def find_spec(self, name: str, path: object, target: object = None) -> "importlib.machinery.ModuleSpec | None":
        return importlib.machinery.ModuleSpec(name, self, is_package=name == PACKAGE) if name in self.sources else None

    def exec_module(self, module: ModuleType) -> None:
        module.__file__ = f"<{module.__name__}>"
        exec(compile(self.sources[module.__name__], module.__file__, "exec"), vars(module))


requests = os.fdopen(os.dup(0), "rb")
sys.meta_path.append(Importer(json.loads(requests.readline())))
importlib.import_module(f"{PACKAGE}._worker").main(requests)
