"""Filter pruning, as a treatment."""
