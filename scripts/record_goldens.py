"""Rewrites testdata/: tiny random checkpoints, and what transformers computes from them.

Run it with `cargo xtask goldens`.
"""

import shutil
from pathlib import Path

import transformers

from goldens import checkpoints, config_keys, models, retrieval, samples, translators, vocabularies, xlnet

TESTDATA = Path(__file__).parent.parent / "testdata"


def main() -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    for name in ("models", "variants", "checkpoints"):
        shutil.rmtree(TESTDATA / name, ignore_errors=True)
    for family in models.FAMILIES:
        home = TESTDATA / "models" / family
        tokenizer = vocabularies.write(family, home)
        models.write_family(family, tokenizer, home, TESTDATA / "variants")
        config_keys.write(family, home)
    models.write_sentence_models(TESTDATA / "variants/bert-feature-extraction", TESTDATA)
    retrieval.write(TESTDATA)
    xlnet.write(TESTDATA)
    checkpoints.write_formats(TESTDATA / "checkpoints", TESTDATA / "models/bert")
    checkpoints.write_adapters(TESTDATA)
    samples.write(TESTDATA)
    translators.write(TESTDATA)


if __name__ == "__main__":
    main()
