"""Targeted transfer attacks: a task of their own, which `dwp` needs."""
