"""Copy the parameters' gradients as each backward pass leaves them, before anything uses them."""

from collections.abc import Iterator

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from regrad._torch.autograd import after_backward, backward_pass_id
from regrad._torch.compiler import never_compiled
from regrad.capturing.assigning import Snapshot
from regrad.capturing.records import Capture
from regrad.core.sharding import in_process_group
from regrad.errors import Unsupported


class ParameterGradients:
    def __init__(self, capture: Capture, layers: dict[str, nn.Module]) -> None:
        self._capture = capture
        self._names: dict[Tensor, str] = {}
        for name, layer in layers.items():
            for path, parameter in layer.named_parameters(name):
                if nn.parameter.is_lazy(parameter):
                    raise Unsupported(
                        f"{path!r} has no shape yet. Run the model once before capture"
                    )
                if parameter.requires_grad:
                    self._names.setdefault(parameter, path)
        # Of the running pass: each gradient as it arrived, and its parameter's version then.
        self._arrived: dict[Tensor, tuple[Snapshot, int]] = {}
        self._last_pass = -1

    def watch(self) -> Iterator[RemovableHandle]:
        for parameter in self._names:
            yield (handle := parameter.register_post_accumulate_grad_hook(self._accumulated))
            # Ahead of a hook that steps. Autograd reads the table in the order of insertion.
            hooks = parameter._post_accumulate_grad_hooks
            for key in [key for key in hooks if key != handle.id]:
                hooks[key] = hooks.pop(key)

    @never_compiled
    def _accumulated(self, parameter: Tensor) -> None:
        if parameter not in self._names:  # pruning hands a parameter's hooks on
            raise Unsupported("a parameter was replaced inside capture; prune outside its block")
        if self._last_pass != (now := backward_pass_id()):
            self._last_pass = now
            after_backward(self._finish)
        if parameter.grad is not None:
            snapshot = Snapshot.of(parameter)
            self._arrived[parameter] = snapshot, parameter._version
            self._capture._store(self._names[parameter], snapshot)

    @never_compiled
    def _finish(self) -> None:
        """Averaging or a hook may have changed a gradient since it arrived."""
        if not self._arrived:
            return
        # All of them: another process may give one a gradient that had none here.
        for parameter, name in self._names.items():
            snapshot, version = self._arrived.get(parameter, (None, parameter._version))
            stepped = version != parameter._version
            if parameter.grad is not None and not (stepped or self._cleared(parameter, name)):
                snapshot = Snapshot.of(parameter)
            if snapshot:
                self._capture._store(name, snapshot)
        self._arrived.clear()

    def _cleared(self, parameter: Tensor, name: str) -> bool:
        """Whether `zero_grad` has wiped what was captured. An average may be zero on its own."""
        if in_process_group():
            return False
        assert parameter.grad is not None
        return name in self._capture._snapshots and not parameter.grad.any()
