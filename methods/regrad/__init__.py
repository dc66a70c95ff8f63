"""Change what PyTorch's backward pass computes, and check it against dense autograd."""

from collections.abc import Mapping

from regrad import _old_pickles  # noqa: F401
from regrad.capturing.call_record import CallRecord
from regrad.capturing.recorder import capture
from regrad.capturing.records import Capture, load_capture
from regrad.compression import CompressSaved
from regrad.core.context import Context
from regrad.core.copies import independent_copy
from regrad.core.layers import select_layers
from regrad.core.ops import Gradients, Needs
from regrad.errors import Unsupported
from regrad.kernels.cpu import cpu_kernel_isa
from regrad.methods import method_names, register_method
from regrad.methods.base import Call, Job
from regrad.methods.custom import CustomMethod
from regrad.overriding.block import override
from regrad.pruning import PruningPlan, load_plan, prune_filters
from regrad.rules import (
    BackwardRule,
    EditRule,
    Int8,
    Mask,
    PrunedWeights,
    Rule,
    Sample,
    SkipBackward,
    Stop,
    StraightThrough,
    TopK,
    Transform,
    straight_through,
)
from regrad.runtime.applying import apply, layers_for
from regrad.runtime.handle import Handle
from regrad.verification.report import LayerCheck, OpCheck, Report
from regrad.verification.verify import verify

__all__ = [
    "RULES",
    "BackwardRule",
    "Call",
    "CallRecord",
    "Capture",
    "CompressSaved",
    "Context",
    "CustomMethod",
    "EditRule",
    "Gradients",
    "Handle",
    "Int8",
    "Job",
    "LayerCheck",
    "Mask",
    "Needs",
    "OpCheck",
    "PrunedWeights",
    "PruningPlan",
    "Report",
    "Rule",
    "Sample",
    "SkipBackward",
    "Stop",
    "StraightThrough",
    "TopK",
    "Transform",
    "Unsupported",
    "apply",
    "capture",
    "cpu_kernel_isa",
    "independent_copy",
    "layers_for",
    "load_capture",
    "load_plan",
    "method_names",
    "override",
    "prune_filters",
    "register_method",
    "select_layers",
    "straight_through",
    "verify",
]

RULES: Mapping[str, type[Rule]] = {
    "topk": TopK,
    "sample": Sample,
    "int8": Int8,
    "pruned_weights": PrunedWeights,
    "mask": Mask,
    "transform": Transform,
    "straight_through": StraightThrough,
    "stop": Stop,
    "skip_backward": SkipBackward,
    "compress_saved": CompressSaved,
}
"""The built-in rules, by the names that `regrad bench --rule` and the suite's records use.

Examples:
    >>> regrad.RULES["stop"](on="weight")
    Stop(on='weight')
"""
