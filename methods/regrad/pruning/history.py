"""The rounds that a model has been through, whether it was pruned whole, in parts or as a part."""

import json
from itertools import zip_longest
from typing import NamedTuple

from torch import nn

from regrad.pruning.cuts import Cut

# On each module, as plain data, so that copies inherit it and a pickle loads without regrad.
_HISTORY = "_regrad_pruning"

Shapes = dict[str, tuple[int, ...]]
Rounds = tuple[dict[str, Cut], ...]


class History(NamedTuple):
    shapes: Shapes  # before the first round
    rounds: Rounds


def shapes_of(model: nn.Module) -> Shapes:
    return {name: tuple(parameter.shape) for name, parameter in model.named_parameters()}


def remember(model: nn.Module, past: History) -> None:
    """Leave the model, and each part of it, its own part of the history."""
    shapes = shapes_of(model)
    rounds = [{name: cut.as_data() for name, cut in cuts.items()} for cuts in past.rounds]
    vars(model)[_HISTORY] = json.dumps({"shapes": past.shapes, "rounds": rounds}), shapes
    for part in _parts(model):
        remember(part.module, part.from_parent(past))


def history(model: nn.Module) -> History:
    """The model's rounds so far. They start anew if something else has changed its shapes."""
    now = shapes_of(model)
    if _HISTORY not in vars(model):
        return _of_parts(model, now)
    text, left_as = vars(model)[_HISTORY]
    past = _decode(text)
    if left_as == now:
        return past
    if left_as.keys() == now.keys():
        since, explained = [], dict(left_as)
        for part in _parts(model):
            was, its = part.from_parent(past), history(part.module)
            if its.shapes == was.shapes and its.rounds[: len(was.rounds)] == was.rounds:
                its = History(its.shapes, its.rounds[len(was.rounds) :])
            elif its.shapes != part.from_parent(History(left_as, ())).shapes:
                continue
            if any(its.rounds):
                since.append(part.in_parent(its).rounds)
                explained |= {name: now[name] for name in part.parameters.values()}
        if explained == now:
            return History(past.shapes, past.rounds + _side_by_side(since))
    return History(now, ())


def _of_parts(model: nn.Module, now: Shapes) -> History:
    pasts = [part.in_parent(history(part.module)) for part in _parts(model)]
    before = {name: shape for past in pasts if past.rounds for name, shape in past.shapes.items()}
    return History(now | before, _side_by_side([past.rounds for past in pasts]))


def _side_by_side(parts: list[Rounds]) -> Rounds:
    """Only the order of one layer's cuts matters, so several parts share a round."""
    rounds = zip_longest(*parts, fillvalue={})
    return tuple({name: cut for cuts in same for name, cut in cuts.items()} for same in rounds)


class _Part(NamedTuple):
    """A child, with the parent's names for its layers and parameters, which may be shared."""

    module: nn.Module
    layers: dict[str, str]
    parameters: dict[str, str]

    def from_parent(self, past: History) -> History:
        shapes = {own: past.shapes[name] for own, name in self.parameters.items()}
        rounds = (
            {own: cuts[name] for own, name in self.layers.items() if name in cuts}
            for cuts in past.rounds
        )
        return History(shapes, tuple(rounds))

    def in_parent(self, past: History) -> History:
        shapes = {self.parameters[own]: shape for own, shape in past.shapes.items()}
        rounds = (
            {name: cuts[own] for own, name in self.layers.items() if own in cuts}
            for cuts in past.rounds
        )
        return History(shapes, tuple(rounds))


def _parts(model: nn.Module) -> list[_Part]:
    names = {id(x): name for name, x in (*model.named_modules(), *model.named_parameters())}
    return [
        _Part(
            child,
            {own: names[id(layer)] for own, layer in child.named_modules()},
            {own: names[id(parameter)] for own, parameter in child.named_parameters()},
        )
        for child in model.children()
        if [*child.parameters(), *child.buffers()]
    ]


def _decode(text: str) -> History:
    import msgspec

    content = json.loads(text)
    return msgspec.convert((content["shapes"], content["rounds"]), History)
