"""What changes in the backward pass. Each rule is dense tensor code, and the methods' reference."""

from collections.abc import Mapping

from regrad.rules.base import Rule
from regrad.rules.pruned_weights import PrunedWeights
from regrad.rules.sample import Sample
from regrad.rules.topk import TopK

RULES: Mapping[str, type[Rule]] = {"topk": TopK, "sample": Sample, "pruned_weights": PrunedWeights}
