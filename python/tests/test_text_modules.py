"""A user's own module that takes tokens."""

import copy
import dataclasses

import pytest
import torch
from conftest import TESTDATA, export, spoil

import lockstep

TOKENIZER = TESTDATA / "models/bert"
DYNAMIC = {"ids": "bs", "mask": "bs", "intent": "b", "tags": "bs"}


@dataclasses.dataclass
class Result:
    intent: torch.Tensor
    tags: torch.Tensor


class Tagger(torch.nn.Module):
    def __init__(self, positions=512, least_count=1):
        super().__init__()
        self.words, self.places = torch.nn.Embedding(3000, 16), torch.nn.Embedding(positions, 16)
        self.mix, self.dropout = torch.nn.Linear(16, 16), torch.nn.Dropout(0.5)
        self.intent, self.tags = torch.nn.Linear(16, 7), torch.nn.Linear(16, 9)
        self.least_count, self.wrap = least_count, lambda *results: results

    def forward(self, input_ids, attention_mask):
        x = self.dropout(self.mix(self.words(input_ids) + self.places(torch.arange(input_ids.shape[1]))).tanh())
        real = attention_mask[..., None]
        mean = (x * real).sum(1) / real.sum(1).clamp(min=self.least_count)
        return self.wrap(self.intent(mean), self.tags(x + mean[:, None]))


def export_tagger(module, file="model.onnx", outputs=("intent", "tags")):
    inputs = {"ids": torch.randint(9, 99, (2, 9)), "mask": torch.ones(2, 9, dtype=torch.long)}
    return export(module, file, inputs, list(outputs), DYNAMIC)


@pytest.mark.parametrize("wrap", [lambda *both: both, lambda intent, tags: {"tags": tags, "intent": intent}, Result])
def test_a_module_may_return_any_structure(wrap):
    module = Tagger()
    file = export_tagger(module)
    module.wrap = wrap
    report = lockstep.verify(module, file, tokenizer=TOKENIZER, texts=["Hello"])
    assert report.passed and not report.untried, report
    assert [output.name for output in report.outputs] == ["intent", "tags"]


def test_a_spoiled_layer_is_located():
    module = Tagger()
    spoil(export_tagger(module), "mix.bias")
    report = lockstep.verify(module, "model.onnx", tokenizer=TOKENIZER)
    assert not report and report.first_divergence.module == "mix", report


def test_one_wrong_row_of_a_table_fails():
    module = Tagger()
    wrong = copy.deepcopy(module)
    wrong.words.weight.data[2345] += 0.1
    report = lockstep.verify(module, export_tagger(wrong), longest=8)
    assert "first in row 2345" in report.problems[0], report


