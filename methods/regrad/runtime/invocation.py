"""One call of a layer's `forward`, in which rules can replace the tensors that it works on."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from threading import RLock
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from regrad._torch.pytree import tree_leaves
from regrad.core.containers import swapped, tensors_by_path, tensors_in
from regrad.core.layers import label
from regrad.core.linear_map import Caught, Pad, intercept, stock_call
from regrad.core.tensors import version
from regrad.errors import Unsupported
from regrad.runtime.borrowing.borrowed import Borrowed, plain

LinearMap = Callable[[Caught], Tensor]
Replace = Callable[[Tensor], Tensor]


class Invocation:
    """A call of any module. Its own code runs, and finds the replacements where it looks."""

    def __init__(
        self,
        name: str,
        layer: nn.Module,
        forward: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        lock: RLock,
    ) -> None:
        self.name, self.layer = name, layer
        self._forward, self.args, self.kwargs, self._lock = forward, args, kwargs, lock
        self._given = *args, *kwargs.values()
        self._versions = {id(x): version(x) for x in self.inputs()}
        self._parameters: dict[str, Tensor | None] = {}
        self._replaced: dict[str, Tensor] = {}  # each as it was stored
        self._copies: list[tuple[Tensor, Tensor, int]] = []  # original, copy, its version
        self._returned: Any = None

    def inputs(self) -> list[Tensor]:
        return tensors_in((self.args, self.kwargs))

    def refuse_hidden(self, output: Any = None) -> None:
        """Refuse a gradient in the output, or else in the inputs, that `swapped` cannot reach."""
        structure = (self.args, self.kwargs) if output is None else output
        reached = set(map(id, tensors_in(structure)))
        if any(x.requires_grad and id(x) not in reached for _, x in tensors_by_path(structure, "")):
            raise Unsupported(
                f"layer {label(self.name)!r} {'takes' if output is None else 'returns'} a tensor "
                "that needs a gradient inside an object that the rule cannot rebuild, such as a "
                "dataclass. Use a tuple or a dict, or choose a layer inside it"
            )

    def parameter(self, name: str) -> Tensor | None:
        """The "weight" or "bias" that the call will use. A parametrised one is computed once."""
        if name not in self._parameters:
            with self._lock:
                found = getattr(self.layer, name, None)
            self._parameters[name] = (
                self._usable(name, found) if isinstance(found, Tensor) else None
            )
        return self._parameters[name]

    def stored_parameter(self, name: str) -> Tensor | None:
        return self._replaced.get(name, self.parameter(name))

    def replace_parameter(self, name: str, replace: Replace) -> None:
        if (tensor := self.parameter(name)) is not None:
            self._replaced.setdefault(name, tensor)
            self._parameters[name] = replace(tensor)

    def replace_input(self, tensor: Tensor, replace: Replace) -> Tensor:
        copy = replace(tensor).clone()  # the module may work in place
        if copy.is_inference():  # it has no version to show that
            with torch.inference_mode(False):
                copy = copy.clone()
        self._copies.append((tensor, copy, copy._version))
        self.args = tuple(swapped(arg, tensor, copy) for arg in self.args)
        self.kwargs = {key: swapped(arg, tensor, copy) for key, arg in self.kwargs.items()}
        return copy

    def copy_if_in_place(self, new_values: bool) -> None:
        """Give a module a copy where no hook can do: on a view, or for other values.

        Only torch's own modules are known to say whether they work in place.
        """
        declared = getattr(self.layer, "inplace", False) is True
        from_torch = type(self.layer).forward.__module__.startswith("torch.nn.")
        if not declared and from_torch and not self.layer._modules:
            return
        direct = [x for x in (*self.args, *self.kwargs.values()) if isinstance(x, Tensor)]
        for tensor in self.inputs() if declared else tensors_in(direct):
            if (new_values and tensor.is_floating_point()) or (
                tensor._is_view() and tensor.requires_grad
            ):
                self.replace_input(tensor, lambda same: same)

    def wrote(self, output: object) -> bool:
        """Whether the output is an input, changed in place. Its caller may ignore the result.

        A hook on its node then sees every later use. Not so on a view, whose node can be replaced.
        """
        return isinstance(output, Tensor) and self._changed(output) and not output._is_view()

    def safe_in_place(self, output: Tensor) -> Tensor:
        """The output as a tensor whose gradient hook an in-place op cannot bypass."""
        return output.clone()

    def run(self, linear_map: LinearMap | None) -> Any:
        """The output, with `linear_map`, if given, computing each linear map of the weight."""
        arguments = zip((*self.args, *self.kwargs.values()), self._given, strict=True)
        rebuilt = [ours for ours, given in arguments if ours is not given]
        contents = tree_leaves(rebuilt)
        with ExitStack() as stack:
            for name, tensor in self._parameters.items():
                read_once = name in self._replaced or parametrize.is_parametrized(self.layer, name)
                if tensor is not None and read_once:
                    stack.enter_context(self._lock)  # other threads share the layer
                    stack.enter_context(self._standing_in(name, tensor))
            interceptor = linear_map and stack.enter_context(intercept(self.layer, linear_map))
            output = self._forward(*self.args, **self.kwargs)
        if interceptor and not interceptor.calls:
            raise Unsupported(
                f"layer {label(self.name)!r} does not pass its own weight to F.linear or a "
                "convolution, so the rule cannot reach it. Leave it out of layers="
            )
        if list(map(id, contents)) != list(map(id, tree_leaves(rebuilt))):
            raise Unsupported(
                f"layer {label(self.name)!r} changes a list or dict that it is given, and under "
                "this rule it gets a copy of it. Choose a layer inside it"
            )
        self._returned = output
        return output

    def write_back(self, output: Any) -> None:
        """Show the caller what was done in place to copies of its tensors.

        It may ignore the result, so a copy that the module returned goes back as the rules have
        left it in `output`.
        """
        for original, copy, before in reversed(self._copies):
            if copy._version != before:
                pairs = zip(tree_leaves(self._returned), tree_leaves(output), strict=True)
                original.copy_(next((ruled for raw, ruled in pairs if raw is copy), copy))
        if output is not self._returned and self._changed(self._returned):
            raise Unsupported(
                f"layer {label(self.name)!r} changes its input in place, and the rule reaches only "
                "what it returns. Give it the attribute inplace = True, as torch's modules have"
            )

    def _usable(self, name: str, tensor: Tensor) -> Tensor:
        if tensor.is_meta and not any(x.is_meta for x in self.inputs()):
            raise Unsupported(
                f"layer {label(self.name)!r} has no {name} until its own forward loads it, as "
                "under offloading. Apply the rule before the model is offloaded"
            )
        # parametrize.cached() may hold one that a parent has borrowed.
        return plain(tensor) if isinstance(tensor, Borrowed) else tensor

    def _changed(self, given: Any) -> bool:
        """Whether this is one of the caller's tensors, and has been written to."""
        return id(given) in self._versions and self._versions[id(given)] != version(given)

    @contextmanager
    def _standing_in(self, name: str, tensor: Tensor) -> Iterator[None]:
        # An attribute of the instance hides the registered parameter, which stays as it is.
        place, key = vars(self.layer), name
        stand_in: object = tensor
        if parametrize.is_parametrized(self.layer, name):
            place, key = vars(self.layer.get_submodule(f"parametrizations.{name}")), "forward"
            stand_in = lambda: tensor  # noqa: E731
        hidden, before = {key: place[key]} if key in place else {}, version(tensor)
        try:
            place[key] = stand_in
            yield
            if getattr(self.layer, name) is not tensor or version(tensor) != before:
                raise Unsupported(
                    f"layer {label(self.name)!r} changes its {name} during its own forward pass, "
                    "or takes it from parametrize.cached(), so a rule cannot stand in for it"
                )
        finally:
            place.pop(key, None)
            place.update(hidden)


