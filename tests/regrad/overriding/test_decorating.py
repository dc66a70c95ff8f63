"""A decorated generator or coroutine has the override while it runs, and its caller never does."""

import asyncio
import inspect

import pytest
import torch

import regrad


def times(factor):
    return regrad.override({torch.round: lambda grad, x: factor * grad})


def slope():
    x = torch.ones(1, requires_grad=True)
    x.round().backward()
    return x.grad.item()


def test_a_generator_takes_values_and_errors_and_returns():
    @times(2)
    def steps():
        given = yield slope()
        try:
            yield given * slope()
        except KeyError:
            return slope()

    assert inspect.isgeneratorfunction(steps)
    running = steps()
    assert (next(running), slope(), running.send(10), slope()) == (2, 0, 20, 0)
    with pytest.raises(StopIteration, match="2"):
        running.throw(KeyError())


def test_a_block_that_is_open_across_a_yield_waits_with_its_generator():
    at_close = []

    @times(2)
    def steps():
        try:
            with times(3):
                yield slope()
                yield slope()
            yield slope()
        finally:
            at_close.append(slope())

    running = steps()
    with times(5):
        assert (next(running), slope()) == (3, 5)
    assert (slope(), next(running), next(running)) == (0, 3, 2)
    running.close()
    assert at_close == [2]
    assert not torch.overrides._get_current_function_mode_stack()


def test_tasks_that_take_turns_keep_their_own_overrides():
    async def work():
        before = slope()
        await asyncio.sleep(0)
        return before, slope()

    async def main():
        return await asyncio.gather(times(2)(work)(), work(), times(3)(work)())

    assert asyncio.run(main()) == [(2, 2), (0, 0), (3, 3)]


def test_an_async_generator_runs_out_or_is_closed():
    at_close = []

    @times(2)
    async def steps():
        try:
            for _ in range(2):
                await asyncio.sleep(0)
                yield slope()
        finally:
            await asyncio.sleep(0)
            at_close.append(slope())

    async def main():
        await anext(unfinished := steps())
        await unfinished.aclose()
        return [(inside, slope()) async for inside in steps()]

    assert asyncio.run(main()) == [(2, 0), (2, 0)]
    assert at_close == [2, 2]
