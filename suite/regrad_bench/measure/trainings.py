"""Finished trainings, so that none is done twice: not within a run, nor across `--reuse`."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from itertools import product

from regrad_bench.records import Cell, Digests, Record, RuleSpec, Training

DENSE = RuleSpec("dense", {})


class Trainings:
    """Trainings by the settings and the seed that determine them, each with what made it."""

    def __init__(self, records: Iterable[Record] = ()) -> None:
        self._known: dict[tuple[str, int], list[tuple[Digests, Training]]] = defaultdict(list)
        for record in records:
            self.add_record(record)

    @classmethod
    def of_cell(cls, cell: Cell, *sources: "Trainings") -> "Trainings":
        """Just those that a cell can use: all the rest need not travel to its worker."""
        chosen = cls()
        for source, each, seed in product(sources, (baseline_of(cell), cell), cell.recipe.seeds):
            for digests, training in source._known.get((settings_of(each), seed), ()):
                chosen.add(each, training, digests)
        return chosen

    def made_by(self, cell: Cell, digests: Digests) -> "Trainings":
        """Those of the cell and its baseline that come from the same code and data."""
        chosen = Trainings()
        for each, seed in product((baseline_of(cell), cell), cell.recipe.seeds):
            for then, training in self._known.get((settings_of(each), seed), ()):
                if then == _relevant(each, digests):
                    chosen.add(each, training, digests)
        return chosen

    def add_record(self, record: Record) -> None:
        if accuracy := record.accuracy:
            for cell, scores in (
                (baseline_of(record.cell), accuracy.dense),
                (record.cell, accuracy.rule),
            ):
                for training in scores.trainings:
                    self.add(cell, training, record.digests)

    def add(self, cell: Cell, training: Training, digests: Digests | None = None) -> None:
        known, made = self._known[settings_of(cell), training.seed], _relevant(cell, digests or {})
        if all(then != made for then, _ in known):
            known.append((made, training))

    def find(self, cell: Cell, seed: int) -> Training | None:
        known = self._known.get((settings_of(cell), seed))
        return known[0][1] if known else None


def baseline_of(cell: Cell) -> Cell:
    """The same cell with stock autograd."""
    return replace(cell, rule=DENSE, layers=(), method="auto")


def settings_of(cell: Cell) -> str:
    """Equal for cells that train alike with any one seed."""
    cell = baseline_of(cell) if cell.rule == DENSE else cell
    return repr(replace(cell, recipe=replace(cell.recipe, seeds=())))


def dense_part(digests: Digests) -> Digests:
    """What a dense baseline depends on."""
    return {part: each for part, each in digests.items() if part not in ("rule", "method")}


def _relevant(cell: Cell, digests: Digests) -> Digests:
    return dense_part(digests) if cell.rule == DENSE else digests
