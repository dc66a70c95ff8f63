"""Targeted transfer attacks, which stand in a cell where training would."""
