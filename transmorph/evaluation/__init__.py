"""Evaluation metrics of registrations and fused images."""
