"""Stages that run a trained network."""
