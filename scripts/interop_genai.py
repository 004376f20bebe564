"""Generates from exports, unchanged, in onnxruntime-genai, and holds the tokens to transformers'.

Run it with `cargo xtask interop`. It has an environment of its own, since optimum needs an older transformers.
"""

import os
import subprocess
import sys
import tempfile

# ONNX Runtime reads this as it loads, so it goes before the imports.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import onnxruntime_genai as genai
import transformers as hf

MODELS = ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"]
FLAGS = [[], ["--opset", "23", "--optimize", "--last-logits", "--layout", "hub"]]
PROMPT, NEW_TOKENS = "The night ferry left the harbour", 10


def generate(export: str, prompt: list[int]) -> list[int]:
    model = genai.Model(export)
    settings = genai.GeneratorParams(model)
    settings.set_search_options(max_length=len(prompt) + NEW_TOKENS)
    generator = genai.Generator(model, settings)
    generator.append_tokens(prompt)
    while not generator.is_done():
        generator.generate_next_token()
    return list(generator.get_sequence(0).tolist())


def main(lockstep: str) -> None:
    hf.logging.set_verbosity_error()
    failures = 0
    for name in MODELS:
        feed = hf.AutoTokenizer.from_pretrained(name)(PROMPT, return_tensors="pt")
        model = hf.AutoModelForCausalLM.from_pretrained(name, dtype="float32")
        expected = model.generate(**feed, max_new_tokens=NEW_TOKENS, do_sample=False)[0].tolist()
        for flags in FLAGS:
            with tempfile.TemporaryDirectory() as export:
                subprocess.run([lockstep, "convert", name, export, "--no-verify", "--quiet", *flags], check=True)
                found = generate(export, feed.input_ids[0].tolist())
            failures += found != expected
            verdict = "same" if found == expected else f"DIFFERENT: {found} and {expected}"
            print(f"onnxruntime-genai {name} {' '.join(flags)}: {verdict}", flush=True)
    sys.exit(failures > 0)


if __name__ == "__main__":
    main(sys.argv[1])
