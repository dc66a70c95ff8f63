"""A cell, with what it takes to run it."""

from dataclasses import dataclass, field

from regrad_bench.plugins.methods import method_plugin
from regrad_bench.records import Cell, RuleSpec
from regrad_bench.tasks.spec import TaskSpec
from regrad_bench.tasks.workload import Workload
from regrad_bench.treatments.catalog import respelled, rule_plugin
from regrad_bench.treatments.treatment import Demands


@dataclass(frozen=True)
class Job:
    """A task under a treatment. It holds local paths, and its cell, which is recorded, none."""

    cell: Cell
    task: TaskSpec
    measures: frozenset[str]
    demands: Demands  # of the treatment, which a worker builds from `rule`
    # For the cell's "model", "rule" and "method": the text with its paths, where it has any.
    plugins: dict[str, str] = field(default_factory=dict)

    def workload(self) -> Workload:
        """In the contiguous layout. This loads the data."""
        return self.task.load(self.cell)

    @property
    def rule_plugin(self) -> str | None:
        """The name of a plug-in that the dense baseline does not need."""
        return rule_plugin(self.cell.rule.name) or method_plugin(self.cell.method)

    @property
    def rule(self) -> RuleSpec:
        """What `build_treatment` takes."""
        rule = self.cell.rule
        return respelled(rule, self.plugins["rule"]) if "rule" in self.plugins else rule

    @property
    def method(self) -> str:
        return self.plugins.get("method", self.cell.method)

    @property
    def layout_key(self) -> tuple[object, ...]:
        """Equal for cells that have the same dense step."""
        cell = self.cell
        return self.task.source, cell.model, cell.size, cell.device, cell.dtype, cell.batch
