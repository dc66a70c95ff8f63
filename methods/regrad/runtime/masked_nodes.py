"""From a mask on dL/dy to the weights and the bias of the nodes, or channels, that it zeroes."""

from torch import Tensor, nn
from torch.nn.modules.conv import _ConvNd

from regrad.core.layers import is_linear_layer, is_transposed_linear, label
from regrad.errors import Unsupported


def by_node(name: str, layer: nn.Module, mask: Tensor) -> Tensor:
    """A mask on dL/dy with a row for each node, or one row for all of them."""
    if not is_linear_layer(layer):
        raise Unsupported(
            f"layer {label(name)!r} is a {type(layer).__name__}, and a mask on dL/dy is held only "
            "on nn.Linear and convolutions. Mask its 'weight_grad' and 'bias_grad'"
        )
    dim = -1 - len(layer.kernel_size) if isinstance(layer, _ConvNd) else -1
    if mask.dim() < -dim:
        return mask.reshape(1, -1)
    return mask.movedim(dim, 0).unsqueeze(-1).flatten(1)


def entries_of(nodes: Tensor, layer: nn.Module, parameter: Tensor) -> Tensor:
    """A value for each node, spread so that it broadcasts to the layer's weight or bias."""
    if isinstance(layer, _ConvNd) and layer.transposed and parameter.dim() > 1 and len(nodes) > 1:
        # The weight is (inputs, outputs of the input's group, *kernel).
        rows = nodes.view(layer.groups, -1).repeat_interleave(len(parameter) // layer.groups, 0)
        return rows.view(*rows.shape, *[1] * len(layer.kernel_size))
    return nodes if is_transposed_linear(layer) else nodes.view(-1, *[1] * (parameter.dim() - 1))
