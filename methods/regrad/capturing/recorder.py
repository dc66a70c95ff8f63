"""`capture`: module hooks that give each call a record, and fill it in backward."""

import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, finalize

import torch
from torch import Tensor, nn

from regrad._torch.autograd import after_backward, in_backward
from regrad._torch.checkpointing import is_non_reentrant, is_reentrant, position
from regrad._torch.compiler import never_compiled
from regrad._torch.dispatch import in_functorch_transform, is_vectorized
from regrad.capturing.activations import copies, with_gradient
from regrad.capturing.call_record import CallRecord, GradientsByName
from regrad.capturing.gradient_hooks import GradientHooks
from regrad.capturing.parameters import ParameterGradients
from regrad.capturing.records import Capture
from regrad.core.containers import tensors_by_path
from regrad.core.layers import Layers, argument_names, label, select_modules
from regrad.errors import Unsupported
from regrad.runtime.kinds.edited_call import LOOKING_AHEAD


@contextmanager
def capture(
    model: nn.Module, layers: Layers = None, *, activations: bool = False
) -> Iterator[Capture]:
    """Record the gradients of each call of some layers, inside a `with` block.

    No parameter's gradient changes, and nothing stays on the model. If the block has no backward
    pass, those after it fill the capture. A block keeps all that it records, so open one a step.

    Args:
        model: The model.
        layers: As for `apply`. The default is every Linear layer and convolution, and `nn.Module`
            takes every module.
        activations: Also copy each call's inputs and outputs. They then get a gradient even
            behind frozen layers, which is all that Grad-CAM needs.

    Yields:
        The capture, which the backward pass fills.

    Raises:
        Unsupported: A lazy layer has not run, an output hides its tensors in an unknown kind of
            object, or the pass uses `torch.func` or batched gradients.
        ValueError: `layers` matches nothing.

    Examples:
        >>> model = nn.Sequential(nn.Linear(4, 3), nn.ReLU(), nn.Linear(3, 2))
        >>> with regrad.capture(model) as c:
        ...     model(torch.randn(1, 4)).mean().backward()
        >>> list(c), c["2"][0].grad_output
        (['0', '2'], tensor([[0.5000, 0.5000]]))

    Unusual layers:
        - With in-place ops in or after a layer, the records are those of the out-of-place model.
          But if a layer returns its input or a view of it, and a later op writes to that, the two
          are one tensor and the record includes the input's other users.
        - If one tensor is given as several arguments, as in self-attention, each of them shows
          the call's whole gradient for that tensor.
        - A layer that is never called, such as attention's `out_proj`, or that is called as
          `layer.forward(x)`, has an empty list. `params` has its gradients.

    In training loops:
        - Under autocast each gradient has its tensor's dtype. Under a `GradScaler` gradients are
          scaled, so `assign` edits before `unscale_` or `step`.
        - `torch.utils.checkpoint`, also selective, leaves the records the same. An
          `autograd.Function` that repeats its `forward`, such as a reversible block, adds a call,
          unless it keeps `ctx.run_function` as torch's does.
        - While a block is open, all compiled code in the process runs eagerly.
        - Under DistributedDataParallel the records are this rank's, and `params` are averaged.
          Change them alike on every rank.
        - Several passes through one call add up in its record, and `params` includes what `.grad`
          held before. `torch.autograd.grad` fills the records that it passes, but not `params`.
        - With `create_graph=True` the records are detached. A later plain pass replaces them, so
          with a gradient penalty they are those of the final loss.
    """
    if not isinstance(activations, bool):
        raise TypeError(f"activations must be True or False, not {activations!r}")
    recorder = _CaptureRecorder(select_modules(model, layers), activations)
    try:
        recorder.watch()
        yield recorder.capture
    finally:
        recorder.close()


