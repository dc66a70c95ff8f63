"""The input projections of `nn.MultiheadAttention`, which are parameters with no module."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn


class InProjection(nn.Linear):
    """A Linear layer whose weight and bias are the attention module's. It is in no model.

    Users' saved models name this class.
    """

    attention: nn.MultiheadAttention

    def __init__(self, attention: nn.Module, key: str) -> None:
        nn.Module.__init__(self)
        vars(self)["attention"] = attention  # not as a child
        self.key = key
        self.attributes = {"weight": f"{key}_weight", "bias": "in_proj_bias"}

    def __getattr__(self, name: str) -> Any:
        if name in ("weight", "bias"):
            return getattr(self.attention, self.attributes[name])
        if name in ("out_features", "in_features"):
            return self.weight.shape[name == "in_features"]
        return super().__getattr__(name)

    def named_parameters(self, *_: Any, **__: Any) -> Iterator[tuple[str, nn.Parameter]]:
        for name, attribute in self.attributes.items():
            if isinstance(parameter := self.attention._parameters.get(attribute), Tensor):
                yield name, parameter


def projections_of(attention: nn.MultiheadAttention) -> dict[str, InProjection]:
    keys = ("in_proj",) if attention._qkv_same_embed_dim else ("q_proj", "k_proj", "v_proj")
    # A subclass may have real layers by these names.
    return {key: InProjection(attention, key) for key in keys if key not in attention._modules}
