"""`capture`: module hooks that give each call a record, and fill it in backward."""

import inspect
import threading
import warnings
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from regrad.capturing.records import CallRecord, Capture, Gradients
from regrad.capturing.taps import Taps
from regrad.checkpointing import is_reentrant, position
from regrad.edited_call import LOOKING_AHEAD
from regrad.errors import Unsupported
from regrad.layers import Layers, label, select_layers
from regrad.nested import tensors_by_path


@contextmanager
def capture(model: nn.Module, layers: Layers = None) -> Iterator[Capture]:
    """Record the gradients of `layers` in the forward and backward passes inside the block.

    `layers` is as in `regrad.apply`. No gradient changes, and nothing stays on the model.
    """
    chosen = select_layers(model, layers)
    with ExitStack() as undo:
        undo.enter_context(_EAGER)
        recorder = _Recorder(chosen, undo)
        yield recorder.capture
    if recorder.expects_gradient and not recorder.got_gradient:
        warnings.warn(
            "capture got no gradient: run both the forward and the backward pass inside its block",
            RuntimeWarning,
            stacklevel=3,
        )


class _Recorder:
    def __init__(self, layers: dict[str, nn.Module], undo: ExitStack) -> None:
        self.capture = Capture({name: [] for name in layers}, {})
        self.expects_gradient = self.got_gradient = False
        self._undo = undo
        self._open: dict[tuple[int, str], list[tuple[list[str], Taps]]] = defaultdict(list)
        # For each reentrant checkpoint, the records of its first pass, which has no gradients.
        self._awaited: WeakKeyDictionary[Any, dict[str, deque[CallRecord]]] = WeakKeyDictionary()
        self._provisional: list[tuple[Gradients, str, Tensor | None]] = []
        self._parameters: dict[Tensor, str] = {}
        undo.callback(self.capture._copy_params)
        for name, layer in layers.items():
            self._watch(name, layer)

    def _watch(self, name: str, layer: nn.Module) -> None:
        before = _Hook(partial(self._before, name, _argument_names(layer)))
        after = _Hook(partial(self._after, name))
        self._undo.enter_context(layer.register_forward_pre_hook(before, with_kwargs=True))
        self._undo.enter_context(layer.register_forward_hook(after, prepend=True))
        for path, parameter in layer.named_parameters(name):
            if nn.parameter.is_lazy(parameter):
                raise Unsupported(f"{path!r} has no shape yet. Run the model once before capture")
            if parameter.requires_grad and parameter not in self._parameters:
                self._parameters[parameter] = path
                hook = parameter.register_post_accumulate_grad_hook(self._accumulated)
                self._undo.enter_context(hook)

    def _accumulated(self, parameter: Tensor) -> None:
        if parameter not in self._parameters:  # pruning hands a parameter's hooks on
            raise Unsupported("a parameter was replaced inside capture; prune outside its block")
        uncopied = self.capture._uncopied
        if not uncopied:  # all of them: another process may give one a gradient that had none here
            uncopied.update({path: (p, None) for p, path in self._parameters.items()})
        uncopied[self._parameters[parameter]] = parameter, parameter.grad

    def _before(self, name: str, names: list[str], _: nn.Module, args: Any, kwargs: Any) -> None:
        if torch._C._are_functorch_transforms_active():
            raise Unsupported(f"layer {label(name)!r}: capture does not work under torch.func")
        given = {names[i] if i < len(names) else f"args.{i}": arg for i, arg in enumerate(args)}
        given |= {key: kwargs[key] for key in names if key in kwargs} | kwargs
        inputs = {path: x for key, arg in given.items() for path, x in tensors_by_path(arg, key)}
        taps = Taps(inputs if torch.is_grad_enabled() else {})
        self._open[threading.get_ident(), name].append((list(inputs), taps))

    def _after(self, name: str, _: nn.Module, __: Any, output: Any) -> Any:
        paths, taps = self._open[threading.get_ident(), name].pop()
        tracked = torch.is_grad_enabled()
        output = taps.own_outputs(output) if tracked else output
        outputs = dict(tensors_by_path(output, "output"))
        if tracked and (not outputs or any(map(taps.passes_through, outputs.values()))):
            raise Unsupported(
                f"layer {label(name)!r} returns a {type(output).__name__}, in which capture cannot "
                "reach the tensors. Leave it out of layers=, or return a tuple or a dict"
            )
        record = self._record(name, CallRecord(dict.fromkeys(outputs), dict.fromkeys(paths)))
        if record and tracked:
            self.expects_gradient |= any(y.requires_grad for y in outputs.values())
            sinks = (partial(self._add, name, g) for g in (record.grad_outputs, record.grad_inputs))
            for handle in taps.attach(outputs, *sinks):
                self._undo.enter_context(handle)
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
            if is_reentrant(region):
                self._awaited.setdefault(region, defaultdict(deque))[name].append(record)
        return record

    @torch._disable_dynamo
    def _add(self, name: str, gradients: Gradients, path: str, grad: Tensor) -> None:
        if LOOKING_AHEAD.get():
            return
        if torch._C._functorch.is_legacy_batchedtensor(grad):
            raise Unsupported(f"layer {label(name)!r}: capture does not take batched gradients")
        self.got_gradient = True
        # A pass with create_graph=True computes a term of a later loss, whose pass replaces it.
        if torch.is_grad_enabled():
            self._provisional.append((gradients, path, gradients.get(path)))
        else:
            while self._provisional:
                owner, key, before = self._provisional.pop()
                owner[key] = before
        earlier = gradients.get(path)
        gradients[path] = grad.detach().clone() if earlier is None else earlier + grad.detach()


def _argument_names(layer: nn.Module) -> list[str]:
    parameters = list(inspect.signature(type(layer).forward).parameters.values())[1:]
    return [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]


class _Hook:
    """A module hook that does nothing in a copy of the model."""

    def __init__(self, function: Callable[..., Any] | None = None) -> None:
        self._function = function

    @torch._disable_dynamo
    def __call__(self, *args: Any) -> Any:
        return self._function(*args) if self._function else None

    def __reduce__(self) -> tuple[Any, ...]:
        return _Hook, ()


class _Eager:
    """Compiled code ignores new hooks and fuses calls, so it is off while any capture is open."""

    def __init__(self) -> None:
        self._lock, self._users, self._stance = threading.Lock(), 0, ExitStack()

    @torch._disable_dynamo
    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._stance.enter_context(torch.compiler.set_stance("force_eager"))
            self._users += 1

    @torch._disable_dynamo
    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._stance.close()


_EAGER = _Eager()
