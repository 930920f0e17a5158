"""The jobs of run.py, and the timing, data and table code that the experiments also use."""
