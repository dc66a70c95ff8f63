"""The values of settings that only torch knows. It is loaded when one is asked for."""

from regrad_bench.errors import UserError


def optimizers() -> list[str]:
    from regrad_bench.tasks.optimizers import OPTIMIZERS

    return list(OPTIMIZERS)


def check_device(device: str) -> None:
    import torch

    devices = ["cpu"]
    if accelerator := torch.accelerator.current_accelerator(check_available=True):
        indices = range(torch.accelerator.device_count())
        devices += [accelerator.type, *(f"{accelerator.type}:{index}" for index in indices)]
    if device not in devices:
        raise UserError(f"This machine has no device {device!r}. It has: {', '.join(devices)}.")
