"""A cell, with what it takes to run it."""

from dataclasses import dataclass, field

from regrad_bench.plugins.methods import method_plugin
from regrad_bench.records import Cell, RuleSpec
from regrad_bench.tasks.spec import TaskSpec
from regrad_bench.tasks.workload import Workload
from regrad_bench.treatments.catalog import RULES, respelled
from regrad_bench.treatments.treatment import Demands


def rule_parts(rule: RuleSpec) -> dict[str, RuleSpec]:
    """By their keys among a job's plug-ins: "rule", "rule 2" and so on."""
    return {f"rule {n}" if n > 1 else "rule": x for n, x in enumerate(rule.summands, start=1)}


def plugin_texts(cell: Cell) -> dict[str, str]:
    """Each text that may name a plug-in."""
    rules = {key: str(part) for key, part in rule_parts(cell.rule).items()}
    return {"model": cell.model, **rules, "method": cell.method}


@dataclass(frozen=True)
class Job:
    """A task under a treatment. It holds local paths, and its cell, which is recorded, none."""

    cell: Cell
    task: TaskSpec
    measures: frozenset[str]
    demands: Demands  # of the treatment, which a worker builds from `rule`
    # For the keys of `plugin_texts`: the text with its paths, where it has any.
    plugins: dict[str, str] = field(default_factory=dict)
    checked: bool = True  # False measures without the check, as `advise` screens its candidates

    def workload(self) -> Workload:
        """In the contiguous layout. This loads the data."""
        return self.task.load(self.cell)

    @property
    def rule_plugin(self) -> str | None:
        """The name of a plug-in that the dense baseline does not need."""
        names = (part.name for part in self.cell.rule.summands if part.name not in RULES)
        return next(names, None) or method_plugin(self.cell.method)

    @property
    def rule(self) -> RuleSpec:
        """What `build_treatment` takes."""
        rule = self.cell.rule
        return respelled(rule, [self.plugins.get(key) for key in rule_parts(rule)])

    @property
    def method(self) -> str:
        return self.plugins.get("method", self.cell.method)

    @property
    def times_steps(self) -> bool:
        """For their own sake, or for a time to accuracy."""
        has_curve = "accuracy" in self.measures and len(self.cell.recipe.budgets) > 1
        return "speed" in self.measures or (has_curve and str(self.cell.rule) != "dense")

    @property
    def layout_key(self) -> tuple[object, ...]:
        """Equal for cells that have the same dense step."""
        cell = self.cell
        arithmetic = cell.device, cell.dtype, cell.autocast, cell.compile
        return self.task.source, cell.model, cell.size, cell.batch, *arithmetic
