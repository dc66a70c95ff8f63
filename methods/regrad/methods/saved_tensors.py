"""`saved_tensors_hooks`: the stock backward pass runs, and reads another weight."""

from typing import NamedTuple

from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from regrad._torch.autograd import outer_hooks
from regrad.core.ops import LinearOp
from regrad.core.tensors import alias, check_version
from regrad.methods.base import Call, Job, Method, masked, refuse_second_order


class _Packed(NamedTuple):
    tensor: Tensor
    version: int
    mask: Tensor | None


class SavedTensors(Method):
    def refusal(self, job: Job) -> str | None:
        if job.gradient_rule:
            return "it changes what backward reads, and dL/dy is not a saved tensor"
        if not job.weight_rule:
            return "it changes only the weight that backward reads"
        return None

    def run(self, call: Call) -> Tensor:
        name, mask = call.name, call.weight_mask
        if mask is None or not call.input.requires_grad:
            return call.op.forward(call.input, call.weight, call.bias)
        if isinstance(call.op, LinearOp):
            mask = mask.T  # Linear saves the transposed weight

        # The op saves its input and its weight, nothing else. Shapes and pointers can coincide,
        # so the input is told by the identity of an alias that nobody else holds.
        x = alias(call.input)
        input_id = id(x)
        around = outer_hooks()  # CompressSaved's, say, which still gets the input

        def pack(tensor: Tensor) -> object:
            if id(tensor) != input_id:
                return _Packed(tensor.detach(), tensor._version, mask)
            return around[0](tensor) if around else _Packed(tensor.detach(), tensor._version, None)

        def unpack(packed: object) -> Tensor:
            refuse_second_order(name, "saved_tensors")
            if not isinstance(packed, _Packed):
                return around[1](packed)
            check_version(name, packed.tensor, packed.version)
            return masked(packed.tensor, packed.mask)

        with saved_tensors_hooks(pack, unpack):
            return call.op.forward(x, call.weight, call.bias)
