"""XLNet's further inputs, its other kinds of attention, and its beam head."""

import json
from pathlib import Path
from typing import Any

import torch
import transformers as hf

from goldens import outputs
from goldens.models import FAMILIES, FEATURES, LAYERS, WIDTH, Settings, folder_made, randomize
from goldens.outputs import Tensors

STREAMS = ["perm_mask", "target_mapping"]
BEAM_OUTPUTS = ["start_top_log_probs", "start_top_index", "end_top_log_probs", "end_top_index", "cls_logits"]
MODEL_CLASSES = {
    FEATURES: hf.XLNetModel,
    "text-generation": hf.XLNetLMHeadModel,
    "question-answering": hf.XLNetForQuestionAnswering,
}
# name, task, inputs, config
VARIANTS: list[tuple[str, str, list[str], Settings]] = [
    ("streams", "text-generation", STREAMS, {}),
    ("streams-with-mems", "text-generation", [*STREAMS, "mems"], {"mem_len": 6}),
    ("permuted", FEATURES, ["perm_mask"], {}),
    ("mems", FEATURES, ["mems"], {"mem_len": None}),
    ("reused-mems", FEATURES, ["mems"], {"mem_len": 9, "reuse_len": 7}),
    ("uni", FEATURES, [], {"attn_type": "uni"}),
    ("same-length", FEATURES, [*STREAMS, "mems"], {"attn_type": "uni", "same_length": True}),
    ("bi-data", FEATURES, [], {"bi_data": True, "clamp_len": 8}),
    ("beams", "question-answering", [], {"start_n_top": 3, "end_n_top": 4}),
]
PROMPT = "the ferry left the harbour"
NEW_TOKENS = 8


def add_inputs(feed: Tensors, wanted: list[str]) -> None:
    rows, tokens = feed["input_ids"].shape
    if "perm_mask" in wanted:
        feed["perm_mask"] = (torch.rand(rows, tokens, tokens) < 0.3).float()
    if "target_mapping" in wanted:
        feed["target_mapping"] = torch.nn.functional.one_hot(torch.randint(tokens, (rows, 3)), tokens).float()
    if "mems" in wanted:
        # The batch of two rows starts with none.
        feed |= {f"mems.{layer}": torch.randn(0 if rows == 2 else 4, rows, WIDTH) for layer in range(LAYERS)}


def call(model: Any, feed: Tensors, rows: list[int]) -> Tensors:
    inputs = {name: value[rows] for name, value in feed.items() if not name.startswith("mems")}
    mems = [value[:, rows] for name, value in feed.items() if name.startswith("mems")]
    result = model(**inputs, mems=mems or None, use_mems=bool(mems))
    found = {name: result[name] for name in ["last_hidden_state", "logits", *BEAM_OUTPUTS] if name in result}
    return found | {f"new_mems.{layer}": value for layer, value in enumerate(result.get("mems", []))}


def run(model: Any, feed: Tensors) -> Tensors:
    rows = list(range(len(feed["input_ids"])))
    if model.config.bi_data:
        # transformers takes only an even number of rows.
        return {name: value[: len(rows)] for name, value in call(model, feed, rows + [0] * (len(rows) % 2)).items()}
    # With "uni" it takes only one.
    each = [call(model, feed, [row]) for row in rows]
    return {name: torch.cat([one[name] for one in each], int(name.startswith("new_mems"))) for name in each[0]}


def write_generated(model: Any, tokenizer: Any, folder: Path) -> None:
    ids = tokenizer(PROMPT, return_tensors="pt")["input_ids"]
    texts = []
    for use_mems in (False, True):
        for beams in (1, 3):
            made = model.generate(ids, max_new_tokens=NEW_TOKENS, do_sample=False, num_beams=beams, use_mems=use_mems)
            text = tokenizer.decode(made[0], skip_special_tokens=True).removeprefix(PROMPT)
            texts.append({"mems": use_mems, "beams": beams, "text": text})
    generated = {"prompt": PROMPT, "new_tokens": NEW_TOKENS, "texts": texts}
    (folder / "golden-generated.json").write_text(json.dumps(generated, indent=1) + "\n")


def write(testdata: Path) -> None:
    tokenizer = hf.AutoTokenizer.from_pretrained(testdata / "models/xlnet")
    tokens = {f"{kind}_token_id": getattr(tokenizer, f"{kind}_token_id") for kind in ("bos", "eos", "pad")}
    for name, task, wanted, changes in VARIANTS:
        config = hf.XLNetConfig(**FAMILIES["xlnet"][0], **changes, **tokens, vocab_size=len(tokenizer))
        folder = folder_made(testdata / f"variants/xlnet-{name}")
        model = randomize(MODEL_CLASSES[task](config), folder.name)

        def forward(feed: Tensors, model: Any = model, wanted: list[str] = wanted) -> Tensors:
            add_inputs(feed, wanted)
            return run(model, feed)

        outputs.record(folder, config, task, forward)
        if name == "streams-with-mems":
            write_generated(model, tokenizer, folder)
        model.half().save_pretrained(folder)
        (folder / "generation_config.json").unlink(missing_ok=True)
