"""The `motion` command: motion correction of a time series."""
