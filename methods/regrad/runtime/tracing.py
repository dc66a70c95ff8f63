"""Tracers, which would record a layer without its rule."""

from regrad._torch.compiler import is_tracing
from regrad.core.layers import label
from regrad.errors import Unsupported


def refuse_tracing(name: str, *, always: bool = False) -> None:
    if always or is_tracing():
        raise Unsupported(
            f"layer {label(name)!r} has a rule, which an exported or traced graph cannot hold. "
            "Remove or pause the rule first"
        )
