"""The check and the measurements, one module each. They know nothing of runs or files."""
