"""Settings that a kind of task has no use for."""

import pytest

from regrad_bench.errors import UserError

RANDOM_TENSORS = {"data": "random-tensors"}
ATTACK = {"victims": "other", "measure": "transfer"}


@pytest.mark.parametrize(
    ("flags", "key", "value"),
    [
        (RANDOM_TENSORS, "per_class", 5),
        (RANDOM_TENSORS, "budgets", [0.5]),
        (RANDOM_TENSORS | {"model": "vgg11_bn", "measure": "speed"}, "task", "cnn-scratch"),
        (ATTACK, "task", "mine.py:Mine"),
        (ATTACK, "test_per_class", 5),
        (ATTACK, "tune", [2]),
        (ATTACK, "head_lr", 0.1),
    ],
)
def test_a_setting_that_would_only_be_recorded_is_refused(make_jobs, flags, key, value):
    with pytest.raises(UserError, match=f"Leave out {key}\\.$"):
        make_jobs(**flags, **{key: value})
