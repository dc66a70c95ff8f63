"""Decorating with a context. It holds while the function's code runs, and not while that waits."""

import inspect
import types
from collections.abc import Callable, Generator
from contextlib import AbstractContextManager
from functools import wraps
from typing import Any

from regrad._torch.recomputation_scope import Scope


def decorate(function: Callable[..., Any], new_scope: Scope) -> Any:
    """Each call gets one context from `new_scope`, and enters it whenever it goes on."""

    def plain(*args: Any, **kwargs: Any) -> Any:
        with new_scope():
            return function(*args, **kwargs)

    def generator(*args: Any, **kwargs: Any) -> Any:
        return (yield from _stepped(function(*args, **kwargs), new_scope()))

    async def coroutine(*args: Any, **kwargs: Any) -> Any:
        return await _stepped(function(*args, **kwargs), new_scope())

    async def async_generator(*args: Any, **kwargs: Any) -> Any:
        items, scope = function(*args, **kwargs), new_scope()
        step = items.asend(None)
        while True:
            try:
                item = await _stepped(step, scope)
            except StopAsyncIteration:
                return
            try:
                step = items.asend((yield item))
            except BaseException as error:
                step = items.athrow(error)

    kinds: dict[Callable[[Any], bool], Any] = {
        inspect.isgeneratorfunction: generator,
        inspect.iscoroutinefunction: coroutine,
        inspect.isasyncgenfunction: async_generator,
    }
    return wraps(function)(next((kinds[test] for test in kinds if test(function)), plain))


@types.coroutine
def _stepped(steps: Any, scope: AbstractContextManager[Any]) -> Generator[Any, Any, Any]:
    resume, given = steps.send, None
    while True:
        try:
            with scope:
                item = resume(given)
        except StopIteration as stop:
            return stop.value
        try:
            resume, given = steps.send, (yield item)
        except BaseException as error:  # closing, too
            resume, given = steps.throw, error
