"""One cell in two runs, measure by measure."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from statistics import fmean

from regrad_bench.compare.changes import Change, Difference, Verdict
from regrad_bench.compare.repeats import log_speedups, runs_of
from regrad_bench.compare.significance import gain_of, sign_test
from regrad_bench.records import Memory, Record, Round, Scores, Size, Speed
from regrad_bench.report.metric import ShownMetric, bracketed, speedup_words
from regrad_bench.report.stats.change import score_change
from regrad_bench.report.stats.to_accuracy import SpeedupToAccuracy, speedup_of

STATUS_RANK = {"ok": 0, "unsupported": 1, "error": 2, "wrong": 3}
# Of a task's own metric, these two are fractions of its size.
ACCURACY_TOLERANCE = 0.005
COLLAPSE = 0.15  # of accuracy; a few seeds cannot prove it, yet it is no noise
OTHER_METHODS = 0.25  # the fraction of memory that a near-tie of `auto` or of layouts may move
# A gradient's error rests on two draws. It must move by this fraction and by this much to be
# shown, and by this factor for a verdict.
ERROR_TOLERANCE, ERROR_FLOOR, ERROR_FACTOR = 0.25, 0.01, 2


def differences(a: Record, b: Record, tolerance: float) -> Iterator[Difference]:
    if a.status != b.status:
        verdict = _verdict(STATUS_RANK[a.status] - STATUS_RANK[b.status])
        yield Difference(Change(verdict, b, "status", a.status, b.status, b.reason))
    if not a.status == b.status == "ok":
        return
    old_measures, new_measures = _measures(a), _measures(b)
    for measure in _only_in(old_measures, new_measures):
        yield Difference(Change(Verdict.MISSING, b, measure, "measured", ""))
    for measure in _only_in(new_measures, old_measures):
        yield Difference(Change(Verdict.NEW, b, measure, "", "measured"))

    cell = _CellPair(a, b, tolerance)
    if _metric_name(a) != _metric_name(b):  # a user's task changed it, so scores do not compare
        a, b = replace(a, accuracy=None), replace(b, accuracy=None)
    if a.accuracy and b.accuracy and b.cell.rule.name != "dense":
        yield cell.accuracy(a.accuracy.dense, b.accuracy.dense, "dense ")
    if (before := speedup_of(a)) and (after := speedup_of(b)):
        yield cell.to_accuracy(before, after)
    if a.pruning and b.pruning:
        rounds = zip(a.pruning.rounds, b.pruning.rounds, strict=False)
        for number, (old, new) in enumerate(rounds, start=1):
            yield from replace(cell, prefix=f"round {number} ").round(old, new)
        return
    if a.speed and b.speed:
        yield from cell.speed(a.speed, b.speed)
    if a.memory and b.memory:
        yield from cell.memory(a.memory, b.memory)
    if a.gradient_error and b.gradient_error:
        yield cell.gradient_error(a.gradient_error.value, b.gradient_error.value)
    if a.accuracy and b.accuracy:
        yield cell.accuracy(a.accuracy.rule, b.accuracy.rule)
    if a.transfer and b.transfer:
        yield from cell.transfer()


@dataclass(frozen=True)
class _CellPair:
    a: Record
    b: Record
    tolerance: float
    prefix: str = ""

    def round(self, old: Round, new: Round) -> Iterator[Difference]:
        yield from self.size(old.size, new.size)
        if old.speed and new.speed:
            yield from self.speed(old.speed, new.speed)
        if old.memory and new.memory:
            yield from self.memory(old.memory, new.memory)
        if old.accuracy and new.accuracy and _metric_name(self.a) == _metric_name(self.b):
            yield self.accuracy(old.accuracy, new.accuracy)

    def speed(self, old: Speed, new: Speed) -> Iterator[Difference]:
        """Speed-ups and not seconds, which drift with the machine."""
        # Backward is about half of a step, so the same loss of time is twice the fraction of it.
        for part, tolerance in (("step", self.tolerance), ("backward", 2 * self.tolerance)):
            before, after = getattr(old, part), getattr(new, part)
            gain = math.log(after.median / before.median)
            texts = (f"{s.median:.2f}× ({s.low:.2f}–{s.high:.2f})" for s in (before, after))
            remark = f"time {math.expm1(-gain):+.1%}{self._other_choices}"
            change = self._change(gain, f"{part} speed-up", *texts, remark=remark)
            large = abs(gain) > math.log1p(tolerance)
            if min(len(runs_of(old)), len(runs_of(new))) < 2:
                # No interval within a run shows how the machine differs between runs.
                unclear = replace(change, verdict=Verdict.UNCLEAR, needs_repeats=True)
                unclear = replace(unclear, remark=f"{remark}, but timed once")
                yield Difference(unclear, large or (part == "step" and old != new))
                continue
            estimate, doubt = gain_of(log_speedups(old, part), log_speedups(new, part)), ""
            if large:
                doubt = f"{remark}, but within the noise"
            elif part == "step" and (hidden := math.expm1(-estimate.low)) > 2 * tolerance:
                doubt = f"the noise could hide {hidden:.0%} more time"
            yield Difference(change, large, estimate.p, "speed", doubt)

    def memory(self, old: Memory, new: Memory) -> Iterator[Difference]:
        for name, field in (("peak memory", "peak_bytes"), ("saved memory", "saved_bytes")):
            before, after = getattr(old.rule, field), getattr(new.rule, field)
            growth = _growth(before, after)
            remark = f"{growth:+.1%}{self._other_choices}"
            texts = (f"{size / 1e6:,.2f} MB" for size in (before, after))
            change = self._change(-growth, name, *texts, remark=remark)
            if self._other_choices and abs(growth) < OTHER_METHODS:
                change = replace(change, verdict=Verdict.UNCLEAR)
            yield Difference(change, abs(growth) > self.tolerance)

    def size(self, old: Size, new: Size) -> Iterator[Difference]:
        for name, before, after in (
            ("parameters", old.parameters, new.parameters),
            ("FLOPs", old.flops, new.flops),
        ):
            growth = _growth(before, after)
            change = self._change(
                -growth, name, f"{before:,}", f"{after:,}", remark=f"{growth:+.1%}"
            )
            yield Difference(change, abs(growth) > self.tolerance)

    def accuracy(self, old: Scores, new: Scores, whose: str = "") -> Difference:
        metric = ShownMetric.of(self.b)
        gain = metric.sign * (new.mean - old.mean)
        size = 1 if metric.is_accuracy else max(abs(old.mean), abs(new.mean))
        moved = score_change(old.trainings, new.trainings, paired=False)
        remark = metric.sentence(moved)
        texts = (metric.scores(side).partition(" (")[0] + metric.unit for side in (old, new))
        change = self._change(gain, whose + metric.name, *texts, remark=remark)
        # Only where the seed was tried both times: one more seed that diverges is nothing new.
        stable = {training.seed for training in old.trainings if not training.diverged}
        if any(training.diverged and training.seed in stable for training in new.trainings):
            return Difference(replace(change, verdict=Verdict.WORSE, remark=f"{remark}, diverged"))
        if abs(gain) > max(COLLAPSE * size, 3 * (old.std or 0), 3 * (new.std or 0)):
            return Difference(change)
        large = abs(gain) > ACCURACY_TOLERANCE * size
        before, after = ([each.test_accuracy for each in side.trainings] for side in (old, new))
        if len(before) + len(after) < 3:
            remark += ", but one seed has no spread"
            return Difference(replace(change, verdict=Verdict.UNCLEAR, remark=remark), large)
        doubt = f"{remark}, but within the seeds' spread" if large else ""
        # Not paired by seed: any change in rounding sends a training down another path.
        return Difference(change, large, gain_of(before, after).p, "accuracy", doubt)

    def to_accuracy(self, old: SpeedupToAccuracy, new: SpeedupToAccuracy) -> Difference:
        """A verdict needs intervals that lie apart by the tolerance, since the machine drifts."""
        texts = (bracketed(*speedup_words(side)) or "none" for side in (old, new))
        gain = math.log(new.value / old.value) if old.value and new.value else 0.0
        large = abs(gain) > math.log1p(self.tolerance) or bool(old.value) != bool(new.value)
        slower, faster = (old, new) if gain > 0 else (new, old)
        if problem := new.problem or old.problem:
            doubt = problem
        elif old.shortfall or new.shortfall:
            doubt = "read below dense's score"
        elif slower.high is None or faster.low is None:
            doubt = "one seed has no spread"
        else:
            doubt = "" if faster.low > (1 + self.tolerance) * slower.high else "within the noise"
        remark = doubt or f"time {math.expm1(-gain):+.1%}{self._other_choices}"
        change = self._change(gain, "speed-up to accuracy", *texts, remark=remark)
        return Difference(replace(change, verdict=Verdict.UNCLEAR) if doubt else change, large)

    def gradient_error(self, old: float, new: float) -> Difference:
        low, high = sorted((old, new))
        remark = f"{new - old:+.3g}{self._other_choices}"
        change = self._change(
            old - new, "gradient error", f"{old:.3g}", f"{new:.3g}", remark=remark
        )
        if high < ERROR_FACTOR * low:
            change = replace(change, verdict=Verdict.UNCLEAR)
        return Difference(change, high - low > max(ERROR_FLOOR, ERROR_TOLERANCE * low))

    def transfer(self) -> Iterator[Difference]:
        old, new = self.a.successes_by_model(), self.b.successes_by_model()
        for model in (model for model in old if model in new):
            before, after = fmean(old[model]), fmean(new[model])
            remark = f"{100 * (after - before):+.1f} points"
            texts = f"{before:.1%}", f"{after:.1%}"
            change = self._change(after - before, f"success on {model}", *texts, remark=remark)
            _, p = sign_test(old[model], new[model])  # both attack the images in the same order
            yield Difference(change, abs(after - before) > ACCURACY_TOLERANCE, p, "transfer")

    @property
    def _other_choices(self) -> str:
        """Both are made by timing, so the same code can make them otherwise."""
        if self.a.methods != self.b.methods:
            return ", with other methods by layer"
        return f", in {self.b.layout} layout" if self.a.layout != self.b.layout else ""

    def _change(self, gain: float, measure: str, *texts: str, remark: str) -> Change:
        before, after = texts
        return Change(_verdict(gain), self.b, self.prefix + measure, before, after, remark)


def _verdict(gain: float) -> Verdict:
    return Verdict.BETTER if gain > 0 else Verdict.WORSE


def _growth(before: int, after: int) -> float:
    return (after - before) / max(before, 1)


def _metric_name(record: Record) -> str:
    metric = ShownMetric.of(record)
    return metric.name + metric.direction


def _measures(record: Record) -> dict[str, str | None]:
    """What was measured, each with the measure that it is a part of."""
    names = ("speed", "memory", "gradient_error", "pruning", "transfer")
    found: dict[str, str | None] = {name: None for name in names if getattr(record, name)}
    found |= {_metric_name(record): None} if record.accuracy else {}
    found |= {f"success on {each.model}": "transfer" for each in record.transfer}
    rounds = len(record.pruning.rounds) if record.pruning else 0
    return found | {f"round {number + 1}": "pruning" for number in range(rounds)}


def _only_in(ours: dict[str, str | None], theirs: dict[str, str | None]) -> list[str]:
    return [name for name, whole in ours.items() if name not in theirs and whole in (None, *theirs)]
