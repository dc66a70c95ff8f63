"""A plug-in's digests, as a record keeps them."""

from collections.abc import Callable
from hashlib import scrypt

import torch

from regrad_bench.core.hashing import of_values
from regrad_bench.core.paths import typed_path
from regrad_bench.core.private_settings import private_settings
from regrad_bench.plugins.code import code_of_file, code_of_module
from regrad_bench.plugins.contents import contents_of
from regrad_bench.plugins.loading import file_of, find_plugin, group_of, installed, split_name


def plugin_digests(kind: str, text: str, build: Callable[[], object]) -> dict[str, str]:
    """Of the code, and of what `build` makes with it."""
    with torch.random.fork_rng([]):  # a file may draw numbers as it is imported
        torch.default_generator.manual_seed(0)
        builder = find_plugin(kind, split_name(text)[0], ())
    digests = code_digests(group_of(kind), text) | {
        "weights or configuration": contents_of(build, builder)
    }
    if hidden := private_settings(text):
        # Slow, and too short to confirm a guess at a password.
        digest = scrypt(ascii(hidden).encode(), salt=b"regrad", n=2**14, r=8, p=1, dklen=3)
        digests["hidden settings"] = digest.hex()
    return digests


def code_digests(group: str, text: str) -> dict[str, str]:
    if file := file_of(text):
        return code_of_file(typed_path(file))
    entry = installed(group)[split_name(text)[0]]
    return {"entry point": of_values([entry.value])} | code_of_module(entry.module)
