"""Wrappers of other registration tools. They run in the interpreter of --peers, which lacks transmorph."""
