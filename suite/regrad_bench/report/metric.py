"""Scores in words: accuracy as a percentage, and a task's own metric as it is."""

import math
from dataclasses import dataclass
from typing import Self

from regrad_bench.records import Record, Scores
from regrad_bench.report.labels import printable
from regrad_bench.report.stats.change import ScoreChange
from regrad_bench.report.stats.to_accuracy import SpeedupToAccuracy


@dataclass(frozen=True)
class ShownMetric:
    name: str = "accuracy"
    higher_is_better: bool = True
    decimals: int = 1

    @classmethod
    def of(cls, *records: Record) -> Self:
        """That of the first which was trained. A task's own has four digits of dense's score."""
        if not (accuracy := next((r.accuracy for r in records if r.accuracy), None)):
            return cls()
        if accuracy.metric == "accuracy":
            return cls(higher_is_better=accuracy.higher_is_better)
        decimals = max(0, 3 + _first_digit(accuracy.dense.mean or accuracy.rule.mean or 1))
        return cls(printable(accuracy.metric), accuracy.higher_is_better, decimals)

    @property
    def is_accuracy(self) -> bool:
        return self.name == "accuracy"

    @property
    def scale(self) -> int:
        return 100 if self.is_accuracy else 1

    @property
    def sign(self) -> int:
        return 1 if self.higher_is_better else -1

    @property
    def unit(self) -> str:
        return "%" if self.is_accuracy else ""

    @property
    def direction(self) -> str:
        return "" if self.higher_is_better else " (lower is better)"

    @property
    def column(self) -> str:
        return "accuracy, %" if self.is_accuracy else f"test {self.name}{self.direction}"

    @property
    def change_column(self) -> str:
        return "change, points" if self.is_accuracy else f"change in {self.name}"

    def axis(self, split: str = "test") -> str:
        return f"{split} {self.name}{' (%)' * self.is_accuracy}{self.direction}"

    def value(self, score: float) -> str:
        return f"{self.scale * score:.{self.decimals}f}"

    def scores(self, scores: Scores) -> str:
        """With no deviation if the seeds happen to agree, which does not make the mean exact."""
        text = self.value(scores.mean)
        spread = self.scale * (scores.std or 0)
        if spread and (decimals := self._showing(spread)) <= self.decimals + 2:
            text += f" ± {spread:.{decimals}f}"
        if diverged := sum(training.diverged for training in scores.trainings):
            text += f" ({diverged} of {len(scores.trainings)} diverged)"
        return text

    def difference(self, change: ScoreChange) -> str:
        return f"{self.scale * change.mean:+z.{self.decimals}f}"

    def interval(self, change: ScoreChange) -> str:
        """With what it does not cover. It is empty for an older record of one seed."""
        if change.low is None or change.high is None:
            return "alike on every example" if change.test_size else ""
        decimals = self._showing(self.scale * (change.high - change.low) / 2)
        text = " to ".join(
            f"{self.scale * end:+z.{decimals}f}" for end in (change.low, change.high)
        )
        if not change.over_seeds:
            return f"{text}, one seed"
        return text if change.test_size else f"{text}, over seeds alone"

    def change(self, change: ScoreChange) -> str:
        return bracketed(self.difference(change), self.interval(change))

    def sentence(self, change: ScoreChange) -> str:
        """Such as `+0.4 points (-1.1 to +1.9) on 2,000 test examples`."""
        text = self.difference(change) + " points" * self.is_accuracy
        size = f" on {change.test_size:,} test examples" if change.test_size else ""
        return bracketed(text, self.interval(change)) + size

    def read_at(self, speedup: SpeedupToAccuracy) -> str:
        """The score at which it was read, if that is not dense's, and how the rule ends."""
        if speedup.score is None or (gap := speedup.shortfall) is None:
            return ""
        if gap.low is None or gap.high is None or not gap.over_seeds:
            verdict = "short of dense, perhaps by chance"
        elif max(self.sign * gap.low, self.sign * gap.high) < 0:
            verdict = "falls short of dense"
        else:
            verdict = "within the noise of dense"
        return f"at {self.value(speedup.score)}{self.unit}, {verdict}"

    def _showing(self, size: float) -> int:
        """Decimals enough that it does not round to 0."""
        return self.decimals if round(size, self.decimals) else _first_digit(size)


def bracketed(text: str, aside: str) -> str:
    return f"{text} ({aside})" if aside else text


def speedup_words(speedup: SpeedupToAccuracy) -> tuple[str, str]:
    """Its value and its interval. Both are empty if the curves give none."""
    if speedup.value is None:
        return "", ""
    value = (
        f"{speedup.value:.2f}×"
        + {"at least": " or more", "at most": " or less", None: ""}[speedup.bound]
    )
    if speedup.low is None or speedup.high is None:
        return value, "one seed"
    return value, f"{speedup.low:.2f}–{speedup.high:.2f}".replace("inf", "∞")


def _first_digit(number: float) -> int:
    """Its place after the decimal point."""
    return -math.floor(math.log10(abs(number)))
