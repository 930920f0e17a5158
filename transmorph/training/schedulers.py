"""Learning rate schedules over a budget of steps, epochs or time."""

import math
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler


class BudgetScheduler(LRScheduler):
    """Scales the learning rate by a function of the spent fraction of the budget. It has no state of its own.

    Args:
        optimizer: Its initial learning rates are scaled.
        decay: Maps the fraction to a factor.
        warmup: The fraction during which the factor also rises linearly from 0.

    Attributes:
        compute_progress: Returns the fraction, from 0 to 1. `RegistrationModule` sets it.
    """

    def __init__(self, optimizer: Optimizer, decay: Callable[[float], float], warmup: float = 0.0) -> None:
        self.decay, self.warmup = decay, warmup
        self.compute_progress: Callable[[], float] = lambda: 0.0
        super().__init__(optimizer)

    def get_lr(self) -> list[float | Tensor]:
        progress = self.compute_progress()
        warmup_factor = min(progress / self.warmup, 1.0) if self.warmup else 1.0
        return [lr * warmup_factor * self.decay(progress) for lr in self.base_lrs]

    def reset_lr(self) -> None:
        """Set the learning rate of the first step, which a resumed run's checkpoint may have for a smaller budget."""
        for group, lr in zip(self.optimizer.param_groups, self.get_lr(), strict=True):
            group["lr"] = lr

    def state_dict(self) -> dict[str, Any]:
        return {}


class PolynomialDecay(BudgetScheduler):
    """Scales the learning rate by (1 - fraction) ** `power`; see `BudgetScheduler`."""

    def __init__(self, optimizer: Optimizer, power: float = 0.9, warmup: float = 0.0) -> None:
        super().__init__(optimizer, lambda progress: (1 - progress) ** power, warmup)


class CosineDecay(BudgetScheduler):
    """Scales the learning rate by (1 + cos(pi * fraction)) / 2; see `BudgetScheduler`."""

    def __init__(self, optimizer: Optimizer, warmup: float = 0.0) -> None:
        super().__init__(optimizer, lambda progress: (1 + math.cos(math.pi * progress)) / 2, warmup)
