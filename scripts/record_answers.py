"""Rewrites testdata/samples/answers.json with the pipeline for questions, which only transformers 4 has.

Run it with `cargo xtask goldens`.
"""

import json
from pathlib import Path

import torch
import transformers as hf

from goldens.vocabularies import CORPUS

TESTDATA = Path(__file__).parent.parent / "testdata"
# Shorter than the longer context, which then takes several windows.
WINDOW = 96


def main() -> None:
    found = []
    for family in ("bert", "roberta"):
        folder = f"variants/{family}-question-answering"
        model = hf.AutoModelForQuestionAnswering.from_pretrained(TESTDATA / folder, dtype=torch.float32)
        tokenizer = hf.AutoTokenizer.from_pretrained(TESTDATA / "models" / family, model_max_length=WINDOW)
        pipeline = hf.pipeline("question-answering", model=model, tokenizer=tokenizer, device="cpu")
        pairs = [("Who left?", CORPUS[0]), ("What?", "Où est la gare? " + CORPUS[1]), ("When?", " ".join(CORPUS))]
        rows = [{"text": text, "pair": pair, **pipeline(question=text, context=pair)} for text, pair in pairs]
        found.append({"model": folder, "flags": f"--max-length {WINDOW}", "rows": rows})
    (TESTDATA / "samples/answers.json").write_text(json.dumps(found) + "\n")


if __name__ == "__main__":
    main()
