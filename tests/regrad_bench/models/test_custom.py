"""`--model mine.py:build`, with models as people really write them."""

import pytest
import torch

from regrad_bench.errors import UserError
from regrad_bench.execution.cell import run_cell
from regrad_bench.measure.trainings import Trainings
from regrad_bench.models import build_model, check_model_name, input_channels

MINE = """import collections, types
import torch
from torch import nn


class Net(nn.Module):
    def __init__(self, num_classes, width=6, wrap="logits"):
        super().__init__()
        self.conv1, self.conv2 = nn.Conv2d(3, width, 3), nn.Conv2d(width, width, 3)
        self.fc, self.wrap = nn.Linear(width * 16, num_classes), wrap

    def forward(self, x):
        features = self.conv2(self.conv1(x).relu()).relu().view(len(x), -1)
        logits = self.fc(features)
        return {
            "logits": logits,
            "tuple": (features, logits),
            "dict": {"features": features, "out": logits},
            "object": types.SimpleNamespace(logits=logits),
            "aux": (logits, -logits) if self.training else logits,
            "none": None,
            "maps": logits[..., None, None],
        }[self.wrap]


def linear(inputs, outputs):
    return nn.Sequential(nn.Flatten(), nn.Linear(inputs, outputs))


fitted = lambda num_classes, channels, size: linear(channels * size * size, num_classes)
renamed = lambda n_classes: linear(64, n_classes)
fixed = lambda: linear(64, 4)
open_ended = lambda **given: linear(given["pixels"], given["num_classes"])
lazy = lambda num_classes: nn.Sequential(nn.Flatten(), nn.LazyLinear(num_classes))
grey = lambda num_classes: nn.Sequential(nn.Conv2d(1, num_classes, 8), nn.Flatten())
imagenet = lambda num_classes: linear(64, 1000)
unknowns = lambda depth, width: None
forgot_return = lambda num_classes: None
instance = Net(4)
shared = lambda num_classes: nn.Sequential(instance)
"""


@pytest.fixture(autouse=True)
def mine(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text(MINE)


def build(text, channels=1, size=8):
    name, shape = f"mine.py:{text}", {"num_classes": 4, "size": size}
    return build_model(name, channels=input_channels(name, channels=channels, **shape), **shape)


@pytest.mark.parametrize("name", ["fitted", "renamed", "fixed", "open_ended:pixels=64", "lazy"])
def test_a_builder_gets_what_it_takes(name):
    model = build(name)
    assert model.training
    assert model(torch.randn(3, 1, 8, 8)).shape == (3, 4)


@pytest.mark.parametrize("wrap", ["logits", "tuple", "dict", "object", "aux"])
def test_a_colour_class_takes_grey_images_and_gives_its_logits(wrap, make_workload):
    workload = make_workload(model=f"mine.py:Net:width=5,wrap={wrap}")
    model, grey = workload.model(), make_workload().first_batch().images
    features = model.conv2(model.conv1(torch.cat([grey] * 3, 1)).relu()).relu()
    assert features.shape[1] == 5
    torch.testing.assert_close(model(workload.first_batch().images), model.fc(features.flatten(1)))


@pytest.mark.parametrize(
    ("text", "shape", "message"),
    [
        ("imagenet", {}, r"gives \(2, 1000\) .* shape \(2, 4\)"),
        ("Net:wrap=maps", {}, r"gives \(2, 4, 1, 1\)"),
        ("Net:wrap=none", {}, "gives NoneType"),
        ("Net:wrap=typo", {}, r"KeyError: 'typo' \(mine.py, line 15\)"),
        ("Net:width=wide", {}, r"TypeError.*\(mine.py, line 9\)"),
        ("Net", {"size": 9}, r"(?s)images of 9 px.*multiplied.*\(mine.py, line 14\).*--size"),
        ("grey", {"channels": 3}, "3-channel images.*to have 1 channels"),
        ("forgot_return", {}, "NoneType, not a torch.nn.Module"),
    ],
)
def test_a_model_that_does_not_fit_is_told_why(text, shape, message):
    with pytest.raises(UserError, match=message):
        build(text, **shape)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("net", "Did you mean 'Net'"),
        ("Net:widht=3", "Did you mean 'width'"),
        ("Net:num_classes=3", "Unknown .* 'num_classes'"),
        ("unknowns", "needs depth and width"),
        ("instance", "is a model"),
    ],
)
def test_a_mistake_in_the_name_shows_before_anything_is_built(text, message):
    with pytest.raises(UserError, match=message):
        check_model_name(f"mine.py:{text}")


def test_the_rule_and_its_baseline_never_share_layers():
    build("shared", channels=3)
    with pytest.raises(UserError, match="the same layers each time"):
        build("shared", channels=3)


@pytest.mark.parametrize(
    ("rule", "layers", "checked"),
    [
        ("topk:keep=0.5", [], ["conv1", "conv2"]),
        ("topk:keep=0.5", ["conv2"], ["conv2"]),
        ("compress_saved:bits=8", [], [""]),
        ("prune:ratio=0.5", [], []),
        ("dense:autocast=true", [], []),
    ],
)
def test_a_cell_measures_it_in_the_layout_that_view_allows(
    rule, layers, checked, make_jobs, environment, few_pairs
):
    (job,) = make_jobs(
        model="mine.py:Net:wrap=tuple", rule=rule, layers=layers, method="auto", measure="speed"
    )
    record = run_cell(job, None, Trainings(), environment)
    assert (record.status, record.reason, record.layout) == ("ok", "", "contiguous")
    assert list(record.methods) == checked
    assert record.speed


def test_a_model_with_no_hidden_layer_is_told_of_layers(make_jobs, environment):
    (job,) = make_jobs(model="mine.py:fixed", measure=[])
    assert "--layers" in run_cell(job, "contiguous", Trainings(), environment).reason
