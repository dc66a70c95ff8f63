"""Finished trainings, so that none is done twice: in a run, after a kill, or across `--reuse`."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

from regrad_bench.measure.journal import Journal
from regrad_bench.measure.training import Variant
from regrad_bench.records import Cell, Digests, Record, RuleSpec, Training

DENSE = RuleSpec("dense", {})


class Trainings:
    """Trainings by the settings that determine them, each with what made it."""

    def __init__(self, records: Iterable[Record] = (), journal: Journal | None = None) -> None:
        self._known: dict[str, list[tuple[Digests, Training]]] = defaultdict(list)
        self._journal = journal
        self._digests: Digests = {}  # of what is trained from now on
        for record in records:
            self.add_record(record)

    @classmethod
    def of_cell(
        cls, cell: Cell, *sources: "Trainings", journal: Journal | None = None
    ) -> "Trainings":
        """Just those that a cell can use: all the rest need not travel to its worker."""
        chosen = cls(journal=journal)
        for key in {settings_of(baseline_of(cell)), settings_of(cell)}:
            chosen._known[key] = [each for source in sources for each in source._known.get(key, ())]
        return chosen

    def made_by(self, cell: Cell, digests: Digests) -> "Trainings":
        """Those of the cell and its baseline that come from the same code and data."""
        chosen = Trainings(journal=self._journal)
        chosen._digests = digests
        for each in baseline_of(cell), cell:
            key, now = settings_of(each), _relevant(each, digests)
            chosen._known[key] = [known for known in self._known.get(key, ()) if known[0] == now]
            if self._journal:
                chosen._known[key] += [(now, kept) for kept in self._journal.read(key, now)]
        return chosen

    def add_record(self, record: Record, timed_elsewhere: bool = False) -> None:
        if not (accuracy := record.accuracy):
            return
        for cell, side in (baseline_of(record.cell), accuracy.dense), (record.cell, accuracy.rule):
            known, made = self._known[settings_of(cell)], _relevant(cell, record.digests or {})
            for training in (*side.trainings, *side.other_budgets, *side.other_rates):
                entry = made, replace(training, paired=()) if timed_elsewhere else training
                if entry not in known:
                    known.append(entry)

    def keep(self, cell: Cell, training: Training) -> None:
        """One that has just ended."""
        key, made = settings_of(cell), _relevant(cell, self._digests)
        self._known[key].append((made, training))
        if self._journal:
            self._journal.write(key, made, training)

    def find(self, cell: Cell, variant: Variant) -> Training | None:
        """With several budgets, a training is of use only if its time is known."""
        for _, training in self._known.get(settings_of(cell), ()):
            if variant == (training.seed, training.budget, training.rate_factor) and (
                len(cell.recipe.budgets) == 1 or _has_time(cell, training)
            ):
                return training
        return None

    def has_every_budget(self, cell: Cell, seed: int) -> bool:
        """At one of the rates that the recipe tries."""
        return any(
            all(self.find(cell, Variant(seed, budget, factor)) for budget in cell.recipe.budgets)
            for factor in (1.0, *cell.recipe.tune)
        )


def baseline_of(cell: Cell) -> Cell:
    """The same cell with stock autograd."""
    return replace(cell, rule=DENSE, layers=(), method="auto", trials=None)


def settings_of(cell: Cell) -> str:
    """Equal for cells that train alike in any one `Variant`."""
    cell = baseline_of(cell) if cell.rule == DENSE else cell
    recipe = replace(cell.recipe, seeds=(), budgets=(), tune=())
    return repr(replace(cell, recipe=recipe, trials=None))


def dense_part(digests: Digests) -> Digests:
    """What a dense baseline depends on."""
    return {part: each for part, each in digests.items() if part not in ("rule", "method")}


def _has_time(cell: Cell, training: Training) -> bool:
    """Its steps, which older records lack, and for a treatment their cost in dense steps."""
    needs_no_pairs = cell.rule == DENSE or training.diverged or training.steps == 1
    return bool(training.steps and (needs_no_pairs or training.paired))


def _relevant(cell: Cell, digests: Digests) -> Digests:
    return dense_part(digests) if cell.rule == DENSE else digests
