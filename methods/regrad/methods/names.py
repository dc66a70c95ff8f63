"""The methods by the names that `method=` takes."""

from contextlib import ExitStack

from regrad.methods.base import Method
from regrad.methods.exact import Exact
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
    "exact": Exact(),
}
BUILT_IN = tuple(METHODS)


def method_names() -> list[str]:
    """List the names that `method=` takes.

    Returns:
        The built-in methods, whether or not this machine can run them, then yours, then "auto".

    Examples:
        >>> regrad.method_names()[3:]
        ['fused_cpu', 'fused_select', 'fused_cuda', 'exact', 'auto']
    """
    return [*METHODS, "auto"]


def register_method(name: str, method: Method) -> ExitStack:
    """Let `method=name` run a method of your own. `auto` never chooses it.

    Args:
        name: Its name. One that was registered before now means the new method.
        method: An instance of your subclass of `CustomMethod`.

    Returns:
        A context manager that undoes the registration. Ignore it to keep the method for good.

    Raises:
        ValueError: The name is that of a built-in method.
        TypeError: The name is not a string, or the method is no such instance.

    Examples:
        >>> class Stock(regrad.CustomMethod):
        ...     def refusal(self, job):
        ...         return None
        ...
        ...     def gradients(self, call, grad, needs):
        ...         return call.op.backward(grad, call.input, call.weight, needs)
        >>> with regrad.register_method("stock", Stock()):
        ...     regrad.method_names()[-2:]
        ['stock', 'auto']
    """
    if not isinstance(name, str):
        raise TypeError(f"register_method takes a name and then the method, not {name!r} first")
    if name in (*BUILT_IN, "auto"):
        raise ValueError(f"{name!r} is a built-in method; choose another name")
    if not isinstance(method, Method):
        raise TypeError(
            f"method must be an instance of your subclass of regrad.CustomMethod, not {method!r}"
        )
    undo = ExitStack()
    if name in METHODS:
        undo.callback(METHODS.update, {name: METHODS[name]})
    else:
        undo.callback(METHODS.pop, name, None)
    METHODS[name] = method
    return undo
