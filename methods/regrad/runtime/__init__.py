"""`apply`, the handle, and the way from a layer's call to its rules."""

from regrad.runtime import kinds

__all__ = ["kinds"]
