"""Where models that were saved by an earlier release look for regrad's objects."""

import sys
from types import ModuleType
from typing import Any

from regrad.compression import CompressSaved
from regrad.runtime.handle import Handle


def _nothing(*_: object) -> None:
    """The empty forward hook that a copy made under `StraightThrough` used to keep."""


_MOVED: dict[str, Any] = {
    "regrad.reach": _nothing,
    "regrad.handle": Handle,  # of a model that holds its own handle, and so its rule
    "regrad.rules.compress_saved": CompressSaved,
}
for _module, _found in _MOVED.items():
    sys.modules[_module] = ModuleType(_module)
    setattr(sys.modules[_module], _found.__name__, _found)
