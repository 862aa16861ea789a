"""Where a run lives: this machine, Slurm, Determined, and the remote copy."""
