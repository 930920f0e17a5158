"""Segmentation by mean-shift binarization and graph cuts."""
