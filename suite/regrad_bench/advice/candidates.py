"""What `advise` tries. To add a candidate, list it here."""

import json
from dataclasses import dataclass, replace
from typing import NamedTuple, Self, cast

import torch

import regrad
from regrad_bench.measure.layers import layers_by_rule
from regrad_bench.records import RuleSpec
from regrad_bench.tasks.workload import Workload
from regrad_bench.treatments.catalog import build_rule

INT8 = RuleSpec("int8", {})
INT8_BOTH = RuleSpec("int8", {"passes": "both"})
COMPRESSED = RuleSpec("compress_saved", {"bits": 4})


@dataclass(frozen=True)
class Candidate:
    """Rules, on top of what needs no regrad. The switches are settings of `--rule dense`."""

    rules: tuple[RuleSpec, ...] = ()
    autocast: bool = False
    checkpoint: bool = False
    channels_last: bool = False

    @property
    def switches(self) -> list[str]:
        return [name for name in ("autocast", "checkpoint", "channels_last") if getattr(self, name)]

    @property
    def spec(self) -> RuleSpec:
        """As `regrad bench --rule` takes it."""
        dense = RuleSpec("dense", dict.fromkeys(self.switches, True))
        return RuleSpec.sum([*self.rules, dense] if self.switches or not self.rules else self.rules)

    @property
    def name(self) -> str:
        words = {"autocast": "bfloat16", "checkpoint": "checkpointing"}
        plain = (words.get(name, name) for name in self.switches)
        return " + ".join([*map(as_python, self.rules), *plain]) or "dense"

    def in_layout(self, channels_last: bool) -> Self:
        return replace(self, channels_last=channels_last)


DENSE = Candidate()
CHANNELS_LAST = Candidate(channels_last=True)
USUAL = (
    Candidate(autocast=True),
    Candidate(checkpoint=True),
    Candidate((INT8,)),
    Candidate((INT8_BOTH,)),
    Candidate((INT8_BOTH,), autocast=True),
    Candidate((RuleSpec("sample", {"variance": 0.1}),)),
    Candidate((RuleSpec("topk", {"keep": 0.05}),)),
    Candidate((COMPRESSED,)),
)
FOR_LESS_MEMORY = (
    Candidate(autocast=True, checkpoint=True),
    Candidate((COMPRESSED,), autocast=True),
    Candidate((COMPRESSED, INT8_BOTH)),
    Candidate((COMPRESSED,), checkpoint=True),
)


class TakenLayers(NamedTuple):
    names: list[str]
    left_dense: list[str]  # of those that `regrad.apply` would take: the output layer


def taken_layers(spec: RuleSpec, workload: Workload) -> TakenLayers:
    """Where a cell puts this rule."""
    rule, model = cast(regrad.Rule, build_rule(spec)), workload.model()
    (names,) = layers_by_rule([rule], model, (), workload.first_batch())
    return TakenLayers(names, [x for x in regrad.layers_for(rule, model) if x not in names])


def as_python(rule: RuleSpec) -> str:
    """Such as `Int8(passes="both")`."""
    settings = ", ".join(f"{key}={json.dumps(value)}" for key, value in rule.settings.items())
    return f"{regrad.RULES[rule.name].__name__}({settings})"


def why_no_bfloat16(device: str, dtype: str) -> str:
    """Empty if it is worth trying. Without the instructions, one step can take minutes."""
    if dtype != "float32":
        return f"the model is in {dtype}, and autocast is for float32"
    if torch.device(device).type == "cpu" and not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        return "torch has no fast bfloat16 for this CPU"
    return ""
