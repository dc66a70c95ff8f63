"""What a user would try instead of a rule. A baseline stands in a cell where a rule would."""

from dataclasses import dataclass

import torch
from torch import nn

from regrad_bench.treatments.baselines.checkpointing import checkpoint_blocks


@dataclass(frozen=True)
class Dense:
    """Stock autograd: as it is, under bfloat16 autocast, compiled, or with checkpointing."""

    autocast: bool = False
    compile: bool = False
    checkpoint: bool = False

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if not isinstance(value, bool):
                raise TypeError(f"{name} must be true or false, not {value!r}")

    def attach(self, model: nn.Module) -> None:
        if self.checkpoint:
            checkpoint_blocks(model)
        if self.autocast:
            autocast = torch.autocast(next(model.parameters()).device.type, torch.bfloat16)
            model.forward = autocast(model.forward)
            # The loss stays in float32. As a hook, this follows the one that finds a user's logits.
            model.register_forward_hook(lambda _, images, logits: logits.float())
        if self.compile:
            model.compile()
