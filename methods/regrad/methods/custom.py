"""The base class of a user's own method, with guards against the mistakes that nothing shows."""

from abc import abstractmethod

from torch import Tensor

from regrad.core.ops import Gradients, Needs
from regrad.core.ownership import copy_if_shared, new_alias
from regrad.methods.base import OWN_CODE, Call, Job, refuse_second_order
from regrad.methods.own_backward import OwnBackward


class CustomMethod(OwnBackward):
    """The base class for your own backward pass of Linear layers and convolutions.

    Write `refusal` and `gradients`, name the method with `register_method`, and check it with
    `verify`. It runs under `TopK`, `Sample` and `PrunedWeights`. regrad handles empty batches, and
    refuses `row_sparse` and `create_graph=True`.

    Examples:
        >>> class Mine(regrad.CustomMethod):
        ...     def refusal(self, job):
        ...         return None if job.is_linear else "it takes only Linear layers"
        ...
        ...     def gradients(self, call, grad, needs):
        ...         kept = call.select(grad)
        ...         for_x, for_w = kept.input.of(grad), kept.weight.of(grad)
        ...         bias = (grad if call.exact_bias else for_w).sum(0)
        ...         return regrad.Gradients(for_x @ call.weight, for_w.T @ call.input, bias)
        >>> layer, x = nn.Linear(4, 8), torch.randn(3, 4)
        >>> with regrad.register_method("mine", Mine()):
        ...     regrad.verify(layer, regrad.TopK(k=2), x, method="mine").ok
        True
    """

    @abstractmethod
    def gradients(self, call: Call, grad: Tensor, needs: Needs) -> Gradients:
        """Compute dL/dx, dL/dW and dL/db. Leave `grad` and the call's tensors unchanged.

        Args:
            call: The layer's tensors, its rule and its stock backward pass.
            grad: dL/dy, of shape (examples, channels, *positions).
            needs: Which gradients are wanted.

        Returns:
            The gradients. Each may be None unless `needs` asks for it. A missing or misshapen
            one, or a tensor changed in place, makes the backward pass raise. One that lies in
            memory which the method keeps, such as a workspace, is copied.
        """

    def why_not(self, job: Job) -> str | None:
        # In both cases the rule would work without ever reaching `gradients`.
        if not (job.gradient_rule or job.weight_rule):
            return "the rule acts around the layer's backward pass, which this method replaces"
        if job.gradient_rule and not job.stock:
            return OWN_CODE
        return super().why_not(job)

    def backward(self, call: Call, grad: Tensor, needs: Needs) -> Gradients:
        """Call `gradients`, and copy what a later call could overwrite."""
        aliases = [*map(new_alias, self._checked_gradients(call, grad, needs))]
        return Gradients(*map(copy_if_shared, aliases))

    def _checked_gradients(self, call: Call, grad: Tensor, needs: Needs) -> Gradients:
        """Raise for the mistakes that autograd would let through."""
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
