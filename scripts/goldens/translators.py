"""What translators generate from one language into another."""

import json
from pathlib import Path
from typing import Any

import transformers as hf

PROMPT = "the ferry left the harbour"
SETTINGS = {"max_new_tokens": 6, "no_repeat_ngram_size": 1}
LANGUAGES = {"m2m_100": ("fr", "de"), "mbart": ("fr_XX", "de_DE")}


def translate(folder: Path, source: str, target: str) -> dict[str, Any]:
    tokenizer = hf.AutoTokenizer.from_pretrained(folder, src_lang=source)
    token = f"__{target}__" if folder.name == "m2m_100" else target
    language = {"forced_bos_token_id": tokenizer.convert_tokens_to_ids(token)}
    feed = tokenizer(PROMPT, return_tensors="pt")
    made = hf.AutoModelForSeq2SeqLM.from_pretrained(folder).generate(**feed, **language, **SETTINGS)
    text = tokenizer.decode(made[0], skip_special_tokens=True)
    return {"source": source, "target": target, "prompt": PROMPT, "ids": feed["input_ids"][0].tolist(), "text": text}


def write(testdata: Path) -> None:
    runs = {family: translate(testdata / "models" / family, *pair) for family, pair in LANGUAGES.items()}
    (testdata / "samples/translated.json").write_text(json.dumps(runs) + "\n")
