"""torch's settings for the whole process, as a cell needs them."""

import torch

from regrad_bench.errors import UserError


def set_up_torch(threads: int) -> None:
    """For one piece of work in a worker, before its first step."""
    torch.set_num_threads(threads)
    torch.backends.cudnn.benchmark = True  # cuDNN keeps its first choice
    # After eight versions of a function torch runs it eagerly, and each model can need its own.
    torch.compiler.reset()
    torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit


def check_threads(threads: int) -> None:
    """What a plug-in sets as it loads or builds is undone. What it sets in a step cannot be."""
    if (now := torch.get_num_threads()) != threads:
        raise UserError(
            f"A plug-in set torch's threads to {now} during a step, and the run has {threads}. "
            "Leave that to --threads."
        )
