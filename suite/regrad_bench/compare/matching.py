"""Which record of one run is which of the other."""

from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace

from regrad_bench.records import Record, RuleSpec

Pair = tuple[Record, Record]


def match_cells(
    a: Sequence[Record], b: Sequence[Record]
) -> tuple[list[Pair], list[Record], list[Record]]:
    """The pairs, and the records that only `a` and only `b` have. Like cells pair up in order."""
    exact, a, b = _match(a, b, lambda record: (cell_key(record), record.cell.recipe.seeds))
    with_other_seeds, a, b = _match(a, b, cell_key)
    return exact + with_other_seeds, a, b


def cell_key(record: Record) -> Hashable:
    """The cell without its seeds and trials. Settings count by value (1 is 1.0), not by order."""
    cell = record.cell
    recipe = replace(cell.recipe, seeds=())
    rest = replace(
        cell, rule=RuleSpec("", {}), recipe=recipe, method=cell.shown_method, trials=None
    )
    parts = tuple((part.name, frozenset(part.settings.items())) for part in cell.rule.summands)
    return repr(rest), parts


def _match(
    a: Sequence[Record], b: Sequence[Record], key: Callable[[Record], Hashable]
) -> tuple[list[Pair], list[Record], list[Record]]:
    waiting: dict[Hashable, deque[Record]] = defaultdict(deque)
    for record in b:
        waiting[key(record)].append(record)
    pairs, only_a = [], []
    for record in a:
        if partners := waiting.get(key(record)):
            pairs.append((record, partners.popleft()))
        else:
            only_a.append(record)
    return pairs, only_a, [record for left in waiting.values() for record in left]
