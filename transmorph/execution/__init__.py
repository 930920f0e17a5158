"""Job execution for sweeps and cohorts: local processes, Slurm, fingerprints, and locked, resumable directories."""
