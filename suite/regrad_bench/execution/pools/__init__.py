"""Cells side by side, through submitit: in local processes, or on Slurm."""