class StockInvocation(Invocation):
    """A stock Linear layer or convolution on one tensor, whose code need not run at all."""

    pad: Pad = staticmethod(nn.functional.pad)  # a kind may set another

    def inputs(self) -> list[Tensor]:
        return [self.args[0]]

    def parameter(self, name: str) -> Tensor | None:
        if name not in self._parameters:
            # `get` is not watched, and costs a fraction of the attribute.
            found = self.layer._parameters.get(name)
            if found is None or found.is_meta or name in vars(self.layer):
                return super().parameter(name)
            self._parameters[name] = found
        return self._parameters[name]

    def refuse_hidden(self, output: Any = None) -> None:
        pass

    def replace_input(self, tensor: Tensor, replace: Replace) -> Tensor:
        self.args = (replace(tensor),)
        return self.args[0]

    def safe_in_place(self, output: Tensor) -> Tensor:
        # Nothing else holds or saves this memory, so it only has to stop counting as a view.
        if output.is_nested or (output.dim() > 3 and 1 in output.shape):
            return output.clone()  # a view would change the stride of such a dimension
        return torch.ops.aten._unsafe_view.default(output, output.shape)

    def run(self, linear_map: LinearMap | None) -> Tensor:
        weight = self.parameter("weight")
        assert weight is not None
        caught = stock_call(self.layer, self.args[0], weight, self.parameter("bias"), pad=self.pad)
        return linear_map(caught) if linear_map else caught.run()
