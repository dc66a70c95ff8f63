"""`override`, and the torch function mode that sees the ops in its block."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from regrad._torch.autograd import backward_pass_id
from regrad._torch.checkpointing import (
    WithoutCtx,
    dropping_hook,
    is_non_reentrant,
    is_reentrant,
    position,
)
from regrad._torch.compiler import never_compiled
from regrad._torch.dispatch import (
    function_modes,
    in_functorch_transform,
    pop_mode,
    push_mode,
    python_body,
)
from regrad._torch.recomputation_scope import follow
from regrad._torch.stack import module_that_called_the_op
from regrad.core import linear_map
from regrad.errors import Unsupported
from regrad.overriding.composites import attention
from regrad.overriding.decorating import decorate
from regrad.overriding.gradient import Gradient, run
from regrad.overriding.recomputation import AwaitedNodes
from regrad.overriding.spellings import TorchOp, check_op, name_of, names_of_call

_Function = TypeVar("_Function", bound=Callable[..., Any])
Table = dict[str, Gradient]


class override:
    """Give torch ops another gradient, inside a `with` block or a decorated function.

    Each op returns exactly its usual value, and the backward pass may come after the block. Blocks
    nest, the inner one wins, and each holds for its own thread only. On a generator or an `async`
    function, the decorator holds while the code runs and not while it waits.

    Args:
        gradients: Maps each op to one of these:

            - "identity" gives each input the result's gradient, summed where it was broadcast.
            - None cuts the connection, as `detach` does. What only this op leads to gets None,
              and its backward pass does not run. After a write to part of a tensor, or to one
              that retains its gradient, it gets zeros.
            - `fn(grad, *inputs)` returns a gradient or None for each input, as a tuple if there
              are several. Each has its input's shape, dtype and device, or the result's where the
              op broadcast or cast that input. Anything else is an error that names the op, and so
              is a change to its arguments in place.

    Raises:
        TypeError: `gradients` is not a dict, or a key is not a torch op.
        ValueError: A value is none of the above, or two spellings of an op get different ones.
        Unsupported: In the block, for any of these:

            - "identity" or a function on an op that returns integers or several tensors;
            - "identity" where an input does not broadcast to the result;
            - an in-place reshape such as `x.t_()`;
            - `torch.batch_norm`, `instance_norm`, `embedding` or `embedding_bag`, whose forms in
              `torch.nn.functional`, and so their modules, do work;
            - `F.linear` or a convolution in a layer with `TopK`, `Sample` or `PrunedWeights`;
            - `torch.func`, export and tracing.

    Examples:
        >>> x = torch.tensor([0.4, 1.6], requires_grad=True)
        >>> with regrad.override({torch.sign: lambda grad, x: grad * (x.abs() <= 1)}):
        ...     x.sign().sum().backward()
        >>> x.grad
        tensor([1., 0.])

    The inputs of a function:
        They are the call's tensors in the op's own order, however they were passed, as they were
        before any write. Settings such as `dim` are left out. Arithmetic passes both operands even
        if one is a number: `2 - x` gives `(2, x)`, but `2 + x` and `2 * x` reach torch as `(x, 2)`.

    In training loops:
        - `fn` runs under the forward pass's autocast. Under a `GradScaler`, `grad` is scaled, and
          `fn` must let inf through for the step to be skipped.
        - Recomputation by `torch.utils.checkpoint`, also selective, or in the `backward` of an
          `autograd.Function` has the forward pass's overrides, also after the block has ended.
        - `torch.distributed`'s composable checkpoint is refused. With your own checkpoint made of
          saved-tensor hooks, enter the block inside the checkpointed function.
        - `torch.compile` breaks the graph at every op in the block, so `fullgraph=True` fails.
        - Under DistributedDataParallel, parameters that None cuts off need
          `find_unused_parameters=True`.
        - Accumulation, `retain_graph` and `torch.autograd.grad` work. With `create_graph=True`,
          second derivatives are those of `fn`.
    """

    def __init__(self, gradients: Mapping[TorchOp, Gradient]) -> None:
        self._table = _table(gradients)

    def __call__(self, function: _Function) -> _Function:
        return decorate(function, partial(_Resumable, self._table))

    @never_compiled
    def __enter__(self) -> None:
        _Block(self._table, _innermost()).__enter__()

    @never_compiled
    def __exit__(self, *_: object) -> None:
        # The state is on torch's stack of modes, so one object can serve several threads at once.
        function_modes()[-1].__exit__(None, None, None)


@never_compiled
def _table(gradients: Mapping[TorchOp, Gradient]) -> Table:
    if not isinstance(gradients, Mapping):
        raise TypeError(
            'override takes a dict such as {torch.round: "identity"}, '
            f"not a {type(gradients).__name__}"
        )
    table: Table = {}
    for op, gradient in gradients.items():
        check_op(op)
        name = name_of(op)
        is_identity = isinstance(gradient, str) and gradient == "identity"
        if not (is_identity or gradient is None or callable(gradient)):
            raise ValueError(
                f'override of {name}: expected "identity", None or fn(grad, *inputs), '
                f"not {gradient!r}"
            )
        if table.setdefault(name, gradient) != gradient:
            raise ValueError(f"two spellings of {name} are given different gradients")
    return table


class _Entered(NamedTuple):
    """What held inside one block, and the checkpoints that it was entered in."""

    table: Table
    regions: list[Any]
    hook: object


class _Block(TorchFunctionMode):
    """The innermost block acts for all that are around it."""

    def __init__(self, table: Table, outer: "_Block | None") -> None:
        super().__init__()
        self._outer, self.own_table = outer, table
        self._table: Table = outer._table | table if outer else table
        here = _Entered(self._table, position().regions, dropping_hook())
        self._entered: list[_Entered] = [here, *outer._entered] if outer else [here]
        self._awaited: AwaitedNodes = outer._awaited if outer else AwaitedNodes()
        self._shadowed = False
        self.backward_pass = backward_pass_id()

    def __enter__(self) -> "_Block":
        if self._outer:
            self._outer._shadowed = True
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        if self._awaited.scopes:
            self._awaited.settle(position().regions)
        if self._outer:
            self._outer._shadowed = False

    @never_compiled
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # A backward pass that starts in the block is not part of it.
        if self._shadowed or self.backward_pass != backward_pass_id():
            return func(*args, **kwargs)
        if self._awaited.scopes:
            self._awaited.settle(position().regions)
        result = self._call(func, types, args, kwargs)
        if self._awaited.scopes:
            self._awaited.note(result)
        return result

    def _call(self, func: Any, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        names = names_of_call(func, args, kwargs)
        name = next((name for name in names if name in self._table), None)
        if name or dropping_hook():  # compiled code saves other tensors outside a block
            self._follow_checkpoints(name)
        is_conv = names == ("convolution",) and bool(name or _conv_name(args) in self._table)
        if (name or is_conv) and _called_by_a_rule():
            if is_conv or name == "linear":
                raise Unsupported(
                    f"override of {names[0]}: a regrad rule already decides the gradient of this "
                    "call. Leave the layer out of layers=, or call it outside the block"
                )
            name = None
        if name:
            return self._run(name, func, args, kwargs)
        is_attention = names == ("scaled_dot_product_attention",) and "softmax" in self._table
        body = self._attention if is_attention and not _called_by_a_rule() else python_body(func)
        if body is None:
            return func(*args, **kwargs)
        # Other modes, and then subclasses, get the whole call first. It comes back here after them.
        if function_modes():
            with _beneath_other_modes(self):
                return func(*args, **kwargs)
        # A rule's own subclass would replay the whole call later, out of this block's sight.
        if any(kind is not Tensor and not kind.__module__.startswith("regrad.") for kind in types):
            return NotImplemented
        if is_attention:  # of whose steps only the softmax is overridden
            return body(*args, **kwargs)
        with _beneath_other_modes(self):
            return body(*args, **kwargs)

    def _run(self, name: str, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        tracing = torch.jit.is_tracing() or torch.compiler.is_exporting()
        if tracing or in_functorch_transform():
            raise Unsupported(f"override of {name}: torch.func, export and tracing cannot hold it")
        return run(name, self._table[name], func, args, kwargs)

    def _attention(self, *args: Any, **kwargs: Any) -> Tensor:
        self._follow_checkpoints("softmax")
        return attention(
            lambda x: self._run("softmax", torch.softmax, (x, -1), {}), *args, **kwargs
        )

    def _follow_checkpoints(self, name: str | None) -> None:
        """Have each region recompute under the overrides that held when it began."""
        regions = position().regions
        hook = dropping_hook()
        began_in_block = hook and hook is not self._entered[-1].hook
        if name and began_in_block and not any(map(is_non_reentrant, regions)):
            raise Unsupported(
                f"override of {name}: this kind of checkpoint would recompute without it. Use "
                "torch.utils.checkpoint, or enter override inside the checkpointed code"
            )
        for region in regions:
            table = next((e.table for e in self._entered if region not in e.regions), None)
            if not table or not (name or is_reentrant(region) or is_non_reentrant(region)):
                continue
            scope = partial(_Block, table, None)
            if isinstance(region, WithoutCtx):
                self._awaited.scopes[region] = scope
            else:
                follow(region, scope)


class _Resumable:
    """A block that can be left and entered again, with the modes that its code has left open."""

    def __init__(self, table: Table) -> None:
        self._waiting: list[Table | TorchFunctionMode] = [table]

    @never_compiled
    def __enter__(self) -> None:
        own, *inner = self._waiting
        self._block = self._resume(own)
        for mode in inner:
            self._resume(mode)

    @never_compiled
    def __exit__(self, *_: object) -> None:
        modes = function_modes()
        modes = modes[modes.index(self._block) :]
        for mode in reversed(modes):
            if isinstance(mode, _Block):
                mode.__exit__(None, None, None)
            else:
                pop_mode()
        self._waiting = [mode.own_table if isinstance(mode, _Block) else mode for mode in modes]

    @staticmethod
    def _resume(mode: Table | TorchFunctionMode) -> TorchFunctionMode:
        if isinstance(mode, dict):
            return _Block(mode, _innermost()).__enter__()
        push_mode(mode)
        return mode


@contextmanager
def _beneath_other_modes(mode: TorchFunctionMode) -> Iterator[None]:
    others = [pop_mode() for _ in function_modes()][::-1]
    for each in (mode, *others):
        push_mode(each)
    try:
        yield
    finally:
        for _ in (mode, *others):
            pop_mode()
        for each in others:
            push_mode(each)


def _innermost() -> _Block | None:
    now = backward_pass_id()
    modes = reversed(function_modes())
    return next((m for m in modes if isinstance(m, _Block) and m.backward_pass == now), None)


def _conv_name(args: Any) -> str | None:
    """The layer's op, for which a method calls `torch.convolution`."""
    if len(args) < 7:
        return None
    weight, transposed = args[1], args[6]
    return f"conv{'_transpose' if transposed else ''}{weight.dim() - 2}d"


def _called_by_a_rule() -> bool:
    """Whether the op is regrad's own arithmetic, which must keep its stock gradient."""
    module = module_that_called_the_op(handing_on="regrad.overriding.")
    # linear_map.py only makes the calls that the layer's own code would.
    return module.startswith("regrad.") and module != linear_map.__name__
