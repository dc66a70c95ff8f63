"""Measure the candidates briefly, and confirm the one that is chosen."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import replace

from regrad_bench.advice import candidates
from regrad_bench.advice.candidates import Candidate, TakenLayers
from regrad_bench.advice.choice import ERROR_LIMIT, Outcome, choose
from regrad_bench.advice.result import Advice
from regrad_bench.core.progress import progress_bar
from regrad_bench.errors import UserError
from regrad_bench.measure.speed import TRIAL_STEPS
from regrad_bench.records import MIN_TRIALS, Cell, Record, RuleSpec

MEASURES = frozenset({"speed", "memory", "gradient_error"})
TIMING_SECONDS = 5.0  # for a candidate as fast as dense, which gets at least one trial
# Our kernels gain from channels_last even where torch's do not, so it stays unless it loses.
KEPT_LAYOUT_SPEEDUP = 0.95
ONLY_OUTPUT_LAYER = "the rule would take no layer but the output layer, which stays dense"


class Screening(ABC):
    """Where the cells run."""

    cell: Cell  # the dense one

    @abstractmethod
    def run(self, cell: Cell, measures: frozenset[str], checked: bool = False) -> Record:
        """The check costs more than a brief measuring does."""

    @abstractmethod
    def layers_of(self, rule: RuleSpec) -> TakenLayers:
        """`taken_layers`, in a process that may run the model."""


def search(screening: Screening, memory: float | None, in_eval_mode: bool = False) -> Advice:
    with progress_bar(total=2 + len(candidates.USUAL), unit="candidate", leave=False) as bar:
        dense, trials = _dense(screening)
        outcomes = [dense]
        bar.update()

        def measure(listed: Iterable[Candidate], channels_last: bool) -> None:
            for candidate in listed:
                outcomes.append(_measured(screening, candidate.in_layout(channels_last), trials))
                bar.update()

        measure([candidates.CHANNELS_LAST], channels_last=True)
        layout = outcomes[-1]
        channels_last = not layout.objection(None) and (layout.speedup or 0) >= KEPT_LAYOUT_SPEEDUP
        measure(candidates.USUAL, channels_last)
        if choose(outcomes, memory) != choose(outcomes, None):
            bar.total += len(candidates.FOR_LESS_MEMORY)
            measure(candidates.FOR_LESS_MEMORY, channels_last)
        chosen = _confirmed(screening, outcomes, memory, min(3 * trials, MIN_TRIALS))
    layers = [screening.layers_of(rule) for rule in (chosen.candidate.rules if chosen else ())]
    return Advice(outcomes, chosen, layers, memory, screening.cell.device, in_eval_mode)


def _dense(screening: Screening) -> tuple[Outcome, int]:
    """Its outcome, and the trials that there is time for."""
    record = screening.run(replace(screening.cell, trials=1), MEASURES)
    if not (record.speed and record.memory and record.gradient_error):
        raise UserError(f"The dense step, which the rest are compared with, fails. {record.reason}")
    if record.gradient_error.value > ERROR_LIMIT / 10:
        raise UserError(
            "Two dense steps give different gradients, so no error can be measured. The loss must "
            "use only its batch, and draw only from the global random generators."
        )
    step = min(record.speed.dense.total, record.speed.rule.total)  # both sides are dense
    trials = round(TIMING_SECONDS / (TRIAL_STEPS * step))
    dense = Outcome(candidates.DENSE, 1.0, record.memory.dense.peak_bytes, 0.0)
    return dense, min(max(1, trials), MIN_TRIALS)


def _measured(screening: Screening, candidate: Candidate, trials: int) -> Outcome:
    cell = replace(screening.cell, rule=candidate.spec, trials=trials)
    if candidate.autocast and (reason := candidates.why_no_bfloat16(cell.device, cell.dtype)):
        return Outcome(candidate, reason=reason)
    record = screening.run(cell, MEASURES)
    if not (record.speed and record.memory and record.gradient_error):
        names_flag = "--layers" in record.reason  # which is bench's, and no use here
        return Outcome(candidate, reason=ONLY_OUTPUT_LAYER if names_flag else record.reason)
    figures = record.speed.step.median, record.memory.rule.peak_bytes, record.gradient_error.value
    return Outcome(candidate, *figures)


def _confirmed(
    screening: Screening, outcomes: list[Outcome], memory: float | None, trials: int
) -> Outcome | None:
    """The choice once it has been checked and timed anew, since the best of many may be luck.

    What that finds goes into `outcomes`, and may change the choice.
    """
    confirmed = [candidates.DENSE]
    while (chosen := choose(outcomes, memory)) and chosen.candidate not in confirmed:
        confirmed.append(chosen.candidate)
        cell = replace(screening.cell, rule=chosen.candidate.spec, trials=trials)
        record = screening.run(cell, frozenset({"speed"}), checked=True)
        outcomes[outcomes.index(chosen)] = (
            replace(chosen, speedup=record.speed.step.median)
            if record.speed
            else replace(chosen, reason=f"not passed by the check: {record.reason}")
        )
    return chosen
