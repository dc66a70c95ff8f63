"""Process groups, and parameters that FSDP2 or tensor parallelism has split among their ranks."""

import sys
from typing import Any

from torch import Tensor, distributed


def in_process_group() -> bool:
    return distributed.is_available() and distributed.is_initialized()


def is_sharded(tensor: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")  # slow to import, and else there is none
    return module is not None and isinstance(tensor, module.DTensor)


def local_shard(tensor: Any) -> Tensor:
    """This rank's part, sharing its memory; all of a plain tensor."""
    return tensor.detach().to_local() if is_sharded(tensor) else tensor.detach()


def local_shard_like(whole: Tensor, like: Any) -> Tensor:
    """The entries of `whole`, which broadcasts to `like`, that go with this rank's part of it."""
    if not is_sharded(like):
        return whole
    from torch.distributed.tensor import distribute_tensor

    whole = whole.expand(like.shape).contiguous()
    return local_shard(
        distribute_tensor(whole, like.device_mesh, like.placements, src_data_rank=None)
    )
