"""The comparison image in the TensorBoard logs."""

from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.loggers import TensorBoardLogger
from torch import Tensor

from transmorph.ops.warp import warp
from transmorph.training.batch import complete_batch

_GRID_SPACING_VOXELS = 6


class ComparisonImageLogger(Callback):
    """Logs a training pair and a validation pair to TensorBoard at every validation."""

    _last_step: tuple[Any, Tensor] | None = None

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        self._last_step = batch, outputs["displacement"]
        if trainer.should_stop and not trainer.enable_validation:
            self._log_image(trainer, "train", *self._last_step)

    def on_validation_batch_end(
        self, trainer: Trainer, pl_module: Any, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if batch_idx == 0 and self._last_step:
            self._log_image(trainer, "train", *self._last_step)
            self._log_image(trainer, "val", batch, outputs)

    def _log_image(self, trainer: Trainer, split: str, batch: Any, displacement: Tensor) -> None:
        for logger in trainer.loggers:
            if isinstance(logger, TensorBoardLogger):
                batch = complete_batch(batch)
                image = render_comparison_image(batch["fixed"][:1], batch["moving"][:1], displacement[:1])
                logger.experiment.add_image(f"{split}/fixed, moving, warped, grid", image, trainer.global_step)


def render_comparison_image(fixed: Tensor, moving: Tensor, displacement: Tensor) -> Tensor:
    """Tile the middle slices of the fixed, moving and warped images and of a warped grid.

    Args:
        fixed: (1, C, *S), in [0, 1].
        moving: (1, C, *S), in [0, 1].
        displacement: (1, ndim, *S), in voxels.

    Returns:
        (1, H, 4 W) in [0, 1], on the CPU.
    """
    grid_image = torch.zeros_like(moving[:, :1])
    grid_image[..., ::_GRID_SPACING_VOXELS, :] = grid_image[..., ::_GRID_SPACING_VOXELS] = 1
    panels = torch.cat(
        [image[0, 0] for image in (fixed, moving, warp(moving, displacement), warp(grid_image, displacement))], dim=-1
    )
    return (panels[len(panels) // 2] if panels.ndim == 3 else panels)[None].nan_to_num().clamp(0, 1).cpu()
