"""From records to a verdict. Accuracies are test accuracies, and differences are in points."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean, stdev

from regrad_bench.compare.significance import LEVEL, fraction_interval, mean_of, sign_test
from regrad_bench.papers.paper import ClaimVerdict, Criterion, Finding
from regrad_bench.records import Record, RuleSpec, Scores, Speedup

FEWEST_SEEDS = 3
FRACTION_OF_SPEEDUP = 0.8  # of the paper's: the hardware is not theirs
FEWEST_IMAGES, FEWEST_ITERATIONS, FEWEST_SUCCESSES = 50, 100, 5
_ROUNDING = 1e-9  # a difference that is exactly the margin is within it


@dataclass(frozen=True)
class Setting:
    """Picks a cell out of a run by what no scale and no path changes."""

    rule: str  # as --rule takes it, less the epochs of retraining
    model: str | None = None
    batch: int | None = None
    size: int | None = None

    def find(self, records: Sequence[Record], measure: str) -> Record | None:
        passed = (record for record in records if self.fits(record) and record.status == "ok")
        return next((record for record in passed if getattr(record, measure)), None)

    def scores(self, records: Sequence[Record]) -> Scores | None:
        record = self.find(records, "accuracy")
        return record.accuracy.rule if record and record.accuracy else None

    def fits(self, record: Record) -> bool:
        cell = record.cell
        settings = {k: v for k, v in cell.rule.settings.items() if k != "retrain"}
        return (
            str(RuleSpec(cell.rule.name, settings)).lower() == self.rule
            and self.model in (None, cell.model)
            and self.batch in (None, cell.batch)
            and self.size in (None, cell.size)
        )


def matches(ours: Setting, other: Setting, margin: float) -> Criterion:
    def verdict(gains: Sequence[float]) -> ClaimVerdict:
        return ClaimVerdict.HOLDS if fmean(gains) >= -margin - _ROUNDING else ClaimVerdict.FAILS

    words = f"holds if the mean is at most {margin:g} points lower"
    return Criterion(words, lambda records: _compare(records, ours, other, verdict))


def beats(ours: Setting, other: Setting) -> Criterion:
    def verdict(gains: Sequence[float]) -> ClaimVerdict:
        gain = mean_of(gains)
        if gain.low > _ROUNDING:
            return ClaimVerdict.HOLDS
        return ClaimVerdict.IN_PART if gain.mean > _ROUNDING else ClaimVerdict.FAILS

    words = (
        "holds if the 95% t-interval of the gain, seed by seed, is above 0; "
        "in part if only its mean is"
    )
    return Criterion(words, lambda records: _compare(records, ours, other, verdict))


def stays_under(ours: Setting, percent: float) -> Criterion:
    def judge(records: Sequence[Record]) -> Finding:
        if not (scores := ours.scores(records)):
            return _missing(records, ours)
        values = _percents(scores)
        if len(values) < FEWEST_SEEDS:
            return Finding(_spread(values), ClaimVerdict.UNTESTED)
        return Finding(
            _spread(values), ClaimVerdict.HOLDS if max(values) < percent else ClaimVerdict.FAILS
        )

    return Criterion(f"holds if every seed ends under {percent:g}%", judge)


def speeds_up_backward(
    ours: Setting, published: float, fraction: float = FRACTION_OF_SPEEDUP
) -> Criterion:
    """It holds from `fraction` of the `published` speed-up."""

    def judge(records: Sequence[Record]) -> Finding:
        if not ((record := ours.find(records, "speed")) and record.speed):
            return _missing(records, ours)
        speedup = record.speed.backward
        if speedup.low >= fraction * published:
            return Finding(_times(speedup), ClaimVerdict.HOLDS)
        return Finding(
            _times(speedup), ClaimVerdict.IN_PART if speedup.low > 1 else ClaimVerdict.FAILS
        )

    words = f"holds if the 95% interval is above {fraction * published:.3g}×; in part if above 1×"
    return Criterion(words, judge)


def steps_faster(ours: Setting, other: Setting) -> Criterion:
    def judge(records: Sequence[Record]) -> Finding:
        first, second = (setting.find(records, "speed") for setting in (ours, other))
        if not (first and first.speed and second and second.speed):
            return _missing(records, ours, other)
        faster, slower = first.speed.step, second.speed.step
        text = f"{_times(faster)} against {_times(slower)}"
        if faster.low > slower.high:
            return Finding(text, ClaimVerdict.HOLDS)
        return Finding(
            text, ClaimVerdict.IN_PART if faster.median > slower.median else ClaimVerdict.FAILS
        )

    words = (
        "holds if the 95% interval of the step's speed-up is above the other's; "
        "in part if only the median is"
    )
    return Criterion(words, judge)


def transfers_better(ours: Setting, other: Setting, victim: int, published: float) -> Criterion:
    """`victim` counts from 0. `published` is the paper's gain in points."""

    def judge(records: Sequence[Record]) -> Finding:
        first, second = (setting.find(records, "transfer") for setting in (ours, other))
        if not (first and second and (attack := first.cell.attack)):
            return _missing(records, ours, other)
        ruled, plain = (
            record.successes_by_model()[record.cell.attack.victims[victim]]
            for record in (first, second)
            if record.cell.attack
        )
        text = f"{_rate(ruled)} against {_rate(plain)}"
        too_small = attack.images < FEWEST_IMAGES or attack.iterations < FEWEST_ITERATIONS
        if too_small or max(sum(ruled), sum(plain)) < FEWEST_SUCCESSES:
            return Finding(text, ClaimVerdict.UNTESTED)
        gain = 100 * (fmean(ruled) - fmean(plain))
        lead, p = sign_test(plain, ruled)
        if lead > 0 and p < LEVEL:
            return Finding(
                text, ClaimVerdict.HOLDS if gain >= published / 2 else ClaimVerdict.IN_PART
            )
        return Finding(text, ClaimVerdict.IN_PART if gain >= published / 2 else ClaimVerdict.FAILS)

    words = (
        f"holds if the gain is at least {published / 2:g} points and a sign test over the images "
        f"gives p < 0.05; in part if one of the two; not tested with under {FEWEST_IMAGES} images "
        f"or {FEWEST_ITERATIONS} iterations, or if neither side has {FEWEST_SUCCESSES} successes"
    )
    return Criterion(words, judge)


