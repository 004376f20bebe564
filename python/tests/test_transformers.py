"""transformers as the reference."""

import json
import shutil
import warnings
from pathlib import Path

import pytest
import torch
import transformers
from conftest import TESTDATA, export, run, spoil

import lockstep


def test_every_family_and_kind_of_folder_agrees(tmp_path):
    """One matrix, so that Python starts once."""
    models = [str(folder) for folder in sorted((TESTDATA / "models").iterdir())]
    variants = {"bert-multiple-choice": "bert", "bert-question-answering": "bert", "t5-feature-extraction": "t5"}
    checks = [{"models": models}, {"models": [str(TESTDATA / "variants/bert-sentence-new")]}]
    checks += [{"model": str(TESTDATA / "models/bert"), "outputs": ["hidden_states", "attentions"]}]
    checks += [{"model": str(TESTDATA / "models/llama"), "last-logits": True}]
    for variant, family in variants.items():
        checks.append({"model": str(TESTDATA / "variants" / variant), "tokenizer": str(TESTDATA / "models" / family)})
    tables = [
        "[[check]]\n" + "".join(f"{key} = {json.dumps(value)}\n" for key, value in keys.items()) for keys in checks
    ]
    (tmp_path / "lockstep.toml").write_text('[defaults]\nreference = "transformers"\nlongest = 40\n' + "".join(tables))
    run(0, "check", "--report", "report.json")
    reports = [row["report"] for row in json.loads((tmp_path / "report.json").read_text())["rows"]]
    assert len(reports) == len(models) + 6
    assert all(report["reference"].startswith(f"transformers {transformers.__version__}") for report in reports)
    untried = [(Path(report["model"]).name, each["flag"]) for report in reports for each in report["untried"]]
    # sentence-transformers' own pooling gives NaN for an empty row there.
    assert untried == [("bert-sentence-new", "--skip holes")]


def test_an_adapter_is_loaded_by_peft():
    import peft

    base = transformers.AutoModelForSequenceClassification.from_pretrained(TESTDATA / "models/bert")
    config = peft.LoraConfig(task_type="SEQ_CLS", r=2, init_lora_weights=False)
    peft.get_peft_model(base, config).save_pretrained("adapter")
    run(0, "convert", "adapter", "out", "--reference", "transformers", "--longest", "16")
    assert not lockstep.verify(TESTDATA / "models/bert", "out", longest=16)


class Pixels(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, pixel_values):
        return self.model(pixel_values).logits


def test_a_family_that_lockstep_does_not_define():
    config = transformers.ResNetConfig(num_channels=2, embedding_size=8, hidden_sizes=[8], depths=[1])
    model = transformers.ResNetForImageClassification(config).eval()
    model.save_pretrained("model")
    dynamic = {"pixel_values": "bchw", "logits": "b"}
    export(Pixels(model).eval(), "model.onnx", {"pixel_values": torch.rand(1, 2, 32, 32)}, ["logits"], dynamic)
    assert "--reference transformers" in run(2, "verify", "model", "model.onnx")
    run(0, "record", "model", "baseline.safetensors", "--export", "model.onnx", "--reference", "transformers")
    assert lockstep.verify("baseline.safetensors", "model.onnx")
    spoil("model.onnx", "classifier")
    assert "first divergence: classifier" in run(1, "verify", "model", "model.onnx", "--reference", "transformers")


REMOTE = """
import pathlib, transformers
pathlib.Path("ran").touch()
class Config(transformers.BertConfig):
    model_type = "remote"
class Model(transformers.BertModel):
    config_class = Config
"""


def test_remote_code_runs_only_if_it_is_trusted(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_MODULES_CACHE", str(tmp_path / "modules"))
    shutil.copytree(TESTDATA / "models/bert", "model")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        lockstep.convert("model", "out", task="feature-extraction", no_verify=True)
    config = json.loads((tmp_path / "model/config.json").read_text())
    config |= {"model_type": "remote", "auto_map": {"AutoConfig": "own.Config", "AutoModel": "own.Model"}}
    (tmp_path / "model/config.json").write_text(json.dumps(config))
    (tmp_path / "model/own.py").write_text(REMOTE)
    verify = ["verify", "model", "out", "--reference", "transformers", "--longest", "16"]
    assert "--trust-remote-code" in run(2, *verify)
    assert not (tmp_path / "ran").exists()
    run(0, *verify, "--trust-remote-code")
    assert (tmp_path / "ran").exists()


OTHER_TOKENIZER = """
import transformers
encode = transformers.PreTrainedTokenizerBase.__call__
transformers.PreTrainedTokenizerBase.__call__ = lambda self, texts, *rest, **options: encode(
    self, [text.replace("dog", "cat dog") for text in texts], *rest, **options)
"""


def test_our_tokenizer_is_held_to_theirs(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(OTHER_TOKENIZER)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    flags = ["--reference", "transformers", "--longest", "16", "--text", "a dog"]
    assert "held to transformers' own" in run(1, "convert", TESTDATA / "models/bert", "out", *flags)


@pytest.mark.parametrize("family,kind", [("gpt2", "AutoModelForCausalLM"), ("t5", "AutoModelForSeq2SeqLM")])
def test_a_live_model_is_converted_and_is_its_own_reference(family, kind):
    folder = TESTDATA / "models" / family
    model = getattr(transformers, kind).from_pretrained(folder).train()
    model.config.architectures = None
    before = model.config.to_dict()
    report = lockstep.convert(model, "out", tokenizer=transformers.AutoTokenizer.from_pretrained(folder), longest=16)
    assert report.passed and "live module" in report.reference and report.agreement["greedy_continuation"] == 1, report
    assert model.training and model.config.to_dict() == before
    assert lockstep.verify(model, "out", longest=16)

    # Only the module knows of this, and no checkpoint does.
    model.lm_head.register_forward_hook(lambda _module, _inputs, logits: logits * 1.01)
    assert not lockstep.verify(model, "out", longest=16)
    with pytest.warns(UserWarning) as caught:
        assert not lockstep.convert(model, "other", longest=16)
    assert "nothing was written" in str(caught[-1].message)
