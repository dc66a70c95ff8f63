"""Paths, files and text that every other package may use. It knows nothing of cells."""
