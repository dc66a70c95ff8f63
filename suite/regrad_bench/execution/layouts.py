"""Which memory layout cells run in. It changes their rounding, so noise should not choose it."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from regrad_bench.core.progress import note_progress
from regrad_bench.execution.job import Job
from regrad_bench.execution.torch_state import set_up_torch
from regrad_bench.measure import speed
from regrad_bench.plugins.loading import threads_kept
from regrad_bench.records import MIN_TRIALS, Layout, Record
from regrad_bench.tasks.workload import Workload

CLEAR_LEAD = 1.02  # what `contiguous` must gain, at the low end of the interval, to be taken
MOST_SECONDS = 6.0  # after which a near tie is left at that
# So many trials without that lead settle it: the interval would include them until the twelfth.
MISSES = 2


class Choice(NamedTuple):
    layout: Layout | None  # None: the model does not run, and its cell will say why
    timed: bool


class Layouts:
    """One choice for all the cells that have the same dense step."""

    def __init__(
        self, jobs: Sequence[Job], finished: Iterable[tuple[Job, Record]], given: Layout | None
    ) -> None:
        self._timed = {job.layout_key for job in jobs if job.times_steps}
        self._given = given and Choice(given, timed=False)
        self._chosen: dict[object, Choice] = {}
        for job, record in finished:
            # Before records said so, every layout was timed.
            timed = record.layout_timed is not False
            if record.layout and (timed or record.speed or not self.needs_timing(job)):
                self._chosen[job.layout_key] = Choice(record.layout, timed)

    def needs_timing(self, job: Job) -> bool:
        return job.layout_key in self._timed

    def of(self, job: Job) -> Choice | None:
        """None until `choose_layout` has been asked."""
        if not job.task.has_layout:
            return Choice(None, timed=False)
        return self._given or self._chosen.get(job.layout_key)

    def settle(self, job: Job, choice: Choice) -> None:
        self._chosen[job.layout_key] = choice


def choose_layout(job: Job, timed: bool, threads: int) -> Choice:
    """The usual layout; but if steps are to be timed, `contiguous` where it is clearly faster."""
    set_up_torch(threads)
    try:
        with threads_kept():
            plain = job.task.load(replace(job.cell, launch="eager"))
        usual = replace(plain, layout=plain.usual_layout())
        if timed and usual.layout != plain.layout and _clearly_faster(plain, usual):
            return Choice(plain.layout, timed)
        return Choice(usual.layout, timed)
    except Exception:
        return Choice(None, timed)


def _clearly_faster(plain: Workload, usual: Workload) -> bool:
    def decided(trials: Sequence[speed.Trial], seconds: float) -> bool:
        note_progress(f"choosing the layout: trial {len(trials)}")
        if sum(speed.summarise([each]).step.median <= CLEAR_LEAD for each in trials) >= MISSES:
            return True
        lead = speed.summarise(trials).step
        return len(trials) >= MIN_TRIALS and (lead.low > CLEAR_LEAD or seconds >= MOST_SECONDS)

    def build() -> tuple[speed.TimedStep, speed.TimedStep]:
        return speed.timed_step(usual), speed.timed_step(plain)

    return speed.compare_steps(build, decided).step.low > CLEAR_LEAD