def test_an_export_that_lacks_the_mask_or_an_output_fails():
    module = Tagger()

    class Unmasked(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.module = module

        def forward(self, ids):
            return self.module(ids, torch.ones_like(ids))

    export(Unmasked(), "unmasked.onnx", {"ids": torch.randint(9, 99, (2, 9))}, ["intent", "tags"], DYNAMIC)
    assert "no attention_mask" in str(lockstep.verify(module, "unmasked.onnx"))
    assert lockstep.verify(module, "unmasked.onnx", skip="padding")

    short = copy.deepcopy(module)
    short.wrap = lambda intent, _: intent
    assert "lacks the output" in lockstep.verify(module, export_tagger(short, outputs=["intent"])).problems[0]


def test_what_the_module_rejects_is_untried_and_the_flag_avoids_it():
    module = Tagger(positions=100, least_count=0)
    file = export_tagger(module)
    report = lockstep.verify(module, file)
    assert report.passed, report
    assert [each.flag for each in report.untried] == ["--longest 100", "--skip holes"]
    assert report.cases[-1].shape == [1, 100] and "2 untried" in str(report)
    assert lockstep.verify(module, file, longest=100, skip="holes").untried == []


def test_a_recording_needs_no_module():
    module = Tagger()
    file = export_tagger(module)
    lockstep.record(module, "baseline.safetensors", export=file, tokenizer=TOKENIZER)
    assert lockstep.verify("baseline.safetensors", file)
    spoil(file, "tags.bias")
    assert not lockstep.verify("baseline.safetensors", file)


def test_samples_are_scored(tmp_path):
    module = Tagger()
    (tmp_path / "dev.tsv").write_text("sentence\tlabel\n" + "".join(f"the dog\t{label}\n" for label in range(7)))
    options = {"tokenizer": TOKENIZER, "samples": "dev.tsv", "task": "text-classification", "min_share": 1}
    report = lockstep.verify(module, export_tagger(module), **options)
    assert report.passed and report.metrics["accuracy"].onnx == pytest.approx(1 / 7), report


class Scorer(torch.nn.Module):
    """Calls `function` with each token's score and the mask."""

    def __init__(self, function):
        super().__init__()
        torch.manual_seed(0)
        self.words, self.function = torch.nn.Embedding(3000, 4), function

    def forward(self, input_ids, mask=None):
        return self.function(self.words(input_ids), mask)


def export_scorer(function, mask):
    inputs = {"input_ids": torch.randint(9, 99, (2, 9))} | ({} if mask is None else {"mask": mask})
    return export(Scorer(function), "model.onnx", inputs, ["y"], dict.fromkeys(inputs, "bs"))


@pytest.mark.parametrize(
    "right,wrong",
    [
        # True marks the padding, as in torch's own layers.
        (lambda x, mask: x.masked_fill(mask[..., None], 0), lambda x, mask: x * 0 * mask[..., None]),
        (lambda x, mask: x.masked_fill(~mask[..., None], -1e4), lambda x, mask: x + 0 * mask[..., None]),
    ],
)
def test_what_a_module_gives_at_padding_counts(right, wrong):
    mask = torch.ones(2, 9, dtype=torch.bool)
    assert lockstep.verify(Scorer(right), export_scorer(right, mask), longest=20)
    assert not lockstep.verify(Scorer(right), export_scorer(wrong, mask), longest=20)


def test_a_mask_that_tracing_dropped_is_missed_under_any_of_its_names():
    def masked(x, mask):
        return x.sum(1) if mask is None else (x * mask[..., None]).sum(1)

    assert "no attention_mask" in lockstep.verify(Scorer(masked), export_scorer(masked, None)).problems[0]


def test_a_float_mask_and_an_output_whose_rank_varies():
    def pooled(x, mask):
        return torch.bmm(mask[:, None], x).squeeze()

    file = export_scorer(pooled, torch.ones(2, 9))
    own = {"input_ids": torch.full((2, 3), 7), "mask": torch.ones(2, 3), "token_type_ids": torch.zeros(2, 3)}
    report = lockstep.verify(Scorer(pooled), file, longest=20, tensors=own)
    assert report.passed and not report.untried, report


def test_an_output_that_the_module_lacks_is_never_passed_over():
    module = Tagger()
    file = export_tagger(module)
    module.wrap = lambda intent, _: intent
    with pytest.raises(lockstep.InputError, match="output tags"):
        lockstep.verify(module, file)


def test_a_live_module_is_left_as_it_was():
    module = Tagger()
    module.register_buffer("calls", torch.zeros(()))
    spoil(export_tagger(module), "mix.bias")
    module.register_forward_pre_hook(lambda module, _: setattr(module, "kept", module.calls.add_(1)))
    module.train().tags.eval()

    def state():
        weights = {name: (value.data_ptr(), value.tolist()) for name, value in module.state_dict().items()}
        modes = [(each.training, len(each._forward_hooks), sorted(vars(each))) for each in module.modules()]
        settings = torch.get_default_dtype(), torch.get_num_threads(), torch.is_grad_enabled()
        return weights, modes, settings, torch.get_rng_state().tolist()

    before = state()
    # A failure also runs it in f64, and with hooks.
    assert lockstep.verify(module, "model.onnx", threads=1).first_divergence is not None
    assert state() == before
