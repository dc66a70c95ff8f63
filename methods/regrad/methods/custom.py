"""The base class of a user's own method, with guards against the mistakes that nothing shows."""

from abc import abstractmethod

from torch import Tensor

from regrad.core.ops import Gradients, Needs
from regrad.methods.base import OWN_CODE, Call, Job, refuse_second_order
from regrad.methods.own_backward import OwnBackward


class CustomMethod(OwnBackward):
    """Your own backward pass of Linear layers and convolutions: write `refusal` and `gradients`.

    `regrad.register_method` gives it a name, and `regrad.verify` checks it.
    """

    @abstractmethod
    def gradients(self, call: Call, grad: Tensor, needs: Needs) -> Gradients:
        """dL/dx, dL/dW and dL/db, from a dL/dy of shape (examples, channels, *positions).

        Each may be None unless `needs` asks for it. Leave `grad` and the call's tensors unchanged.
        """

    def why_not(self, job: Job) -> str | None:
        # In both cases the rule would work without ever reaching `gradients`.
        if not (job.gradient_rule or job.weight_rule):
            return "the rule acts around the layer's backward pass, which this method replaces"
        if job.gradient_rule and not job.stock:
            return OWN_CODE
        return super().why_not(job)

    def backward(self, call: Call, grad: Tensor, needs: Needs) -> Gradients:
        name = type(self).__name__
        refuse_second_order(call.name, name)
        # Others read these too, as a skip connection does dL/dy, and so does the reference.
        shared = {"grad": grad, "call.input": call.input, "call.weight": call.weight}
        versions = {key: tensor._version for key, tensor in shared.items()}
        found = self.gradients(call, grad, needs)
        for key, tensor in shared.items():
            if tensor._version != versions[key]:
                raise RuntimeError(f"layer {call.name!r}: {name} changes {key} in place")
        if not isinstance(found, tuple) or len(found) != len(needs):
            raise TypeError(
                f"{name}.gradients must return regrad.Gradients(input, weight, bias), "
                f"not {type(found).__name__}"
            )
        found = Gradients(*(g if needed else None for g, needed in zip(found, needs, strict=True)))
        shapes = call.input.shape, call.weight.shape, grad.shape[1:2]
        for key, gradient, needed, shape in zip(found._fields, found, needs, shapes, strict=True):
            if needed and gradient is None:  # autograd would take it for zeros
                raise ValueError(f"layer {call.name!r}: {name} gives the {key} no gradient")
            if gradient is not None and gradient.shape != shape:  # autograd would sum it to fit
                raise ValueError(
                    f"layer {call.name!r}: {name} gives the {key} a gradient of shape "
                    f"{tuple(gradient.shape)}; expected {tuple(shape)}"
                )
        return found
