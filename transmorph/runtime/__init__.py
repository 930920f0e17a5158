"""Device selection, thread limits, numerical precision and available memory."""
