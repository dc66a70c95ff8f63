"""The gradients of one call of one layer."""

from dataclasses import dataclass, field

from torch import Tensor

GradientsByName = dict[str, Tensor | None]


@dataclass(frozen=True, eq=False)
class CallRecord:
    """The gradients of one call of a layer, for each tensor that it returned and took.

    A gradient is None if the tensor needs none, or if none reached it. The tensors themselves are
    kept with `activations=True`.
    """

    grad_outputs: GradientsByName
    grad_inputs: GradientsByName
    outputs: dict[str, Tensor] = field(default_factory=dict)
    inputs: dict[str, Tensor] = field(default_factory=dict)

    @property
    def output(self) -> Tensor | None:
        """A copy of the first tensor that the call returned."""
        return next(iter(self.outputs.values()), None)

    @property
    def input(self) -> Tensor | None:
        """A copy of the call's first tensor argument, as it was before the call."""
        return next(iter(self.inputs.values()), None)

    @property
    def grad_output(self) -> Tensor | None:
        """dL/dy, for the first tensor that the call returned."""
        return next(iter(self.grad_outputs.values()), None)

    @property
    def grad_input(self) -> Tensor | None:
        """This call's own part of dL/dx, for its first tensor argument."""
        return next(iter(self.grad_inputs.values()), None)


Calls = dict[str, list[CallRecord]]
