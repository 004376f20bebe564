"""A user's own module that takes images, sound or a table."""

import numpy as np
import pytest
import torch
from conftest import export, spoil
from safetensors.torch import save_file

import lockstep

nn = torch.nn


def classifier():
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 6, 3), nn.AdaptiveAvgPool2d(1)
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(6, 5))


def export_classifier(module, labels=("b", "", "h", "w")):
    return export(module, "model.onnx", {"image": torch.randn(2, 3, 20, 24)}, ["y"], {"image": labels, "y": "b"})


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def test_each_dynamic_axis_gets_several_sizes():
    module = classifier()
    report = lockstep.verify(module, export_classifier(module, "bchw"))
    names = " ".join(case.name for case in report.cases)
    assert report.passed and not report.untried, report
    assert all(shape in names for shape in ("1×3×64×64", "9×3×64×64", "2×3×96×64", "2×3×64×96", "2×3×73×73"))
    spoil("model.onnx", "3.weight")
    assert lockstep.verify(module, "model.onnx").first_divergence.module == "3"


@pytest.mark.parametrize("axis,condition", [(0, "several rows"), (2, "a larger h")])
def test_a_baked_size_fails(axis, condition):
    module = Function(lambda x: x.sum(1) / int(x.shape[axis]))
    export(module, "model.onnx", {"x": torch.randn(1, 3, 64, 64)}, ["y"], {"x": ("b", "", "h", "w")})
    assert condition in lockstep.verify(module, "model.onnx").condition


def test_sizes_and_values_that_the_module_takes_are_found():
    def only_large(x):
        assert x.shape[2] == 224, "the height must be 224"
        return x.sqrt().mean(1)

    module = Function(only_large)
    export(module, "model.onnx", {"x": torch.rand(1, 3, 224, 224)}, ["y"], {"x": ("b", "", "h", "w")})
    report = lockstep.verify(module, "model.onnx")
    assert report.passed and {each.flag for each in report.untried} == {"--skip sizes"}, report
    assert "the height must be 224" in str(report)


def test_a_size_that_cannot_be_guessed_asks_for_tensors():
    module = Function(lambda x: x.reshape(x.shape[0], 7, 11).softmax(2))
    export(module, "model.onnx", {"x": torch.rand(2, 77)}, ["y"], {"x": "bn", "y": "b"})
    with pytest.raises(lockstep.InputError, match="--tensors"):
        lockstep.verify(module, "model.onnx")
    report = lockstep.verify(module, "model.onnx", tensors={"x": torch.rand(2, 77)})
    assert report.passed and [case.shape[0] for case in report.cases] == [2, 1, 9], report


def test_every_form_of_a_file_of_tensors_reads_the_same():
    module, image = classifier(), torch.randint(0, 100, (2, 3, 9, 11)).float()
    spoil(export_classifier(module), "6.bias")
    save_file({"image": image}, "a.safetensors")
    save_file({"other": image.bfloat16()}, "b.safetensors")
    np.savez("c.npz", image.numpy().astype(">f8"))
    np.savez_compressed("d.npz", image=np.asfortranarray(image.numpy().astype(np.uint8)))
    files = ["a.safetensors", "b.safetensors", "c.npz", "d.npz"]
    worst = [lockstep.verify(module, "model.onnx", tensors=file).outputs[0].worst.reference for file in files]
    assert worst == [worst[0]] * 4


@pytest.mark.parametrize(
    "arrays,named",
    [
        ({"image": np.ones((1, 4, 9, 9))}, "does not fit"),
        ({"image": np.full((1, 3, 9, 9), np.nan)}, "NaN"),
        ({"image": np.ones((1, 3, 9, 9)), "label": np.ones(1)}, "no input label"),
        ({"image": np.array(["a"])}, "plain numbers"),
        ({"image": np.ones((1, 3, 1, 1))}, "Kernel size"),
    ],
)
def test_tensors_that_do_not_fit_are_bad_input(arrays, named):
    module = classifier()
    np.savez("in.npz", **arrays)
    with pytest.raises(lockstep.InputError, match=named):
        lockstep.verify(module, export_classifier(module), tensors="in.npz")


