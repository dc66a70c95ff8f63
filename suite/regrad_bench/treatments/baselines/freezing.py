"""Training fewer layers. A frozen batch norm still follows the batches, as usual in PyTorch."""

from fnmatch import fnmatchcase

from torch import nn

from regrad_bench.errors import UserError, unknown


def freeze_parameters(model: nn.Module, globs: str | int) -> None:
    """Those that a glob names, or whose module it names. `|` separates globs; each must hit."""
    owned: dict[str, set[nn.Parameter]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        path = name.split(".")
        for depth in range(1, len(path) + 1):
            owned.setdefault(".".join(path[:depth]), set()).add(parameter)
    frozen: set[nn.Parameter] = set()
    for glob in map(str.strip, str(globs).split("|")):
        if not (names := [name for name in owned if fnmatchcase(name, glob)]):
            raise unknown("module or parameter to freeze", glob, owned)
        frozen.update(*map(owned.__getitem__, names))
    if not any(each.requires_grad and each not in frozen for each in model.parameters()):
        raise UserError(f"freeze={globs} leaves no parameter to train.")
    for parameter in frozen:
        parameter.requires_grad_(False)
