"""The result of a check."""

import json
from html import escape
from typing import Any


class Fields(dict[str, Any]):
    """An object of the JSON report, whose keys can also be read as attributes."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]


class Report(Fields):
    """The verdict on an export, with the fields of the JSON report. It is true if the export is in parity."""

    passed: bool
    model: str
    export: str
    task: str
    precision: str
    looser_rules: list[str]
    reference: str
    runtime: str
    provider: Fields | None
    outputs: list[Fields]
    cases: list[Fields]
    skipped: list[str]
    untried: list[Fields]
    problems: list[str]
    notes: list[str]
    left_out: list[str]
    first_divergence: Fields | None
    condition: str | None
    blame: str | None
    weights: Fields | None
    advice: list[str]
    samples: int
    agreement: dict[str, float]
    metrics: dict[str, Fields]
    gates: list[Fields]
    changed: int
    changed_samples: list[Fields]
    files: list[Fields]

    def __init__(self, fields: str, text: str, html: str) -> None:
        super().__init__(json.loads(fields, object_hook=Fields))
        self._text, self._html = text, html

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        return self._text

    def _repr_html_(self) -> str:
        # A frame keeps the page's styles out of the notebook.
        return f'<iframe sandbox srcdoc="{escape(self._html)}" style="width: 100%; height: 36rem; border: 0"></iframe>'
