"""A user's code must give a new model at each call."""

from weakref import WeakSet

from torch import nn

_seen: WeakSet[nn.Module] = WeakSet()  # the layers with parameters of every model so far


def reuse_problem(model: nn.Module, builder: str) -> str:
    """Empty if all its layers are new. `builder` is "function" or "method", for the message."""
    layers = [layer for layer in model.modules() if list(layer.parameters(recurse=False))]
    if any(layer in _seen for layer in layers):
        return (
            "gives the same layers each time, so the rule and its dense baseline would share "
            f"them. Create them inside the {builder}, or return a copy.deepcopy."
        )
    _seen.update(layers)
    return ""
