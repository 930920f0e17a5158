"""Layers that the network architectures share."""
