"""Grids, images and transforms in world coordinates (RAS, mm)."""
