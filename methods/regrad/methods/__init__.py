"""How autograd is made to compute a rule: one mechanism a file."""

from regrad.methods.base import Method
from regrad.methods.function import Function
from regrad.methods.fused_cpu import FusedCpu, FusedSelect
from regrad.methods.fused_cuda import FusedCuda
from regrad.methods.hooks import Hooks
from regrad.methods.saved_tensors import SavedTensors

METHODS: dict[str, Method] = {
    "hooks": Hooks(),
    "function": Function(),
    "saved_tensors": SavedTensors(),
    "fused_cpu": FusedCpu(),
    "fused_select": FusedSelect(),
    "fused_cuda": FusedCuda(),
}


def method_names() -> list[str]:
    """Every name that `method=` takes."""
    return [*METHODS, "auto"]
