"""Run it with `cargo xtask conformance`. The installed transformers is the one that saves and loads the checkpoints."""

import argparse
import importlib
import os
import sys
import tempfile
import warnings
from pathlib import Path

# Each is read when its library is imported.
os.environ.update(HF_HUB_OFFLINE="1", ORT_DISABLE_TELEMETRY="1", TOKENIZERS_PARALLELISM="false", TQDM_DISABLE="1")
AREAS = ["config", "tokenizer", "sentence", "adapter"]


def main() -> int:
    parser = argparse.ArgumentParser(prog="conformance", description=__doc__)
    parser.add_argument("lockstep", type=Path, help="the program")
    parser.add_argument("filters", nargs="*", help="AREA[/SUBJECT[/KEY]] with wildcards, such as config/*/is_causal")
    parser.add_argument("--seed", type=int, default=0, help="chooses the weights, the heads and the values")
    parser.add_argument("--every-value", action="store_true", help="try all of a key's values, and not a sample")
    parser.add_argument("--verbose", action="store_true", help="show every trial, and not only the failures")
    parser.add_argument("--areas", nargs="+", choices=AREAS, default=AREAS, help="those whose libraries are installed")
    parser.add_argument("--keep", type=Path, help="a folder to copy the files of failed trials into")
    options = parser.parse_intermixed_args()

    import logging

    import torch
    import transformers

    from conformance.sweep import Sweep

    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)

    print(f"transformers {transformers.__version__}, seed {options.seed}", flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        sweep = Sweep(options, Path(scratch))
        # The filters may be for areas that only the other version of transformers runs.
        if any(map(sweep.wants, AREAS)) and not any(map(sweep.wants, options.areas)):
            return 0
        for area in filter(sweep.wants, options.areas):
            importlib.import_module(f"conformance.{area}").run(sweep)
    return sweep.summarize()


if __name__ == "__main__":
    sys.exit(main())
