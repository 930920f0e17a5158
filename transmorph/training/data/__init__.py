"""Training data: splits, loading and alignment, datasets and augmentation."""
