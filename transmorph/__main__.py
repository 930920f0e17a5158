"""The entry point of `python -m transmorph`."""

from transmorph.cli.main import main

main()
