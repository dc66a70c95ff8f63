"""Choosing again until the proof passes: a group that fails it stays whole."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

from torch import Tensor

from regrad.core.layers import label
from regrad.errors import Unsupported
from regrad.pruning.budgets import CostBudget, UnmeasurableCut
from regrad.pruning.channels import is_attention
from regrad.pruning.choice import Counts, lowest, named
from regrad.pruning.criteria import Criterion, score
from regrad.pruning.cuts import UNCUT, Cut, check_cut
from regrad.pruning.dependency_groups import DependencyGroup, Removal, cuts_for
from regrad.pruning.ladders import Ladder, ladders
from regrad.pruning.proof import Proof
from regrad.pruning.surgery import check_own_weight

_TRIAL_RATIO = 0.4  # finds the groups that cannot be cut, before a search spends time on them
_NO_CHOICE = "no choice of them leaves all groups of a layer, or parts of a split, in proportion"
_TOO_FEW = "the part that it was to lose rounds to no filter"


class Candidates:
    """The groups of the layers that a call chooses from. A `required` layer must be cut."""

    def __init__(
        self, groups: Sequence[DependencyGroup], layers: Sequence[str], required: Sequence[str]
    ) -> None:
        self._layers, self._required = layers, set(required)
        chosen, self._scores = set(layers), dict[DependencyGroup, Tensor]()
        own = [group for group in groups if not chosen.isdisjoint(group.layers)]
        for group in own:
            group.name = min(group.layers, key=lambda x: (x not in required, x not in chosen))
        # The heads of a MultiheadAttention have no layer to be chosen by.
        packed = [
            x for x in groups if any(m.has_filters and is_attention(m.layer) for m in x.members)
        ]
        self._groups = own + [x for x in packed if x.width in own and x not in own]

    def rank(self, criterion: Criterion) -> None:
        for group in (group for group in self._groups if _is_free(group)):
            try:  # before a criterion reads a weight, which may advance it
                for member in group.members:
                    check_own_weight(member.name, member.layer)
            except Unsupported as error:
                group.obstacle = str(error)
        self._check(self._groups)
        self._scores = {x: score(x, criterion) for x in self._groups if _is_free(x)}

    def exactly(self, filters: Mapping[str, Sequence[int]], proof: Proof) -> Removal:
        removal = named(self._groups, filters)
        self._check(list(removal))
        cuts = cuts_for(removal)
        for member in (x for group in removal for x in group.members if x.name in cuts):
            check_cut(member.name, member.layer, cuts[member.name])
        for part, fault in _faults([{x: removal[x]} for x in removal], {}, proof):
            next(iter(part)).obstacle = fault
        self._check(list(removal))
        return removal

    def settle(self, choose: Callable[[Sequence[Ladder]], Counts], proof: Proof) -> Removal:
        """What `choose` takes from the groups that can be cut."""
        jointly: dict[DependencyGroup, str] = {}
        while True:
            free = ladders({x: scores for x, scores in self._scores.items() if _is_free(x)})
            if stuck := [group for each in free if len(each.widths) == 1 for group in each.rows]:
                for group in stuck:
                    group.obstacle = _NO_CHOICE
                self._check(self._groups)
                continue
            unmeasurable = None
            try:
                counts = choose(free)
            except UnmeasurableCut as error:
                counts, unmeasurable = error.counts, error
            parts = [ladder.removal(count) for ladder, count in counts.items() if count]
            removal: Removal = {}
            if not (faults := _faults(parts, removal, proof)):
                if unmeasurable:
                    raise unmeasurable.cause
                return removal
            for part, fault in faults:
                for group in part:
                    if len(part) > 1:  # the width or the heads may go alone
                        group.width, jointly[group] = None, fault
                    elif (joint := jointly.get(group, fault)) != fault:
                        group.obstacle = f"{fault}. If heads and width go together, {joint}"
                    else:
                        group.obstacle = fault
            self._check(self._groups)

    def within(self, budget: CostBudget, proof: Proof) -> Removal:
        self.settle(partial(lowest, ratio=_TRIAL_RATIO, scope="layer", round_to=1), proof)
        return self.settle(budget.choose, proof)

    def skipped(self, cuts: Mapping[str, Cut]) -> dict[str, str]:
        reasons: dict[str, str] = {}
        for group in self._groups:
            if reason := group.fixed or group.obstacle:
                reasons = dict.fromkeys(group.layers, reason) | reasons
        whole = [name for name in self._layers if not cuts.get(name, UNCUT).removed_outputs]
        return {name: reasons.get(name, _TOO_FEW) for name in whole}

    def _check(self, groups: Sequence[DependencyGroup]) -> None:
        """Raise if a required layer cannot be cut, or none at all."""
        blocked = [x for x in groups if not _is_free(x) and x.name in self._required]
        if not blocked and not any(map(_is_free, groups)):
            blocked = sorted(groups, key=lambda group: group.fixed is not None)
        for group in blocked:
            start = f"the filters of layer {label(group.name)!r} cannot be removed"
            end = "" if group.name in self._required else ". Nor can any other chosen layer's"
            if group.fixed:
                raise ValueError(f"{start}: {group.fixed}{end}")
            raise Unsupported(f"{start}: {group.obstacle}{end}")


def _is_free(group: DependencyGroup) -> bool:
    return not (group.fixed or group.obstacle)


def _faults(parts: Sequence[Removal], proven: Removal, proof: Proof) -> list[tuple[Removal, str]]:
    """The parts that fail, found by halving. The others join `proven`, which passes as a whole."""
    more = {group: channels for part in parts for group, channels in part.items()}
    if (fault := proof.fault(cuts_for(proven | more))) is None:
        proven |= more
        return []
    if len(parts) == 1:
        return [(parts[0], fault)]
    middle = len(parts) // 2
    return _faults(parts[:middle], proven, proof) + _faults(parts[middle:], proven, proof)
