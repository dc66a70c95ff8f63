"""Change what PyTorch's backward pass computes, and check it against dense autograd."""

from regrad.errors import Unsupported
from regrad.handle import Handle, apply
from regrad.kernels.cpu import cpu_kernel_isa
from regrad.layers import select_layers
from regrad.methods import method_names
from regrad.rules import RULES, PrunedWeights, Rule, Sample, TopK
from regrad.verification.report import LayerCheck, Report
from regrad.verification.verify import verify

__all__ = [
    "RULES",
    "Handle",
    "LayerCheck",
    "PrunedWeights",
    "Report",
    "Rule",
    "Sample",
    "TopK",
    "Unsupported",
    "apply",
    "cpu_kernel_isa",
    "method_names",
    "select_layers",
    "verify",
]
