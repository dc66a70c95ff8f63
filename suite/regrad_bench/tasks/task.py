"""The public base class of a user's task. It loads no torch."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

if TYPE_CHECKING:
    from torch import Tensor, nn


class Task:
    """Your own model, data, loss and metric, for `regrad bench --task mine.py:Class`.

    Settings after the name, as in `mine.py:Class:width=32`, go to the constructor.

    Attributes:
        metric_name: What reports call the metric. Only "accuracy" is shown as a percentage.
        higher_is_better: False for a metric such as perplexity.
        defaults: Values for the settings that the command leaves out, by their keys in a grid:
            `batch`, `layers`, and those of training, such as `optimizer`, `lr` and `epochs`.

    Examples:
        >>> import regrad_bench
        >>> class Line(regrad_bench.Task):
        ...     metric_name, higher_is_better = "error", False
        ...     defaults = {"batch": 8, "lr": 0.01}
        ...
        ...     def model(self):
        ...         return nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 1))
        ...
        ...     def data(self):
        ...         examples = [{"x": x, "y": x.sum()} for x in torch.randn(100, 4)]
        ...         return examples[:60], examples[60:80], examples[80:]
        ...
        ...     def loss(self, model, batch):
        ...         return self.metric(model, batch).square().mean()
        ...
        ...     def metric(self, model, batch):
        ...         return (model(batch["x"])[:, 0] - batch["y"]).abs()
        >>> task = Line()
        >>> train, validation, test = task.data()
        >>> task.metric(task.model(), task.collate(test[:5])).shape
        torch.Size([5])
    """

    metric_name: str = "metric"
    higher_is_better: bool = True
    defaults: ClassVar[Mapping[str, Any]] = {}

    def model(self) -> "nn.Module":
        """Build a model with new layers. regrad seeds it, and sets its device and dtype."""
        raise NotImplementedError

    def data(self) -> Sequence[Any] | Mapping[str, Any]:
        """Give the training, validation and test Datasets, in that order or in a dict.

        Each needs `__len__` and `__getitem__`. This is called once a process, before `model`.
        """
        raise NotImplementedError

    def loss(self, model: "nn.Module", batch: Any) -> "Tensor":
        """Run the model and give a scalar.

        The batch's tensors are on the model's device, and its floats have the model's dtype.
        """
        raise NotImplementedError

    def metric(self, model: "nn.Module", batch: Any) -> "Tensor":
        """Give one value for each example. Their mean is reported in place of accuracy.

        It runs in eval mode, without gradients. Speed and memory need no metric.
        """
        raise NotImplementedError

    def collate(self, examples: list[Any]) -> Any:
        """Make a batch, as a DataLoader's `collate_fn` does. Override it to pad, for example."""
        from torch.utils.data import default_collate

        return default_collate(examples)
