"""Kernels take tensors and return tensors. They know nothing of modules or rules."""
