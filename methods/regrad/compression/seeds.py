"""Seeds that follow `torch.manual_seed` and take no random number from the model."""

import hashlib
from functools import cache
from random import Random

import torch

from regrad.errors import Unsupported

# In the CPU generator's state, the Mersenne Twister's first word follows a header of 24 bytes.
# Whenever Python can see that word, it has been drawn, and only its top bit will be read again.
_FIRST_WORD, _UNREAD_BITS = 3, 2**31 - 1


def next_seeds() -> Random:
    """A new stream of seeds at each call, and the same streams again from the same state.

    Drawing a seed would shift dropout's numbers. A count of our own would outlive `manual_seed`,
    and differ when checkpointing repeats a forward pass. So the count of calls is kept in bits of
    the generator's state that no random number depends on.
    """
    if not _counting_is_harmless():
        raise Unsupported(
            f"torch {torch.__version__} has a random generator that CompressSaved(bits=...) does "
            "not know. Use keep=, or another version of torch"
        )
    return Random(hashlib.sha256(_count(torch.default_generator)).digest())


def _count(generator: torch.Generator) -> bytes:
    words = generator.get_state().view(torch.int64)
    first = int(words[_FIRST_WORD])
    words[_FIRST_WORD] = first & ~_UNREAD_BITS | first + 1 & _UNREAD_BITS
    generator.set_state(words.view(torch.uint8))
    return repr(words.tolist()).encode()


@cache
def _counting_is_harmless() -> bool:
    counted, plain = torch.Generator(), torch.Generator()
    return all(
        _count(counted) != _count(counted)
        and torch.equal(*(torch.rand(700, generator=g, device="cpu") for g in (counted, plain)))
        for _ in range(2)
    )
