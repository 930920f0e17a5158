"""File readers and writers. All coordinates that they return are in RAS millimetres."""
