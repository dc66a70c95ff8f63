"""Write captured gradients to `.grad`, without undoing what was done to it since backward."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from weakref import ref

import torch
from torch import Tensor, nn

from regrad.errors import near


@dataclass(frozen=True)
class Snapshot:
    """What a parameter's `.grad` held when the capture last read or wrote it."""

    value: Tensor
    parameter_id: int
    source: Callable[[], Tensor | None]

    @staticmethod
    def of(parameter: Tensor) -> "Snapshot":
        assert parameter.grad is not None
        return Snapshot(parameter.grad.detach().clone(), id(parameter), ref(parameter.grad))


def assign(model: nn.Module, params: Mapping[str, Tensor], snapshots: dict[str, Snapshot]) -> None:
    parameters = _parameters_for(model, params)
    own = {
        name: snapshot
        for name, parameter in parameters.items()
        if (snapshot := snapshots.get(name)) and snapshot.parameter_id == id(parameter)
    }
    grads = {name: grad for name in own if (grad := parameters[name].grad) is not None}
    kept = _unscaled_or_clipped(params, own, grads)
    # Fused optimizers need a gradient to have its parameter's memory layout.
    copies = {
        name: grad.detach().clone()
        if (grad := params[name]).is_sparse
        else torch.empty_like(parameter).copy_(grad.detach())
        for name, parameter in parameters.items()
        if name not in kept
    }
    for name, copy in copies.items():
        parameters[name].grad = copy
        if name in own:
            snapshots[name] = Snapshot.of(parameters[name])


def _unscaled_or_clipped(
    params: Mapping[str, Tensor], snapshots: Mapping[str, Snapshot], grads: Mapping[str, Tensor]
) -> list[str]:
    """The gradients to leave as they are. Cleared ones, and a later pass's, can be replaced."""
    changed = [
        name
        for name, grad in grads.items()
        if grad.any() and not _same(grad, snapshots[name].value)
    ]
    if all(_shrunk(grads[name], snapshots[name].value) for name in changed):
        # Zeros look the same after unscaling, but an edit of them would stay scaled.
        doubtful = [name for name in grads if name in changed or not grads[name].any()]
        edited = [name for name in doubtful if not _same(params[name], snapshots[name].value)]
        if changed and edited:
            raise ValueError(
                f"params[{edited[0]!r}] was edited, and the model's gradients were unscaled or "
                "clipped after backward, which assign would undo. Assign first"
            )
        return changed
    for name in changed:
        if grads[name] is snapshots[name].source():
            raise ValueError(
                f"the gradient of {name!r} was changed in place after backward, which assign "
                "would undo. Assign first; or, to discard the change, call zero_grad() first"
            )
    return []


def _same(one: Tensor, other: Tensor) -> bool:
    if (one.shape, one.dtype, one.device) != (other.shape, other.dtype, other.device):
        return False
    return torch.allclose(one.to_dense(), other.to_dense(), 0, 0, equal_nan=True)


def _shrunk(now: Tensor, before: Tensor) -> bool:
    """Whether no entry has grown or changed its sign. NaN, as after an overflow, has not."""
    if now.shape != before.shape:
        return False
    now, before = now.to_dense(), before.to_dense().to(now)
    turned = (now.sgn() * before.sgn().conj()).real < 0
    return not (turned | (now.abs() > before.abs())).any()


def _parameters_for(model: nn.Module, params: Mapping[str, Tensor]) -> dict[str, nn.Parameter]:
    named = dict(model.named_parameters(remove_duplicate=False))
    names: dict[nn.Parameter, str] = {}
    for name, grad in params.items():
        if name not in named:
            raise ValueError(f"the model has no parameter {name!r}. {near(str(name), named)}")
        if (first := names.setdefault(named[name], name)) != name:
            raise ValueError(f"{first!r} and {name!r} are one parameter; keep one of them")
        _check_fit(name, grad, named[name])
    return {name: parameter for parameter, name in names.items()}


def _check_fit(name: str, grad: object, parameter: Tensor) -> None:
    if not isinstance(grad, Tensor):
        raise TypeError(f"the gradient for {name!r} is a {type(grad).__name__}; expected a tensor")
    if not parameter.requires_grad:
        raise ValueError(f"{name!r} is frozen in this model; delete it from params to skip it")
    for what, found, expected in (
        ("shape", list(grad.shape), list(parameter.shape)),
        ("dtype", grad.dtype, parameter.dtype),
        ("device", grad.device, parameter.device),
    ):
        if found != expected:
            raise ValueError(f"the gradient for {name!r} has {what} {found}; expected {expected}")
