import pytest
import torch
from torch import nn

from regrad_bench.errors import UserError
from regrad_bench.treatments.catalog import build_rule, parse_rule


def frozen_by(globs):
    stem = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
    model = nn.Sequential(stem, nn.Linear(4, 2))
    build_rule(parse_rule(f"dense:freeze={globs}")).attach(model)
    return model


@pytest.mark.parametrize(
    ("globs", "trained"),
    [
        ("0", "1.weight 1.bias"),
        ("0.1.*", "0.0.weight 0.0.bias 1.weight 1.bias"),
        ("*.weight", "0.0.bias 0.1.bias 1.bias"),
        ("0.? | 1.bias", "1.weight"),
    ],
)
def test_a_glob_names_parameters_or_their_modules(globs, trained):
    (model := frozen_by(globs))(torch.randn(3, 4)).sum().backward()
    assert [name for name, p in model.named_parameters() if p.grad is not None] == trained.split()


def test_a_frozen_stem_has_no_graph_and_its_batch_norm_follows_the_data():
    stem = frozen_by("0")[0]
    assert stem(torch.randn(3, 4)).grad_fn is None
    assert stem[1].running_mean.any()


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        ("dense:freeze=conv1|cnv2", "cnv2.*conv2"),
        ("stop+dense:freeze=*", "no parameter to train"),
        ("dense:freeze=1.10", r"write 1\.2\.\*"),
    ],
)
def test_a_bad_glob_is_refused_before_anything_runs(rule, message, make_jobs):
    with pytest.raises(UserError, match=message):
        make_jobs(model="small_cnn", rule=rule)
