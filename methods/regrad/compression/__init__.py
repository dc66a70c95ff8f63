"""`CompressSaved`: the rule, how it runs and how it is checked. Importing it registers both."""

from regrad.compression import check, kind
from regrad.compression.rule import CompressSaved

__all__ = ["CompressSaved", "check", "kind"]
