"""Mixed precision."""

import torch
from torch import nn


def run_in_bfloat16(model: nn.Module) -> None:
    autocast = torch.autocast(next(model.parameters()).device.type, torch.bfloat16)
    model.forward = autocast(model.forward)
    # The loss stays in float32. As a hook, this follows the one that finds a user's logits.
    model.register_forward_hook(lambda _, args, output: _in_float32(output))


def _in_float32(output: object) -> object:
    return output.float() if isinstance(output, torch.Tensor) else output
