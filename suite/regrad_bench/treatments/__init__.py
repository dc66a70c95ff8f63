"""What is done to a task's model: a rule, pruning or a baseline."""
