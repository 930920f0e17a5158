"""CUDA implementations of the primitives: Triton kernels, registered as `torch.ops.transmorph` operators.

Submodules are imported on first access, so that Triton is needed only where a kernel runs.
"""

from typing import TYPE_CHECKING

import lazy_loader

if TYPE_CHECKING:
    from transmorph.ops.cuda import (
        adam,
        correlation,
        derivatives,
        difference,
        filter,
        histogram,
        linear_step,
        matching,
        norm,
        overlap,
        patches,
        sample,
        search,
        upsample,
    )

__all__ = [
    "adam",
    "correlation",
    "derivatives",
    "difference",
    "filter",
    "histogram",
    "linear_step",
    "matching",
    "norm",
    "overlap",
    "patches",
    "sample",
    "search",
    "upsample",
]
__getattr__ = lazy_loader.attach(__name__, submodules=__all__)[0]
