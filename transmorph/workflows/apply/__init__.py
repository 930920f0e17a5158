"""The `apply` command: transform images, label maps, time series, points and surfaces."""
