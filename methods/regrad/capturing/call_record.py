"""The gradients of one call of one layer."""

from dataclasses import dataclass, field

from torch import Tensor

GradientsByName = dict[str, Tensor | None]


@dataclass(frozen=True, eq=False)
class CallRecord:
    """The gradients of one call of a layer, for each tensor that it returned and took.

    The dicts also cover tensors in tuples, dicts and dataclasses, under paths such as "output.0",
    "output.logits" or an argument's name. A gradient is None if autograd did not compute it: under
    `no_grad`, for an unused output, or for a first layer's input without `activations=True`.

    Attributes:
        grad_outputs: dL/dy for each output, as it arrives, before any rule on the layer.
        grad_inputs: This call's own part of dL/dx for each input, after any rule. What a skip
            connection or another layer sends to the input is left out.
        outputs: With `activations=True`, a copy of each output.
        inputs: With `activations=True`, a copy of each input.

    Examples:
        >>> model = nn.Sequential(nn.ReLU())
        >>> with regrad.capture(model, nn.ReLU, activations=True) as c:
        ...     (3 * model(torch.tensor([-1.0, 2.0]))).sum().backward()
        >>> (record,) = c["0"]
        >>> record.output, record.grad_output, record.grad_input
        (tensor([0., 2.]), tensor([3., 3.]), tensor([0., 3.]))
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
