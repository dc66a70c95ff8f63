"""Batches of any structure, which are the same for a rule and its dense baseline."""

import random
from collections import UserDict, namedtuple
from dataclasses import dataclass, replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torchvision import tv_tensors

from regrad_bench.measure.memory import footprint
from regrad_bench.tasks.structures import copy_with, distinct_tensors


@dataclass(frozen=True, slots=True)
class Slotted:
    x: torch.Tensor


@pytest.mark.parametrize(
    ("wrap", "unwrap"),
    [
        (lambda x: x, lambda batch: batch),
        (lambda x: ["text", {3: (None, x)}], lambda batch: batch[1][3][1]),
        (namedtuple("Named", "x"), lambda batch: batch.x),
        (Slotted, lambda batch: batch.x),
        (lambda x: UserDict(x=x), lambda batch: batch["x"]),
        (lambda x: SimpleNamespace(x=x, a=np.ones(2), s={"a"}), lambda batch: batch.x),
        (lambda x: [tv_tensors.Mask(x)], lambda batch: batch[0]),
    ],
)
def test_tensors_are_found_and_replaced_in_any_structure(wrap, unwrap):
    batch = wrap(torch.ones(2, 2))
    copied = copy_with(batch, distinct_tensors(batch), lambda x: x + 1)
    assert type(copied) is type(batch)
    assert (unwrap(batch).sum(), unwrap(copied).sum()) == (4, 8)


def test_a_loss_may_spoil_its_batch(task_job):
    workload = task_job("""
        def collate(self, examples):  # views of the Dataset's own tensors
            return {"examples": examples, "scale": numpy.ones(1)}
        def loss(self, model, batch):
            batch["scale"] *= 2
            pairs = [(each.pop("x").mul_(3).unsqueeze_(0), each["y"]) for each in batch["examples"]]
            return sum((model(x) - y) ** 2 for x, y in pairs) * batch.pop("scale").item()
        metric = regrad_bench.Task.metric
    """).workload()
    model, train = workload.model(), workload.data.train
    x, y = (torch.stack([train.dataset[i][key] for i in range(8)]) for key in "xy")
    batch = workload.batch(train, torch.arange(8))
    losses = [batch.loss_of(model) for _ in range(3)]
    sum(losses).backward()  # no call has written to what an earlier one saved
    losses.append(workload.batch(train, torch.arange(8)).loss_of(model))
    wanted = 2 * (model(3 * x)[:, 0] - y).square().sum()
    torch.testing.assert_close(torch.stack(losses), wanted.expand(4))


def test_the_batch_does_not_count_towards_a_steps_memory(task_job):
    workload = task_job("""
        def collate(self, examples):
            return super().collate(examples) | {"large": torch.zeros(250_000)}
    """).workload()
    assert footprint(workload.model(), workload.first_batch()).peak_bytes < 100_000


def test_floats_take_the_cells_dtype_and_layout_and_the_rest_stays(task_job):
    job = task_job(
        """
        def collate(self, examples):
            more = {"images": torch.ones(1, 2, 3, 3), "ids": torch.arange(2), "names": ["a"]}
            return super().collate(examples) | more
        def loss(self, model, batch):
            self.seen = batch
            return super().loss(model, batch)
        """,
        dtype="float64",
    )
    workload = replace(job.workload(), layout="channels_last")
    assert workload.first_batch().loss_of(workload.model()).dtype == torch.float64
    seen = workload.task.task.seen
    assert seen["images"].is_contiguous(memory_format=torch.channels_last)
    assert (seen["ids"].dtype, seen["names"]) == (torch.int64, ["a"])


@pytest.mark.parametrize(
    "draw",
    [
        "torch.rand(()).item()",
        "random.random()",
        "numpy.random.rand()",
        "self.steps[0].numpy.random()",
        "self.steps[0].python.random()",
        "torch.rand((), generator=self.steps[0].torch).item()",
    ],
)
def test_random_transforms_depend_on_the_seed_and_the_epoch_alone(task_job, draw):
    body = f"""
        class Transform:
            def __init__(self):
                self.numpy, self.python = numpy.random.default_rng(), random.Random()
                self.torch = torch.Generator()
        class Noise:
            def __len__(self): return 1
            def __getitem__(self, index): return {draw}
        def data(self):
            (noise := self.Noise()).steps = [self.Transform()]
            return noise, noise, noise
        def loss(self, model, batch): return model[0].bias.sum() * 0 + batch[0]
        metric = regrad_bench.Task.metric
    """
    workload = task_job(body, batch=1).workload()
    model = workload.model()

    def drawn(seed):
        order, values = torch.Generator().manual_seed(seed), []
        for _ in range(3):
            torch.rand(1), random.random(), np.random.rand()  # as a rule may
            state = torch.get_rng_state()
            batch = workload.batch(workload.data.train, workload.epoch(order)[0])
            assert torch.equal(torch.get_rng_state(), state)
            values.append(batch.loss_of(model).item())
        return values

    assert drawn(0) == drawn(0)
    assert len({*drawn(0), *drawn(1)}) == 6
