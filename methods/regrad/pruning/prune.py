"""`prune_filters`: trace, choose, prove on copies, and only then cut."""

from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from numbers import Integral, Real
from typing import Any, Literal

import torch
from torch import nn

from regrad.core.layers import Layers, is_linear_layer, label, select_modules
from regrad.errors import Unsupported, near
from regrad.pruning.choice import lowest, named, read_filters
from regrad.pruning.criteria import Criterion, check_criterion, score
from regrad.pruning.dependency_groups import DependencyGroup, cuts_for
from regrad.pruning.history import history
from regrad.pruning.holders import refuse_own_draws
from regrad.pruning.plan import PruningPlan, carry_out, check_model
from regrad.pruning.proof import prove
from regrad.pruning.stand_in import only_stand_ins_run, read_examples
from regrad.pruning.surgery import Optimizers, check_cuts, check_own_weight, read_optimizers
from regrad.rules.base import check_choice


@torch.inference_mode(False)
@torch.enable_grad()
def prune_filters(
    model: nn.Module,
    example: Any,
    ratio: float | None = None,
    *,
    filters: Mapping[str, Iterable[int]] | None = None,
    layers: Layers = None,
    criterion: Criterion = "l1",
    optimizer: Optimizers = None,
    scope: Literal["layer", "global"] = "layer",
    round_to: int = 1,
    unused: str | Sequence[str] = (),
) -> PruningPlan:
    """Remove filters of convolutions and units of Linear layers, with all that depends on them.

    Filters that are added or multiplied together, or joined by a depthwise convolution, go
    together, also in a layer that `layers` leaves out. They count once, and their scores are
    averaged. Each group of a grouped convolution loses equally many. Filters that are tied to the
    model's input or output stay. After any error, the model and the optimizer are as before.

    Args:
        model: The model, which is changed in place.
        example: An input, a tuple of inputs or a dict of keyword inputs, or a list of such
            examples, one for each path through the model. An input that is itself a list goes in
            a tuple. Its values do not affect the ranking, and its size costs time and memory, so
            one image is best.
        ratio: The fraction of the present filters to remove, in [0, 1). It is rounded to whole
            filters, and leaves at least one in each layer and group.
        filters: In place of `ratio`, exactly these, such as `{"conv1": [0, 3]}`. It takes no
            `layers`, `criterion`, `scope` or `round_to`.
        layers: Whose filters are ranked, as for `apply`.
        criterion: The score. The lowest go, and ties go to the lower index.

            - "l1" and "l2" are the filter's norm. Between layers they compare per weight, by mean
              magnitude or root mean square.
            - "bn_scale" is the magnitude of the channel's scale in batch norm.
            - "taylor" is the first-order change of the loss if the channel were silenced,
              |Σ w·dL/dw| over the weights that read it. It uses `.grad`, so prune between
              `backward()` and `zero_grad()`.
            - "random" follows `torch.manual_seed`, and is refused in a process group.
            - `fn(name, layer)` returns a tensor with a score for each filter. It must give every
              rank the same scores.
        optimizer: An optimizer or a list of them. Each gets the new parameters in its own groups,
            with their state sliced. This works for SGD, Adam, AdamW, SparseAdam, RMSprop, Adagrad,
            Adadelta, Adamax, NAdam, RAdam, ASGD, Rprop and their subclasses. With any other, prune
            without it and build a new one. One that holds replaced parameters and was not passed
            raises at its next step.
        scope: "layer" takes the fraction from each layer. "global" ranks all together, and can
            leave a weak layer with one filter.
        round_to: Each width goes to the nearest multiple of this. A narrower layer stays whole.
        unused: Names or globs of modules and parameters that no example reaches, and that share
            no channels with pruned layers.

    Returns:
        The plan of all the model's rounds so far.

    Raises:
        Unsupported: The structure around a layer, which the error names, cannot be resized, or no
            example reaches a layer or parameter that `unused` leaves out.
        ValueError: A setting is invalid, or a named layer is tied to the model's input or output.
        TypeError: An argument has the wrong type.

    Examples:
        >>> model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.Conv2d(8, 2, 1))
        >>> plan = regrad.prune_filters(model, torch.randn(1, 3, 8, 8), ratio=0.25)
        >>> model[0].out_channels, model[1].num_features, model[2].in_channels
        (6, 6, 6)

    What carries over:
        - The model keeps its rules, hooks on modules and parameters, train or eval mode, batch-norm
          statistics, frozen parameters, gradients, dtype, device and memory layout. It is never
          run: tracing uses copies without hooks or rules, and leaves torch's random state alone.
        - A loss from before pruning can still go backward, and the new parameters get the whole
          model's gradients, sliced. That raises in a process group, and under checkpointing,
          which would repeat the smaller layers.
    """
    from regrad.pruning.graph import Graph  # imports Torch-Pruning

    check_model(model)
    _check_settings(ratio, filters, layers, criterion, scope, round_to)
    optimizers, examples = read_optimizers(optimizer), read_examples(example)
    excused = _names_under(model, unused)
    if criterion == "random":
        refuse_own_draws()
    given = None if filters is None else read_filters(model, filters)
    names = _chosen(model, layers) if given is None else list(given)

    with only_stand_ins_run(model):
        graph = Graph(model, examples)
    groups = graph.dependency_groups(names)
    if given is not None:
        removal = named(groups, given)
        _check_free(list(removal))
    else:
        assert ratio is not None
        asked = layers if isinstance(layers, list | tuple) else [layers]
        groups = [f for f in groups if not f.fixed or f.name in asked] or groups
        _check_free(groups)
        removal = lowest({f: score(f, criterion) for f in groups}, ratio, scope, round_to)

    found = cuts_for(removal)
    cuts = {name: found[name] for name, _ in model.named_modules() if name in found}
    check_cuts(model, cuts)
    if cuts:
        _refuse_unreached([name for name in graph.unreached if name not in excused])
        with only_stand_ins_run(model):
            prove(model, graph.runs, removal)
    past = history(model)
    plan = PruningPlan(past.shapes, (*past.rounds, cuts))
    carry_out(plan, model, len(past.rounds), optimizers)
    return plan


