"""`compare`: statistics, tables and figures of several methods on one case list."""
