"""The `register` command: input loading, registration of one pair, metrics and the result."""
