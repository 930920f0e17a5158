"""Pairwise registration: configuration, stage registry, runner and quality assessment."""
