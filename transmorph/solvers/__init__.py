"""Registration stages that optimize each image pair and need no training."""