class _CaptureRecorder:
    def __init__(self, layers: dict[str, nn.Module], activations: bool) -> None:
        self.capture = Capture({name: [] for name in layers}, {})
        self._layers, self._activations = layers, activations
        self._parameters = ParameterGradients(self.capture, layers)
        self._on_model, self._on_graph = ExitStack(), ExitStack()
        self._watching = self._got_gradient = self._waits = False
        self._open: dict[tuple[int, str], list[_OpenCall]] = defaultdict(list)
        # For each reentrant checkpoint, the records of its first pass, which has no gradients.
        self._awaited: WeakKeyDictionary[Any, dict[str, deque[CallRecord]]] = WeakKeyDictionary()
        self._provisional: list[tuple[GradientsByName, str, Tensor | None]] = []

    def watch(self) -> None:
        self._watching = True
        enter = self._on_model.enter_context
        enter(_EAGER)
        for name, layer in self._layers.items():
            before = _Hook(partial(self._before, name, argument_names(layer)))
            after = _Hook(partial(self._after, name))
            enter(layer.register_forward_pre_hook(before, with_kwargs=True))
            enter(layer.register_forward_hook(after, prepend=True))
        for handle in self._parameters.watch():
            enter(handle)

    def close(self) -> None:
        """If the block had no backward pass, the hooks on its graph wait for a later one."""
        self._unwatch()
        self._open.clear()
        self._waits = not self._got_gradient
        if not self._waits:
            self._on_graph.close()

    def _unwatch(self) -> None:
        self._watching = False
        self._on_model.close()

    @never_compiled
    def _resume(self, *_: object) -> None:
        """Watch the model for the length of a backward pass that comes after the block."""
        if self._waits and not self._watching and in_backward():
            self.watch()
            callback = partial(self._unwatch)
            finalize(callback, self._unwatch)  # a pass that fails drops its callbacks
            after_backward(callback)

    def _before(self, name: str, names: Sequence[str], _: nn.Module, args: Any, kwargs: Any) -> Any:
        if in_functorch_transform():
            raise Unsupported(f"layer {label(name)!r}: capture does not work under torch.func")
        tracked, inputs = torch.is_grad_enabled(), _inputs(names, args, kwargs)
        if self._activations and tracked:
            args, kwargs = with_gradient((args, kwargs), inputs)
            inputs = _inputs(names, args, kwargs)
        kept = copies(inputs) if self._activations else {}
        call = _OpenCall(list(inputs), kept, GradientHooks(inputs if tracked else {}))
        self._open[threading.get_ident(), name].append(call)
        return args, kwargs

    def _after(self, name: str, _: nn.Module, __: Any, output: Any) -> Any:
        paths, inputs, hooks = self._open[threading.get_ident(), name].pop()
        tracked = torch.is_grad_enabled()
        if self._activations and tracked:
            output = with_gradient(output, dict(tensors_by_path(output, "output")))
        output = hooks.own_outputs(output) if tracked else output
        outputs = dict(tensors_by_path(output, "output"))
        if tracked and (not outputs or any(map(hooks.passes_through, outputs.values()))):
            raise Unsupported(
                f"layer {label(name)!r} returns a {type(output).__name__}, in which capture cannot "
                "reach the tensors. Leave it out of layers=, or return a tuple or a dict"
            )
        kept = copies(outputs) if self._activations else {}
        new = CallRecord(dict.fromkeys(outputs), dict.fromkeys(paths), kept, inputs)
        if (record := self._record(name, new)) and tracked:
            sinks = (partial(self._add, name, g) for g in (record.grad_outputs, record.grad_inputs))
            for handle in hooks.attach(outputs, *sinks):
                self._on_graph.enter_context(handle)
        return output

    def _record(self, name: str, new: CallRecord) -> CallRecord | None:
        """The record that this call fills. A recomputation is no new call."""
        regions, repeated_by, discarded = position()
        if discarded:
            return None
        if repeated_by is None:
            record = new
            self.capture[name].append(record)
        elif queue := self._awaited.get(repeated_by, {}).get(name):
            record = queue[0]
            queue.rotate(-1)  # a retained graph is recomputed again
        else:
            return None  # its forward pass came before the block
        for region in regions:
            if is_non_reentrant(region) and region not in self._awaited:
                self._awaited[region] = {}
                region.recompute_fn = partial(self._recompute, region.recompute_fn)
            elif is_reentrant(region):
                if region not in self._awaited:
                    self._on_graph.enter_context(region.register_prehook(self._resume))
                self._awaited.setdefault(region, defaultdict(deque))[name].append(record)
        return record

    def _recompute(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._resume()  # the repeat must build the same graph, which the hooks have a part in
        return function(*args, **kwargs)

    @never_compiled
    def _add(self, name: str, gradients: GradientsByName, path: str, grad: Tensor) -> None:
        if LOOKING_AHEAD.get():
            return
        if is_vectorized(grad):
            raise Unsupported(f"layer {label(name)!r}: capture does not take batched gradients")
        self._got_gradient = True
        self._resume()
        # A pass with create_graph=True computes a term of a later loss, whose pass replaces it.
        if torch.is_grad_enabled():
            self._provisional.append((gradients, path, gradients.get(path)))
        else:
            while self._provisional:
                owner, key, before = self._provisional.pop()
                owner[key] = before
        earlier = gradients.get(path)
        gradients[path] = grad.detach().clone() if earlier is None else earlier + grad.detach()


class _OpenCall(NamedTuple):
    paths: list[str]
    inputs: dict[str, Tensor]
    hooks: GradientHooks


def _inputs(names: Sequence[str], args: Any, kwargs: dict[str, Any]) -> dict[str, Tensor]:
    given = {names[i] if i < len(names) else f"args.{i}": arg for i, arg in enumerate(args)}
    given |= {key: kwargs[key] for key in names if key in kwargs} | kwargs
    return {path: x for key, arg in given.items() for path, x in tensors_by_path(arg, key)}


class _Hook:
    """A module hook that does nothing in a copy of the model."""

    def __init__(self, function: Callable[..., Any] | None = None) -> None:
        self._function = function

    @never_compiled
    def __call__(self, *args: Any) -> Any:
        return self._function(*args) if self._function else None

    def __reduce__(self) -> tuple[Any, ...]:
        return _Hook, ()


class _Eager:
    """Compiled code ignores new hooks and fuses calls, so it is off while any capture is open."""

    def __init__(self) -> None:
        self._lock, self._users, self._stance = threading.Lock(), 0, ExitStack()

    @never_compiled
    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._stance.enter_context(torch.compiler.set_stance("force_eager"))
            self._users += 1

    @never_compiled
    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._stance.close()


_EAGER = _Eager()
