"""Running a grid: planning, workers, resuming, and local and Slurm pools."""
