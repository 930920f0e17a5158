"""A loss multiplied by a constant weight."""

import math
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from transmorph.errors import InputError


class Weighted(nn.Module):
    """A loss multiplied by a constant. Configs use it to give all similarities gradients of similar magnitude.

    Args:
        kind: the loss's class, or a function that creates the loss.
        weight: the non-negative factor.
        options: the keyword arguments of `kind`.
    """

    def __init__(self, kind: Callable[..., nn.Module], weight: float = 1.0, **options: Any) -> None:
        super().__init__()
        if not isinstance(weight, int | float) or not 0 <= weight < math.inf:
            raise InputError(f"weight must be a finite number, 0 or more, not {weight!r}.")
        self.loss, self.weight = kind(**options), weight

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        return self.weight * self.loss(*args, **kwargs)