def _missing(records: Sequence[Record], *settings: Setting) -> Finding:
    failed = [r.status for r in records if r.status != "ok" and any(s.fits(r) for s in settings)]
    return Finding(f"a cell ended as `{failed[0]}`" if failed else "not run", ClaimVerdict.UNTESTED)


def _compare(
    records: Sequence[Record],
    ours: Setting,
    other: Setting,
    verdict: Callable[[Sequence[float]], ClaimVerdict],
) -> Finding:
    first, second = ours.scores(records), other.scores(records)
    if not (first and second):
        return _missing(records, ours, other)
    text = f"{_spread(_percents(first))} against {_spread(_percents(second))}"
    if any(training.diverged for training in second.trainings):
        return Finding(f"{text}, which diverged", ClaimVerdict.UNTESTED)
    gains = [a - b for a, b in zip(_percents(first), _percents(second), strict=True)]
    return Finding(text, verdict(gains) if len(gains) >= FEWEST_SEEDS else ClaimVerdict.UNTESTED)


def _percents(scores: Scores) -> list[float]:
    return [100 * training.test_accuracy for training in scores.trainings]


def _spread(values: Sequence[float]) -> str:
    return f"{fmean(values):.2f}{f' ± {stdev(values):.2f}' if len(values) > 1 else ''}%"


def _rate(successes: Sequence[float]) -> str:
    low, high = fraction_interval(round(sum(successes)), len(successes))
    return f"{100 * fmean(successes):.1f}% ({100 * low:.1f}–{100 * high:.1f})"


def _times(speedup: Speedup) -> str:
    return f"{speedup.median:.2f}× ({speedup.low:.2f}–{speedup.high:.2f})"
