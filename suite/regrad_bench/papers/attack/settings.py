"""The grid keys of an attack. Importing this loads no torch."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from regrad_bench.config.settings import Block, Count, setting

if TYPE_CHECKING:
    from regrad_bench.tasks.spec import TaskSpec


@dataclass(frozen=True)
class AttackBlock(Block):
    """With `victims`, a cell is an attack on a pretrained `model`. Without, it is as any other."""

    victims: tuple[str, ...] = setting(whole=True, path=True)
    iterations: tuple[Count, ...] = setting(100, most=1_000_000)
    images: tuple[Count | None, ...] = setting(None, most=10_000_000)  # to attack; None: all

    def task_kind(self, choice: Mapping[str, Any]) -> "type[TaskSpec]":
        if not self.victims and "transfer" not in self.measure:
            return super().task_kind(choice)
        from regrad_bench.papers.attack.task import TargetedAttack

        return TargetedAttack