def _check_settings(
    ratio: object, filters: object, layers: Layers, criterion: Criterion, scope: str, round_to: int
) -> None:
    if (ratio is None) == (filters is None):
        raise ValueError("prune_filters takes either ratio or filters")
    if ratio is None:
        if (layers, criterion, scope, round_to) != (None, "l1", "layer", 1):
            raise ValueError(
                "layers, criterion, scope and round_to go with ratio, not with filters"
            )
        return
    if isinstance(ratio, bool) or not isinstance(ratio, Real):
        raise TypeError(f"ratio must be a number, not {ratio!r}")
    if not 0 <= float(ratio) < 1:
        raise ValueError(f"ratio is the fraction of filters to remove, in [0, 1), not {ratio!r}")
    if isinstance(round_to, bool) or not isinstance(round_to, Integral) or round_to < 1:
        raise ValueError(f"round_to must be a positive integer, not {round_to!r}")
    check_criterion(criterion)
    check_choice("scope", scope, ("layer", "global"))


def _chosen(model: nn.Module, layers: Layers) -> list[str]:
    chosen = select_modules(model, layers)
    for name, layer in chosen.items():
        if not is_linear_layer(layer):
            raise ValueError(
                f"layer {label(name)!r} is a {type(layer).__name__}, which has no filters. Choose "
                "Linear layers and convolutions; a glob such as 'block.*' picks those in a block"
            )
    return list(chosen)


def _check_free(groups: Sequence[DependencyGroup]) -> None:
    for group in groups:
        if group.fixed:
            raise ValueError(
                f"the filters of layer {label(group.name)!r} cannot be removed: {group.fixed}"
            )
        for member in group.members:  # before a criterion reads a weight, which may advance it
            check_own_weight(member.name, member.layer)


def _names_under(model: nn.Module, globs: str | Sequence[str]) -> set[str]:
    """The modules and parameters that the globs match, with all that is in them."""
    globs = globs if isinstance(globs, list | tuple) else [globs]  # type: ignore[list-item]
    names = [name for name, _ in (*model.named_modules(), *model.named_parameters())]
    found = set()
    for glob in globs:
        if not isinstance(glob, str):
            raise TypeError(f"unused takes names or globs, not a {type(glob).__name__}")
        matches = {x for x in names if fnmatchcase(x, glob) or fnmatchcase(x, f"{glob}.*")}
        if not matches:
            raise ValueError(f"nothing matches {glob!r} of unused=. {near(glob, names)}")
        found |= matches
    return found


def _refuse_unreached(names: Sequence[str]) -> None:
    if names:
        more = f" and {len(names) - 3} more" if len(names) > 3 else ""
        raise Unsupported(
            f"no example reaches {', '.join(map(repr, names[:3]))}{more}, so pruning could break a "
            "path that uses them. Give a list of examples, one for each path. If they share no "
            "channels with the pruned layers, or never run, name them in unused="
        )
