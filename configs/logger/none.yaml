# No logger.
