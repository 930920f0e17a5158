"""The Typer subcommands of `transmorph`."""
