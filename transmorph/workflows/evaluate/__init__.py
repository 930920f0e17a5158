"""The `evaluate` command: metrics of one registration or of a case list."""
