"""What changes in the backward pass. Each rule is dense tensor code, and the methods' reference."""

from collections.abc import Mapping

from regrad.rules.base import EditRule, Rule
from regrad.compression.rule import CompressSaved
from regrad.rules.mask import Mask
from regrad.rules.pruned_weights import PrunedWeights
from regrad.rules.sample import Sample
from regrad.rules.stop import Stop
from regrad.rules.straight_through_estimator import StraightThrough, straight_through
from regrad.rules.topk import TopK
from regrad.rules.transform import Transform

__all__ = [
    "RULES",
    "CompressSaved",
    "EditRule",
    "Mask",
    "PrunedWeights",
    "Rule",
    "Sample",
    "Stop",
    "StraightThrough",
    "TopK",
    "Transform",
    "straight_through",
]

RULES: Mapping[str, type[Rule]] = {
    "topk": TopK,
    "sample": Sample,
    "pruned_weights": PrunedWeights,
    "mask": Mask,
    "transform": Transform,
    "straight_through": StraightThrough,
    "stop": Stop,
    "compress_saved": CompressSaved,
}
