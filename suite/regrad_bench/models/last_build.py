"""A cell builds one model from one seed again and again, and a copy takes a tenth of the time."""

from collections.abc import Callable
from copy import deepcopy
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

MOST_BYTES = 2**29  # of a model that is kept, beside the two that a trial needs


class _Build(NamedTuple):
    key: object
    model: nn.Module
    random_state: Tensor  # as the build left it


_last: _Build | None = None


def built_once(build: Callable[..., nn.Module], *args: Any, **kwargs: Any) -> nn.Module:
    """A new model and a random state as from `build`, which may draw only on the CPU."""
    global _last
    defaults = torch.get_default_dtype(), torch.get_default_device()
    key = build, args, kwargs, defaults, torch.get_rng_state().tolist()
    if _last and _last.key == key:
        torch.set_rng_state(_last.random_state)
        return deepcopy(_last.model)
    _last = None
    model = build(*args, **kwargs)
    if all(p.is_cpu for p in model.parameters()) and _bytes(model) <= MOST_BYTES:
        _last = _Build(key, deepcopy(model), torch.get_rng_state())
    return model


def _bytes(model: nn.Module) -> int:
    return sum(parameter.nbytes for parameter in model.parameters())
