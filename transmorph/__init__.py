"""Unsupervised medical image registration. `__init__.pyi` lists the public names."""

from pathlib import Path

import lazy_loader

__version__ = "0.1.0"

# Each name is imported on first use, so that the command starts quickly.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

# A wheel has `configs` and `checkpoints` inside the package; in a checkout they are its siblings.
if not (Path(__file__).parent / "configs").is_dir():
    __path__.append(str(Path(__file__).parents[1]))
