"""PNG previews and plots of fusions, segmentations, motion parameters and sweeps."""
