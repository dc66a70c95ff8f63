"""What the methods with kernels of their own share."""

from abc import abstractmethod

import torch
from torch import Tensor

from regrad.core.ops import Gradients, Needs
from regrad.methods.base import Call, refuse_second_order
from regrad.methods.function import Function
from regrad.methods.own_backward import OwnBackward


class Fused(OwnBackward):
    """Autograd cannot differentiate a kernel, and create_graph shows only in the backward pass."""

    kernel: str  # as errors name it

    @abstractmethod
    def by_kernel(self, call: Call, grad: Tensor, needs: Needs) -> Gradients: ...

    def backward(self, call: Call, grad: Tensor, needs: Needs) -> Gradients:
        if torch.is_grad_enabled() and not call.by_name:
            return Function().backward(call, grad, needs)
        refuse_second_order(call.name, self.kernel)
        return self.by_kernel(call, grad, needs)
