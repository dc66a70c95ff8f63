"""Filter pruning, which stands in a cell where a rule would."""
