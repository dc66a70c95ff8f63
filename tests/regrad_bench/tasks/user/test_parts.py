"""A task whose loss calls the model's parts, and never the model."""

import pytest
import torch

from regrad_bench.errors import UserError
from regrad_bench.measure.training import Variant, train
from regrad_bench.treatments.dense import Dense

BY_PARTS = """
def loss(self, model, batch):
    return self.metric(model, batch).square().mean()
def metric(self, model, batch):
    return (model[2](model[1](model[0](batch["x"])))[:, 0] - batch["y"]).abs()
"""


@pytest.mark.parametrize(
    ("flags", "attach", "dtype"),
    [
        ({}, None, torch.float32),
        ({"autocast": True}, None, torch.bfloat16),
        ({}, Dense(autocast=True).attach, torch.bfloat16),
    ],
)
def test_autocast_reaches_them(task_job, flags, attach, dtype):
    workload, seen = task_job(BY_PARTS, **flags).workload(), []
    model, batch = workload.model(attach), workload.first_batch()
    model[0].register_forward_hook(lambda _, args, output: seen.append(output.dtype))
    batch.loss_of(model), batch.metric_of(model)
    assert seen == [dtype] * 2


def test_compiling_is_refused_since_it_would_not(task_job):
    with pytest.raises(UserError, match=r"never calls model\(...\)"):
        task_job(BY_PARTS, compile=True).workload()
    with pytest.raises(UserError, match=r"mine.py"):
        task_job(BY_PARTS).workload().model(Dense(compile=True).attach)


def test_a_loss_that_draws_is_not_shifted_by_timing_or_by_finding_the_head(task_job):
    body = """
    def loss(self, model, batch):
        return Base.loss(self, model, batch) * (random.random() + numpy.random.rand())
    """
    plain = train(task_job(body, lr=0.01).workload(), None, Variant(1))
    workload = task_job(body, lr=0.01, head_lr=0.01, budgets=[0.5]).workload()
    for attach in (None, lambda _: None):
        assert train(workload, attach, Variant(1)).curve == plain.curve
