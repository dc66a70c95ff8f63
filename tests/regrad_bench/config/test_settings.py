"""A setting is declared once."""

from dataclasses import dataclass

import pytest

from regrad_bench.cli import main
from regrad_bench.config.cells import check_values, combinations
from regrad_bench.config.grid import load_blocks
from regrad_bench.config.settings import Block, Count, setting
from regrad_bench.errors import UserError
from regrad_bench.measure.trainings import settings_of


@dataclass(frozen=True)
class More(Block):
    warm_up: tuple[Count, ...] = setting(5, most=10)


def test_a_declaration_gives_the_key_its_default_and_its_checks():
    def values(**flags):
        (block,) = load_blocks(None, {"model": "mlp", **flags}, More)
        return [choice["warm_up"] for choice in combinations(block)]

    assert (values(), values(warm_up=[1, 5])) == ([5], [1, 5])
    for value, message in {0: ">= 1", 11: "at most 10"}.items():
        with pytest.raises(UserError, match=message):
            values(warm_up=value)
    with pytest.raises(UserError, match="Unknown dtype"):
        check_values(More(("mlp",), dtype=("half",)))


def test_trials_are_enough_for_an_interval_and_change_no_training(make_jobs):
    free, fixed = (job.cell for trials in (None, 6) for job in make_jobs(trials=trials))
    assert (free.trials, fixed.trials) == (None, 6)
    assert settings_of(free) == settings_of(fixed)
    with pytest.raises(UserError, match=r">= 6.*trials"):
        make_jobs(trials=5)


def test_the_flags_are_those_of_the_docs():
    flags = {each.opts[0]: each.multiple for each in main.commands["bench"].params}
    repeatable = "task model rule method layers batch reuse slurm label"
    single = "data size dtype device measure epochs lr optimizer seeds out threads timeout layout"
    single += " head-lr weight-decay budgets tune per-class trials"
    names = [*repeatable.split(), *single.split(), "workers", "dry-run", "autocast", "compile"]
    assert flags == {"grid": False} | {f"--{name}": name in repeatable.split() for name in names}
