"""A run as a SLURM job: its request, its ranks, and what is left of it."""
