"""Layers, ops and tensors: what every other part builds on."""
