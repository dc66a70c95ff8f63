"""Finished trainings, so that none is done twice: not within a run, nor across `--reuse`."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import product

from regrad_bench.records import Cell, Record, RuleSpec, Training

DENSE = RuleSpec("dense", {})


class Trainings:
    """Trainings by the settings and the seed that determine them."""

    def __init__(self, records: Iterable[Record] = ()) -> None:
        self._known: dict[tuple[str, int], Training] = {}
        for record in records:
            self.add_record(record)

    @classmethod
    def of_cell(cls, cell: Cell, *sources: "Trainings") -> "Trainings":
        """Just those that a cell can use: all the rest need not travel to its worker."""
        chosen = cls()
        for source, each, seed in product(sources, (twin_of(cell), cell), cell.recipe.seeds):
            if training := source.find(each, seed):
                chosen.add(each, training)
        return chosen

    def add_record(self, record: Record) -> None:
        if accuracy := record.accuracy:
            for cell, scores in (
                (twin_of(record.cell), accuracy.dense),
                (record.cell, accuracy.rule),
            ):
                for training in scores.trainings:
                    self.add(cell, training)

    def add(self, cell: Cell, training: Training) -> None:
        self._known.setdefault(_key(cell, training.seed), training)

    def find(self, cell: Cell, seed: int) -> Training | None:
        return self._known.get(_key(cell, seed))


def twin_of(cell: Cell) -> Cell:
    """The same cell with stock autograd."""
    return replace(cell, rule=DENSE, layers=(), method="auto")


def _key(cell: Cell, seed: int) -> tuple[str, int]:
    cell = twin_of(cell) if cell.rule == DENSE else cell
    return repr(replace(cell, recipe=replace(cell.recipe, seeds=()))), seed
