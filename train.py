"""Train a network, like `transmorph train`; `--help` lists the options."""

from transmorph.cli.hydra.entry_points import train

if __name__ == "__main__":
    train()