def test_a_recording_holds_seeded_and_given_inputs(tmp_path):
    module = classifier()
    export_classifier(module)
    lockstep.record(module, "seeded.safetensors", export="model.onnx")
    lockstep.record(module, "given.safetensors", export="model.onnx", tensors={"image": np.ones((2, 3, 8, 8))})
    assert (tmp_path / "seeded.safetensors").stat().st_size < 20_000
    assert all(lockstep.verify(f"{name}.safetensors", "model.onnx") for name in ("seeded", "given"))
    spoil("model.onnx", "6.bias")
    assert not any(lockstep.verify(f"{name}.safetensors", "model.onnx") for name in ("seeded", "given"))


class Table(nn.Module):
    def __init__(self):
        super().__init__()
        self.cities, self.head = nn.Embedding(40, 4), nn.Linear(10, 3)

    def forward(self, numbers, city, scale):
        return self.head(torch.cat([numbers * scale, self.cities(city)], 1))


def test_several_inputs_are_passed_by_name_or_else_by_position():
    module, values = Table(), (torch.rand(2, 6), torch.tensor([1, 2]), torch.tensor(2.0))
    for names in (["numbers", "city", "scale"], ["a", "b", "c"]):
        export(
            module, "model.onnx", dict(zip(names, values, strict=True)), ["y"], dict.fromkeys([*names[:2], "y"], "b")
        )
        report = lockstep.verify(module, "model.onnx")
        assert report.passed and not report.untried and "only 0 and 1" not in str(report), report


def test_inputs_whose_names_were_swapped_fail():
    class Difference(nn.Module):
        def forward(self, left, right):
            return left - right

    export(Difference(), "model.onnx", {"right": torch.rand(2, 3), "left": torch.rand(2, 3)}, ["y"], {})
    assert not lockstep.verify(Difference(), "model.onnx")


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(4, 5, batch_first=True)
        self.encoder = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
        self.wrong = ""

    def forward(self, x, lengths, padding_mask, doubles):
        x = self.encoder(x, src_key_padding_mask=padding_mask & torch.tensor(self.wrong != "mask"))
        last = self.lstm(x)[0][torch.arange(x.shape[0]), (lengths - 1).clamp(max=1 if self.wrong == "lengths" else 999)]
        return last * torch.where(doubles | torch.tensor(self.wrong == "switch"), 2.0, 1.0)


@pytest.mark.parametrize("wrong", ["", "mask", "lengths", "switch"])
def test_masks_lengths_and_switches_get_values_that_mean_something(wrong):
    module = Recurrent().eval()
    module.wrong = wrong
    inputs = {"x": torch.rand(2, 8, 4), "lengths": torch.tensor([8, 3]), "padding_mask": torch.zeros(2, 8).bool()}
    export(module, "model.onnx", inputs | {"doubles": torch.tensor(True)}, ["y"], {})
    module.wrong = ""
    report = lockstep.verify(module, "model.onnx")
    assert report.passed == (not wrong) and not report.untried, report


def test_values_far_below_the_tolerance_still_count():
    export(Function(lambda x: x * 1e-7), "model.onnx", {"x": torch.rand(2, 9)}, ["y"], {})
    assert lockstep.verify(Function(lambda x: x * 1e-7), "model.onnx")
    assert "far below atol" in str(lockstep.verify(Function(lambda x: x * -1e-7), "model.onnx"))


def test_integers_must_be_equal():
    export(Function(lambda x: x.argmax(1) + 50_001), "model.onnx", {"x": torch.rand(2, 9)}, ["id"], {"x": "b"})
    assert lockstep.verify(Function(lambda x: x.argmax(1) + 50_001), "model.onnx")
    assert not lockstep.verify(Function(lambda x: x.argmax(1) + 50_000), "model.onnx")


def test_a_module_that_draws_random_numbers_is_bad_input():
    export(Function(lambda x: x + 1), "model.onnx", {"x": torch.rand(2, 9)}, ["y"], {})
    with pytest.raises(lockstep.InputError, match="each time"):
        lockstep.verify(Function(lambda x: nn.functional.dropout(x) + 1), "model.onnx")


def test_rounding_is_told_from_a_fault_in_f64():
    module = nn.Linear(4096, 64)
    module.weight.data *= 3000
    export(module, "model.onnx", {"x": torch.rand(2, 4096)}, ["y"], {"x": "b", "y": "b"})
    report = lockstep.verify(module, "model.onnx")
    assert report.passed and report.looser_rules == ["the rounding allowance"], report
