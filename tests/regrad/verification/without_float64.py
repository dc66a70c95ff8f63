"""`verify` on torch's lazy device, made to refuse float64 as MPS does.

It needs a process of its own, since a device must be there before the first backward pass.
"""

import torch
from torch import nn
from torch._lazy import ts_backend
from torch.overrides import TorchFunctionMode

import regrad


class NoFloat64(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if torch.is_tensor(result) and result.dtype == torch.float64 and not result.is_cpu:
            raise TypeError(f"{function} made a float64 tensor on {result.device}")
        return result


ts_backend.init()
model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4)).to("lazy")
for rule in (
    regrad.TopK(keep=0.5),
    regrad.Transform(lambda grad, _: 2 * grad, "weight_grad"),
    regrad.StraightThrough(torch.sign, clip=0.3),
):
    with NoFloat64():
        report = regrad.verify(model, rule, torch.randn(3, 4).to("lazy"))
    assert report.ok and report.max_error > 0, report
