"""One module per experiment. Run one from the repository root: `python -m benchmarks.experiments.NAME`."""
