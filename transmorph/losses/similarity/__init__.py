"""Image similarity losses."""
