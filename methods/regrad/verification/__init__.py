"""Checking a method against float64 dense autograd."""
