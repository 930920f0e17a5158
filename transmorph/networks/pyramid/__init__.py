"""The symmetric coarse-to-fine pyramid network."""
