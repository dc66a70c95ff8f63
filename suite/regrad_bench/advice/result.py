"""What `advise` gives: a table, a recommendation, and the lines that follow it."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from textwrap import fill
from typing import TYPE_CHECKING, Any

import torch
from tabulate import tabulate

from regrad_bench.advice.candidates import DENSE, TakenLayers, as_python
from regrad_bench.advice.choice import ERROR_LIMIT, LEAST_GAIN, Outcome
from regrad_bench.report.labels import printable
from regrad_bench.treatments.catalog import build_rule

if TYPE_CHECKING:
    import pandas as pd

WIDTH = 100


class Advice:
    """What `advise` found. It prints as a table, with the recommendation and its lines.

    Examples:
        >>> import regrad_bench
        >>> model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
        >>> advice = regrad_bench.advise(model, torch.randn(4, 8), lambda m, x: m(x).sum(), 100)
        >>> advice.recommended, advice.rules, advice.code
        (None, [], '')
        >>> advice.table.loc[0, ["candidate", "reason"]].tolist()
        ['dense', 'does not fit']
    """

    def __init__(
        self,
        outcomes: Sequence[Outcome],
        chosen: Outcome | None,
        layers: Sequence[TakenLayers],
        memory: float | None,
        device: str,
        in_eval_mode: bool,
    ) -> None:
        self._outcomes, self._chosen, self._memory = outcomes, chosen, memory
        self._candidate = chosen.candidate if chosen else DENSE
        self._rules = list(zip(self._candidate.rules, layers, strict=True))
        self._device, self._in_eval_mode = torch.device(device).type, in_eval_mode

    @property
    def recommended(self) -> str | None:
        """The candidate's name: "dense" if nothing pays, and None if nothing fits."""
        return self._chosen.candidate.name if self._chosen else None

    @property
    def rules(self) -> list[Any]:
        """The recommendation's rules, for `regrad.apply`. Empty if it needs none.

        Its other parts, such as the layout and autocast, are only in `code`.
        """
        built = [(build_rule(rule), layers) for rule, layers in self._rules]
        return [(rule, layers.names) if layers.left_dense else rule for rule, layers in built]

    @property
    def code(self) -> str:
        """The lines to paste, which use the names `model`, `batch` and `loss`."""
        return "\n".join(self._lines())

    @property
    def table(self) -> "pd.DataFrame":
        """A row for each candidate.

        The columns are `candidate`, `step_speedup`, `peak_bytes`, `gradient_error`, `recommended`,
        `reason` (why it cannot be recommended) and `rule` (as `regrad bench --rule` takes it).
        """
        import pandas as pd

        rows = [
            {
                "candidate": each.candidate.name,
                "step_speedup": each.speedup,
                "peak_bytes": each.peak_bytes,
                "gradient_error": each.error,
                "recommended": each == self._chosen,
                "reason": each.objection(self._memory),
                "rule": str(each.candidate.spec),
            }
            for each in self._outcomes
        ]
        return pd.DataFrame(rows).astype({"peak_bytes": "Int64"})

    def __repr__(self) -> str:
        parts = [self._shown_table(), fill(self._verdict(), WIDTH), self.code]
        return "\n\n".join(filter(None, parts))

    def _shown_table(self) -> str:
        """The layout stands once, and a failure's long reason goes below."""
        rows = []
        for each in self._outcomes:
            remark = "see below" if each.reason else each.objection(self._memory)
            remark = "recommended" if each == self._chosen else remark
            rows.append([_short_name(each), *_figures(each), remark])
        headers = "candidate", "step speed-up", "peak, MB", "error", ""
        sides = "left", "right", "right", "right", "left"
        table = tabulate(rows, headers, disable_numparse=True, colalign=sides)
        return "\n".join([table, "", *self._notes()])

    def _notes(self) -> Iterator[str]:
        yield (
            "The error is the gradient's squared distance from dense, over its variance between "
            f"batches.\nUp to {ERROR_LIMIT} counts as small. The peak leaves out weights and "
            "optimizer state."
        )
        if self._outcomes[-1].candidate.channels_last:
            yield "The rows below channels_last include it."
        for reason in dict.fromkeys(each.reason for each in self._outcomes if each.reason):
            names = ", ".join(_short_name(x) for x in self._outcomes if x.reason == reason)
            yield fill(printable(f"{names}: {reason}"), WIDTH, max_lines=5, subsequent_indent="  ")

    def _verdict(self) -> str:
        chosen, dense = self._chosen, self._outcomes[0]
        if not chosen:
            usable = (each for each in self._outcomes if not each.objection(None))
            least = min(usable, key=lambda each: each.peak_bytes or 0)
            return (
                f"Nothing fits in {_megabytes(self._memory)} MB. The lowest peak with a small "
                f"error is {_megabytes(least.peak_bytes)} MB, with {least.candidate.name}. "
                "Try a smaller batch."
            )
        if chosen == dense:
            return (
                "Nothing here pays on this model: no candidate with a small error"
                f"{' fits and' * bool(self._memory)} is {LEAST_GAIN}× as fast as dense."
            )
        plain = "" if chosen.candidate.rules else ", which needs no rule"
        return (
            f"Use {chosen.candidate.name}{plain}. Its step is {chosen.speedup:.2f}× as fast as "
            f"dense's, with a peak of {_megabytes(chosen.peak_bytes)} MB against "
            f"{_megabytes(dense.peak_bytes)}."
        )

    def _lines(self) -> Iterator[str]:
        candidate = self._candidate
        if self._in_eval_mode and candidate != DENSE:
            yield "model.train()"
        if candidate.channels_last:
            yield "model.to(memory_format=torch.channels_last)"
        if candidate.checkpoint:
            yield "regrad_bench.checkpoint_blocks(model)"
        for rule, (_, left_dense) in self._rules:
            if left_dense:
                yield f"rule = regrad.{as_python(rule)}"
                yield (
                    "layers = [name for name in regrad.layers_for(rule, model) "
                    f"if name not in {json.dumps(left_dense)}]"
                )
                yield "regrad.apply(model, rule, layers)"
            else:
                yield f"regrad.apply(model, regrad.{as_python(rule)})"
        if candidate.autocast:
            yield f'with torch.autocast("{self._device}", torch.bfloat16):  # in each step'
            yield "    value = loss(model, batch)"
            yield "value.backward()"


def _short_name(outcome: Outcome) -> str:
    rest = replace(outcome.candidate, channels_last=False)
    return (outcome.candidate if rest == DENSE else rest).name


def _figures(outcome: Outcome) -> list[str]:
    if outcome.speedup is None:
        return ["–"] * 3
    return [f"{outcome.speedup:.2f}×", _megabytes(outcome.peak_bytes), f"{outcome.error:.3f}"]


def _megabytes(count: float | None) -> str:
    megabytes = (count or 0) / 1e6
    return f"{megabytes:,.0f}" if megabytes >= 100 else f"{megabytes:.3g}"
