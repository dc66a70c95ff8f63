"""Methods as text: `fused_cpu`, or a user's own, `mine.py:MyMethod:block=4`."""

from contextlib import AbstractContextManager, nullcontext

import regrad
from regrad_bench.errors import UserError
from regrad_bench.plugins.arguments import settings_for
from regrad_bench.plugins.loading import call_plugin, find_plugin, plugin_name, split_name


def method_plugin(text: str) -> str | None:
    return plugin_name("method", text, regrad.method_names())


def check_method(text: str) -> None:
    if text not in regrad.method_names():
        build_method(text)


def method_in_use(name: str, text: str) -> AbstractContextManager[object]:
    """A block in which the library knows the method of this text by `name`."""
    if text in regrad.method_names():
        return nullcontext()
    return regrad.register_method(name, build_method(text))


def build_method(text: str) -> regrad.CustomMethod:
    where, (name, rest) = f"Method {text!r}", split_name(text)
    if name in regrad.method_names():
        raise UserError(f"{where}: {name} takes no settings.")
    builder = find_plugin("method", name, regrad.method_names())
    method = call_plugin(where, builder, settings_for(builder, where, name, rest))
    if not isinstance(method, regrad.CustomMethod):
        raise UserError(f"{where} gives {type(method).__name__}, not a regrad.CustomMethod.")
    return method
