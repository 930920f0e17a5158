"""Benchmarks of speed, memory and accuracy. README.md has the results."""
