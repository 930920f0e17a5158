"""Quality metrics, verdict and uncertainty of a registration."""
