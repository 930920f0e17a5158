"""Register images with a trained network, like `transmorph infer`; `--help` lists the options."""

from transmorph.cli.hydra.entry_points import infer

if __name__ == "__main__":
    infer()
