"""Fusion of an anatomical and a functional image."""
