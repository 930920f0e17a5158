"""Motion correction of image time series."""
