"""The workflows behind the commands, which read input files and write output directories."""
