"""The methods for `Int8`, and where its kernels are faster than the stock layer."""

from regrad.methods.auto import OWN_METHODS, RANKINGS, Choice
from regrad.methods.base import Job
from regrad.methods.exact import Exact
from regrad.methods.int8 import Int8Function
from regrad.rules import Int8

OWN_METHODS.register(Int8)({"function": Int8Function(), "exact": Exact()})

FEWEST_CHANNELS = 32


@RANKINGS.register(Int8)
def _by_speed(rule: Int8, job: Job) -> list[Choice]:
    return [Choice("exact", f"no 8-bit kernel is known to be faster on {job.device.type}")]
